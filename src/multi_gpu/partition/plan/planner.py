"""Decides, for each node of a program, whether it runs whole or shard by shard.

Layouts flow forward from the batch. Demands then flow backward, so that values which depend on
no row, such as a dropout mask, are also made shard by shard when only shards use them.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from multi_gpu.partition.ir.layout import (
    COPIES,
    ITEMS,
    PRIVATE,
    SUM,
    WHOLE,
    Layout,
    Need,
    Partial,
    Plan,
    Rows,
    Sizes,
    Split,
)
from multi_gpu.partition.ir.shares import Units, selection_of
from multi_gpu.partition.ir.sizes import Open, Size
from multi_gpu.partition.ir.values import CALLS, LOOPS, Node, Program, Value
from multi_gpu.partition.ir.work import heavy_work_and_its_sources, is_heavy, is_product
from multi_gpu.partition.plan.cuts import fits, is_usable
from multi_gpu.partition.plan.row_loops import RowLoop, as_row_loop
from multi_gpu.partition.plan.sums import is_product_of, shrinking_sums, terms_of
from multi_gpu.partition.rules import splits_of
from multi_gpu.partition.rules.draws import divides_under_xla
from multi_gpu.sharding import Sharding


_LARGE_TABLE_BYTES = 2**22


class _MustRunWhole(Exception):
    def __init__(self, node: Node | None) -> None:
        self.node = node


def make_plan(
    program: Program,
    batch_inputs: Sequence[Value],
    rows: int,
    xla: bool,
    units: Units | None = None,
    sharding: Sharding | None = None,
) -> Plan:
    """Plan a program whose `batch_inputs` hold `rows` rows, with all its outputs whole."""
    context = _Context(units or Units((rows,)), xla)
    if sharding is not None:
        context.can_span = sharding.cluster is None  # workers meet only in collectives
        context.weighs_sizes = not sharding.rounds_as_if_open
    while True:
        context.splits.clear()
        planner = _Planner(program, context, outer=None)
        for value in batch_inputs:
            planner.row_like.add(value)
            planner.from_rows.add(value)
            is_cut = not value.is_opaque and fits(value, Rows(0), context.units)
            if is_cut and context.units.of(value.dims[0]) == context.units.leading[0]:
                planner.plan.layouts[value] = Rows(0)
        try:
            planner.assign_layouts()
            plan = planner.trace_demands([WHOLE] * len(program.outputs))
        except _MustRunWhole as failure:
            assert failure.node is not None and failure.node not in context.keep_whole
            context.keep_whole.add(failure.node)
            continue
        if not (left := planner.products_left_whole() - context.spread):
            return plan
        context.spread |= left


@dataclass
class _Context:
    units: Units
    xla: bool
    can_span: bool = False
    weighs_sizes: bool = True
    keep_whole: set[Node] = field(default_factory=set)
    # Products that are divided on any axis, as they work on what was made of the rows.
    spread: set[Node] = field(default_factory=set)
    splits: dict[Node, list[Split]] = field(default_factory=dict)


class _Planner:
    """Plans one program. With `outer` it is a block, whose shards can meet only if it `spans`."""

    def __init__(
        self, program: Program, context: _Context, outer: _Planner | None, spans: bool = True
    ) -> None:
        self.plan = Plan(program, {})
        self.context = context
        self.outer = outer
        self.spans = spans
        self.from_rows: set[Value] = set()
        self.is_compiled: bool = outer.is_compiled if outer else context.xla
        # Whole values that hold rows all the same, so that heavy work on them is worth splitting.
        self.row_like: set[Value] = set()
        self._chosen: dict[Node, Split] = {}
        self._row_loops: dict[Value, RowLoop] = {}
        self._own = {*program.inputs, *(value for node in program.nodes for value in node.outputs)}
        self._uses = Counter(value for node in program.nodes for value in node.inputs)
        self._uses.update(program.outputs)
        self._before_heavy_work = heavy_work_and_its_sources(program)
        self._shrinking = set() if outer else shrinking_sums(program)

    def layout(self, value: Value) -> Layout:
        if self.outer is None or value in self._own:
            return self.plan.layout(value)
        layout = self.outer.layout(value)
        return layout if _is_per_shard(layout) else WHOLE

    def _is_usable(self, node: Node, split: Split) -> bool:
        # A sum over shards is as large as the table, where a whole op takes only the rows used.
        is_update = node.type == "UnsortedSegmentSum" and node not in self._before_heavy_work
        if is_update and split.outputs == [SUM] and node.outputs[0].nbytes > _LARGE_TABLE_BYTES:
            return False
        return is_usable(node, split, self.context.units)

    def _splits(self, node: Node) -> list[Split]:
        context = self.context
        if node not in context.splits:
            barred = node in context.keep_whole or (
                self.is_compiled and not divides_under_xla(node)
            )
            splits = [] if barred else splits_of(node)
            context.splits[node] = [split for split in splits if self._is_usable(node, split)]
        return context.splits[node]

    def assign_layouts(self) -> None:
        for node in self.plan.program.nodes:
            split = self._split_blocks(node) if node.blocks else self._choose(node)
            if not self.from_rows.isdisjoint(node.inputs):
                self.from_rows.update(node.outputs)
            if split is not None:
                self._chosen[node] = split
                self.plan.layouts.update(zip(node.outputs, split.outputs, strict=True))
            elif node.draws or any(map(self._holds_rows, node.inputs)):
                self.row_like.update(filter(self._could_hold_rows, node.outputs))

    def _holds_rows(self, value: Value) -> bool:
        return value in self.row_like or isinstance(layout := self.layout(value), Rows) or layout == ITEMS

    def _could_hold_rows(self, value: Value) -> bool:
        return value.is_opaque or not value.is_static or any(map(self._counts_rows, value.dims))

    def _counts_rows(self, size: Size) -> bool:
        unit = self.context.units.of(size)
        return unit in self.context.units.leading or selection_of(unit) is not None

    def products_left_whole(self) -> set[Node]:
        """Those between the rows' own work, as an expert's are. The optimizer's come after it."""
        return {
            node
            for node, runs in self.plan.runs.items()
            if None in runs and is_product(node.type) and node not in self.plan.tail
            if self.context.units.shards > 1 and not self.from_rows.isdisjoint(node.inputs)
        }

    def _choose(self, node: Node) -> Split | None:
        if any(_is_per_shard(self.layout(value)) for value in node.inputs):
            scored = [(self._agreement(node, split), split) for split in self._splits(node)]
            score, best = max(scored, key=lambda pair: pair[0], default=(0, None))
            if score or not (is_product(node.type) or node.type == "GatherV2"):
                return best if score else None
        if node in self._before_heavy_work and not any(v.is_opaque for v in node.inputs):
            for split in self._splits(node):
                if any(self._is_worth_dividing(node, *pair) for pair in split.needs(node)):
                    return split
        return self._pass_partial_sums(node)

    def _is_worth_dividing(self, node: Node, value: Value, need: Need) -> bool:
        if node in self.context.spread:
            return isinstance(need, Rows) and value in self.from_rows
        if value not in self.row_like or need != Rows(0):
            return False
        is_costly = is_product(node.type) or node.type == "GatherV2"
        return self._counts_rows(value.dims[0]) or (is_costly and isinstance(value.dims[0], Open))

    def _agreement(self, node: Node, split: Split) -> int:
        """How much of its input a split can use where it already is."""
        return sum(
            value.nbytes * self.context.weighs_sizes + 1
            for value, need in split.needs(node)
            if _is_per_shard(need) and need == self.layout(value)
        )

    def _pass_partial_sums(self, node: Node) -> Split | None:
        """Put off combining a sum, so that a weight used many times is exchanged once."""
        if node.is_checked or node in self.context.keep_whole:
            return None
        terms = terms_of(node)
        sums = [index for index, value in enumerate(node.inputs) if self.layout(value) == SUM]
        if len(sums) == 1 and node.inputs[sums[0]] in self._shrinking and is_product_of(node):
            terms, worthwhile = sums, True
        elif self.outer is not None:
            worthwhile = not set(terms).isdisjoint(sums)
        else:
            given = [node.inputs[index] for index in terms if index in sums]
            worthwhile = 0 < len(given) == len(terms) and all(
                self._uses[value] == 1 or value in self._shrinking for value in given
            )
        if not worthwhile:
            return None
        split = Split([SUM if i in terms else WHOLE for i in range(len(node.inputs))], [SUM])
        return split if self._is_usable(node, split) else None

    def _split_blocks(self, node: Node) -> Split | None:
        """Give each shard its own copy of a loop, branch or call, or else let one span them all."""
        if node.is_checked or node in self.context.keep_whole:
            return None
        # Only a whole loop or branch is sure to be compiled.
        is_copyable = node.type in CALLS or not (self.context.xla and node.draws)
        if is_copyable and not node.is_stateful:
            if split := self._split_turns(node) or self._try_blocks(node, spans=False):
                return split
        can_span = self.spans and self.context.can_span and node.type not in CALLS
        if can_span and is_heavy(node) and any(map(self._holds_rows, node.inputs)):
            split = self._try_blocks(node, spans=True) if _keeps_state_in_variables(node) else None
            runs = (item for block in (split.blocks if split else ()) for item in block.runs.items())
            return split if any(is_heavy(inner) and any(each) for inner, each in runs) else None
        return None

    def _split_turns(self, node: Node) -> Split | None:
        loop = as_row_loop(node, self.layout, self._row_loops) if node.type in LOOPS else None
        if loop is None:
            return None
        starts = [node.inputs[index] for index in node.carried]
        split = Split(list(loop.carried), _at_carried(node, loop.carried), operands=starts)
        split.inputs = [
            WHOLE if layout == PRIVATE and start.is_index else layout
            for start, layout in zip(starts, loop.carried, strict=True)
        ]
        for program in node.blocks:
            planner = _Planner(program, self.context, self, spans=False)
            planner._chosen = loop.changed
            plan = planner.trace_demands([WHOLE] * len(program.outputs))
            starts += [value for value, _ in plan.captures]
            split.inputs += [loop.captured.get(value, WHOLE) for value, _ in plan.captures]
            split.blocks += (plan,)
        self._row_loops |= dict.fromkeys(node.outputs, loop)
        return split

    def _try_blocks(self, node: Node, spans: bool) -> Split | None:
        try:
            if node.type in CALLS:
                split = self._split_call(node)
            else:
                split = (self._split_loop if node.type in LOOPS else self._split_branch)(node, spans)
        except _MustRunWhole:
            return None
        for block in split.blocks:
            assert split.operands is not None
            split.operands += [value for value, _ in block.captures]
            split.inputs += [need for _, need in block.captures]
        split.spans = spans
        split.outputs = split.outputs if spans else list(map(_per_shard, split.outputs))
        divides = spans or any(isinstance(need, Rows) for need in split.inputs)
        return split if divides and self._is_usable(node, split) else None

    def _block(
        self, program: Program, spans: bool, given: Sequence[Layout] = (), is_compiled: bool = False
    ) -> _Planner:
        planner = _Planner(program, self.context, self, spans)
        planner.is_compiled |= is_compiled
        planner.plan.layouts.update(zip(program.inputs, given, strict=True))
        planner.row_like = self.row_like | set(program.inputs if spans else ())
        planner.assign_layouts()
        return planner

    def _split_call(self, node: Node) -> Split:
        planner = self._block(node.blocks[0], spans=False, is_compiled=True)
        results = list(map(planner.layout, node.blocks[0].outputs))
        blocks = (planner.trace_demands(results),)
        return Split([], _at_carried(node, results), operands=[], blocks=blocks)

    def _split_loop(self, node: Node, spans: bool) -> Split:
        condition, body = node.blocks
        starts = [node.inputs[index] for index in node.carried]
        carried = [_divided([self.layout(value)], Rows) for value in starts]
        while True:  # a state that starts whole may be divided after one turn
            planner = self._block(body, spans, carried)
            after = [
                _divided([before, planner.layout(value)], Rows | Partial)
                for before, value in zip(carried, body.outputs, strict=True)
            ]
            if after == carried:
                break
            carried = after
        blocks = (
            self._block(condition, spans, carried).trace_demands([WHOLE]),
            planner.trace_demands(carried),
        )
        return Split(list(carried), _at_carried(node, carried), operands=starts, blocks=blocks)

    def _split_branch(self, node: Node, spans: bool) -> Split:
        planners = [self._block(program, spans) for program in node.blocks]
        results: list[list[Layout]] = []  # for each of the op's outputs, its layout in each branch
        for index, output in enumerate(node.outputs[: len(node.op.outputs)]):
            own = [planner.layout(planner.plan.program.outputs[index]) for planner in planners]
            own = [WHOLE if layout == COPIES else layout for layout in own]
            # In a loop, the gradient gets the optional from a list and not branch by branch.
            is_seen_by_branch = output.by_branch and self.outer is None
            results.append(own if is_seen_by_branch else [_divided(own, Rows | Partial)] * 2)
        blocks = tuple(
            planner.trace_demands([layouts[index] for layouts in results])
            for index, planner in enumerate(planners)
        )
        outputs = [one if one == other else PRIVATE for one, other in results]
        for output, (one, other) in zip(node.outputs, results, strict=False):
            views = [one, other] if one == other else [_per_shard(one), _per_shard(other)]
            outputs += views if output.by_branch else []
        return Split([WHOLE], outputs, operands=node.inputs[:1], blocks=blocks)

    def trace_demands(self, results: list[Layout]) -> Plan:
        """Walk back from the results, and keep only the runs that something needs."""
        plan = self.plan
        plan.results = results
        demands: dict[Value, dict[Layout, Node | None]] = defaultdict(dict)
        for value, layout in zip(plan.program.outputs, results, strict=True):
            demands[value][layout] = None
        before_shards: set[Value] = set()
        measured = {source for value in plan.program.outputs for source in value.measured_on}
        for node in reversed(plan.program.nodes):
            for value in measured.intersection(node.outputs):
                demands[value] = demands[value] or {self.layout(value): None}
            runs = [
                self._run_for(node, index, need, user)
                for index, value in enumerate(node.outputs)
                for need, user in demands.get(value, {}).items()
            ]
            plan.runs[node] = list(dict.fromkeys([self._chosen.get(node)] if node.has_effects else runs))
            measured.update(node.measured_on if plan.runs[node] else ())
            for split in plan.runs[node]:
                for value, need in (
                    split.needs(node) if split else [(v, WHOLE) for v in node.inputs]
                ):
                    if need is not None and not isinstance(need, Sizes):
                        demands[value][need] = node
            if any(plan.runs[node]) or not before_shards.isdisjoint(node.outputs):
                before_shards.update(node.inputs)
            elif self.row_like.isdisjoint(node.outputs):
                plan.tail.add(node)
            if (
                None in plan.runs[node]
                and is_heavy(node)
                and any(map(self._holds_rows, node.inputs))
            ):
                plan.unsplit.append(node)
            spanning = (split for split in plan.runs[node] if split and split.spans)
            plan.unsplit += [each for split in spanning for b in split.blocks for each in b.unsplit]
        if self.outer is not None:
            for value in plan.program.inputs:
                for need, user in demands.get(value, {}).items():
                    self._check_conversion(value, need, user)
            plan.captures = [
                (value, need)
                for value, needs in demands.items()
                if value not in self._own and not value.is_literal
                for need in needs
            ]
        return plan

    def _run_for(self, node: Node, index: int, need: Layout, user: Node | None) -> Split | None:
        """The run of `node` that serves a demand on one of its outputs."""
        # An item of a whole list is sliced: the list itself may not be divisible.
        from_list = not node.outputs[index].is_opaque and any(v.is_opaque for v in node.inputs)
        if node not in self._chosen and _is_per_shard(need) and not from_list:
            for split in self._splits(node):
                if split.outputs[index] == need:
                    return split
        self._check_conversion(node.outputs[index], need, user)
        return self._chosen.get(node)

    def _check_conversion(self, value: Value, need: Layout, user: Node | None) -> None:
        layout = self.layout(value)
        if layout == need or not fits(value, need, self.context.units):
            possible = layout == need
        elif layout in (WHOLE, COPIES):
            possible = need == WHOLE or (_follows_from_whole(need) and not value.is_opaque)
        else:
            can_join = self.spans and layout != PRIVATE and not value.is_opaque
            if not can_join:
                raise _MustRunWhole(value.node)
            possible = need == WHOLE or _follows_from_whole(need)
        if not possible:
            raise _MustRunWhole(user)


def _keeps_state_in_variables(node: Node) -> bool:
    """Other state, such as a raw sampler's, lives in a kernel of the loop or branch as it is."""
    stateful = (inner for inner in node.walk() if inner.is_stateful and inner.type != "Assert")
    return all(any(value.dtype == tf.resource for value in inner.inputs) for inner in stateful)


def _at_carried(node: Node, layouts: Sequence[Layout]) -> list[Layout]:
    by_index = dict(zip(node.carried, layouts, strict=True))
    return [by_index.get(index, WHOLE) for index in range(len(node.outputs))]


def _is_per_shard(layout: Need) -> bool:
    return isinstance(layout, Rows) or layout in (ITEMS, PRIVATE)


def _follows_from_whole(need: Layout) -> bool:
    """A whole value can be sliced, or be one term of a plain sum whose other terms are zero."""
    return isinstance(need, Rows) or need == SUM


def _divided(layouts: Sequence[Layout], kinds: Any) -> Layout:
    """The first layout of one of these kinds, or whole."""
    return next((layout for layout in layouts if isinstance(layout, kinds)), WHOLE)


def _per_shard(layout: Layout) -> Layout:
    return COPIES if layout == WHOLE else layout
