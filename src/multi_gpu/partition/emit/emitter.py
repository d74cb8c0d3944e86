"""Adds the ops of a plan to the graph that is being traced."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.partition.emit.exchange import Exchange, barrier, ordered_sum
from multi_gpu.partition.emit.streams import Streams, has_stream
from multi_gpu.partition.ir.layout import (
    COPIES,
    WHOLE,
    Layout,
    Need,
    Partial,
    Plan,
    Rows,
    Sizes,
    Split,
)
from multi_gpu.partition.ir.values import LOOPS, Node, Value
from multi_gpu.sharding import Shard

SHARD_SCOPE = "shard_"
EXCHANGE_SCOPE = "exchange"
_ADDITIONS = ("Add", "AddV2", "AddN")


@contextmanager
def _scope(name: str, device: str) -> Iterator[None]:
    graph = tf.compat.v1.get_default_graph()
    with graph.name_scope(f"{name}/" if name else None), graph.device(device):
        yield


class BlockEmitter:
    """Emits a plan for shards that need nothing from each other, as in the body of a loop."""

    def __init__(self, plan: Plan, shards: list[Shard]) -> None:
        self.plan = plan
        self.shards = shards
        self._whole: dict[Value, tf.Tensor] = {}
        self._pieces: dict[tuple[Value, Need, int], tf.Tensor] = {}

    def fork(self) -> Any:
        """An emitter that goes on from here without leaving its tensors in this one."""
        fork = copy.copy(self)
        fork._whole, fork._pieces = dict(self._whole), dict(self._pieces)
        return fork

    def keep_only(self, needs: Iterable[tuple[Value, Need]]) -> list[tf.Tensor]:
        """Forget the tensors that these needs can do without, and return the others.

        A need of None is that of a whole op. Constants are forgotten, as they are cheap to make.
        """
        held = {(value, need) for value, need, _ in self._pieces}
        held.update((value, None) for value in self._whole)
        wanted = {pair for pair in needs if not _is_constant(pair[0])}
        missing = {value for value, _ in wanted - held}
        self._whole = {v: t for v, t in self._whole.items() if v in missing or (v, None) in wanted}
        self._pieces = {
            key: tensor
            for key, tensor in self._pieces.items()
            if key[:2] in wanted or (key[0] in missing and not isinstance(key[1], Sizes))
        }
        return [*self._whole.values(), *self._pieces.values()]

    def give(self, value: Value, layout: Need, tensor: tf.Tensor, shard: Shard | None) -> None:
        """Record the tensor that holds a value, and pass the known shape on to it."""
        if not value.is_opaque and value.is_static:
            divided = isinstance(layout, Rows) and shard is not None
            tensor.set_shape(Sizes(value.dims, layout.axis).of(shard) if divided else value.shape)  # type: ignore[union-attr, arg-type]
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
                for shard in self.shards:
                    self._run_split(node, split, shard)

    def _run_whole(self, node: Node) -> None:
        inputs = [self.whole(value) for value in node.inputs]
        outputs = node.with_views(self._whole_op(node, inputs))
        for value, tensor in zip(node.outputs, outputs, strict=True):
            self.give(value, WHOLE, tensor, None)

    def _whole_op(self, node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        return _copy_node(node, inputs, node.name)

    def _run_split(self, node: Node, split: Split, shard: Shard) -> None:
        inputs = [self.piece(value, need, shard) for value, need in split.needs(node)]
        scope = f"{SHARD_SCOPE}{shard.index}"
        if split.blocks or split.emit:
            with _scope(f"{scope}/{node.name}", shard.device):
                emit = split.emit or functools.partial(_emit_blocks, split)
                outputs = emit(node, inputs, shard)
        else:
            with _scope(scope, shard.device):
                outputs = _copy_node(node, inputs, node.name)
        for value, layout, tensor in zip(node.outputs, split.outputs, outputs, strict=True):
            if tensor is not None:
                self.give(value, layout, tensor, shard)

    def whole(self, value: Value) -> tf.Tensor:
        if value not in self._whole:
            self._whole[value] = self._make_whole(value)
        return self._whole[value]

    def _make_whole(self, value: Value) -> tf.Tensor:
        if _is_constant(value):
            return _constant(value)
        return self._pieces[value, COPIES, self.shards[0].index]

    def piece(self, value: Value, need: Need, shard: Shard) -> tf.Tensor:
        key = (value, need, shard.index)
        if need is None:
            return None
        if need == WHOLE and (value, COPIES, shard.index) in self._pieces:
            return self._pieces[value, COPIES, shard.index]
        if key not in self._pieces:
            self._pieces[key] = self._make_piece(value, need, shard)
        return self._pieces[key]

    def _make_piece(self, value: Value, need: Need, shard: Shard) -> tf.Tensor:
        if isinstance(need, Sizes):
            # A Reshape's split lends its output as the operand; any index type will do there.
            dtype = value.dtype if value.dtype == tf.int64 else tf.int32
            with _scope(f"{SHARD_SCOPE}{shard.index}", shard.device):
                return tf.constant(need.of(shard), dtype)
        if isinstance(need, Rows):
            return self._slice(value, need.axis, shard)
        if isinstance(need, Partial) and shard.index > 0:
            # A whole value enters a sum over shards once.
            with _scope(f"{SHARD_SCOPE}{shard.index}", shard.device):
                return tf.zeros(value.dims, value.dtype)
        return self._copy(value, shard)

    def _slice(self, value: Value, axis: int, shard: Shard) -> tf.Tensor:
        begin = [shard.offset_in(size) * (index == axis) for index, size in enumerate(value.dims)]
        return tf.slice(self.whole(value), begin, Sizes(value.dims, axis).of(shard))

    def _copy(self, value: Value, shard: Shard) -> tf.Tensor:
        return self.whole(value)


class Emitter(BlockEmitter):
    """Emits a whole step: the shards on their devices, and the exchanges between them."""

    def __init__(self, plan: Plan, exchange: Exchange, streams: Streams, xla: bool) -> None:
        super().__init__(plan, exchange.local)
        self._sharding = exchange.sharding
        self._exchange = exchange
        self._streams = streams
        self._xla = xla
        self._checks: list[tf.Operation] = []

    def feed(self, value: Value, tensor: tf.Tensor, device: str) -> None:
        """Bind an input of the program to a tensor that arrives on `device`."""
        self.give(value, WHOLE, tensor, None)
        layout = self.plan.layout(value)
        if isinstance(layout, Rows):
            for shard in self.shards:
                self.give(value, layout, self._slice(value, layout.axis, shard, device), shard)

    def _whole_op(self, node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        sharding = self._sharding
        on_host = sharding.variables_on_host and node in self.plan.tail
        home = sharding.host if on_host else self._exchange.home
        graph = tf.compat.v1.get_default_graph()
        # No state changes until the assertions before it have held.
        checks = self._checks_here() if node.has_effects else []
        with _scope("", home), tf.device(node.op.device or home), tf.control_dependencies(checks):
            if self._xla and node.draws:
                # Only XLA's own kernels give the stream that plain Keras gets under XLA.
                emit = functools.partial(_copy_node, node, inputs, node.name)
                outputs = tf.function(emit, jit_compile=True, autograph=False)()
            elif has_stream(node.op):
                outputs = self._streams.copy(node.op, inputs, node.name)
            else:
                outputs = _copy_node(node, inputs, node.name)
            if node.is_checked:
                outputs = [
                    tensor if value.is_opaque else tf.ensure_shape(tensor, value.shape, "stated")
                    for tensor, value in zip(outputs, node.outputs, strict=False)
                ]
        if any(inner.type == "Assert" for inner in node.walk()):
            self._checks = graph.get_operations()[-1:]
        if sharding.cluster is not None and _depends_on_the_process(node):
            with _scope(EXCHANGE_SCOPE, sharding.host):
                return [
                    sharding.cluster.all_gather(tf.ensure_shape(tensor, value.shape))[0]
                    if value.nbytes
                    else tensor
                    for value, tensor in zip(node.outputs, outputs, strict=False)
                ]
        return outputs

    def _checks_here(self) -> list[tf.Operation]:
        return [op for op in self._checks if op.graph is tf.compat.v1.get_default_graph()]

    def _make_whole(self, value: Value) -> tf.Tensor:
        layout = self.plan.layout(value)
        with _scope(EXCHANGE_SCOPE, self._exchange.home):
            if not isinstance(layout, Rows | Partial):
                return super()._make_whole(value)
            pieces = [self._pieces[value, layout, shard.index] for shard in self.shards]
            if isinstance(layout, Rows):
                return self._exchange.join(value, layout.axis, pieces)
            return self._exchange.combine(value, layout, pieces, self._checks_here())

    def _slice(self, value: Value, axis: int, shard: Shard, device: str = "") -> tf.Tensor:
        self.whole(value)
        with _scope(EXCHANGE_SCOPE, device or self._exchange.home):
            piece = super()._slice(value, axis, shard)
        with _scope(EXCHANGE_SCOPE, shard.device):
            return barrier(piece)

    def _copy(self, value: Value, shard: Shard) -> tf.Tensor:
        if _is_constant(value) and value.nbytes < 1024:
            with _scope(f"{SHARD_SCOPE}{shard.index}", shard.device):
                return _constant(value)
        whole = self.whole(value)
        with _scope(EXCHANGE_SCOPE, self._exchange.home):
            copies = self._exchange.copies(value, whole)
        self._pieces.update({(value, WHOLE, s.index): copies[s.device] for s in self.shards})
        return copies[shard.device]


def _is_constant(value: Value) -> bool:
    return value.node.type == "Const" if value.node else value.folded is not None


def _constant(value: Value) -> tf.Tensor:
    if value.node is None:
        return tf.constant(value.folded, value.dtype)
    return graphs.copy_op(value.node.op, [], "constant")[0]


def _depends_on_the_process(node: Node) -> bool:
    """Raw `tf.random` and Python functions, for which all workers take the chief's result."""
    return any(
        inner.is_stateful and inner.outputs and not any(v.is_opaque for v in inner.inputs)
        for inner in node.walk()
    )


