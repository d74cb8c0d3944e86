"""Plans a program, and with it how the shards run each of its loops, branches and calls."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from multi_gpu.compat.op_types import LOOPS
from multi_gpu.partition.ir.layout import (
    COPIES,
    PRIVATE,
    WHOLE,
    Layout,
    Partial,
    Plan,
    Rows,
    Split,
)
from multi_gpu.partition.ir.shares import Units
from multi_gpu.partition.ir.values import CALLS, Node, Program, Value
from multi_gpu.partition.ir.work import is_heavy
from multi_gpu.partition.plan.cuts import fits
from multi_gpu.partition.plan.layouts import Context, LayoutPlanner, MustRunWhole
from multi_gpu.partition.plan.row_loops import RowLoop


def make_plan(
    program: Program,
    batch_inputs: Sequence[Value],
    rows: int,
    xla: bool,
    units: Units | None = None,
    compares_bytes: bool = True,
) -> Plan:
    """Plans a program whose `batch_inputs` hold `rows` rows, and whose outputs must be whole.

    It plans again whenever a node turns out to have to run whole, or a product was left whole that
    could be split on another axis. Without `compares_bytes`, sizes play no part in choosing a
    split.
    """
    context = Context(units or Units((rows,)), xla, compares_bytes)
    while True:
        context.splits.clear()
        planner = _Planner(program, context, outer=None)
        for value in batch_inputs:
            planner.whole_with_rows.add(value)
            planner.from_batch.add(value)
            is_cut = not value.is_opaque and fits(value, Rows(0), context.units)
            if is_cut and context.units.of(value.dims[0]) == context.units.leading[0]:
                planner.plan.layouts[value] = Rows(0)
        try:
            planner.assign_layouts()
            plan = planner.trace_demands([WHOLE] * len(program.outputs))
        except MustRunWhole as failure:
            assert failure.node is not None and failure.node not in context.keep_whole
            context.keep_whole.add(failure.node)
            continue
        if not (left := planner.products_left_whole() - context.split_on_any_axis):
            return plan
        context.split_on_any_axis |= left


class _Planner(LayoutPlanner):
    @functools.cached_property
    def _row_loops(self) -> dict[Value, RowLoop]:
        return {}

    def _split_blocks(self, node: Node) -> Split | None:
        """Gives each shard its own copy of a loop, branch or call, or lets one span the devices."""
        if node.is_checked or node in self.context.keep_whole:
            return None
        # Under XLA a draw must be compiled, and a shard's copy of a loop or branch might not be.
        is_copyable = node.type in CALLS or not (self.context.xla and node.draws)
        is_copyable &= not node.is_stateful
        if is_copyable and (split := self._split_row_loop(node) or self._try_blocks(node, False)):
            return split
        can_span = self.spans and node.type not in CALLS
        is_worth_spanning = is_heavy(node) and any(map(self._holds_rows, node.inputs))
        if can_span and is_worth_spanning and _keeps_state_in_variables(node):
            split = self._try_blocks(node, spans=True)
            if split and any(map(_divides_heavy_work, split.blocks)):
                return split
        return None

    def _split_row_loop(self, node: Node) -> Split | None:
        """If the loop takes one row in each iteration, lets each shard loop over its own rows."""
        loop = RowLoop(node, self.layout, self._row_loops) if node.type in LOOPS else None
        if loop is None or not loop.is_divisible():
            return None
        starts = [node.inputs[index] for index in node.carried]
        split = Split(list(loop.carried), node.at_carried(loop.carried, WHOLE), operands=starts)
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
            elif node.type in LOOPS:
                split = self._split_loop(node, spans)
            else:
                split = self._split_branch(node, spans)
        except MustRunWhole:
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
        planner.whole_with_rows = self.whole_with_rows | set(program.inputs if spans else ())
        planner.assign_layouts()
        return planner

    def _split_call(self, node: Node) -> Split:
        planner = self._block(node.blocks[0], spans=False, is_compiled=True)
        results = list(map(planner.layout, node.blocks[0].outputs))
        blocks = (planner.trace_demands(results),)
        return Split([], node.at_carried(results, WHOLE), operands=[], blocks=blocks)

    def _split_loop(self, node: Node, spans: bool) -> Split:
        condition, body = node.blocks
        starts = [node.inputs[index] for index in node.carried]
        carried = [_divided([self.layout(value)], Rows) for value in starts]
        while True:  # A state that starts whole may be divided after an iteration.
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
        return Split(list(carried), node.at_carried(carried, WHOLE), operands=starts, blocks=blocks)

    def _split_branch(self, node: Node, spans: bool) -> Split:
        planners = [self._block(program, spans) for program in node.blocks]
        # For each of the op's outputs, this has its layout in each branch.
        results: list[list[Layout]] = []
        for index, output in enumerate(node.outputs[: len(node.op.outputs)]):
            own = [planner.layout(planner.plan.program.outputs[index]) for planner in planners]
            own = [WHOLE if layout == COPIES else layout for layout in own]
            # Inside a loop, the gradient takes the optional from a list and cannot tell which
            # branch filled it, so all branches must use one layout.
            is_seen_by_branch = output.by_branch and self.outer is None
            results.append(own if is_seen_by_branch else [_divided(own, Rows | Partial)] * len(own))
        blocks = tuple(
            planner.trace_demands([layouts[index] for layouts in results])
            for index, planner in enumerate(planners)
        )
        outputs = [own[0] if len(set(own)) == 1 else PRIVATE for own in results]
        for output, own in zip(node.outputs, results, strict=False):
            views = own if len(set(own)) == 1 else list(map(_per_shard, own))
            outputs += views if output.by_branch else []
        return Split([WHOLE], outputs, operands=node.inputs[:1], blocks=blocks)


def _divides_heavy_work(plan: Plan) -> bool:
    return any(is_heavy(node) and any(runs) for node, runs in plan.runs.items())


def _keeps_state_in_variables(node: Node) -> bool:
    """Whether the node can be rebuilt without losing state, such as a raw sampler's position."""
    stateful = (inner for inner in node.walk() if inner.is_stateful and inner.type != "Assert")
    return all(any(value.dtype == tf.resource for value in inner.inputs) for inner in stateful)


def _divided(layouts: Sequence[Layout], kinds: Any) -> Layout:
    """The first layout that is of one of these kinds, or else `WHOLE`."""
    return next((layout for layout in layouts if isinstance(layout, kinds)), WHOLE)


def _per_shard(layout: Layout) -> Layout:
    return COPIES if layout == WHOLE else layout
