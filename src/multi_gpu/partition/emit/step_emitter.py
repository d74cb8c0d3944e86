"""Emits a step. It runs as one function, so its values can take the routes in `plan.routes`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import cast

import tensorflow as tf

from multi_gpu.compat.op_types import BRANCHES
from multi_gpu.devices import local_name
from multi_gpu.partition.emit.blocks import EXCHANGE_SCOPE, copy_node, on_shard, scope
from multi_gpu.partition.emit.emitter import Emitter
from multi_gpu.partition.emit.exchange import (
    WIDE_TYPES,
    Exchange,
    barrier,
    finish_total,
    packed,
    unpacked,
)
from multi_gpu.partition.emit.mirrors import Mirrors
from multi_gpu.partition.emit.moments import merged_moment, own_deviations
from multi_gpu.partition.emit.rebuilding import rebuild_near_variables
from multi_gpu.partition.emit.streams import Streams, has_stream
from multi_gpu.partition.ir.layout import WHOLE, Layout, Partial, Plan, Rows
from multi_gpu.partition.ir.shares import Share
from multi_gpu.partition.ir.values import CALLS, Node, Value
from multi_gpu.partition.plan.homes import homes_near
from multi_gpu.partition.plan.routes import moments_by_mean, plan_routes, with_updates_last


class StepEmitter(Emitter):
    def __init__(
        self,
        plan: Plan,
        exchange: Exchange,
        streams: Streams,
        xla: bool,
        *,
        handles: Mapping[Value, tf.Tensor],
        frozen: set[Value],
        mirrors: Mirrors,
    ) -> None:
        """`handles` maps the program's inputs to variables. Those in `frozen` may be mirrored."""
        super().__init__(plan, exchange, streams, xla)
        self._handles = handles
        self._mirrors = mirrors
        self._routes = plan_routes(plan, frozen, exchange.shares_statistics)
        # Without XLA to fuse them, the extra passes over x would cost what the exchange does.
        self._moments = moments_by_mean(plan, self._routes.statistics) if xla else {}
        merged = {moment for moments in self._moments.values() for moment in moments}
        self._statistics = {value: None for value in self._routes.statistics if value not in merged}
        self._late = dict.fromkeys(filter(self._joins_a_bucket, self._routes.late))
        self._all_reduced: set[Value] = set()
        self._fetched: dict[tuple[Value, Layout, int], tf.Tensor] = {}
        self._homes: dict[Value, str] = {}
        if self._sharding.owners is not None:
            devices = {local_name(device): device for device in self._sharding.devices}
            owners = {value: devices.get(local_name(h.device)) for value, h in handles.items()}
            self._homes = homes_near(plan, {v: owner for v, owner in owners.items() if owner})

    def feed_own_rows(self, value: Value, part: tf.Tensor) -> None:
        """Binds an input to this worker's part of it. Other parts are fetched only if needed."""
        sharding, is_split = self._sharding, self.plan.layout(value) == Rows(0)
        assert sharding.cluster is not None
        with scope(EXCHANGE_SCOPE, sharding.host):
            if is_split and sharding.divides_workers_evenly(value.shape[0]):
                self._bind_pieces(value, Rows(0), self._exchange.deal_own_rows(part))
            else:
                self.feed(value, sharding.cluster.join_rows(part), sharding.host)

    def run(self, nodes: Sequence[Node]) -> None:
        early = [value.node for value in self._routes.early if value.node]
        super().run(early)
        self._send_early_reads()
        done = set(early)
        rest = [node for node in nodes if node not in done]
        super().run(with_updates_last(self.plan.program, rest, self._late))

    def _send_early_reads(self) -> None:
        buckets = defaultdict(list)
        for value in self._routes.early:
            buckets[self._home_of(value), value.dtype].append(value)
        devices = dict.fromkeys(shard.device for shard in self.shards)
        for (home, _), values in buckets.items():
            tensors = list(map(self.whole, values))
            with scope(EXCHANGE_SCOPE, home):
                carried = self._exchange.send_together(tensors, home, devices)
            for index, value in enumerate(values):
                self._bind_pieces(value, WHOLE, [carried[s.device][index] for s in self.shards])

    def _can_be_all_reduced(self, value: Value) -> bool:
        has_one_home = self._sharding.owners is None
        is_wide = value.dtype in WIDE_TYPES
        return self._exchange.shares_statistics and has_one_home and is_wide

    def _joins_a_bucket(self, late_sum: Value) -> bool:
        """Whether a sum can travel with others: it is small, or the bucket can be all-reduced."""
        can_be_fetched = not self._exchange.is_large_sum(late_sum.nbytes)
        is_local = self._sharding.cluster is None
        return is_local and (can_be_fetched or self._can_be_all_reduced(late_sum))

    def _ready(self, pending: dict[Value, None], like: Value) -> list[Value]:
        """The pending sums whose terms are emitted, and that can share a bucket with `like`."""
        return [
            value
            for value in pending
            if (value, self.plan.layout(value), self.shards[0].index) in self._pieces
            and (self._home_of(value), value.dtype) == (self._home_of(like), like.dtype)
        ]

    def _take_ready(self, pending: dict[Value, None], like: Value) -> list[Value]:
        ready = self._ready(pending, like)
        for value in ready:
            del pending[value]
        return ready

    def _all_reduce(self, values: list[Value], is_awaited: bool = False) -> None:
        """Gives every shard these sums, and the moments that belong to the means among them."""
        layouts = [cast(Partial, self.plan.layout(value)) for value in values]
        terms = dict(zip(values, map(self._tensors_in, values, layouts), strict=True))
        samples = {mean: self._samples_of(mean) for mean in values if mean in self._moments}
        buckets = []
        for at, shard in enumerate(self.shards):
            with on_shard(shard):
                own = [pieces[at] for pieces in terms.values()]
                for mean, pieces in samples.items():
                    own.append(own_deviations(pieces[at], terms[mean][at], at, len(pieces)))
                buckets.append(packed(own))
        with scope(EXCHANGE_SCOPE, self._exchange.home):
            totals = self._exchange.all_reduce(buckets, self._checks_here(), is_awaited)
        for shard, total in zip(self.shards, totals, strict=True):
            with on_shard(shard):
                parts = iter(unpacked(total, [tensor.shape for tensor in own]))
                found = {
                    value: finish_total(next(parts), layout, value, shard.measure)
                    for value, layout in zip(values, layouts, strict=True)
                }
                for mean, table in zip(samples, parts, strict=True):
                    for moment, power in self._moments[mean].items():
                        merged = merged_moment(power, table, found[mean], samples[mean])
                        found[moment] = tf.reshape(merged, moment.shape)
            self._pieces.update({(v, WHOLE, shard.index): tensor for v, tensor in found.items()})
        self._all_reduced.update(found)

    def _samples_of(self, mean: Value) -> list[tf.Tensor]:
        samples = cast(Node, mean.node).inputs[0]
        return self._tensors_in(samples, self.plan.layout(samples))

    def _fetch_late_sums(self, wanted: Value) -> None:
        values, home = self._take_ready(self._late, wanted), self._home_of(wanted)
        for shard in self.shards:
            keys = [(value, self.plan.layout(value), shard.index) for value in values]
            with scope(EXCHANGE_SCOPE, home):
                pieces = [self._pieces[key] for key in keys]
                carried = self._exchange.send_together(pieces, shard.device, [home])[home]
            self._fetched.update(zip(keys, carried, strict=True))

    def _tensors_in(self, value: Value, layout: Layout) -> list[tf.Tensor]:
        if layout != WHOLE and value in self._late:
            self._fetch_late_sums(value)
        keys = [(value, layout, shard.index) for shard in self.shards]
        if keys[0] in self._fetched:
            return [self._fetched[key] for key in keys]
        return super()._tensors_in(value, layout)

    def _make_whole(self, value: Value) -> tf.Tensor:
        if value in self._late and self._can_be_all_reduced(value):
            nbytes = sum(each.nbytes for each in self._ready(self._late, value))
            if self._exchange.is_large_sum(nbytes):
                self._all_reduce(self._take_ready(self._late, value))
        if value in self._all_reduced or value in self._statistics:
            home = self._home_of(value)
            near = next((shard for shard in self.shards if shard.device == home), self.shards[0])
            return self.piece(value, WHOLE, near)
        return super()._make_whole(value)

    def _copy(self, value: Value, shard: Share) -> tf.Tensor:
        node, routes = value.node, self._routes
        if value in self._statistics:
            self._all_reduce(self._take_ready(self._statistics, value), is_awaited=True)
            return self._pieces[value, WHOLE, shard.index]
        if node and value in routes.mirrored:
            with scope(EXCHANGE_SCOPE, shard.device):
                read = self._mirrors.read(self._handles[node.inputs[0]], value.dtype, shard.device)
                return barrier(self.whole(value) if read is None else read)
        if node and value in routes.in_place:
            inputs = [self.piece(operand, WHOLE, shard) for operand in node.inputs]
            with on_shard(shard):
                return barrier(copy_node(node, inputs, node.name)[0])
        return super()._copy(value, shard)

    def _home_of(self, value: Value) -> str:
        return self._homes.get(value) or super()._home_of(value)

    def _device_for(self, node: Node) -> str:
        near = (self._homes[v] for v in (*node.inputs[:1], *node.outputs) if v in self._homes)
        return next(near, None) or super()._device_for(node)

    def _copy_whole(self, node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        """With spread variables, rebuilds an update so that each part runs beside its variable.

        That is needed if the update is in a call, or in a branch, as it is with loss scaling.
        """
        is_update = node.type in BRANCHES or (node.type in CALLS and not node.outputs)
        if self._homes and is_update and node.has_effects and not has_stream(node.op):
            homes = [self._homes.get(value) for value in node.inputs]
            return rebuild_near_variables(node.op, inputs, homes)
        return super()._copy_whole(node, inputs)
