"""Moves tensors between shards, in one process or across workers: copies, joins and sums."""

import copy
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.devices import gpus_share_a_card
from multi_gpu.partition.emit.all_reduce import all_reduce
from multi_gpu.partition.ir.layout import LARGE_BYTES, Held, Layout, Partial, Rows, Sizes
from multi_gpu.partition.ir.shares import Share, Units
from multi_gpu.partition.ir.sizes import Open, Size, formula
from multi_gpu.partition.ir.values import Value
from multi_gpu.partition.rules.arithmetic import HALF_TYPES
from multi_gpu.sharding import Sharding

Measure = Callable[[Sequence[Size]], tf.Tensor]

# A sum uses an all-reduce if its home device would otherwise receive this many bytes in all.
_DIRECT_SUM_BYTES = 3 * LARGE_BYTES
# Logical CPUs share memory, so for small sums an all-reduce is slower than adding on one device.
FAST_ALL_REDUCE_ON = ("GPU",)

WIDE_TYPES = (tf.float32, tf.float64)
_REDUCERS = {
    "Sum": tf.reduce_sum,
    "Max": tf.reduce_max,
    "Min": tf.reduce_min,
    "Prod": tf.reduce_prod,
    "All": tf.reduce_all,
    "Any": tf.reduce_any,
}


def barrier(tensor: tf.Tensor) -> tf.Tensor:
    """Adds an op that costs nothing, and that Grappler does not optimize across.

    Grappler fuses and reorders ops that share a device. With a barrier wherever a tensor enters or
    leaves a shard, it makes the same choices on any number of devices.
    """
    if tensor.dtype in (tf.resource, tf.variant):
        return tensor
    # Bools have no rounding, and a GPU would check their shape in host memory.
    if tensor.dtype == tf.bool:
        return tf.identity(tensor, "barrier")
    return graphs.add_op("EnsureShape", [tensor], "barrier", T=tensor.dtype, shape=tensor.shape)


def ordered_sum(terms: Sequence[tf.Tensor]) -> tf.Tensor:
    """Adds from left to right. AddN would start from whichever input buffer happens to be free."""
    total = terms[0]
    for index, term in enumerate(terms[1:]):
        total = tf.raw_ops.AddV2(x=barrier(total) if index else total, y=term)
    return total


