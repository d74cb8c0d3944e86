"""Finds loops that take one row a turn, as `map_fn` and its gradient do.

If the turns pass nothing on but sums, and the row's number serves only to index lists, then each
shard can run the loop on lists of its own rows.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.partition.ir.layout import COPIES, ITEMS, PRIVATE, SUM, WHOLE, Layout, Sizes, Split
from multi_gpu.partition.ir.sizes import Size
from multi_gpu.partition.ir.values import Node, Value
from multi_gpu.partition.read.inference import is_empty, is_one
from multi_gpu.partition.rules.bounds import as_stored


@dataclass
class RowLoop:
    carried: list[Layout] = field(default_factory=list)
    # The values from outside of which each shard takes its own.
    captured: dict[Value, Layout] = field(default_factory=dict)
    # The nodes that state the number of rows, for which a shard states its own.
    changed: dict[Node, Split] = field(default_factory=dict)
    row_numbers: set[Value] = field(default_factory=set)


def as_row_loop(
    node: Node, layout: Callable[[Value], Layout], earlier: dict[Value, RowLoop]
) -> RowLoop | None:
    """`earlier` has the row loops so far, by each of their outputs."""
    (condition, body), loop = node.blocks, RowLoop()
    lists = {value: ITEMS for value in node.inputs if layout(value) == ITEMS}
    users: dict[Value, list[tuple[Node, int]]] = defaultdict(list)
    for inner in (*condition.nodes, *body.nodes):
        for index, value in enumerate(inner.inputs):
            users[value].append((inner, index))
    starts = [node.inputs[index] for index in node.carried]
    forward = next((earlier[start] for start in starts if start in earlier), None)
    lengths = {value.contents.length for value in lists}
    row_lists, counters, steps = set(lists), set(), set()
    for start, tested, before, after in zip(
        starts, condition.inputs, body.inputs, body.outputs, strict=True
    ):
        step = after.node
        if step is None or (users[tested] and not _counts(start, before, step)):
            return None
        if _counts(start, before, step):
            counters |= {tested, before}
            loop.row_numbers |= {before} if forward is None else set()
            loop.carried.append(PRIVATE)
        elif is_one("PushBack", before, after) and is_empty(start) and len(users[before]) == 1:
            loop.carried.append(PRIVATE)
        elif is_one("PopBack", before, after) and forward and earlier.get(start) is forward:
            loop.row_numbers |= {v for v in step.outputs[1:] if as_stored(v) in forward.row_numbers}
            loop.carried.append(PRIVATE)
        elif is_one("SetItem", before, after):
            row_lists.add(before)
            lengths.add(start.contents.length)
            loop.carried.append(ITEMS)
        elif step.type in ("AddV2", "AddN") and len(users[before]) == 1 and before in step.inputs:
            blank = _blank_list_in(step, before)
            if not (blank or before.dtype.is_floating):
                return None
            if blank:
                row_lists.add(blank.outputs[0])
                lengths |= {start.contents.length, blank.outputs[0].contents.length}
                loop.changed[blank] = Split(
                    [WHOLE] * 2, [COPIES], _as_long, [blank.inputs[0], before]
                )
            loop.carried.append(ITEMS if blank else SUM)
        else:
            return None
        steps.add(step)
        if users[after] or before in body.outputs or body.outputs.count(after) > 1:
            return None
    if len(lengths) != 1 or (rows := lengths.pop()) is None or not (lists or forward):
        return None
    tests = _tests_of(condition.outputs[0])
    for test in tests:
        if test is None or test.inputs[0] not in counters:
            return None
        bound = test.inputs[1]
        if forward and earlier.get(bound) is forward:
            loop.captured[bound] = PRIVATE
        elif not forward and np.asarray(bound.entries).tolist() == rows:
            loop.changed[test] = _below_own_count(test, rows)
        else:
            return None

    def is_access(user: Node) -> bool:
        takes_item = user.type == "TensorListGetItem" or (
            user.type == "TensorListSetItem"
            and {user, *(n for n, _ in users[user.outputs[0]])} & steps
        )
        return (
            bool(takes_item) and user.inputs[0] in row_lists and user.inputs[1] in loop.row_numbers
        )

    for value in row_lists:
        if not all(at == 0 and is_access(user) for user, at in users[value]):
            return None
    for value in (*counters, *loop.row_numbers, *loop.captured):
        for user, at in users[value]:
            is_kept = (
                user in steps and user.type == "TensorListPushBack" and value in loop.row_numbers
            )
            counts_on = user in steps and value in counters and user.outputs[0].is_index
            if not (user in tests or is_kept or counts_on or (at == 1 and is_access(user))):
                return None
    loop.captured |= lists
    return loop


def _counts(start: Value, before: Value, step: Node) -> bool:
    if step.type != "AddV2" or step.inputs[0] is not before or not before.is_index:
        return False
    return [np.asarray(value.entries).tolist() for value in (start, step.inputs[1])] == [0, 1]


def _blank_list_in(addition: Node, total: Value) -> Node | None:
    """A gradient adds to its list a new one that has only this turn's item."""
    others = [value.node for value in addition.inputs if value is not total]
    if len(others) != 1 or others[0] is None or others[0].type != "TensorListSetItem":
        return None
    blank = others[0].inputs[0].node
    return blank if blank is not None and blank.type == "TensorListReserve" else None


def _tests_of(condition: Value) -> list[Node | None]:
    node = condition.node
    if node is not None and node.type == "LogicalAnd":
        return [test for value in node.inputs for test in _tests_of(value)]
    return [node if node is not None and node.type == "Less" else None]


def _below_own_count(test: Node, rows: Size) -> Split:
    return Split([WHOLE, Sizes((rows,), 0)], [COPIES], lambda _, x, __: [x[0] < x[1][0]])


def _as_long(node: Node, inputs: list[tf.Tensor], _: object) -> list[tf.Tensor]:
    return graphs.copy_op(
        node.op, [inputs[0], tf.raw_ops.TensorListLength(input_handle=inputs[1])], "list"
    )
