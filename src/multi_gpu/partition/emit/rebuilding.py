"""Builds a loop, branch or call again op by op, so that ops inside it can be replaced."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.compat.op_types import BRANCHES, LOOPS, branch_like
from multi_gpu.partition.ir.values import CALLS

# Other ops that run functions, such as tf.data's, do so in ways that cannot be rebuilt.
REBUILDABLE = (*CALLS, *LOOPS, *BRANCHES)
Copy = Callable[[tf.Operation, Sequence[tf.Tensor], str], list[tf.Tensor]]


def rebuild(
    op: tf.Operation, inputs: Sequence[tf.Tensor], name: str, copy: Copy
) -> list[tf.Tensor]:
    """Rebuilds `op`. `copy` adds each inner op, under a name that is the same in every rebuild."""
    runs = [
        functools.partial(_run, graph, f"{name}/{index}", copy)
        for index, graph in enumerate(graphs.called_graphs(op))
    ]
    if op.type in LOOPS:
        return _loop(op, inputs, *runs)
    if op.type in CALLS:
        return runs[0](inputs)
    choice, *operands = inputs
    return branch_like(op, choice, [functools.partial(run, operands) for run in runs])


def rebuild_near_variables(
    op: tf.Operation, inputs: Sequence[tf.Tensor], homes: Sequence[str | None]
) -> list[tf.Tensor]:
    """Rebuilds `op` with each inner op on the device of its variable, or else of an operand."""
    known = {id(tensor): home for tensor, home in zip(inputs, homes, strict=True) if home}

    def copy(inner: tf.Operation, operands: Sequence[tf.Tensor], name: str) -> list[tf.Tensor]:
        if inner.type in BRANCHES or (inner.type in CALLS and _is_rebuilt_inline(inner)):
            return rebuild(inner, operands, name, copy)
        if inner.type == "IdentityN":  # This op would bring all the gradients to one device.
            return list(operands)
        first = sorted(operands, key=lambda tensor: tensor.dtype != tf.resource)
        home = next((known[id(tensor)] for tensor in first if id(tensor) in known), None)
        with tf.device(home) if home else contextlib.nullcontext():
            local = [_constant_again(tensor) if home else tensor for tensor in operands]
            results = graphs.copy_op(inner, local, inner.name)
        known.update({id(tensor): home for tensor in results if home and tensor.shape.rank != 0})
        return results

    return rebuild(op, inputs, op.name, copy)


def _constant_again(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.op.type not in ("Const", "Fill"):
        return tensor
    return graphs.copy_op(tensor.op, list(map(_constant_again, tensor.op.inputs)), "constant")[0]


def _is_rebuilt_inline(call: tf.Operation) -> bool:
    """Whether to rebuild a call inline.

    That includes Keras 2's compiled updates, since XLA cannot reach variables on several devices.
    """
    return graphs.can_be_inlined(call) or not call.outputs


def _run(graph: tf.Graph, name: str, copy: Copy, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    tensors = dict(zip((parameter.name for parameter in graph.inputs), inputs, strict=True))
    for op in graphs.ops_in_order(graph):
        if op.type not in ("NoOp", "Placeholder"):
            results = copy(op, [tensors[tensor.name] for tensor in op.inputs], f"{name}/{op.name}")
            tensors.update(zip((tensor.name for tensor in op.outputs), results, strict=True))
    return [tensors[tensor.name] for tensor in graph.outputs]


def _loop(
    op: tf.Operation,
    inputs: Sequence[tf.Tensor],
    condition: Callable[[list[tf.Tensor]], list[tf.Tensor]],
    body: Callable[[list[tf.Tensor]], list[tf.Tensor]],
) -> list[tf.Tensor]:
    # TensorFlow orders the uses of a variable only if the loop captures it.
    carried = [index for index, tensor in enumerate(inputs) if tensor.dtype != tf.resource]

    def with_variables(state: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        by_index = dict(zip(carried, state, strict=True))
        return [by_index.get(index, tensor) for index, tensor in enumerate(inputs)]

    def iteration(*state: tf.Tensor) -> list[tf.Tensor]:
        results = body(with_variables(state))
        for index in carried:
            results[index].set_shape(op.outputs[index].shape)
        return [results[index] for index in carried]

    return with_variables(
        tf.while_loop(
            lambda *state: condition(with_variables(state))[0],
            iteration,
            [inputs[index] for index in carried],
            shape_invariants=[op.outputs[index].shape for index in carried],
            parallel_iterations=op.get_attr("parallel_iterations"),
        )
    )
