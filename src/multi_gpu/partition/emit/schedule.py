"""Makes the shards that share a device run one after another."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.partition.emit.blocks import EXCHANGE_SCOPE, SHARD_SCOPE
from multi_gpu.partition.emit.exchange import barrier
from multi_gpu.sharding import Shard


def shard_of(op: tf.Operation) -> int | None:
    scope = op.name.partition("/")[0].removeprefix(SHARD_SCOPE)
    return int(scope) if op.name.startswith(SHARD_SCOPE) and scope.isdecimal() else None


def sources_of(op: tf.Operation) -> list[tf.Operation]:
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]


def state_order(ops: list[tf.Operation]) -> dict[tf.Operation, list[tf.Operation]]:
    """For each op, the earlier ops that `tf.function` may make it wait for, as they share state."""
    earlier: dict[tf.Operation, list[tf.Operation]] = defaultdict(list)
    latest: dict[str, tf.Operation] = {}
    for op in filter(graphs.is_stateful, ops):
        for state in [tensor.name for tensor in op.inputs if tensor.dtype == tf.resource] or [""]:
            if state in latest:
                earlier[op].append(latest[state])
            latest[state] = op
    return earlier


def take_turns(graph: tf.Graph, shards: Sequence[Shard]) -> None:
    """Makes the shards on one device run one after another, so that they reuse the same memory.

    A shard cannot run to its end alone if it needs a result from the others, such as batch
    statistics. So the step is cut into stages at those exchanges, and the shards take turns within
    each stage. Without such exchanges, the forward and the backward pass are one stage.
    """
    devices = {shard.index: shard.device for shard in shards}
    if len(set(devices.values())) == len(devices):
        return
    ops = graphs.ops_in_order(graph)
    owner = {op: shard_of(op) for op in ops if op.type != "Const"}
    earlier_state = state_order(ops)
    stage: dict[tf.Operation, int] = defaultdict(int)
    turns: dict[tuple[int, str], dict[int, list[tf.Operation]]] = defaultdict(dict)
    for op in reversed(ops):
        shard = owner.get(op)
        for source in (*sources_of(op), *earlier_state[op]):
            leaves_shard = owner.get(source) not in (None, shard)
            stage[source] = max(stage[source], stage[op] + 1 if leaves_shard else stage[op])
        if shard is not None:
            turns[stage[op], devices[shard]].setdefault(shard, []).append(op)
    for (_, device), by_shard in turns.items():
        # The last shard goes first, because that is the order in which gradients are added.
        for earlier, later in itertools.pairwise(sorted(by_shard, reverse=True)):
            with graph.device(device), graph.name_scope(f"{EXCHANGE_SCOPE}/"):
                _wait_for(by_shard[earlier], by_shard[later])


def is_exchange(op: tf.Operation) -> bool:
    return bool(op.name.startswith(f"{EXCHANGE_SCOPE}/"))


def _wait_for(earlier: list[tf.Operation], later: list[tf.Operation]) -> None:
    """Holds back the inputs of the ops in `later` until those in `earlier` have their results.

    Only barriers get control edges. Grappler does not fuse an op that has one, and a fused op may
    round differently, so the bits would depend on which shards share a device.
    """
    used = {tensor.op for op in earlier for tensor in op.inputs}
    results = [
        barrier(tensor).op
        for op in earlier
        if op not in used
        for tensor in op.outputs
        if any(map(is_exchange, tensor.consumers()))
    ]
    with tf.control_dependencies(results):
        done = tf.no_op("turn")
    members = set(later)
    for op in later:
        if members.isdisjoint(tensor.op for tensor in op.inputs):
            for index, tensor in enumerate(op.inputs):
                if is_exchange(tensor.op) and tensor.op.type == "EnsureShape":
                    with tf.control_dependencies([done]):
                        graphs.replace_input(op, index, barrier(tensor))
                    break
