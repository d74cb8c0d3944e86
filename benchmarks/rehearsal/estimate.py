"""Estimates a step's time on A100s by playing its tasks through. It is not a measurement."""

import heapq
import itertools
from collections import Counter, defaultdict
from typing import NamedTuple

from .counts import ring_bytes
from .tasks import ALL_REDUCE, LAUNCH, UNFUSED

# These are half of the A100's peak with TF32 and with float16, by the bytes that a number takes.
FLOPS = {4: 78e12, 2: 156e12}
MEMORY_BYTES_PER_SECOND = 1.5e12
LINK_BYTES_PER_SECOND = {"NVLink": 200e9, "PCIe": 12e9}


class Costs(NamedTuple):
    """The seconds that each thing takes, apart from its work and its bytes."""

    launch: float
    unfused_op: float
    wait: float  # A transfer, an all-reduce and a control edge between GPUs each take one wait.
    round_trip: float
    # This share of what a launch stores for a later one is traffic that plain Keras does not have.
    lost_fusion: float


LOW = Costs(launch=10e-6, unfused_op=5e-6, wait=35e-6, round_trip=50e-6, lost_fusion=0)
HIGH = Costs(launch=30e-6, unfused_op=15e-6, wait=85e-6, round_trip=200e-6, lost_fusion=1)


def seconds_of(task, costs):
    work = task.work
    moved = work.memory_bytes + 2 * costs.lost_fusion * work.stored_bytes
    seconds = sum(flops / FLOPS.get(size, FLOPS[4]) for size, flops in work.flops.items())
    seconds += moved / MEMORY_BYTES_PER_SECOND
    if task.kind == LAUNCH:
        return costs.launch + seconds
    # The host starts the next op while the GPU works on this one.
    return max(costs.unfused_op, seconds) if task.kind == UNFUSED else 0


def step_seconds(tasks, costs, bytes_per_second):
    """Each GPU runs one task at a time, and meanwhile sends one tensor at a time.

    Both are taken in the order in which they become ready.
    """
    users, missing = defaultdict(list), Counter()
    for task in tasks:
        for member in task.group or [task]:
            for given in member.inputs:
                users[given.task].append((task, member, given))
                missing[task] += 1
    serial = itertools.count()
    ready = [(0.0, next(serial), task) for task in tasks if not missing[task]]
    start, arrival = defaultdict(float), {}
    works_until, sends_until = defaultdict(float), defaultdict(float)

    def send(device, size, now):
        if size:
            now = sends_until[device] = max(now, sends_until[device]) + size / bytes_per_second
        return now + costs.wait

    end = 0.0
    while ready:
        now, _, task = heapq.heappop(ready)
        if task.kind == ALL_REDUCE:
            now = send(task.device, ring_bytes(task.inputs[0].size, len(task.group)), now)
        elif task.device is not None and (seconds := seconds_of(task, costs)):
            now = works_until[task.device] = max(now, works_until[task.device]) + seconds
        end = max(end, now)
        for user, member, given in users[task]:
            if member.waits_for(task) and (given, member.device) not in arrival:
                arrival[given, member.device] = send(task.device, given.size, now)
            start[user] = max(start[user], arrival.get((given, member.device), now))
            missing[user] -= 1
            if not missing[user]:
                heapq.heappush(ready, (start[user], next(serial), user))
    return end
