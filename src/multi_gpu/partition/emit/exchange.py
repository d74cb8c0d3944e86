"""Moving tensors between shards: copies, joins and sums, in one process or across workers."""

import itertools
import math
from collections.abc import Sequence

import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.devices import gpus_share_a_card
from multi_gpu.partition.ir.layout import Partial
from multi_gpu.partition.ir.values import Value
from multi_gpu.partition.rules.arithmetic import HALF_TYPES
from multi_gpu.sharding import Sharding

# Below this, latency counts for more than bandwidth, and tensors go straight to and from home.
LARGE_BYTES = 16 * 1024
# What home may receive of one sum before an all-reduce takes over, however many shards send.
_DIRECT_SUM_BYTES = 3 * LARGE_BYTES

_REDUCERS = {
    "Sum": tf.reduce_sum,
    "Max": tf.reduce_max,
    "Min": tf.reduce_min,
    "Prod": tf.reduce_prod,
    "All": tf.reduce_all,
    "Any": tf.reduce_any,
}

# Keys below 2000 are left to tf.distribute and to the workers' own group.
_group_keys: dict[tuple[str, ...], int] = {}
_instance_keys = itertools.count(1 << 24)


def barrier(tensor: tf.Tensor) -> tf.Tensor:
    """A free op that Grappler does not look through.

    Grappler fuses and reorders ops that share a device. With a barrier wherever shards meet, it
    makes the same choices on any number of devices.
    """
    if tensor.dtype in (tf.resource, tf.variant):
        return tensor
    return tf.raw_ops.EnsureShape(input=tensor, shape=tensor.shape, name="barrier")


def ordered_sum(terms: Sequence[tf.Tensor]) -> tf.Tensor:
    """Add left to right. AddN starts from whichever input buffer happens to be free."""
    total = terms[0]
    for index, term in enumerate(terms[1:]):
        total = tf.raw_ops.AddV2(x=barrier(total) if index else total, y=term)
    return total