class Exchange:
    """Makes every transfer between the shards of one batch. Whole results arrive on `home`."""

    def __init__(
        self, sharding: Sharding, rows: int, all_reduce: bool, leading: Sequence[Size] = ()
    ) -> None:
        """`leading` are the sizes that the batch's tensors start with, if not just `rows`."""
        self.sharding = sharding
        self.rows = rows
        plain = sharding.split(rows)
        self.units = Units(tuple(leading) or (rows,), len(plain))
        self.shards = shards = [Share(**vars(shard), units=self.units) for shard in plain]
        self.local = sharding.local(shards)
        self._measure: Measure = tf.constant
        self.home = sharding.devices[0]
        self._host = sharding.host
        self._devices = tuple(dict.fromkeys(shard.device for shard in self.local))
        self._cluster = sharding.cluster if len(self.local) < len(shards) else None
        self._any_order = all_reduce and sharding.fixed_shards is None
        self._between_workers: list[tf.Tensor] = []
        # For each device, the op that the next weight to leave it waits for.
        self._last_sent: dict[str, list[tf.Operation]] = defaultdict(list)

    def at(self, home: str, measure: Measure) -> "Exchange":
        """A copy with another home, which computes open sizes with `measure`."""
        exchange = copy.copy(self)
        exchange.home, exchange._measure = home, measure
        return exchange

    def without_all_reduce(self) -> "Exchange":
        """A copy for loops and branches, whose iterations could reach a collective out of order."""
        exchange = copy.copy(self)
        exchange._any_order = False
        return exchange

    @property
    def shares_statistics(self) -> bool:
        """Whether an all-reduce is the fastest way to give a small sum to all shards."""
        return self._has_all_reduce and self.sharding.device_type in FAST_ALL_REDUCE_ON

    @property
    def _has_all_reduce(self) -> bool:
        is_one_each = 1 < len(self.shards) == len(self._devices)
        return self._any_order and is_one_each and not gpus_share_a_card()

    def is_large_sum(self, nbytes: int) -> bool:
        """Whether a sum is too large for every shard to send its term straight to one device."""
        if self._any_order:
            return (len(self.shards) - 1) * nbytes >= _DIRECT_SUM_BYTES
        return nbytes >= LARGE_BYTES

    def redistribute(
        self,
        value: Value,
        tensors: list[tf.Tensor],
        source: Layout,
        target: Layout,
        checks: Sequence[tf.Operation],
    ) -> list[tf.Tensor]:
        """Changes a value's layout. Returns one tensor on `home`, or one for each local shard.

        `checks` are the step's assertions so far, which must pass before an all-reduce starts.
        """
        match source, target:
            case Held.WHOLE, Held.COPIES:
                copies = self.copies(value, tensors[0])
                return [copies[shard.device] for shard in self.local]
            case Held.WHOLE, Rows(axis):
                return [self._rows(value, tensors[0], axis, shard) for shard in self.local]
            case Rows(axis), Held.WHOLE:
                return [self.join(value, axis, tensors)]
            case Partial() as partial, Held.WHOLE:
                return [self.combine(value, partial, tensors, checks)]
        raise NotImplementedError(f"No way leads from {source} to {target}.")

    def deal_own_rows(self, part: tf.Tensor) -> list[tf.Tensor]:
        """Gives each local shard its rows of this worker's part of a batch."""
        pieces = tf.split(part, [shard.rows for shard in self.local])
        return [_sent_to(s.device, piece) for s, piece in zip(self.local, pieces, strict=True)]

    def send_together(
        self, tensors: Sequence[tf.Tensor], source: str, targets: Iterable[str]
    ) -> dict[str, list[tf.Tensor]]:
        """Sends small tensors of one dtype to each target, packed into one *bucket*.

        A large bucket is relayed from each target to the next.
        """
        # With fixed shards, tensors get a barrier whether or not they leave their device, so that
        # Grappler fuses the same ops on any device count.
        apart = barrier if self.sharding.fixed_shards else lambda tensor: tensor
        with tf.device(source):
            tensors = list(map(apart, tensors))
        carried, bucket = {}, None
        for target in targets:
            if target == source:
                carried[target] = list(tensors)
                continue
            if bucket is None:
                with tf.device(source):
                    bucket = packed(tensors)
                self._last_sent[source] = [bucket.op]
            with tf.device(target):
                arrived = barrier(bucket)
                parts = unpacked(arrived, [tensor.shape for tensor in tensors])
                carried[target] = list(map(apart, parts))
            if bucket.shape.num_elements() * bucket.dtype.size >= LARGE_BYTES:
                bucket = arrived
        return carried

    def copies(self, value: Value, tensor: tf.Tensor) -> dict[str, tf.Tensor]:
        """A copy on each device. Large tensors are relayed, so no device sends more than one.

        Weights leave a GPU in the order in which the shards need them, so that those start sooner.
        """
        is_weight = value.node is not None and value.node.type == "ReadVariableOp"
        first = self._devices.index(self.home) if self.home in self._devices else 0
        copies = {}
        for device in (*self._devices[first:], *self._devices[:first]):
            is_queued = is_weight and device == self.home and self.shares_statistics
            earlier = self._last_sent[device] if is_queued else []
            with tf.device(device), tf.control_dependencies(earlier):
                # Without an Identity, a loop would keep a list on its old device and send it each
                # time.
                is_list = tensor.dtype == tf.variant
                copies[device] = tf.identity(tensor) if is_list else barrier(tensor)
            if is_queued:
                self._last_sent[device] = [copies[device].op]
            if value.nbytes >= LARGE_BYTES:
                tensor = copies[device]
        return copies

    def _rows(self, value: Value, tensor: tf.Tensor, axis: int, shard: Share) -> tf.Tensor:
        with tf.device(self.home):
            piece = rows_of(value, tensor, axis, shard, self._measure)
        return _sent_to(shard.device, piece)

    def join(self, value: Value, axis: int, pieces: list[tf.Tensor]) -> tf.Tensor:
        shapes = [Sizes(value.dims, axis).of(shard) for shard in self.shards]
        with tf.device(self.home):
            pieces = [barrier(piece) for piece in self._from_all_workers(pieces, shapes)]
            return barrier(tf.concat(pieces, axis))

    def combine(
        self, value: Value, layout: Partial, pieces: list[tf.Tensor], checks: Sequence[tf.Operation]
    ) -> tf.Tensor:
        """Reduces the shards' partial results to the whole tensor."""
        with tf.device(self.home):
            return finish_total(
                self._total(value, layout, pieces, checks), layout, value, self._measure
            )

    def _total(
        self, value: Value, layout: Partial, pieces: list[tf.Tensor], checks: Sequence[tf.Operation]
    ) -> tf.Tensor:
        large_sum = layout.reduction == "Sum" and self.is_large_sum(value.nbytes)
        # A collective accepts only the shape that it first ran with, so the shape must be static.
        if large_sum and self._any_order and value.is_static and value.dtype in WIDE_TYPES:
            if self._cluster is not None:
                total = self._sum_in_order(pieces, self._devices[0])
                self._between_workers[:] = [self._cluster.all_reduce(total, self._between_workers)]
                return self._between_workers[0]
            # With spread variables, sending each gradient to its owner already spreads the traffic.
            if self._has_all_reduce and self.sharding.owners is None:
                return self.all_reduce(pieces, checks)[0]
        pieces = self._from_all_workers(pieces, [value.dims] * len(self.shards))
        if large_sum or (
            layout.reduction == "Sum" and self.sharding.rounds_as_if_open and value.rank
        ):
            return self._sum_in_order(pieces, self.home, is_direct=not large_sum)
        return _REDUCERS[layout.reduction](_widened(tf.stack(pieces)), axis=0)

    def _sum_in_order(
        self, pieces: list[tf.Tensor], home: str, is_direct: bool = False
    ) -> tf.Tensor:
        """Adds the terms from last to first, on `home` or by passing the total between devices."""
        devices = [shard.device for shard in self.local]
        is_direct |= self.sharding.owners is not None and len(pieces) == len(self._devices)
        if is_direct or len(pieces) > len(devices):
            devices = [home] * len(pieces)
        total = None
        for piece, device in zip(reversed(pieces), reversed(devices), strict=True):
            with tf.device(device):
                term = _widened(barrier(piece))
                total = term if total is None else barrier(total + term)
        return total

    def all_reduce(
        self, pieces: list[tf.Tensor], checks: Sequence[tf.Operation], is_awaited: bool = False
    ) -> list[tf.Tensor]:
        """The sum on every device. `is_awaited` says that the shards cannot go on without it."""
        return all_reduce(list(map(_sent_to, self._devices, pieces)), checks, is_awaited)

    def _from_all_workers(
        self, pieces: list[tf.Tensor], shapes: Sequence[Sequence[Size]]
    ) -> list[tf.Tensor]:
        """Gathers the pieces of all shards, given those of this worker's shards."""
        if self._cluster is None:
            return pieces
        sizes: list[list[Size]] = [[] for _ in range(self._cluster.size)]
        for shard, shape in zip(self.shards, shapes, strict=True):
            sizes[shard.worker].append(math.prod(shape))
        longest = functools.reduce(functools.partial(formula, "max"), map(sum, sizes))
        with tf.device(self._host):
            flat = [tf.reshape(barrier(piece), [-1]) for piece in pieces]
            if padding := longest - sum(sizes[self._cluster.rank]):
                flat.append(tf.zeros(self._measure([padding]), pieces[0].dtype))
            mine = tf.concat(flat, 0)
            mine.set_shape([None if isinstance(longest, Open) else longest])
            gathered = tf.reshape(self._cluster.all_gather(mine), [-1])
            lengths = [length for own in sizes for length in (*own, longest - sum(own))]
            parts = tf.split(gathered, self._measure(lengths))
            # Each worker's pieces are followed by its padding.
            return [
                tf.reshape(parts[shard.index + shard.worker], self._measure(shape))
                for shard, shape in zip(self.shards, shapes, strict=True)
            ]