def _copy_node(node: Node, inputs: list[tf.Tensor], name: str) -> list[tf.Tensor]:
    if node.type in _ADDITIONS and node.outputs[0].dtype.is_floating:
        # Keep Grappler from merging chains of additions into an AddN, whose order is not fixed.
        inputs = [barrier(term) if term.op.type in _ADDITIONS else term for term in inputs]
        if node.type == "AddN":
            with tf.name_scope(name):
                return [ordered_sum(inputs)]
    if node.type == "BiasAddGrad" and "CPU" in inputs[0].device:
        # oneDNN would fuse it into the kernel's gradient, which then takes much longer than both.
        # On a GPU, a barrier would cost a change of the tensor's layout.
        inputs = [barrier(inputs[0])]
    return graphs.copy_op(node.op, inputs, name)


def _emit_blocks(
    split: Split, node: Node, inputs: list[tf.Tensor], shard: Shard
) -> list[tf.Tensor]:
    """One shard's own copy of a loop or branch."""
    own = len(node.carried) if node.type in LOOPS else 1
    captured = dict(zip(split.needs(node)[own:], inputs[own:], strict=True))

    def run_block(plan: Plan, *parameters: tf.Tensor) -> list[tf.Tensor]:
        emitter = BlockEmitter(plan, [shard])
        for value, need in plan.captures:
            emitter.give(value, need, captured[value, need], shard)
        for value, tensor in zip(plan.program.inputs, parameters, strict=True):
            emitter.give(value, plan.layout(value), tensor, shard)
        emitter.run(plan.program.nodes)
        results: list[tuple[Value, Layout]] = list(
            zip(plan.program.outputs, plan.results, strict=True)
        )
        return [emitter.piece(value, layout, shard) for value, layout in results]

    first, second = (functools.partial(run_block, plan) for plan in split.blocks)
    if node.type not in LOOPS:
        return node.with_views(tf.nest.flatten(tf.cond(tf.cast(inputs[0], tf.bool), first, second)))
    shapes = [
        start.shape if node.outputs[index].is_static else node.outputs[index].shape
        for index, start in zip(node.carried, inputs, strict=False)
    ]
    finals = tf.while_loop(
        lambda *state: first(*state)[0],
        second,
        inputs[:own],
        shape_invariants=shapes,
        parallel_iterations=node.attr("parallel_iterations"),
    )
    by_index = dict(zip(node.carried, finals, strict=True))
    return [by_index.get(index) for index in range(len(node.outputs))]
