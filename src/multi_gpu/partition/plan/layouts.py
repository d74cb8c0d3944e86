"""Decides, for each node of a program, whether it runs whole or shard by shard.

A forward pass, `assign_layouts`, starts at the batch and picks the splits that take each value as
it is held. A backward pass, `trace_demands`, then finds the layouts in which each value is needed.
So a value that does not depend on the batch, such as a dropout mask, is also computed shard by
shard if only the shards use it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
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
    Split,
)
from multi_gpu.partition.ir.shares import Units, selection_of
from multi_gpu.partition.ir.sizes import Open, Size
from multi_gpu.partition.ir.values import Node, Program, Value
from multi_gpu.partition.ir.work import heavy_work_and_its_sources, is_heavy, is_product
from multi_gpu.partition.plan.cuts import fits, is_usable
from multi_gpu.partition.plan.sums import is_bilinear, shrinking_sums, terms_of
from multi_gpu.partition.rules import splits_of
from multi_gpu.partition.rules.draws import splits_under_xla

_LARGE_TABLE_BYTES = 2**22
# For each value, the layouts in which it is needed, each with a node that needs it so.
_Demands = dict[Value, dict[Layout, Node | None]]


class MustRunWhole(Exception):
    """The plan needs a change of layout that is impossible, unless this node runs whole."""

    def __init__(self, node: Node | None) -> None:
        self.node = node


@dataclass
class Context:
    """What the planners of a program and its blocks share, across all attempts at a plan."""

    units: Units
    xla: bool
    compares_bytes: bool = True
    keep_whole: set[Node] = field(default_factory=set)
    # Products that depend on the batch but were left whole, and may now be split on any axis.
    split_on_any_axis: set[Node] = field(default_factory=set)
    splits: dict[Node, list[Split]] = field(default_factory=dict)


class LayoutPlanner:
    """Plans a program, or with `outer`, one block of a loop, branch or call.

    The shards can exchange data inside a block only if it `spans` the devices.
    """

    def __init__(
        self, program: Program, context: Context, outer: LayoutPlanner | None, spans: bool = True
    ) -> None:
        self.plan = Plan(program, {})
        self.context = context
        self.outer = outer
        self.spans = spans
        self.from_batch: set[Value] = set()
        self.is_compiled: bool = outer.is_compiled if outer else context.xla
        # Whole values that still have the batch's rows, so that heavy work on them is worth
        # splitting.
        self.whole_with_rows: set[Value] = set()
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
        # Each shard's term of an embedding's gradient would be as large as the table. It is cheaper
        # to send the rows that were looked up to one device.
        is_update = node.type == "UnsortedSegmentSum" and node not in self._before_heavy_work
        if is_update and split.outputs == [SUM] and node.outputs[0].nbytes > _LARGE_TABLE_BYTES:
            return False
        return is_usable(node, split, self.context.units)

    def _splits(self, node: Node) -> list[Split]:
        context = self.context
        if node not in context.splits:
            splits = [] if node in context.keep_whole else splits_of(node)
            splits = splits_under_xla(node, splits) if self.is_compiled else splits
            context.splits[node] = [split for split in splits if self._is_usable(node, split)]
        return context.splits[node]

    def assign_layouts(self) -> None:
        for node in self.plan.program.nodes:
            split = self._split_blocks(node) if node.blocks else self._choose(node)
            if not self.from_batch.isdisjoint(node.inputs):
                self.from_batch.update(node.outputs)
            if split is not None:
                self._chosen[node] = split
                self.plan.layouts.update(zip(node.outputs, split.outputs, strict=True))
            elif node.draws or any(map(self._holds_rows, node.inputs)):
                self.whole_with_rows.update(filter(self._could_hold_rows, node.outputs))

    def _holds_rows(self, value: Value) -> bool:
        layout = self.layout(value)
        return value in self.whole_with_rows or isinstance(layout, Rows) or layout == ITEMS

    def _could_hold_rows(self, value: Value) -> bool:
        return value.is_opaque or not value.is_static or any(map(self._counts_rows, value.dims))

    def _counts_rows(self, size: Size) -> bool:
        unit = self.context.units.of(size)
        return unit in self.context.units.leading or selection_of(unit) is not None

    def products_left_whole(self) -> set[Node]:
        """Matrix products that depend on the batch but were not divided, such as an expert's.

        The optimizer's products do not count.
        """
        return {
            node
            for node, runs in self.plan.runs.items()
            if None in runs and is_product(node.type) and node not in self.plan.after_shards
            if self.context.units.shards > 1 and not self.from_batch.isdisjoint(node.inputs)
        }

    def _choose(self, node: Node) -> Split | None:
        """The split for a node without blocks, or None if it should run whole."""
        if any(_is_per_shard(self.layout(value)) for value in node.inputs):
            scored = [(self._score(node, split), split) for split in self._splits(node)]
            score, best = max(scored, key=lambda pair: pair[0], default=(0, None))
            if score or not (is_product(node.type) or node.type == "GatherV2"):
                return best if score else None
        if node in self._before_heavy_work and not any(v.is_opaque for v in node.inputs):
            for split in self._splits(node):
                if any(self._is_worth_dividing(node, *pair) for pair in split.needs(node)):
                    return split
        return self._pass_partial_sums(node)

    def _is_worth_dividing(self, node: Node, value: Value, need: Need) -> bool:
        if node in self.context.split_on_any_axis:
            return isinstance(need, Rows) and value in self.from_batch
        if value not in self.whole_with_rows or need != Rows(0):
            return False
        is_costly = is_product(node.type) or node.type == "GatherV2"
        return self._counts_rows(value.dims[0]) or (is_costly and isinstance(value.dims[0], Open))

    def _score(self, node: Node, split: Split) -> int:
        """Scores a split by how much of its input it can take without moving any data."""
        return sum(
            value.nbytes + 1 if self.context.compares_bytes else 1
            for value, need in split.needs(node)
            if _is_per_shard(need) and need == self.layout(value)
        )

    def _pass_partial_sums(self, node: Node) -> Split | None:
        """A split that runs a linear op on each shard's term of a sum, if that saves traffic.

        A weight that is used many times then has its gradient exchanged only once.
        """
        if node.is_checked or node in self.context.keep_whole:
            return None
        terms = terms_of(node)
        sums = [index for index, value in enumerate(node.inputs) if self.layout(value) == SUM]
        if len(sums) == 1 and node.inputs[sums[0]] in self._shrinking and is_bilinear(node):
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
        """Completes the plan, given the layouts in which the program's outputs are needed."""
        plan = self.plan
        plan.results = results
        demands = self._choose_runs()
        self._check_values_without_nodes(demands)
        plan.after_shards = self._nodes_after_shards()
        plan.unsplit = [each for node in plan.runs for each in self._unsplit_work(node)]
        plan.captures = self._captures(demands)
        return plan

    def _choose_runs(self) -> _Demands:
        """Walks back from the outputs, and gives each node only the runs that something needs."""
        plan = self.plan
        demands: _Demands = defaultdict(dict)
        for value, layout in zip(plan.program.outputs, plan.results, strict=True):
            demands[value][layout] = None
        measured = {source for value in plan.program.outputs for source in value.measured_on}
        for node in reversed(plan.program.nodes):
            # A value whose shape is read must be computed, but any layout will do.
            for value in measured.intersection(node.outputs):
                demands[value] = demands[value] or {self.layout(value): None}
            plan.runs[node] = self._runs_of(node, demands)
            for split in plan.runs[node]:
                taken = split.tensors_taken(node) if split else [(v, WHOLE) for v in node.inputs]
                for value, layout in taken:
                    demands[value][layout] = node
            if plan.runs[node]:
                measured.update(node.measured_on)
        return demands

    def _runs_of(self, node: Node, demands: _Demands) -> list[Split | None]:
        """The runs that serve the demands on a node. One with effects runs exactly once."""
        runs = [
            self._run_for(node, index, need, user)
            for index, value in enumerate(node.outputs)
            for need, user in demands.get(value, {}).items()
        ]
        return [self._chosen.get(node)] if node.has_effects else list(dict.fromkeys(runs))

    def _check_values_without_nodes(self, demands: _Demands) -> None:
        """Checks the demands on inputs and literals, which `_run_for` never sees."""
        for value in (*self.plan.program.inputs, *(each for each in demands if each.is_literal)):
            for need, user in demands.get(value, {}).items():
                self._check_conversion(value, need, user)

    def _nodes_after_shards(self) -> set[Node]:
        """The nodes that no shard depends on, and whose results have none of the batch's rows."""
        found: set[Node] = set()
        before_shards: set[Value] = set()
        for node in reversed(self.plan.program.nodes):
            if any(self.plan.runs[node]) or not before_shards.isdisjoint(node.outputs):
                before_shards.update(node.inputs)
            elif self.whole_with_rows.isdisjoint(node.outputs):
                found.add(node)
        return found

    def _unsplit_work(self, node: Node) -> Iterator[Node]:
        """The node if it does heavy work on rows while whole, and any such node in its blocks."""
        runs = self.plan.runs[node]
        if None in runs and is_heavy(node) and any(map(self._holds_rows, node.inputs)):
            yield node
        for split in runs:
            if split and split.spans:
                yield from (inner for block in split.blocks for inner in block.unsplit)

    def _captures(self, demands: _Demands) -> list[tuple[Value, Layout]]:
        if self.outer is None:
            return []
        outside = (value for value in demands if value not in self._own and not value.is_literal)
        return [(value, layout) for value in outside for layout in demands[value]]

    def _run_for(self, node: Node, index: int, need: Layout, user: Node | None) -> Split | None:
        """The run of `node` that serves a demand on one of its outputs."""
        # An item of a whole list is read whole and then sliced, since the list may not be
        # divisible.
        from_list = not node.outputs[index].is_opaque and any(v.is_opaque for v in node.inputs)
        if node not in self._chosen and _is_per_shard(need) and not from_list:
            for split in self._splits(node):
                if split.outputs[index] == need:
                    return split
        self._check_conversion(node.outputs[index], need, user)
        return self._chosen.get(node)

    def _check_conversion(self, value: Value, need: Layout, user: Node | None) -> None:
        """Raises `MustRunWhole` unless the value can be brought from its own layout to `need`."""
        layout = self.layout(value)
        if layout == need:
            return
        if not fits(value, need, self.context.units):
            raise MustRunWhole(user)
        can_join = self.spans and layout != PRIVATE and not value.is_opaque
        if layout not in (WHOLE, COPIES) and not can_join:
            raise MustRunWhole(value.node)
        # A whole tensor can be sliced, or be one term of a plain sum whose other terms are zero.
        follows_from_whole = (isinstance(need, Rows) or need == SUM) and not value.is_opaque
        if need != WHOLE and not follows_from_whole:
            raise MustRunWhole(user)


def _is_per_shard(layout: Need) -> bool:
    return isinstance(layout, Rows) or layout in (ITEMS, PRIVATE)
