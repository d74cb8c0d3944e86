"""Groups the ops that XLA compiles into *launches*, each of which becomes one function.

A launch starts when all its inputs are there, and gives its outputs when it ends. So a shard needs
a new launch whenever it waits for the others. With one batch normalization, a step has these:

    stage 0   the first device casts the weights
    stage 1   each shard runs up to the sums of the batch statistics
    stage 2   each shard runs on to the loss, and back to the sums of the statistics' gradients
    stage 3   each shard runs the rest of the backward pass
    last      the first device updates the weights, the moving statistics and the metrics

Exchanges stay uncompiled, between the stages. With fixed shards, the stages do not depend on the
number of ops in an exchange, so the same ops are compiled together on any device count.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.partition.emit.schedule import is_exchange, shard_of
from multi_gpu.partition.ir.values import CALLS
from multi_gpu.sharding import Sharding

Edges = Mapping[tf.Operation, Sequence[tf.Operation]]

# A shard ends a launch once it has this share of its gradients, and this many bytes of them. They
# can then be sent while the rest of the backward pass runs.
_GRADIENT_SHARE = 1 / 8
LEAST_GRADIENT_BYTES = 2**24
_ON_THE_WAY = ("Cast", "Neg", "Reshape", "Transpose")


class Place(NamedTuple):
    shard: int | None  # None stands for the whole ops.
    device: str


class Launch(NamedTuple):
    """Where and when an op runs. An op without a place stays uncompiled."""

    stage: int
    place: Place | None


def plan_launches(
    sources: Edges, compilable: Collection[tf.Operation], sharding: Sharding
) -> dict[tf.Operation, Launch]:
    """`sources` has all ops in program order, each with the ops that it must wait for."""
    users = defaultdict(list)
    for op, earlier in sources.items():
        for source in earlier:
            users[source].append(op)
    after_shards: set[tf.Operation] = set()
    places: dict[tf.Operation, Place | None] = {}
    for op in reversed(list(sources)):
        if shard_of(op) is None and after_shards.issuperset(users[op]):
            after_shards.add(op)
        used_in = {places[user] for user in users[op]}
        is_compiled = op in compilable and _pays(op, used_in, op in after_shards, sharding)
        places[op] = Place(shard_of(op), op.device) if is_compiled else None
    gradient_bytes = _leaving_bytes(places, users) if sharding.count > 1 else {}
    stages, positions = _earliest_stages(sources, places, after_shards, gradient_bytes)
    # An op waits for its position in the program if it can, so that its result is not kept longer.
    for op in reversed(positions):
        if users[op] and all(places[user] == places[op] for user in users[op]):
            stages[op] = min(positions[op], *(stages[user] for user in users[op]))
    return {op: Launch(stages[op], places[op]) for op in sources}


def size_of(tensor: tf.Tensor) -> int:
    """The tensor's bytes, or 0 if its shape is open."""
    return (tensor.shape.num_elements() or 0) * tensor.dtype.size


def _pays(
    op: tf.Operation, used_in: set[Place | None], is_after_shards: bool, sharding: Sharding
) -> bool:
    """Whether an op that XLA could compile should be compiled."""
    if is_exchange(op):
        # The end of a sum can join the update, unless its ops must be alike on any device count.
        is_for_update = is_after_shards and used_in == {Place(None, op.device)}
        spans_devices = graphs.is_stateful(op) or graphs.called_names(op)
        return is_for_update and not (spans_devices or sharding.fixed_shards)
    if shard_of(op) is None and sharding.fixed_shards and sharding.owners is not None:
        # Which of the spread updates shared a launch would depend on the number of devices.
        return op.type in CALLS
    # A compiled read would copy the weight that it gives to the shards.
    return is_after_shards or op.type != "ReadVariableOp"


def _leaving_bytes(
    places: Mapping[tf.Operation, Place | None], users: Edges
) -> dict[tf.Operation, int]:
    """The ops whose results leave a shard, each with its bytes. `places` lists the last op first.

    If a result is only cast or reshaped on its way, those ops have 0, and its source has the bytes.
    """
    leaving: dict[tf.Operation, int] = {}
    for op, place in places.items():
        if place is None or place.shard is None:
            continue
        if any(map(is_exchange, users[op])):
            leaving[op] = sum(map(size_of, op.outputs))
        elif len(users[op]) == 1 and (user := users[op][0]) in leaving and user.type in _ON_THE_WAY:
            leaving[op], leaving[user] = leaving[user], 0
    return leaving


def _earliest_stages(
    sources: Edges,
    places: Mapping[tf.Operation, Place | None],
    after_shards: Collection[tf.Operation],
    gradient_bytes: Mapping[tf.Operation, int],
) -> tuple[dict[tf.Operation, int], dict[tf.Operation, int]]:
    """Each op's earliest stage, and for a shard's op, the stage that its shard has then reached."""
    totals, unsent, reached, lowest = (Counter[Place | None]() for _ in range(4))
    for op, size in gradient_bytes.items():
        totals[places[op]] += size
    stages: dict[tf.Operation, int] = {}
    positions: dict[tf.Operation, int] = {}
    for op, earlier in sources.items():
        place = places[op]
        if op in after_shards:
            stages[op] = len(sources)  # All these go into one stage after the shards', if they can.
        else:
            stages[op] = 0 if gradient_bytes.get(op) == 0 else lowest[place]
        for source in earlier:
            leaves_a_launch = places[source] not in (None, place)
            stages[op] = max(stages[op], stages[source] + 1 if leaves_a_launch else stages[source])
        if place is None or place.shard is None:
            continue
        stages[op] = max(stages[op], 1)  # What needs no weight is not worth a launch in stage 0.
        if stages[op] > reached[place]:
            reached[place], unsent[place] = stages[op], 0
        positions[op] = reached[place]
        unsent[place] += gradient_bytes.get(op, 0)
        if unsent[place] >= max(_GRADIENT_SHARE * totals[place], LEAST_GRADIENT_BYTES):
            lowest[place] = reached[place] + 1
    return stages, positions
