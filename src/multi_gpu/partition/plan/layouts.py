"""Decides, for each node of a program, whether it runs whole or shard by shard.

Layouts flow forward from the batch. Demands then flow backward, so that values which depend on
no row, such as a dropout mask, are also made shard by shard when only shards use them.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from multi_gpu.partition.ir.layout import (
    COPIES,
    ITEMS,
    PRIVATE,
    SUM,
    WHOLE,
    Layout,
    Need,
    Plan,
    Rows,
    Sizes,
    Split,
)
from multi_gpu.partition.ir.shares import Units, selection_of
from multi_gpu.partition.ir.sizes import Open, Size
from multi_gpu.partition.ir.values import Node, Program, Value
from multi_gpu.partition.ir.work import heavy_work_and_its_sources, is_heavy, is_product
from multi_gpu.partition.plan.cuts import fits, is_usable
from multi_gpu.partition.plan.sums import is_product_of, shrinking_sums, terms_of
from multi_gpu.partition.rules import splits_of
from multi_gpu.partition.rules.draws import divides_under_xla

_LARGE_TABLE_BYTES = 2**22


class MustRunWhole(Exception):
    def __init__(self, node: Node | None) -> None:
        self.node = node


@dataclass
class Context:
    units: Units
    xla: bool
    weighs_sizes: bool = True
    keep_whole: set[Node] = field(default_factory=set)
    # Products that are divided on any axis, as they work on what was made of the rows.
    spread: set[Node] = field(default_factory=set)
    splits: dict[Node, list[Split]] = field(default_factory=dict)


class LayoutPlanner:
    """Plans one program. With `outer` it is a block, whose shards can meet only if it `spans`."""

    def __init__(
        self, program: Program, context: Context, outer: LayoutPlanner | None, spans: bool = True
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
        return (
            value in self.row_like
            or isinstance(layout := self.layout(value), Rows)
            or layout == ITEMS
        )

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
        raise NotImplementedError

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
            plan.runs[node] = list(
                dict.fromkeys([self._chosen.get(node)] if node.has_effects else runs)
            )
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
        # No node gives these, so nothing has checked them yet.
        for value in (*plan.program.inputs, *(value for value in demands if value.is_literal)):
            for need, user in demands.get(value, {}).items():
                self._check_conversion(value, need, user)
        if self.outer is not None:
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
                raise MustRunWhole(value.node)
            possible = need == WHOLE or _follows_from_whole(need)
        if not possible:
            raise MustRunWhole(user)


def _is_per_shard(layout: Need) -> bool:
    return isinstance(layout, Rows) or layout in (ITEMS, PRIVATE)


def _follows_from_whole(need: Layout) -> bool:
    """A whole value can be sliced, or be one term of a plain sum whose other terms are zero."""
    return isinstance(need, Rows) or need == SUM
