"""Adds the ops of a plan to the graph that is being traced, for shards that need not meet."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.compat.products import avoiding_faulty_kernel
from multi_gpu.partition.emit.exchange import barrier, ordered_sum, rows_of
from multi_gpu.partition.emit.measures import Measures
from multi_gpu.partition.ir.layout import (
    COPIES,
    PRIVATE,
    WHOLE,
    Layout,
    Need,
    Partial,
    Plan,
    Rows,
    Sizes,
    Split,
)
from multi_gpu.partition.ir.shares import Share, Units
from multi_gpu.partition.ir.sizes import Size
from multi_gpu.partition.ir.values import CALLS, LOOPS, Node, Value, static_part
from multi_gpu.sharding import Shard

SHARD_SCOPE = "shard_"
EXCHANGE_SCOPE = "exchange"
_ADDITIONS = ("Add", "AddV2", "AddN")


@contextmanager
def scope(name: str, device: str) -> Iterator[None]:
    graph = tf.compat.v1.get_default_graph()
    with graph.name_scope(f"{name}/" if name else None), graph.device(device):
        yield


class BlockEmitter:
    """Emits a plan for shards that need nothing from each other, as in the body of a loop."""

    def __init__(
        self, plan: Plan, shards: Sequence[Shard], outer: BlockEmitter | None = None
    ) -> None:
        self.plan = plan
        self._outer = outer
        self._whole: dict[Value, tf.Tensor] = {}
        self._pieces: dict[tuple[Value, Need, int], tf.Tensor] = {}
        units = Units((shards[0].batch if shards else 1,), len(shards))
        self._take_on(
            [s if isinstance(s, Share) else Share(**vars(s), units=units) for s in shards]
        )

    def _take_on(self, shards: list[Share]) -> None:
        """Have the shards, and the whole ops, measure open sizes on this emitter's tensors."""
        self._measures = {
            index: Measures(functools.partial(self._holder, index))
            for index in (None, *(shard.index for shard in shards))
        }
        self.shards = [replace(s, measure=functools.partial(self._measure, s)) for s in shards]

    def _measure(self, shard: Share | None, sizes: Sequence[Size]) -> tf.Tensor:
        with scope(f"{SHARD_SCOPE}{shard.index}", shard.device) if shard else nullcontext():
            return self._measures[shard.index if shard else None].vector(sizes)

    def _holder(self, index: int | None, value: Value, axis: int | None) -> tf.Tensor:
        others = [Rows(other) for other in range(value.rank) if other != axis]
        layouts = (
            [WHOLE, COPIES, self.plan.layout(value), *others] if axis is not None else [COPIES]
        )
        shard = self.shards[0].index if index is None else index
        keys = [(value, layout, shard) for layout in layouts if layout != Rows(axis or 0)]
        pieces = [self._pieces[key] for key in keys if key in self._pieces]
        if value in self._whole and not (pieces and index is not None):
            return self._whole[value]
        if pieces or self._outer is None:
            return pieces[0]
        return self._outer._holder(shard if len(self.shards) == 1 else index, value, axis)

    def fork(self) -> Any:
        """An emitter that goes on from here without leaving its tensors in this one."""
        fork = copy.copy(self)
        fork._whole, fork._pieces = dict(self._whole), dict(self._pieces)
        fork._take_on(self.shards)
        return fork

    def keep_only(self, needs: Iterable[tuple[Value, Need]]) -> list[tf.Tensor]:
        """Forget the tensors that these needs can do without, and return the others.

        A need of None is that of a whole op. Constants are forgotten, as they are cheap to make.
        """
        held = {(value, need) for value, need, _ in self._pieces}
        held.update((value, None) for value in self._whole)
        wanted = {pair for pair in needs if not (is_constant(pair[0]) or pair[0].is_literal)}
        missing = {value for value, _ in wanted - held}
        self._whole = {v: t for v, t in self._whole.items() if v in missing or (v, None) in wanted}
        self._pieces = {
            key: tensor
            for key, tensor in self._pieces.items()
            if key[:2] in wanted or (key[0] in missing and not isinstance(key[1], Sizes))
        }
        return [*self._whole.values(), *self._pieces.values()]

    def give(self, value: Value, layout: Need, tensor: tf.Tensor, shard: Share | None) -> None:
        """Record the tensor that holds a value, and pass the known shape on to it."""
        has_shape = not value.is_opaque and (value.is_static or layout != PRIVATE)
        if has_shape and not tensor.shape.is_subtype_of(shape := piece_shape(value, layout, shard)):
            tensor.set_shape(shape)
        if layout == WHOLE or shard is None:
            self._whole[value] = tensor
        else:
            self._pieces[value, layout, shard.index] = tensor

    def run(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            for split in self.plan.runs[node]:
                if split is None:
                    if node.type != "Const":
                        self._run_whole(node)
                    continue
                self._run_shards(node, split)

    def _run_shards(self, node: Node, split: Split) -> None:
        for shard in self.shards:
            self._run_split(node, split, shard)

    def _run_whole(self, node: Node) -> None:
        inputs = [self.whole(value) for value in node.inputs]
        outputs = node.with_views(self._whole_op(node, inputs))
        for value, tensor in zip(node.outputs, outputs, strict=True):
            self.give(value, WHOLE, tensor, None)

    def _whole_op(self, node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        return copy_node(node, inputs, node.name)

    def _run_split(self, node: Node, split: Split, shard: Share) -> None:
        inputs = [self.piece(value, need, shard) for value, need in split.needs(node)]
        name = f"{SHARD_SCOPE}{shard.index}"
        if split.blocks or split.emit:
            with scope(f"{name}/{node.name}", shard.device):
                outputs = self._own_op(node, split, inputs, shard)
        else:
            with scope(name, shard.device):
                outputs = copy_node(node, inputs, node.name, shard.adds_in_order)
        for value, layout, tensor in zip(node.outputs, split.outputs, outputs, strict=True):
            if tensor is not None:
                self.give(value, layout, tensor, shard)

    def _own_op(
        self, node: Node, split: Split, inputs: list[tf.Tensor], shard: Share
    ) -> list[tf.Tensor]:
        """A shard's part of a node that is more than a copy of its op."""
        if split.emit:
            return split.emit(node, inputs, shard)
        with graphs.stateless_blocks():
            return _emit_blocks(self, split, node, inputs, shard)

    def whole(self, value: Value) -> tf.Tensor:
        if value not in self._whole:
            self._whole[value] = self._make_whole(value)
        return self._whole[value]

    def _make_whole(self, value: Value) -> tf.Tensor:
        if is_constant(value):
            return constant(value)
        if value.is_literal:
            return self._from_sizes(value, None)
        return self._pieces[value, COPIES, self.shards[0].index]

    def _from_sizes(self, value: Value, shard: Share | None) -> tf.Tensor:
        assert value.sizes is not None
        vector = self._measure(shard, list(value.sizes.flat))
        return tf.cast(vector if value.rank == 1 else tf.reshape(vector, value.shape), value.dtype)

    def piece(self, value: Value, need: Need, shard: Share) -> tf.Tensor:
        key = (value, need, shard.index)
        if need is None:
            return None
        if need == WHOLE and (value, COPIES, shard.index) in self._pieces:
            return self._pieces[value, COPIES, shard.index]
        if key not in self._pieces:
            self._pieces[key] = self._make_piece(value, need, shard)
        return self._pieces[key]

    def _make_piece(self, value: Value, need: Need, shard: Share) -> tf.Tensor:
        if isinstance(need, Sizes):
            # A Reshape's split lends its output as the operand; any index type will do there.
            dtype = value.dtype if value.dtype == tf.int64 else tf.int32
            with scope(f"{SHARD_SCOPE}{shard.index}", shard.device):
                return tf.cast(shard.measure(need.of(shard)), dtype)
        if isinstance(need, Rows):
            return self._slice(value, need.axis, shard)
        if isinstance(need, Partial) and shard.index > 0:
            # A whole value enters a sum over shards once.
            with scope(f"{SHARD_SCOPE}{shard.index}", shard.device):
                return tf.zeros(shard.measure(value.dims), value.dtype)
        if value.is_literal and value.sizes is not None:
            with scope(f"{SHARD_SCOPE}{shard.index}", shard.device):
                return self._from_sizes(value, shard)
        return self._copy(value, shard)

    def _slice(self, value: Value, axis: int, shard: Share) -> tf.Tensor:
        return rows_of(value, self.whole(value), axis, shard, shard.measure)

    def _copy(self, value: Value, shard: Share) -> tf.Tensor:
        return self.whole(value)


def piece_shape(value: Value, layout: Need, shard: Share | None) -> tf.TensorShape:
    if shard is None or value.is_opaque or not isinstance(layout, Rows):
        return value.shape
    return static_part(Sizes(value.dims, layout.axis).of(shard))


def under_xla(emit: Callable[[], list[tf.Tensor]]) -> list[tf.Tensor]:
    """Ops that are sure to run under XLA, whose kernels draw other numbers than TensorFlow's."""
    return list(tf.function(emit, jit_compile=True, autograph=False)())


def is_constant(value: Value) -> bool:
    return value.node.type == "Const" if value.node else value.folded is not None


def constant(value: Value) -> tf.Tensor:
    if value.node is None:
        return tf.constant(value.folded, value.dtype)
    return graphs.copy_op(value.node.op, [], "constant")[0]


def copy_node(
    node: Node, inputs: list[tf.Tensor], name: str, adds_in_order: bool = True
) -> list[tf.Tensor]:
    if node.type in _ADDITIONS and node.outputs[0].dtype.is_floating:
        if not adds_in_order:
            with tf.name_scope(name):
                return [functools.reduce(tf.add, inputs)]  # AddN would not broadcast
        # Keep Grappler from merging chains of additions into an AddN, whose order is not fixed.
        inputs = [barrier(term) if term.op.type in _ADDITIONS else term for term in inputs]
        if node.type == "AddN":
            with tf.name_scope(name):
                return [ordered_sum(inputs)]
    if node.type == "BiasAddGrad" and "CPU" in inputs[0].device:
        # oneDNN would fuse it into the kernel's gradient, which then takes much longer than both.
        # On a GPU, a barrier would cost a change of the tensor's layout.
        inputs = [barrier(inputs[0])]
    return avoiding_faulty_kernel(node.op, inputs, lambda own: graphs.copy_op(node.op, own, name))


def _emit_blocks(
    outer: BlockEmitter, split: Split, node: Node, inputs: list[tf.Tensor], shard: Share
) -> list[tf.Tensor]:
    """One shard's own copy of a loop, branch or compiled call."""
    own = len(node.carried) if node.type in LOOPS else int(node.type not in CALLS)
    pairs = (pair for block in split.blocks for pair in block.captures)
    captured = dict(zip(pairs, inputs[own:], strict=True))

    def run_block(plan: Plan, *parameters: tf.Tensor) -> list[tf.Tensor]:
        emitter = BlockEmitter(plan, [shard], outer)
        for value, need in plan.captures:
            emitter.give(value, need, captured[value, need], shard)
        for value, tensor in zip(plan.program.inputs, parameters, strict=True):
            emitter.give(value, plan.layout(value), tensor, shard)
        emitter.run(plan.program.nodes)
        results: list[tuple[Value, Layout]] = list(
            zip(plan.program.outputs, plan.results, strict=True)
        )
        return [emitter.piece(value, layout, *emitter.shards) for value, layout in results]

    runs = [functools.partial(run_block, plan) for plan in split.blocks]
    if node.type in CALLS:
        return _at_carried(node, under_xla(*runs))
    first, second = runs
    if node.type not in LOOPS:
        return node.with_views(tf.nest.flatten(tf.cond(tf.cast(inputs[0], tf.bool), first, second)))
    shapes = [piece_shape(node.outputs[at], split.outputs[at], shard) for at in node.carried]
    finals = tf.while_loop(
        lambda *state: first(*state)[0],
        second,
        inputs[:own],
        shape_invariants=shapes,
        parallel_iterations=node.attr("parallel_iterations"),
    )
    return _at_carried(node, finals)


def _at_carried(node: Node, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    by_index = dict(zip(node.carried, tensors, strict=True))
    return [by_index.get(index) for index in range(len(node.outputs))]
