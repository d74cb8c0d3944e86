"""Finds cheaper routes for a step's values between their home device and the shards.

By default each value is sent alone. The values in `Routes` are sent together, or not at all.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import tensorflow as tf

from multi_gpu.partition.ir.layout import LARGE_BYTES, WHOLE, Partial, Plan, Rows
from multi_gpu.partition.ir.values import Node, Program, Value
from multi_gpu.partition.rules import RULES


@dataclass
class Routes:
    mirrored: set[Value]
    """Reads of frozen variables, of which each device keeps a copy."""
    early: list[Value]
    """Reads of small variables, which are sent to the shards together when the step begins."""
    statistics: list[Value]
    """Small sums that the shards wait for, such as batch statistics. They are all-reduced."""
    in_place: set[Value]
    """Values that each shard computes for itself from those above, such as a LoRA kernel."""
    late: list[Value]
    """Small sums that no shard waits for, such as a bias's gradient. They go home together."""


def plan_routes(plan: Plan, frozen: Collection[Value], shares_statistics: bool) -> Routes:
    """`frozen` are the handles of the variables that may be mirrored."""
    before_shards = _needed_by_shards(plan, lambda value: _can_be_repeated(plan, value))
    statistics = {v for v in before_shards if shares_statistics and _is_small_sum(plan, v)}
    statistics = {v for v in statistics if v.dtype in (tf.float32, tf.float64)}
    reads = {value: handle for value, handle in _first_reads(plan.program) if value.is_static}
    early = [value for value in reads if value.dtype.is_floating and 0 < value.nbytes < LARGE_BYTES]
    mirrored = {value for value in reads if value.nbytes >= LARGE_BYTES and reads[value] in frozen}
    in_place = _made_in_place(plan, mirrored, early, statistics)
    sent = _needed_by_shards(plan, in_place.__contains__)
    if mirrored := mirrored & sent:
        # Each step now checks the mirrors anyway, so small variables are mirrored for free.
        mirrored |= {value for value in early if value in sent and reads[value] in frozen}
    return Routes(
        mirrored=mirrored,
        early=[value for value in early if value in sent and value not in mirrored],
        statistics=[value for value in plan.layouts if value in statistics and value in sent],
        in_place=in_place & sent,
        late=_late_sums(plan),
    )


def moments_by_mean(plan: Plan, statistics: Sequence[Value]) -> dict[Value, dict[Value, int]]:
    """For each mean m of some x, the statistics that are a mean of x - m or of its square.

    Each comes with its power. `tf.nn.moments`, and so batch normalization, computes these.
    """
    found: dict[Value, dict[Value, int]] = {}
    for moment in statistics:
        if not (operands := _operands_of(moment, "Mean")):
            continue
        terms, axes = operands
        squared = _operands_of(terms, "Square")
        linear = _operands_of(terms, "Sub")
        pair = linear or _operands_of(terms, "SquaredDifference")
        if not (pair := _operands_of(squared[0], "Sub") if squared else pair):
            continue
        x, centre = pair
        [mean] = _operands_of(centre, "StopGradient") or [centre]
        is_mean = mean in statistics and _operands_of(mean, "Mean") == [x, axes]
        is_split = x.is_static and x.nbytes and isinstance(plan.layout(x), Rows)
        if is_mean and is_split and mean.rank == x.rank:
            found.setdefault(mean, {})[moment] = 1 if linear else 2
    return found


def _operands_of(value: Value, op_type: str) -> list[Value]:
    """The inputs of the op that computes a value, or none if the op has another type."""
    return value.node.inputs if value.node and value.node.type == op_type else []


def with_updates_last(
    program: Program, nodes: Sequence[Node], late: Collection[Value]
) -> list[Node]:
    """Moves the nodes that depend on the `late` sums to the end, so that the sums go together.

    Stateful nodes keep their order unless they surely work on different variables.
    """
    inputs, waiting = set(program.inputs), set(late)
    touched: set[Value | None] = set()  # None stands for state that could be any variable.
    first: list[Node] = []
    last: list[Node] = []
    for node in nodes:
        handles = {v if v in inputs else None for v in node.inputs if v.dtype == tf.resource}
        state = handles or ({None} if node.is_stateful else set())
        clashes = state and touched and (None in state | touched or state & touched)
        if clashes or not waiting.isdisjoint(_operands(node)):
            waiting.update(node.outputs)
            touched |= state
            last.append(node)
        else:
            first.append(node)
    return first + last


