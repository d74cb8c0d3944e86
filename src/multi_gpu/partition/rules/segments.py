"""Gathers, and the sums by segment and scatters that are their gradients."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.partition.ir.layout import SUM, WHOLE, Need, Rows, Sizes, Split
from multi_gpu.partition.ir.shares import Share
from multi_gpu.partition.ir.values import Node, Value
from multi_gpu.partition.rules.bounds import Bounds, as_stored, bounds_of, mask_index_depth
from multi_gpu.partition.rules.factors import Factors, factors, splits_from
from multi_gpu.partition.rules.registry import Shapes, axes_of, entries, named_axes, rule, sizing


@factors("GatherV2 GatherNd")
def _gathered(node: Node) -> Factors:
    table, indices = ([(role, axis) for axis in axes_of(node.inputs[role])] for role in (0, 1))
    if node.type == "GatherNd":
        depth = node.inputs[1].shape[-1]
        if depth is None:
            return Factors([], [[None] * node.outputs[0].rank])
        # The table is never split, because the op refuses an empty part of it.
        return Factors([table, indices], [indices[:-1] + table[depth:]], table, reduction=None)
    (axis,) = named_axes(node.inputs[2], len(table))
    shared = len(indices[: node.attr("batch_dims")])
    result = table[:axis] + indices[shared:] + table[axis + 1 :]
    return Factors([table, table[:shared] + indices[shared:]], [result], reduction=None)


@rule("GatherV2 GatherNd")
def _gather(node: Node) -> Iterator[Split]:
    table, described = node.inputs[0], _gathered(node)
    if (0, 0) not in described.outputs[0]:
        needs: list[Need] = [Rows(0), Rows(0), WHOLE]
        yield from _within_own_rows(node, table, needs[: len(node.inputs)], 1)
    # It is cheaper to look up a few rows on a large table's device than to copy it to every shard.
    is_copied = table.is_kept_everywhere or table.nbytes <= node.outputs[0].nbytes
    yield from (s for s in splits_from(described, node) if is_copied or s.inputs[0] != WHOLE)


def _within_own_rows(node: Node, rows: Value, needs: Sequence[Need], at: int) -> Iterator[Split]:
    """A split in which each shard indexes only its own part of `rows`.

    It exists if operand `at` holds the positions that a mask over those rows selects.
    """

    def emit(node: Node, inputs: list[tf.Tensor], shard: Share) -> list[tf.Tensor]:
        start = [shard.offset_in(rows.dims[0])] + [0] * (depth - 1)
        own = inputs[at] - tf.cast(shard.measure(start), inputs[at].dtype)
        return graphs.copy_op(node.op, [*inputs[:at], own, *inputs[at + 1 :]], "own")

    has_coordinates = node.type not in ("GatherV2", "UnsortedSegmentSum")
    if depth := rows.rank and mask_index_depth(node.inputs[at], rows.dims[0], has_coordinates):
        yield Split(list(needs), [Rows(0)], emit, cuts_differ=True)


@sizing("ResourceGather")
def _looked_up(node: Node) -> Shapes:
    indices = node.inputs[1].dims
    return [[*indices, *[None] * (node.outputs[0].rank - len(indices))]]


@sizing("ScatterNd UnsortedSegmentSum")
def _scattered(node: Node) -> Shapes:
    terms, ids, stated = node.inputs
    return [[*entries(stated), *(() if node.type == "ScatterNd" else terms.dims[ids.rank :])]]


@sizing("TensorScatterAdd TensorScatterUpdate")
def _updated(node: Node) -> Shapes:
    return [node.inputs[0].dims]


@rule("ScatterNd TensorScatterAdd TensorScatterUpdate")
def _scatter(node: Node) -> Iterator[Split]:
    result, rows = node.outputs[0], Rows(0)
    if node.type == "ScatterNd":
        yield from _within_own_rows(node, result, [rows, rows, Sizes(result.dims, 0)], 0)
    elif node.inputs[2].rank:
        yield from _within_own_rows(node, result, [rows] * 3, 1)


@rule("UnsortedSegmentSum")
def _segment_sum(node: Node) -> Iterator[Split]:
    (terms, ids, _), result, rows = node.inputs, node.outputs[0], Rows(0)
    if mask_index_depth(ids, result.dims[0], has_coordinates=False):
        yield Split([rows, rows, None], [rows], _own_segments, cuts_differ=True)
    if ids.rank and ids.is_static and result.is_static:
        yield Split(
            [rows, rows, None],
            [rows],
            _own_segments,
            holds_for=lambda count: _stays_in_its_row(node, count),
        )
    # Terms that are vectors are added on the shards however many there are, so that their number
    # does not change the rounding.
    if terms.rank > ids.rank or result.nbytes <= terms.nbytes:
        for axis in axes_of(ids):
            yield Split([Rows(axis), Rows(axis), WHOLE], [SUM], has_one_size=True)
    else:
        # A term may belong to any shard, so each gets all terms, which are smaller than the result.
        yield Split([WHOLE, WHOLE, None], [rows], _own_segments)


def _own_segments(node: Node, inputs: list[tf.Tensor], shard: Share) -> list[tf.Tensor]:
    terms, ids, _ = inputs
    count = node.outputs[0].dims[0]
    start = shard.offset_in(count)
    own = ids - shard.number(start, ids.dtype) if start else ids
    share = shard.number(shard.share_of(count), ids.dtype)
    # The op drops negative ids. The last shard still refuses those beyond the last segment.
    if shard.index + 1 < shard.units.shards:
        own = tf.raw_ops.SelectV2(condition=own < share, t=own, e=tf.constant(-1, own.dtype))
    return [tf.math.unsorted_segment_sum(terms, own, share)]


@rule("SegmentSum")
def _sorted_segment_sum(node: Node) -> Iterator[Split]:
    def emit(node: Node, inputs: list[tf.Tensor], shard: Share) -> list[tf.Tensor]:
        (own,) = graphs.copy_op(node.op, inputs[:2], "own")
        count = tf.cast(tf.maximum(tf.reduce_max(inputs[2]), -1), tf.int32) + 1
        return [tf.pad(own, [[0, count - tf.shape(own)[0]], *[[0, 0]] * (own.shape.rank - 1)])]

    operands = [*node.inputs, node.inputs[1]]
    yield Split([Rows(0), Rows(0), WHOLE], [SUM], emit, operands, has_one_size=True)


@sizing("Unique")
def _unique_shapes(node: Node) -> Shapes:
    return [None, node.inputs[0].dims]


@sizing("SparseFillEmptyRows")
def _filled_rows_shapes(node: Node) -> Shapes:
    return [None, node.outputs[0].dims[:1]]


@sizing("SparseTensorDenseMatMul")
def _sparse_product_shape(node: Node) -> Shapes:
    rows, columns = entries(node.inputs[2]), node.inputs[3].dims
    return [[rows[1 if node.attr("adjoint_a") else 0], columns[0 if node.attr("adjoint_b") else 1]]]


@rule("SparseTensorDenseMatMul")
def _sparse_product(node: Node) -> Iterator[Split]:
    """Each shard takes the entries in its own rows of the sparse matrix."""
    result, dense, summed = node.outputs[0], node.inputs[3], int(node.attr("adjoint_b"))
    rows = dense.dims[summed] if node.attr("adjoint_a") else result.dims[0]

    def emit(node: Node, inputs: list[tf.Tensor], shard: Share) -> list[tf.Tensor]:
        places, values, shape, factor = inputs
        start, count = (shard.number(f(rows), tf.int64) for f in (shard.offset_in, shard.share_of))
        row = places[:, 0] - start
        # The first and last shards keep the entries that are out of range, so that the op refuses
        # them.
        is_first, is_last = shard.index == 0, shard.index + 1 == shard.units.shards
        own = tf.where(((row >= 0) | is_first) & ((row < count) | is_last))[:, 0]
        places = tf.gather(tf.stack([row, places[:, 1]], 1), own)
        operands = [places, tf.gather(values, own), tf.stack([count, shape[1]]), factor]
        return graphs.copy_op(node.op, operands, "own")

    if node.attr("adjoint_a"):
        yield Split([WHOLE, WHOLE, WHOLE, Rows(summed)], [SUM], emit)
    else:
        yield Split([WHOLE] * 4, [Rows(0)], emit)


def _stays_in_its_row(node: Node, rows: int) -> bool:
    """Whether every term that is not zero provably goes to a segment of its own row."""
    terms, ids, _ = node.inputs
    if not rows or node.outputs[0].shape[0] % rows or ids.shape[0] % rows:
        return False
    stride = node.outputs[0].shape[0] // rows
    low, high = (
        np.broadcast_to(bound, ids.shape).reshape(rows, -1)
        for bound in bounds_of(ids, _where_not_zero(terms, ids))
    )
    starts = np.arange(rows)[:, None] * stride
    return bool(np.all((low >= starts) & (high < starts + stride)))


def _where_not_zero(terms: Value, ids: Value) -> dict[Value, Bounds]:
    """The range of labels outside which the terms are zero, as sparse cross-entropy's are.

    The terms must be `where(labels < low | labels >= end, 0, ...)`, one for each label.
    """
    count, node = math.prod(ids.dims), terms.node
    while node is not None and _keeps_places_and_zeros(node):
        node = node.inputs[0].node
    if node is None or node.type not in ("Select", "SelectV2") or not _is_zero(node.inputs[1]):
        return {}
    either = as_stored(node.inputs[0]).node
    if either is None or either.type != "LogicalOr":
        return {}
    below, above = (test.node for test in either.inputs)
    if below is None or above is None or (below.type, above.type) != ("Less", "GreaterEqual"):
        return {}
    (labels, low), (compared, end) = below.inputs, above.inputs
    # Equal counts mean that nothing is broadcast, so a label, its id and its term share a position.
    lined_up = all(v.is_static and math.prod(v.dims) == count for v in (labels, terms))
    if compared is not labels or not lined_up or low.constant is None or end.constant is None:
        return {}
    return {labels: Bounds(float(low.constant.min()), float(end.constant.max()) - 1)}


def _keeps_places_and_zeros(node: Node) -> bool:
    if node.type == "Transpose" and node.outputs[0].is_static:
        return sum(size > 1 for size in node.outputs[0].shape) <= 1
    return node.type in ("Reshape", "Neg")


def _is_zero(value: Value) -> bool:
    value = as_stored(value)
    if value.node is not None and value.node.type == "ZerosLike":
        return True
    return value.constant is not None and not value.constant.any()
