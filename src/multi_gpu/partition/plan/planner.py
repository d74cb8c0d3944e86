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
from multi_gpu.partition.ir.values import CALLS, LOOPS, Node, Program, Value
from multi_gpu.partition.ir.work import heavy_work_and_its_sources, is_heavy
from multi_gpu.partition.plan.sums import is_product_of, shrinking_sums, terms_of
from multi_gpu.partition.rules import splits_of
from multi_gpu.partition.rules.draws import divides_under_xla


class _MustRunWhole(Exception):
    def __init__(self, node: Node | None) -> None:
        self.node = node


def make_plan(program: Program, batch_inputs: Sequence[Value], rows: int, xla: bool) -> Plan:
    """Plan a program whose `batch_inputs` hold `rows` rows, with all its outputs whole."""
    keep_whole: set[Node] = set()
    while True:
        planner = _Planner(program, _Context(rows, xla, keep_whole), outer=None)
        for value in batch_inputs:
            planner.row_like.add(value)
            if planner.fits(value, Rows(0)) and not value.is_opaque:
                planner.plan.layouts[value] = Rows(0)
        try:
            planner.assign_layouts()
            return planner.trace_demands([WHOLE] * len(program.outputs))
        except _MustRunWhole as failure:
            assert failure.node is not None and failure.node not in keep_whole
            keep_whole.add(failure.node)


@dataclass
class _Context:
    rows: int
    xla: bool
    keep_whole: set[Node]
    splits: dict[Node, list[Split]] = field(default_factory=dict)


