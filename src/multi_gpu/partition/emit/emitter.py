"""Emits a plan on several devices: the shards, the whole ops, and the exchanges between them."""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from multi_gpu.compat.op_types import BRANCHES, LOOPS
from multi_gpu.partition.emit.blocks import (
    EXCHANGE_SCOPE,
    BlockEmitter,
    constant,
    copy_node,
    is_constant,
    on_shard,
    scope,
    under_xla,
)
from multi_gpu.partition.emit.exchange import Exchange
from multi_gpu.partition.emit.schedule import take_turns
from multi_gpu.partition.emit.spanning import emit_spanning
from multi_gpu.partition.emit.streams import Streams, has_stream
from multi_gpu.partition.emit.xla import compile_with_xla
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
from multi_gpu.partition.ir.shares import Share
from multi_gpu.partition.ir.values import RESERVATION, Node, Value


class Emitter(BlockEmitter):
    """Also moves data between devices, wherever a value is needed in another layout.

    Whole ops run on the *home* device, which is the first unless the variables are elsewhere.
    """

    def __init__(self, plan: Plan, exchange: Exchange, streams: Streams, xla: bool) -> None:
        super().__init__(plan, exchange.local)
        self.rows = exchange.rows
        self._sharding = exchange.sharding
        self._exchange = exchange
        self._streams = streams
        self._xla = xla
        self.compiles = xla  # `placement` turns this off, so that it can count single ops.
        self._checks: list[tf.Operation] = []

    def feed(self, value: Value, tensor: tf.Tensor, device: str) -> None:
        """Bind an input of the program to a tensor that arrives on `device`."""
        self.bind(value, WHOLE, tensor, None)
        layout = self.plan.layout(value)
        if isinstance(layout, Rows):
            self._bind_pieces(value, layout, self._redistributed(value, WHOLE, layout, device))

    def finish(self, results: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Compiles the ops and orders the shards that share a device. Returns the new `results`."""
        results = self._compiled(results)
        take_turns(tf.compat.v1.get_default_graph(), self.shards)
        return results

    def _compiled(self, results: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return compile_with_xla(results, self._sharding) if self.compiles else list(results)

    def _home_of(self, value: Value) -> str:
        return self._exchange.home

    def _device_for(self, node: Node) -> str:
        on_host = self._sharding.variables_on_host and node in self.plan.after_shards
        return self._sharding.host if on_host else self._exchange.home

    def _whole_op(self, node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        sharding, home = self._sharding, self._device_for(node)
        graph = tf.compat.v1.get_default_graph()
        # An op with effects waits for the assertions before it, so that a failed step changes
        # nothing.
        checks = self._checks_here() if node.has_effects else []
        with scope("", home), tf.device(node.op.device or home), tf.control_dependencies(checks):
            outputs = self._copy_whole(node, inputs)
            if node.is_checked:
                outputs = [
                    tensor if value.is_opaque else tf.ensure_shape(tensor, value.shape, "stated")
                    for tensor, value in zip(outputs, node.outputs, strict=False)
                ]
        if any(inner.type == "Assert" for inner in node.walk()):
            self._checks = graph.get_operations()[-1:]
        if sharding.cluster is not None and _depends_on_the_process(node):
            with scope(EXCHANGE_SCOPE, sharding.host):
                return [
                    sharding.cluster.from_chief(tf.ensure_shape(tensor, value.shape))
                    if not value.is_opaque
                    else tensor
                    for value, tensor in zip(node.outputs, outputs, strict=False)
                ]
        return outputs

    def _copy_whole(self, node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        if node.type == RESERVATION:
            return self._streams.reserve(node.op, inputs[0], node.name)
        if self._xla and node.draws:
            return under_xla(lambda: copy_node(node, _with_constants(node, inputs), node.name))
        if has_stream(node.op):
            return self._streams.copy(node.op, inputs, node.name)
        return copy_node(node, inputs, node.name)

    def _custom_op(
        self, node: Node, split: Split, inputs: list[tf.Tensor], shard: Share
    ) -> list[tf.Tensor]:
        emit = functools.partial(super()._custom_op, node, split, inputs, shard)
        return under_xla(emit) if self._xla and node.draws and not node.blocks else emit()

    def _run_shards(self, node: Node, split: Split) -> None:
        if not split.spans:
            return super()._run_shards(node, split)
        graph = tf.compat.v1.get_default_graph()

        def inner(plan: Plan, feed: Callable[[BlockEmitter], None]) -> BlockEmitter:
            feed(emitter := _SpanningEmitter(plan, self, graph))
            emitter.run(plan.program.nodes)
            return emitter

        checks = self._checks_here() if node.has_effects else []
        with (
            scope(f"{EXCHANGE_SCOPE}/{node.name}", self._exchange.home),
            tf.control_dependencies(checks),
        ):
            emit_spanning(self, node, split, inner, self._compiled)
        if any(inner.type == "Assert" for inner in node.walk()):
            blocks = [op for op in graph.get_operations() if op.type in (*LOOPS, *BRANCHES)]
            self._checks = blocks[-1:]
        return None

    def _checks_here(self) -> list[tf.Operation]:
        """The latest assertions, unless they lie outside the block that is being emitted."""
        return [op for op in self._checks if op.graph is tf.compat.v1.get_default_graph()]

    def _tensors_in(self, value: Value, layout: Layout) -> list[tf.Tensor]:
        if layout == WHOLE:
            return [self.whole(value)]
        return [self._pieces[value, layout, shard.index] for shard in self.shards]

    def _redistributed(
        self, value: Value, source: Layout, target: Layout, home: str = ""
    ) -> list[tf.Tensor]:
        tensors, home = self._tensors_in(value, source), home or self._home_of(value)
        with scope(EXCHANGE_SCOPE, home):
            exchange = self._exchange.at(home, functools.partial(self._measure, None))
            return exchange.redistribute(value, tensors, source, target, self._checks_here())

    def _bind_pieces(self, value: Value, layout: Layout, tensors: list[tf.Tensor]) -> None:
        for shard, tensor in zip(self.shards, tensors, strict=True):
            self._pieces[value, layout, shard.index] = tensor

    def _make_whole(self, value: Value) -> tf.Tensor:
        layout = self.plan.layout(value)
        if isinstance(layout, Rows | Partial):
            return self._redistributed(value, layout, WHOLE)[0]
        with scope(EXCHANGE_SCOPE, self._exchange.home):
            return super()._make_whole(value)

    def _slice(self, value: Value, axis: int, shard: Share) -> tf.Tensor:
        self._bind_pieces(value, Rows(axis), self._redistributed(value, WHOLE, Rows(axis)))
        return self._pieces[value, Rows(axis), shard.index]

    def _copy(self, value: Value, shard: Share) -> tf.Tensor:
        if is_constant(value) and value.nbytes < 1024:
            with on_shard(shard):
                return constant(value)
        self._bind_pieces(value, WHOLE, self._redistributed(value, WHOLE, COPIES))
        return self._pieces[value, WHOLE, shard.index]


class _SpanningEmitter(Emitter):
    """Emits a block that runs once across all devices.

    What the block takes from outside is moved between devices before the block, and so only once.
    """

    def __init__(self, plan: Plan, outer: Emitter, graph: tf.Graph) -> None:
        super().__init__(plan, outer._exchange.without_all_reduce(), outer._streams, outer._xla)
        self.compiles = outer.compiles
        self._outer: Emitter = outer
        self._outer_graph = graph
        self._captured = {value for value, _ in plan.captures if not is_constant(value)}

    def _make_whole(self, value: Value) -> tf.Tensor:
        if value not in self._captured:
            return super()._make_whole(value)
        with self._outer_graph.as_default():
            return self._outer.whole(value)

    def _make_piece(self, value: Value, need: Need, shard: Share) -> tf.Tensor:
        if value not in self._captured or isinstance(need, Sizes):
            return super()._make_piece(value, need, shard)
        with self._outer_graph.as_default():
            return self._outer.piece(value, need, self._outer.shards[self.shards.index(shard)])


def _with_constants(node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """Makes constant inputs anew inside a function, which would otherwise lose their values."""
    pairs = zip(node.inputs, inputs, strict=True)
    return [constant(value) if is_constant(value) else tensor for value, tensor in pairs]


def _depends_on_the_process(node: Node) -> bool:
    """Whether workers could get different results, as from raw `tf.random` or a `py_function`."""
    return any(
        inner.is_stateful and inner.outputs and not any(v.is_opaque for v in inner.inputs)
        for inner in node.walk()
    )
