"""Where whole values live when the variables are on several devices."""

from collections import defaultdict, deque
from collections.abc import Mapping

from multi_gpu.partition.ir.layout import Plan
from multi_gpu.partition.ir.values import Node, Value


def homes_near(plan: Plan, owners: Mapping[Value, str]) -> dict[Value, str]:
    """For each whole tensor, the device of the variable that the fewest whole ops part it from.

    `owners` has the devices of the handles. Scalars link nothing, so a global norm or a loss scale
    does not pull the gradients together.
    """
    neighbours: dict[Value, list[Node]] = defaultdict(list)
    for outer in plan.program.nodes:
        for node in outer.walk() if None in plan.runs[outer] else ():
            for value in (*node.inputs, *node.outputs):
                neighbours[value].append(node)
    homes, pending = dict(owners), deque(owners)
    while pending:
        near = pending.popleft()
        for node in neighbours[near]:
            for value in (*node.inputs, *node.outputs):
                links = (value.dtype.is_floating or value.dtype.is_bool) and value.rank != 0
                if links and value not in homes:
                    homes[value] = homes[near]
                    pending.append(value)
    return homes
