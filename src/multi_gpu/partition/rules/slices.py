"""Strided slices, which is what indexing a tensor makes, and their gradients."""

from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf

from multi_gpu.partition.ir.layout import WHOLE, Rows, Sizes, Split
from multi_gpu.partition.ir.sizes import Open, Size, could_be_negative, formula
from multi_gpu.partition.ir.values import Node, Value
from multi_gpu.partition.rules.registry import Shapes, entries, integers, rule, sizing

_MOST_PAD_AXES = 6


class _Axis(NamedTuple):
    """An axis that a slice keeps: its index before and after, and the entry that slices it."""

    old: int
    new: int
    stride: int = 1
    entry: int | None = None  # It is None for an axis that an ellipsis covers.


def _kept_axes(node: Node, full: Value) -> Iterator[_Axis]:
    strides = integers(node.inputs[3])
    ellipsis, new_axes, shrunk = (
        node.attr(f"{name}_mask") for name in ("ellipsis", "new_axis", "shrink_axis")
    )
    if not ellipsis:
        ellipsis, strides = 1 << len(strides), [*strides, 1]
    explicit = sum(not (ellipsis | new_axes) >> entry & 1 for entry in range(len(strides)))
    old = new = 0
    for entry, stride in enumerate(strides):
        if ellipsis >> entry & 1:
            for _ in range(full.rank - explicit):
                yield _Axis(old, new)
                old, new = old + 1, new + 1
        elif new_axes >> entry & 1:
            new += 1
        elif shrunk >> entry & 1:
            old += 1
        else:
            yield _Axis(old, new, stride, entry)
            old, new = old + 1, new + 1


def _axes_taken_whole(node: Node, full: Value, part: Value) -> Iterator[_Axis]:
    # The op clamps its bounds, so bounds that cover the whole axis also cover a shard's part.
    for axis in _kept_axes(node, full):
        if axis.stride == 1 and full.dims[axis.old] == part.dims[axis.new]:
            yield axis


@sizing("StridedSlice")
def _sliced(node: Node) -> Shapes:
    full, shape = node.inputs[0], list[Size | None](node.outputs[0].shape)
    for axis in _kept_axes(node, full):
        size = full.dims[axis.old]
        start, end = (
            default
            if axis.entry is None or node.attr(f"{name}_mask") >> axis.entry & 1
            else entries(bound)[axis.entry]
            for name, bound, default in zip(("begin", "end"), node.inputs[1:], (0, size))  # noqa: B905
        )
        if axis.entry is None or node.attr("begin_mask") & node.attr("end_mask") & 1 << axis.entry:
            shape[axis.new] = size if abs(axis.stride) == 1 else None
        elif (start, axis.stride) == (0, 1) and end is not None and not could_be_negative(end):
            shape[axis.new] = size if end == size else formula("min", end, size)
    return [shape]


@rule("StridedSlice")
def _strided_slice(node: Node) -> Iterator[Split]:
    for axis in _axes_taken_whole(node, node.inputs[0], node.outputs[0]):
        yield Split([Rows(axis.old), WHOLE, WHOLE, WHOLE], [Rows(axis.new)])


@rule("StridedSliceGrad")
def _strided_slice_gradient(node: Node) -> Iterator[Split]:
    full, part = node.outputs[0], node.inputs[4]
    margins = _margins(node, full, part)
    for axis in _axes_taken_whole(node, full, part):
        rows = Rows(axis.new)
        if margins is None:
            yield Split([Sizes(full.dims, axis.old), WHOLE, WHOLE, WHOLE, rows], [Rows(axis.old)])
        else:
            # Padding gives the same numbers in one pass, where the op would zero and then scatter.
            yield Split([rows], [rows], lambda _, x, __: [tf.pad(x[0], margins)], [part])


def _margins(node: Node, full: Value, part: Value) -> list[tuple[int, int]] | None:
    """The padding that undoes the slice on each axis, if the slice only crops at known bounds."""
    axes = list(_kept_axes(node, full))
    only_crops = len(axes) == full.rank == part.rank and all(axis.stride == 1 for axis in axes)
    if not only_crops or node.inputs[1].constant is None or full.rank > _MOST_PAD_AXES:
        return None
    begin, margins = integers(node.inputs[1]), []
    for axis, size, kept in zip(axes, full.dims, part.dims, strict=True):
        if isinstance(size, Open) or isinstance(kept, Open):
            if size != kept:
                return None
            margins.append((0, 0))
            continue
        has_no_begin = axis.entry is None or node.attr("begin_mask") >> axis.entry & 1
        before, _, _ = slice(None if has_no_begin else begin[axis.entry or 0], None).indices(size)
        margins.append((before, size - before - kept))
    return margins