class _Planner:
    """Plans one program. With `outer` it is a block, which each shard must run on its own."""

    def __init__(self, program: Program, context: _Context, outer: _Planner | None) -> None:
        self.plan = Plan(program, {})
        self.context = context
        self.outer = outer
        self.is_compiled: bool = outer.is_compiled if outer else context.xla
        # Whole values that hold rows all the same, so that heavy work on them is worth splitting.
        self.row_like: set[Value] = set()
        self._chosen: dict[Node, Split] = {}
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

    def fits(self, value: Value, layout: Need) -> bool:
        if not isinstance(layout, Rows | Partial):
            return True
        if value.is_opaque:
            return value.dtype == tf.variant and isinstance(layout, Rows)
        if not value.nbytes:
            return False
        if isinstance(layout, Partial):
            return True
        return layout.axis < value.rank and value.dims[layout.axis] % self.context.rows == 0

    def _is_usable(self, node: Node, split: Split) -> bool:
        pairs = [*split.needs(node), *zip(node.outputs, split.outputs, strict=True)]
        fits = all(self.fits(value, layout) for value, layout in pairs)
        return fits and split.holds_for(self.context.rows)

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
            if split is not None:
                self._chosen[node] = split
                self.plan.layouts.update(zip(node.outputs, split.outputs, strict=True))
            elif node.draws or any(map(self._holds_rows, node.inputs)):
                self.row_like.update(filter(self._could_hold_rows, node.outputs))

    def _holds_rows(self, value: Value) -> bool:
        return value in self.row_like or isinstance(self.layout(value), Rows)

    def _could_hold_rows(self, value: Value) -> bool:
        rows = self.context.rows
        return value.is_opaque or not value.is_static or any(d % rows == 0 for d in value.dims)

    def _choose(self, node: Node) -> Split | None:
        if any(_is_per_shard(self.layout(value)) for value in node.inputs):
            scored = [(self._agreement(node, split), split) for split in self._splits(node)]
            score, best = max(scored, key=lambda pair: pair[0], default=(0, None))
            return best if score else None
        if node in self._before_heavy_work:
            for split in self._splits(node):
                if any(
                    value in self.row_like and need == Rows(0) for value, need in split.needs(node)
                ) and not any(value.is_opaque for value in node.inputs):
                    return split
        return self._pass_partial_sums(node)

    def _agreement(self, node: Node, split: Split) -> int:
        """How much of its input a split can use where it already is."""
        return sum(
            value.nbytes + 1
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
        """Give each shard its own copy of a loop, branch or call, if the copies need not meet."""
        if node.is_stateful or node.is_checked or node in self.context.keep_whole:
            return None
        try:
            if node.type in CALLS:
                split = self._split_call(node)
            elif self.context.xla and node.draws:  # only a whole one is sure to be compiled
                return None
            else:
                split = self._split_loop(node) if node.type in LOOPS else self._split_branch(node)
        except _MustRunWhole:
            return None
        for block in split.blocks:
            assert split.operands is not None
            split.operands += [value for value, _ in block.captures]
            split.inputs += [need for _, need in block.captures]
        divides = any(isinstance(need, Rows) for need in split.inputs)
        return split if divides and self._is_usable(node, split) else None

    def _block(
        self, program: Program, parameters: Sequence[Layout] = (), is_compiled: bool = False
    ) -> _Planner:
        planner = _Planner(program, self.context, outer=self)
        planner.is_compiled |= is_compiled
        planner.plan.layouts.update(zip(program.inputs, parameters, strict=True))
        planner.row_like = set(self.row_like)
        planner.assign_layouts()
        return planner

    def _split_call(self, node: Node) -> Split:
        planner = self._block(node.blocks[0], is_compiled=True)
        results = list(map(planner.layout, node.blocks[0].outputs))
        by_index = dict(zip(node.carried, results, strict=True))
        outputs = [_per_shard(by_index.get(index, WHOLE)) for index in range(len(node.outputs))]
        return Split([], outputs, operands=[], blocks=(planner.trace_demands(results),))

    def _split_loop(self, node: Node) -> Split:
        condition, body = node.blocks
        starts = [node.inputs[index] for index in node.carried]
        carried = [_divided([self.layout(value)], Rows) for value in starts]
        while True:  # a state that starts whole may be divided after one turn
            planner = self._block(body, carried)
            after = [
                _divided([before, planner.layout(value)], Rows | Partial)
                for before, value in zip(carried, body.outputs, strict=True)
            ]
            if after == carried:
                break
            carried = after
        blocks = (
            self._block(condition, carried).trace_demands([WHOLE]),
            planner.trace_demands(carried),
        )
        by_index = dict(zip(node.carried, carried, strict=True))
        outputs = [_per_shard(by_index.get(index, WHOLE)) for index in range(len(node.outputs))]
        return Split(list(carried), outputs, operands=starts, blocks=blocks)

    def _split_branch(self, node: Node) -> Split:
        planners = [self._block(program) for program in node.blocks]
        results: list[list[Layout]] = []  # for each of the op's outputs, its layout in each branch
        for index, output in enumerate(node.outputs[: len(node.op.outputs)]):
            own = [planner.layout(planner.plan.program.outputs[index]) for planner in planners]
            # In a loop, the gradient gets the optional from a list and not branch by branch.
            is_seen_by_branch = output.by_branch and self.outer is None
            results.append(own if is_seen_by_branch else [_divided(own, Rows | Partial)] * 2)
        blocks = tuple(
            planner.trace_demands([layouts[index] for layouts in results])
            for index, planner in enumerate(planners)
        )
        outputs = [one if one == other else PRIVATE for one, other in results]
        for output, layouts in zip(node.outputs, results, strict=False):
            outputs += layouts if output.by_branch else []
        return Split(
            [WHOLE], list(map(_per_shard, outputs)), operands=node.inputs[:1], blocks=blocks
        )

    def trace_demands(self, results: list[Layout]) -> Plan:
        """Walk back from the results, and keep only the runs that something needs."""
        plan = self.plan
        plan.results = results
        demands: dict[Value, dict[Layout, Node | None]] = defaultdict(dict)
        for value, layout in zip(plan.program.outputs, results, strict=True):
            demands[value][layout] = None
        before_shards: set[Value] = set()
        for node in reversed(plan.program.nodes):
            runs = [
                self._run_for(node, index, need, user)
                for index, value in enumerate(node.outputs)
                for need, user in demands.get(value, {}).items()
            ]
            plan.runs[node] = list(dict.fromkeys([None] if node.has_effects else runs))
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
        if self.outer is not None:
            for value in plan.program.inputs:
                for need, user in demands.get(value, {}).items():
                    self._check_conversion(value, need, user)
            plan.captures = [
                (value, need)
                for value, needs in demands.items()
                if value not in self._own
                for need in needs
            ]
        return plan

    def _run_for(self, node: Node, index: int, need: Layout, user: Node | None) -> Split | None:
        """The run of `node` that serves a demand on one of its outputs."""
        # An item of a whole list is sliced: the list itself may not be divisible.
        from_list = not node.outputs[index].is_opaque and any(v.is_opaque for v in node.inputs)
        if node not in self._chosen and isinstance(need, Rows) and not from_list:
            for split in self._splits(node):
                if split.outputs[index] == need:
                    return split
        self._check_conversion(node.outputs[index], need, user)
        return self._chosen.get(node)

    def _check_conversion(self, value: Value, need: Layout, user: Node | None) -> None:
        layout = self.layout(value)
        if layout == need or not self.fits(value, need):
            possible = layout == need
        elif layout in (WHOLE, COPIES):
            possible = need == WHOLE or (_follows_from_whole(need) and not value.is_opaque)
        else:
            can_join = self.outer is None and layout != PRIVATE and not value.is_opaque
            if not can_join:
                raise _MustRunWhole(value.node)
            possible = need == WHOLE or _follows_from_whole(need)
        if not possible:
            raise _MustRunWhole(user)


def _is_per_shard(layout: Need) -> bool:
    return isinstance(layout, Rows) or layout == PRIVATE


def _follows_from_whole(need: Layout) -> bool:
    """A whole value can be sliced, or be one term of a plain sum whose other terms are zero."""
    return isinstance(need, Rows) or need == SUM


def _divided(layouts: Sequence[Layout], kinds: Any) -> Layout:
    """The first layout of one of these kinds, or whole."""
    return next((layout for layout in layouts if isinstance(layout, kinds)), WHOLE)


def _per_shard(layout: Layout) -> Layout:
    return COPIES if layout == WHOLE else layout
