"""Sums by segment, which is also what the gradient of a gather is."""

import math
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from multi_gpu.partition.ir.layout import SUM, WHOLE, Rows, Split
from multi_gpu.partition.ir.values import Node, Value
from multi_gpu.partition.rules.bounds import Bounds, as_stored, bounds_of
from multi_gpu.partition.rules.registry import axes_of, rule
from multi_gpu.sharding import Shard


@rule("UnsortedSegmentSum")
def _segment_sum(node: Node) -> Iterator[Split]:
    terms, ids, _ = node.inputs
    if ids.rank:
        yield Split(
            [Rows(0), Rows(0), None],
            [Rows(0)],
            _own_segments,
            holds_for=lambda rows: _stays_in_its_row(node, rows),
        )
    if node.outputs[0].nbytes <= terms.nbytes:
        for axis in axes_of(ids):
            yield Split([Rows(axis), Rows(axis), WHOLE], [SUM])
    else:
        # A term may belong to any shard, so each sees them all. They are the smaller tensor.
        yield Split([WHOLE, WHOLE, None], [Rows(0)], _own_segments)


def _own_segments(node: Node, inputs: list[tf.Tensor], shard: Shard) -> list[tf.Tensor]:
    terms, ids, _ = inputs
    count = node.outputs[0].dims[0]
    start, share = shard.offset_in(count), shard.share_of(count)
    own = ids - start if start else ids
    # The op drops negative ids. The last shard still refuses those beyond the last segment.
    if start + share < count:
        own = tf.raw_ops.SelectV2(condition=own < share, t=own, e=tf.constant(-1, own.dtype))
    return [tf.math.unsorted_segment_sum(terms, own, share)]


def _stays_in_its_row(node: Node, rows: int) -> bool:
    """Whether every term that is not zero provably goes to a segment of its own row."""
    terms, ids, _ = node.inputs
    stride = node.outputs[0].dims[0] // rows
    low, high = (
        np.broadcast_to(bound, ids.dims).reshape(rows, -1)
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
    # With equal counts nothing is broadcast, so a label, its id and its term share one place.
    lined_up = all(v.is_static and math.prod(v.dims) == count for v in (labels, terms))
    if compared is not labels or not lined_up or low.constant is None or end.constant is None:
        return {}
    return {labels: Bounds(float(low.constant.min()), float(end.constant.max()) - 1)}


def _keeps_places_and_zeros(node: Node) -> bool:
    if node.type == "Transpose" and node.outputs[0].is_static:
        return sum(size > 1 for size in node.outputs[0].dims) <= 1
    return node.type in ("Reshape", "Neg")


def _is_zero(value: Value) -> bool:
    value = as_stored(value)
    if value.node is not None and value.node.type == "ZerosLike":
        return True
    return value.constant is not None and not value.constant.any()
