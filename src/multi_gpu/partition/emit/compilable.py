"""Chooses the ops of an emitted graph that XLA may compile.

Compiled and uncompiled ops round differently, so the choice must follow from the graph alone. XLA
compiles again whenever a size changes, so ops whose sizes depend on the data, as those after a
boolean mask do, are left out.
"""

import tensorflow as tf

from multi_gpu.compat import graphs, xla
from multi_gpu.compat.op_types import LOOPS
from multi_gpu.devices import local_name

READS_ONLY_SHAPES = ("Shape", "ShapeN", "Size", "Rank", "VariableShape")
# XLA would skip an assertion. It compiles a loop only if the loop was traced for XLA.
_NEVER_COMPILED = ("Assert", "CheckNumerics", *LOOPS)
# The prefixes of op types whose results have sizes that depend on the values of their operands.
_SIZED_BY_VALUES = (
    *("Where", "Unique", "DynamicPartition", "ListDiff", "NonMaxSuppression", "Bincount"),
    *("DenseBincount", "Segment", "SparseSegment", "Ragged", "PyFunc", "EagerPyFunc"),
)
# The names of the integer operands whose values XLA must know when it compiles an op.
_SIZE_OPERANDS = {
    *("begin", "end", "strides", "start", "limit", "delta", "shift", "paddings", "multiples"),
    *("size", "size_splits", "shape", "output_shape", "dims", "k", "depth", "num_segments"),
    "reduction_indices",
}


def compilable(graph: tf.Graph, flow: "DataFlow") -> set[tf.Operation]:
    return {
        op
        for op in graph.get_operations()
        if op not in flow.sized_by_data and _suits_xla(op)
        if all(
            # XLA cannot reach a variable on another device.
            is_on(flow.captured.get(tensor.op), op.device)
            for tensor in (*op.inputs, *op.outputs)
            if tensor.dtype == tf.resource
        )
    }


def is_on(handle: tf.Tensor | None, device: str) -> bool:
    return handle is not None and local_name(handle.device) == local_name(device)


def _suits_xla(op: tf.Operation) -> bool:
    types = {tensor.dtype for tensor in (*op.inputs, *op.outputs)}
    if op.type in ("NoOp", *_NEVER_COMPILED, *READS_ONLY_SHAPES) or types & {tf.variant, tf.string}:
        return False
    outer, *inner = graphs.definitions_within(op)
    barred = (*_NEVER_COMPILED, *_SIZED_BY_VALUES, "TensorList")
    return xla.has_kernel(outer) and all(
        xla.has_kernel(node) and not node.op.startswith(barred) for node in inner
    )


class DataFlow:
    """Finds what can differ between two steps whose batches have the same shapes."""

    def __init__(self, graph: tf.Graph) -> None:
        self.sized_by_data: set[tf.Operation] = set()
        # For each input that stands for an eager tensor, such as a variable's handle, that tensor.
        self.captured: dict[tf.Operation, tf.Tensor | None] = {}
        # These hold the ids of tensors, because `==` on tensors compares their elements.
        self._value_varies: set[int] = set()
        self._shape_varies: set[int] = set()
        self._followed: set[tf.Graph] = set()
        self._follow(graph)

    def varies(self, tensor: tf.Tensor) -> bool:
        return id(tensor) in self._value_varies

    def _follow(self, graph: tf.Graph) -> None:
        self._followed.add(graph)
        captured = {inner.op: outer for outer, inner in graph.captures}
        for op in graphs.ops_in_order(graph):
            outer = captured.get(op)
            if outer is not None and tf.is_symbolic_tensor(outer):
                self._follow_capture(outer, op.outputs[0])
                self.captured[op] = self.captured.get(outer.op)
            else:
                self.captured[op] = outer
                self._follow_op(op)

    def _follow_capture(self, outer: tf.Tensor, inner: tf.Tensor) -> None:
        if outer.graph not in self._followed:
            self._follow(outer.graph)
        for varying in (self._value_varies, self._shape_varies):
            if id(outer) in varying:
                varying.add(id(inner))

    def _follow_op(self, op: tf.Operation) -> None:
        inputs = list(map(id, op.inputs))
        takes_data = not self._value_varies.isdisjoint(inputs)
        open_results = [id(t) for t in op.outputs if not t.shape.is_fully_defined()]
        is_sized_by_data = takes_data and (
            not self._shape_varies.isdisjoint(inputs)
            or any(id(operand) in self._value_varies for operand in _size_operands(op))
            or (open_results and _is_sized_by_values(op))
        )
        if is_sized_by_data:
            self.sized_by_data.add(op)
            self._shape_varies.update(open_results)
        gives_data = takes_data or op.type == "Placeholder" or graphs.is_stateful(op)
        if is_sized_by_data or (gives_data and op.type not in READS_ONLY_SHAPES):
            self._value_varies.update(map(id, op.outputs))


def _size_operands(op: tf.Operation) -> list[tf.Tensor]:
    if not any(tensor.dtype.is_integer for tensor in op.inputs):
        return []
    pairs = zip(op.op_def.input_arg, op.inputs, strict=False)
    return [t for argument, t in pairs if argument.name in _SIZE_OPERANDS and t.dtype.is_integer]


def _is_sized_by_values(op: tf.Operation) -> bool:
    return any(inner.op.startswith(_SIZED_BY_VALUES) for inner in graphs.definitions_within(op))
