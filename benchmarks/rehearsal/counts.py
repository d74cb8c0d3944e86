"""Counts what bounds the speed of a step on GPUs: launches, waits and bytes."""

from collections import Counter
from dataclasses import dataclass

from .tasks import ALL_REDUCE, LAUNCH, UNFUSED


@dataclass
class Counts:
    """Each list has an entry for each device."""

    launches: list
    unfused_ops: list
    compilations: list
    sent_bytes: list
    exchanges: int  # This is the most all-reduces that wait for each other in a row.
    waits: int  # This also counts the transfers and control edges between devices.
    # This share of a device's gradients can be sent before its backward pass has ended.
    early_gradients: float


def counts_of(tasks, devices):
    launches = [task for task in tasks if task.kind == LAUNCH]
    functions = {(task.device, task.node.attr["f"].func.name) for task in launches}
    sent = Counter()
    for source, size in transfers(tasks):
        sent[source.device] += size

    def by_device(counted):
        return [counted[device] for device in range(devices)]

    return Counts(
        launches=by_device(Counter(task.device for task in launches)),
        unfused_ops=by_device(Counter(task.device for task in tasks if task.kind == UNFUSED)),
        compilations=by_device(Counter(device for device, _ in functions)),
        sent_bytes=by_device(sent),
        exchanges=_longest_chain(tasks, with_edges=False),
        waits=_longest_chain(tasks, with_edges=True),
        early_gradients=_early_share(tasks, devices - 1),
    )


def ring_bytes(size, devices):
    """What each device sends in a ring all-reduce."""
    return 2 * size * (devices - 1) // devices


def transfers(tasks):
    """Each task whose result leaves its GPU, with the bytes. The batch comes from the host."""
    # TensorFlow sends a tensor to a device once, however many ops there use it.
    sent = {(given, t.device) for t in tasks for given in t.inputs if t.waits_for(given.task)}
    found = [(given.task, given.size) for given, _ in sent]
    for task in (task for task in tasks if task.kind == ALL_REDUCE):
        found.append((task.inputs[0].task, ring_bytes(task.inputs[0].size, len(task.group))))
    return found


def _longest_chain(tasks, with_edges):
    chain = {}
    for task in tasks:
        longest = 0
        for member in task.group or [task]:
            for given in member.inputs:
                counts = with_edges and member.waits_for(given.task)
                longest = max(longest, chain[given.task] + 1 if counts else chain[given.task])
        chain[task] = longest + 1 if task.kind == ALL_REDUCE else longest
    return max(chain.values())


def _early_share(tasks, device):
    """The share of a device's gradients that do not wait for its last matrix product.

    A gradient is whatever the device sends and none of its products waits for.
    """
    products = [t for t in tasks if t.device == device and t.work.flops.total()]
    awaited, late = set(products), set(products[-1:])
    for task in reversed(tasks):
        if task in awaited:
            awaited.update(given.task for member in task.group or [task] for given in member.inputs)
    for task in tasks:
        if any(given.task in late for given in task.inputs):
            late.add(task)
    sent = Counter()
    for source, size in transfers(tasks):
        if source.device == device and (source in late or source not in awaited):
            sent[source in late] += size
    return sent[False] / max(sent.total(), 1)
