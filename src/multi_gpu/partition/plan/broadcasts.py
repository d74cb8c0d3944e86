"""Lets arithmetic broadcast a tensor itself, rather than read a tiled copy of it.

TensorFlow tiles a mean's gradient to the size of the mean's input, and only then scales it. In
batch norm, that is a third of all passes over the activations. The numbers are the same without.
"""

import itertools

import tensorflow as tf

from multi_gpu.partition.ir.sizes import broadcast
from multi_gpu.partition.ir.values import Node, Program, Value

# AddN does not broadcast, but it is emitted as additions that do.
_ARITHMETIC = ("Add", "AddN", "AddV2", "DivNoNan", "Mul", "Neg", "RealDiv", "Sub")
# The kernels broadcast over no more axes than this.
_MOST_AXES = 5


def defer_broadcasts(program: Program) -> None:
    """Have the program tile as late as it can. The plan drops the tiles that nothing then uses."""
    program.nodes = [result for node in program.nodes for result in (node, *_defer(node))]


def _defer(node: Node) -> list[Node]:
    """Give a node compact operands. Returns the broadcast that must then follow it, if any."""
    if not _can_broadcast(node):
        return []
    output = node.outputs[0]
    operands = list(map(_compact, node.inputs))
    from_the_right = itertools.zip_longest(*(value.dims[::-1] for value in operands), fillvalue=1)
    dims = tuple(map(broadcast, from_the_right))[::-1]
    if dims == output.dims:
        node.inputs = operands
        return []
    for value, operand in zip(node.inputs, operands, strict=True):
        if value.node and (operand.dims, value.dims) == (dims, output.dims):
            compact = Value(output.source, tf.TensorShape(None), node)
            compact.learn(dims)
            node.inputs, node.outputs = operands, [compact]
            inputs = [compact, value.node.inputs[1]]
            output.node = Node(value.node.op, f"{node.name}/broadcast", inputs, [output])
            return [output.node]
    return []


def _can_broadcast(node: Node) -> bool:
    if node.type not in _ARITHMETIC or node.is_checked or node.outputs[0].is_known:
        return False
    values = [*node.inputs, *node.outputs]
    return all(v.dtype.is_floating and v.nbytes and v.rank <= _MOST_AXES for v in values)


def _compact(value: Value) -> Value:
    """The tensor that this one repeats along axes of size 1, or else the value itself."""
    node = value.node
    if node is None or node.type not in ("Tile", "BroadcastTo") or node.is_checked:
        return value
    source = node.inputs[0]
    if source.rank is None:
        return value
    sizes = zip(reversed(source.dims), reversed(value.dims), strict=False)
    return source if all(before in (1, after) for before, after in sizes) else value