class Exchange:
    """The exchanges among the shards of one batch. Results arrive on `home`."""

    def __init__(self, sharding: Sharding, rows: int, all_reduce: bool) -> None:
        self.sharding = sharding
        self.shards = shards = sharding.split(rows)
        self.local = sharding.local(shards)
        self.home = sharding.devices[0]
        self._host = sharding.host
        self._devices = tuple(dict.fromkeys(shard.device for shard in self.local))
        self._cluster = sharding.cluster if len(self.local) < len(shards) else None
        self._any_order = all_reduce and sharding.fixed_shards is None

    def copies(self, value: Value, tensor: tf.Tensor) -> dict[str, tf.Tensor]:
        """A copy on each device. Large tensors are relayed, so no device sends more than one."""
        copies = {}
        for device in self._devices:
            with tf.device(device):
                # A loop keeps a list on the device that it came from, and sends it at every turn.
                is_list = tensor.dtype == tf.variant
                copies[device] = tf.identity(tensor) if is_list else barrier(tensor)
            if value.nbytes >= LARGE_BYTES:
                tensor = copies[device]
        return copies

    def join(self, value: Value, axis: int, pieces: list[tf.Tensor]) -> tf.Tensor:
        shapes = [
            [shard.share_of(size) if i == axis else size for i, size in enumerate(value.dims)]
            for shard in self.shards
        ]
        with tf.device(self.home):
            pieces = [barrier(piece) for piece in self._from_all_workers(pieces, shapes)]
            return barrier(tf.concat(pieces, axis))

    def combine(
        self, value: Value, layout: Partial, pieces: list[tf.Tensor], checks: list[tf.Operation]
    ) -> tf.Tensor:
        """The tensor that the partial results stand for. `checks` are the assertions so far."""
        if self._any_order:
            is_large = (len(self.shards) - 1) * value.nbytes >= _DIRECT_SUM_BYTES
        else:
            is_large = value.nbytes >= LARGE_BYTES
        large_sum = layout.reduction == "Sum" and is_large
        with tf.device(self.home):
            if large_sum and self._any_order and value.dtype in (tf.float32, tf.float64):
                total = self._all_reduce(pieces, checks)
            else:
                pieces = self._from_all_workers(pieces, [value.dims] * len(self.shards))
                if large_sum:
                    total = self._relayed_sum(pieces)
                else:
                    total = _REDUCERS[layout.reduction](_widened(tf.stack(pieces)), axis=0)
            if layout.divisor is not None:
                total = total / layout.divisor
            return barrier(tf.cast(total, value.dtype))

    def _relayed_sum(self, pieces: list[tf.Tensor]) -> tf.Tensor:
        """Add in shard order, last to first, passing the running total from device to device."""
        devices = [shard.device for shard in self.local]
        if len(pieces) > len(devices):
            devices = [self.home] * len(pieces)
        total = None
        for piece, device in zip(reversed(pieces), reversed(devices), strict=True):
            with tf.device(device):
                term = _widened(barrier(piece))
                total = term if total is None else barrier(total + term)
        return total

    def _all_reduce(self, pieces: list[tf.Tensor], checks: list[tf.Operation]) -> tf.Tensor:
        if self._cluster is not None:
            total = self._relayed_sum(pieces)
            with tf.device(self._host):
                return self._cluster.all_reduce(total)
        if len(pieces) == 1 or len(pieces) != len(self._devices) or gpus_share_a_card():
            return self._relayed_sum(pieces)
        group = _group_keys.setdefault(self._devices, 2000 + len(_group_keys))
        instance = next(_instance_keys)
        # If the step fails while some members wait, they hang or abort all later collectives.
        terms = []
        for piece, device in zip(pieces, self._devices, strict=True):
            with tf.device(device):
                terms.append(barrier(piece))
        with tf.control_dependencies([*terms, *checks]):
            ready = tf.no_op("ready")
        totals = []
        for piece, device in zip(terms, self._devices, strict=True):
            with tf.device(device), tf.control_dependencies([ready]):
                totals.append(_all_reduce_op(piece, len(pieces), group, instance))
            graphs.run_independently(totals[-1].op)
        return totals[0]

    def _from_all_workers(
        self, pieces: list[tf.Tensor], shapes: Sequence[Sequence[int]]
    ) -> list[tf.Tensor]:
        """Every shard's piece, given this worker's."""
        if self._cluster is None:
            return pieces
        sizes: list[list[int]] = [[] for _ in range(self._cluster.size)]
        for shard, shape in zip(self.shards, shapes, strict=True):
            sizes[shard.worker].append(math.prod(shape))
        longest = max(map(sum, sizes))
        with tf.device(self._host):
            flat = [tf.reshape(barrier(piece), [-1]) for piece in pieces]
            if padding := longest - sum(sizes[self._cluster.rank]):
                flat.append(tf.zeros([padding], pieces[0].dtype))
            gathered = tf.reshape(self._cluster.all_gather(tf.concat(flat, 0)), [-1])
            lengths = [length for own in sizes for length in (*own, longest - sum(own))]
            parts = tf.split(gathered, lengths)
            # Each worker's pieces are followed by its padding.
            return [
                tf.reshape(parts[shard.index + shard.worker], shape)
                for shard, shape in zip(self.shards, shapes, strict=True)
            ]


def _widened(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float32) if tensor.dtype in HALF_TYPES else tensor


def _all_reduce_op(piece: tf.Tensor, size: int, group: int, instance: int) -> tf.Tensor:
    if tf.DeviceSpec.from_string(piece.device).device_type == "GPU":
        return tf.raw_ops.NcclAllReduce(
            input=piece, reduction="sum", num_devices=size, shared_name=f"multi_gpu_{instance}"
        )
    return tf.raw_ops.CollectiveReduceV2(
        input=piece,
        group_size=size,
        group_key=group,
        instance_key=instance,
        ordering_token=[],
        merge_op="Add",
        final_op="Id",
        communication_hint="ring",
    )