def _operands(node: Node) -> list[Value]:
    """The node's inputs, and all that its blocks take from outside, such as reads of variables."""
    results = (value for block in node.blocks for value in block.outputs)
    inner = (value for block in node.blocks for each in block.nodes for value in _operands(each))
    return [*node.inputs, *node.measured_on, *results, *inner]


def only_read(program: Program) -> set[Value]:
    """The handles among a program's inputs whose variables it never writes."""
    handles = {value for value in program.inputs if value.dtype == tf.resource}
    written = {handle for node in program.nodes for handle in _written_by(node)}
    # If a written handle is the result of an op, it could be any variable.
    return handles - written if written <= handles else set()


def _written_by(node: Node) -> list[Value]:
    writes = node.is_stateful and node.type not in ("ReadVariableOp", "ResourceGather")
    return [value for value in node.inputs if writes and value.dtype == tf.resource]


def _first_reads(program: Program) -> Iterator[tuple[Value, Value]]:
    """The reads that give what a variable held when the step began, each with its handle."""
    inputs, untouched = set(program.inputs), set(program.inputs)
    for node in program.nodes:
        if node.type == "ReadVariableOp" and node.inputs[0] in untouched and not node.is_checked:
            yield node.outputs[0], node.inputs[0]
        written = _written_by(node)
        if not inputs.issuperset(written):
            break
        untouched.difference_update(written)


def _needed_by_shards(plan: Plan, is_repeated: Callable[[Value], bool]) -> set[Value]:
    """The whole values that the shards take, and the inputs of those that they compute again."""
    needed: set[Value] = set()
    for node in reversed(plan.program.nodes):
        if any(value in needed and is_repeated(value) for value in node.outputs):
            needed.update(node.inputs)
        for split in filter(None, plan.runs[node]):
            needed.update(value for value, need in split.needs(node) if need == WHOLE)
    return needed


def _can_be_repeated(plan: Plan, value: Value) -> bool:
    """Whether each shard could compute this whole value again and get the same result."""
    node = value.node
    if node is None or node.type not in RULES or node.outputs != [value]:
        return False
    is_plain = not (node.is_stateful or node.draws or node.is_checked or node.op.device)
    is_sized = all(each.nbytes or each.is_known for each in (*node.inputs, value))
    return is_plain and is_sized and plan.layout(value) == WHOLE and None in plan.runs[node]


def _made_in_place(
    plan: Plan, mirrored: set[Value], early: list[Value], statistics: set[Value]
) -> set[Value]:
    """The whole values that cost less to compute on each shard than to send there."""
    # For each large value that is not sent whole, this has the bytes that are sent in its place.
    traffic = dict.fromkeys(mirrored, 0)
    at_hand = {*early, *statistics}
    after_statistics = set(statistics)
    made = set()
    for node in plan.program.nodes:
        if not (node.outputs and _can_be_repeated(plan, value := node.outputs[0])):
            continue
        cost = sum(traffic.get(each, each.nbytes) for each in node.inputs)
        is_constant = value.is_known and value.is_small  # Each device makes these anyway.
        if value.nbytes >= LARGE_BYTES:
            if cost >= value.nbytes / 2:
                continue
            traffic[value] = cost
        elif any(each.nbytes >= LARGE_BYTES for each in node.inputs):
            continue
        elif not after_statistics.isdisjoint(node.inputs):
            after_statistics.add(value)
        elif is_constant or not all(
            v in at_hand or v.is_known or v.is_literal for v in node.inputs
        ):
            continue
        made.add(value)
        at_hand.add(value)
    return made


def _is_small_sum(plan: Plan, value: Value) -> bool:
    layout = plan.layout(value)
    is_sum = isinstance(layout, Partial) and layout.reduction == "Sum"
    return is_sum and value.dtype.is_floating and value.is_static and value.nbytes < LARGE_BYTES


def _late_sums(plan: Plan) -> list[Value]:
    whole = [node for node in plan.program.nodes if None in plan.runs[node]]
    awaited = _needed_by_shards(plan, lambda value: False)
    awaited.update(
        value for node in whole if node not in plan.after_shards for value in node.inputs
    )
    used = dict.fromkeys(value for node in whole for value in node.inputs)
    return [value for value in used if value not in awaited and _is_small_sum(plan, value)]
