"""Emits a loop or branch that runs once across all devices, as shards exchange data inside it."""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from multi_gpu.compat.op_types import LOOPS, branch_like
from multi_gpu.partition.emit.blocks import BlockEmitter, piece_shape
from multi_gpu.partition.ir.layout import WHOLE, Layout, Plan, Split
from multi_gpu.partition.ir.shares import Share
from multi_gpu.partition.ir.values import Node, Value

# This emits a block and returns its emitter. The callback binds the block's parameters first.
Inner = Callable[[Plan, Callable[[BlockEmitter], None]], BlockEmitter]


def emit_spanning(
    outer: BlockEmitter,
    node: Node,
    split: Split,
    inner: Inner,
    compiled: Callable[[list[tf.Tensor]], list[tf.Tensor]],
) -> None:
    """`compiled` compiles the ops of a finished block, given its results, and returns new ones."""

    def holders(layout: Layout) -> Sequence[Share | None]:
        return [None] if layout == WHOLE else outer.shards

    def take(emitter: BlockEmitter, value: Value, need: Layout, held: Layout) -> list[tf.Tensor]:
        return [emitter.piece(value, need, s) if s else emitter.whole(value) for s in holders(held)]

    def put(emitter: BlockEmitter, value: Value, held: Layout, tensors: list[tf.Tensor]) -> None:
        for shard, tensor in zip(holders(held), tensors, strict=True):
            emitter.bind(value, held, tensor, shard)

    def run(plan: Plan, held: Sequence[Layout], *state: list[tf.Tensor]) -> list[list[tf.Tensor]]:
        def feed(emitter: BlockEmitter) -> None:
            for value, tensors in zip(plan.program.inputs, state, strict=True):
                put(emitter, value, plan.layout(value), tensors)

        emitter = inner(plan, feed)
        ends = zip(plan.program.outputs, plan.results, held, strict=False)
        results = [take(emitter, *end) for end in ends]
        return tf.nest.pack_sequence_as(results, compiled(tf.nest.flatten(results)))

    if node.type in LOOPS:
        condition, body = split.blocks
        places, layouts = node.carried, body.results
        pairs = list(zip(places, layouts, strict=True))
        results = tf.while_loop(
            lambda *state: run(condition, [WHOLE], *state)[0][0],
            functools.partial(run, body, layouts),
            [take(outer, node.inputs[at], layout, layout) for at, layout in pairs],
            [[piece_shape(node.outputs[at], held, s) for s in holders(held)] for at, held in pairs],
            parallel_iterations=1,  # With more, two workers could exchange data out of order.
        )
    else:
        branches = [functools.partial(run, plan, split.outputs) for plan in split.blocks]
        choice = outer.whole(node.inputs[0])
        results = node.with_branch_outputs(branch_like(node.op, choice, branches))
        places = list(range(len(results)))
    for at, tensors in zip(places, results, strict=True):
        put(outer, node.outputs[at], split.outputs[at], tensors)
