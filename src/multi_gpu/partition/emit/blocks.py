"""The base of all emitters, which copies a plan's ops for shards that exchange no data."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.compat.op_types import LOOPS, branch_like
from multi_gpu.compat.products import avoiding_faulty_kernel
from multi_gpu.partition.emit.exchange import barrier, ordered_sum, rows_of
from multi_gpu.partition.emit.measures import Measures
from multi_gpu.partition.ir.layout import (
    COPIES,
    PRIVATE,
    WHOLE,
    Need,
    Partial,
    Plan,
    Rows,
    Sizes,
    Split,
)
from multi_gpu.partition.ir.shares import Share
from multi_gpu.partition.ir.sizes import Size
from multi_gpu.partition.ir.values import CALLS, Node, Value, static_part

SHARD_SCOPE = "shard_"
EXCHANGE_SCOPE = "exchange"
_ADDITIONS = ("Add", "AddV2", "AddN")


@contextmanager
def scope(name: str, device: str) -> Iterator[None]:
    graph = tf.compat.v1.get_default_graph()
    with graph.name_scope(f"{name}/" if name else None), graph.device(device):
        yield


def on_shard(shard: Share) -> AbstractContextManager[None]:
    return scope(f"{SHARD_SCOPE}{shard.index}", shard.device)


class BlockEmitter:
    """Emits a plan whose shards need nothing from each other, as in a shard's copy of a loop.

    It remembers the tensors that hold each value: one if the value is whole, and otherwise one
    *piece* for each shard. `whole` and `piece` return them, and make those that are missing.
    """

    def __init__(
        self, plan: Plan, shards: Sequence[Share], outer: BlockEmitter | None = None
    ) -> None:
        self.plan = plan
        self._outer = outer
        self._whole: dict[Value, tf.Tensor] = {}
        self._pieces: dict[tuple[Value, Need, int], tf.Tensor] = {}
        self._set_shards(shards)

    def _set_shards(self, shards: Sequence[Share]) -> None:
        """Sets `self.shards` to copies that measure open sizes on this emitter's tensors."""
        self._measures = {
            index: Measures(functools.partial(self._tensor_to_measure, index))
            for index in (None, *(shard.index for shard in shards))
        }
        self.shards = [replace(s, measure=functools.partial(self._measure, s)) for s in shards]

    def _measure(self, shard: Share | None, sizes: Sequence[Size]) -> tf.Tensor:
        with on_shard(shard) if shard else nullcontext():
            return self._measures[shard.index if shard else None].vector(sizes)

    def _tensor_to_measure(self, index: int | None, value: Value, axis: int | None) -> tf.Tensor:
        """A tensor that has all of the value's `axis`, or with None, the whole value.

        `index` is the shard that asks, or None for the whole ops.
        """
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
        return self._outer._tensor_to_measure(
            shard if len(self.shards) == 1 else index, value, axis
        )

    def fork(self) -> Any:
        """A copy that can go on emitting without adding tensors to this emitter."""
        fork = copy.copy(self)
        fork._whole, fork._pieces = dict(self._whole), dict(self._pieces)
        fork._set_shards(self.shards)
        return fork

    def keep_only(self, needs: Iterable[tuple[Value, Need]]) -> list[tf.Tensor]:
        """Forgets the tensors that these needs do not require, and returns the others.

        A need of None means that a whole op takes the value. Constants are cheap to make again, and
        so are always forgotten.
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

    def bind(self, value: Value, layout: Need, tensor: tf.Tensor, shard: Share | None) -> None:
        """Records the tensor that holds a value, and gives it the value's known shape."""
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
                if split is not None:
                    self._run_shards(node, split)
                elif node.type != "Const":
                    self._run_whole(node)

    def _run_shards(self, node: Node, split: Split) -> None:
        for shard in self.shards:
            self._run_split(node, split, shard)

    def _run_whole(self, node: Node) -> None:
        inputs = [self.whole(value) for value in node.inputs]
        outputs = node.with_branch_outputs(self._whole_op(node, inputs))
        for value, tensor in zip(node.outputs, outputs, strict=True):
            self.bind(value, WHOLE, tensor, None)

    def _whole_op(self, node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        return copy_node(node, inputs, node.name)

    def _run_split(self, node: Node, split: Split, shard: Share) -> None:
        inputs = [self.piece(value, need, shard) for value, need in split.needs(node)]
        if split.blocks or split.emit:
            with scope(f"{SHARD_SCOPE}{shard.index}/{node.name}", shard.device):
                outputs = self._custom_op(node, split, inputs, shard)
        else:
            with on_shard(shard):
                outputs = copy_node(node, inputs, node.name, shard.adds_in_order)
        for value, layout, tensor in zip(node.outputs, split.outputs, outputs, strict=True):
            if tensor is not None:
                self.bind(value, layout, tensor, shard)

    def _custom_op(
        self, node: Node, split: Split, inputs: list[tf.Tensor], shard: Share
    ) -> list[tf.Tensor]:
        """Emits one shard's part of a node for which a plain copy of the op will not do."""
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
        if isinstance(need, Rows):
            return self._slice(value, need.axis, shard)
        with on_shard(shard):
            if isinstance(need, Sizes):
                # A Reshape's split names its own output here, so `value` may not be an integer.
                dtype = value.dtype if value.dtype == tf.int64 else tf.int32
                return tf.cast(shard.measure(need.of(shard)), dtype)
            if isinstance(need, Partial) and shard.index > 0:
                # A whole value must enter a sum only once, so all shards but the first take zeros.
                return tf.zeros(shard.measure(value.dims), value.dtype)
            if value.is_literal and value.sizes is not None:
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
    """Emits ops in a compiled function, since XLA draws other random numbers than TensorFlow."""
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
                return [functools.reduce(tf.add, inputs)]  # Unlike AddN, these can broadcast.
        # Keep Grappler from merging chains of additions into an AddN, whose order is not fixed.
        inputs = [barrier(term) if term.op.type in _ADDITIONS else term for term in inputs]
        if node.type == "AddN":
            with tf.name_scope(name):
                return [ordered_sum(inputs)]
    if node.type == "BiasAddGrad" and "CPU" in inputs[0].device:
        # oneDNN would fuse this op into the filter's gradient, which then takes much longer than
        # the two apart. On a GPU, the barrier would cost a transpose.
        inputs = [barrier(inputs[0])]
    return avoiding_faulty_kernel(node.op, inputs, lambda own: graphs.copy_op(node.op, own, name))


def _emit_blocks(
    outer: BlockEmitter, split: Split, node: Node, inputs: list[tf.Tensor], shard: Share
) -> list[tf.Tensor]:
    """Emits one shard's own copy of a loop, branch or compiled call.

    `inputs` start with the loop's state or the branch's condition. What the blocks capture follows.
    """
    pairs = [pair for block in split.blocks for pair in block.captures]
    own = len(inputs) - len(pairs)
    captured = dict(zip(pairs, inputs[own:], strict=True))

    def run_block(plan: Plan, *parameters: tf.Tensor) -> list[tf.Tensor]:
        emitter = BlockEmitter(plan, [shard], outer)
        for value, need in plan.captures:
            emitter.bind(value, need, captured[value, need], shard)
        for value, tensor in zip(plan.program.inputs, parameters, strict=True):
            emitter.bind(value, plan.layout(value), tensor, shard)
        emitter.run(plan.program.nodes)
        results = zip(plan.program.outputs, plan.results, strict=True)
        return [emitter.piece(value, layout, *emitter.shards) for value, layout in results]

    runs = [functools.partial(run_block, plan) for plan in split.blocks]
    if node.type in CALLS:
        return node.at_carried(under_xla(*runs))
    if node.type not in LOOPS:
        return node.with_branch_outputs(branch_like(node.op, inputs[0], runs))
    condition, body = runs
    shapes = [piece_shape(node.outputs[at], split.outputs[at], shard) for at in node.carried]
    finals = tf.while_loop(
        lambda *state: condition(*state)[0],
        body,
        inputs[:own],
        shape_invariants=shapes,
        parallel_iterations=node.attr("parallel_iterations"),
    )
    return node.at_carried(finals)