def _sent_to(device: str, tensor: tf.Tensor) -> tf.Tensor:
    with tf.device(device):
        return barrier(tensor)


def rows_of(
    value: Value, tensor: tf.Tensor, axis: int, shard: Share, measure: Measure = tf.constant
) -> tf.Tensor:
    size, axes = value.dims[axis], range(value.rank)
    begin = [shard.offset_in(size) if index == axis else 0 for index in axes]
    length = [shard.share_of(size) if index == axis else -1 for index in axes]
    return tf.slice(tensor, measure(begin), measure(length))


def finish_total(
    total: tf.Tensor, layout: Partial, value: Value, measure: Measure = tf.constant
) -> tf.Tensor:
    """Divides a total as its layout says, and casts it back to the value's dtype."""
    if isinstance(layout.divisor, Open):
        total = total / tf.cast(measure([layout.divisor])[0], total.dtype)
    elif layout.divisor is not None:
        total = total / layout.divisor
    return barrier(tf.cast(total, value.dtype))


def packed(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.concat([_shaped(tensor, [tensor.shape.num_elements()]) for tensor in tensors], 0)


def unpacked(bucket: tf.Tensor, shapes: Sequence[tf.TensorShape]) -> list[tf.Tensor]:
    parts = tf.split(bucket, [shape.num_elements() for shape in shapes])
    return [_shaped(part, shape) for part, shape in zip(parts, shapes, strict=True)]


def _shaped(tensor: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    if tensor.shape == shape:
        return tensor
    operands = [tensor, tf.constant(list(shape), tf.int32)]
    return graphs.add_op("Reshape", operands, "Reshape", T=tensor.dtype, Tshape=tf.int32)


def _widened(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float32) if tensor.dtype in HALF_TYPES else tensor
