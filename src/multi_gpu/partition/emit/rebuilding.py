"""Builds a loop, branch or call again op by op, so that ops inside it can be replaced."""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.partition.ir.values import BRANCHES, CALLS, LOOPS

_SWITCHES = ("Case", "StatelessCase")
# Other ops run functions too, as tf.data's do, but in ways of their own.
REBUILDABLE = (*CALLS, *LOOPS, *BRANCHES, *_SWITCHES)
Copy = Callable[[tf.Operation, Sequence[tf.Tensor], str], list[tf.Tensor]]


def rebuild(
    op: tf.Operation, inputs: Sequence[tf.Tensor], name: str, copy: Copy
) -> list[tf.Tensor]:
    """`copy` adds each inner op. It is given a name that is the same in every rebuild."""
    runs = [
        functools.partial(_run, graph, f"{name}/{index}", copy)
        for index, graph in enumerate(graphs.called_graphs(op))
    ]
    if op.type in LOOPS:
        return _loop(op, inputs, *runs)
    if op.type in CALLS:
        return runs[0](inputs)
    choice, *operands = inputs
    branches = [functools.partial(run, operands) for run in runs]
    if op.type in _SWITCHES:
        return tf.nest.flatten(tf.switch_case(choice, branches))
    return tf.nest.flatten(tf.cond(tf.cast(choice, tf.bool), *branches))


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

    def turn(*state: tf.Tensor) -> list[tf.Tensor]:
        results = body(with_variables(state))
        for index in carried:
            results[index].set_shape(op.outputs[index].shape)
        return [results[index] for index in carried]

    return with_variables(
        tf.while_loop(
            lambda *state: condition(with_variables(state))[0],
            turn,
            [inputs[index] for index in carried],
            shape_invariants=[op.outputs[index].shape for index in carried],
            parallel_iterations=op.get_attr("parallel_iterations"),
        )
    )
