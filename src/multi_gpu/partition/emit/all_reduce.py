"""Sums one tensor from each device, and gives the total to all. On GPUs, NCCL does that."""

import itertools
from collections.abc import Sequence

import tensorflow as tf

from multi_gpu.compat import graphs

# Keys below 2000 are left to tf.distribute and to the workers' own group.
_group_keys: dict[tuple[str, ...], int] = {}
_instance_keys = itertools.count(1 << 24)


def all_reduce(
    terms: Sequence[tf.Tensor], checks: Sequence[tf.Operation] = (), is_awaited: bool = False
) -> list[tf.Tensor]:
    """The total on the device of each term.

    No device joins until all have their term and the `checks` have passed. If the step failed while
    some were waiting, they would hang or abort all later collectives. The news goes through one
    device, unless the shards await the total. Each then hears from all others, which saves a hop.
    """
    devices = tuple(term.device for term in terms)
    group = _group_keys.setdefault(devices, 2000 + len(_group_keys))
    instance = next(_instance_keys)
    totals, ready = [], None
    for term in terms:
        with tf.device(term.device):
            if ready is None or is_awaited:
                with tf.control_dependencies([*terms, *checks]):
                    ready = tf.no_op("ready")
            with tf.control_dependencies([ready]):
                totals.append(_collective(term, len(terms), group, instance))
        graphs.run_independently(totals[-1].op)
    return totals


def _collective(term: tf.Tensor, size: int, group: int, instance: int) -> tf.Tensor:
    if tf.DeviceSpec.from_string(term.device).device_type == "GPU":
        return tf.raw_ops.NcclAllReduce(
            input=term, reduction="sum", num_devices=size, shared_name=f"multi_gpu_{instance}"
        )
    return tf.raw_ops.CollectiveReduceV2(
        input=term,
        group_size=size,
        group_key=group,
        instance_key=instance,
        ordering_token=[],
        merge_op="Add",
        final_op="Id",
        communication_hint="ring",
    )
