"""Mistakes that the author of a rule could make. Each changes the splits that a rule offers."""

from dataclasses import replace

import numpy as np

from multi_gpu.partition.ir.layout import COPIES, SUM, WHOLE, Partial, Rows, Split
from multi_gpu.partition.ir.shares import Share
from multi_gpu.partition.rules.registry import named_axes


def giving(change):
    """The rule, with `change(node, split)` for the layout of each split's one output."""
    return lambda node, splits: [replace(s, outputs=[change(node, s)]) for s in splits]


def swapping(old, new):
    return giving(lambda node, split: new if split.outputs == [old] else split.outputs[0])


def keeping_the_axis(node, split):
    return split.inputs[0] if isinstance(split.outputs[0], Rows) else split.outputs[0]


def on_every_axis(operands):
    """The rule, splitting its first `operands` inputs on the axes that it should leave alone."""

    def change(node, splits):
        count = len(node.inputs[:operands])
        return splits + [
            Split([Rows(axis)] * count + [WHOLE] * (len(node.inputs) - count), [Rows(axis)])
            for axis in range(node.inputs[0].rank)
        ]

    return change


def dividing_by_one_axis(node, split):
    if isinstance(split.outputs[0], Rows):
        return split.outputs[0]
    return Partial(divisor=node.inputs[0].dims[split.inputs[0].axis])


def permuting_backwards(node, split):
    return Rows(named_axes(node.inputs[1], node.inputs[0].rank)[split.inputs[0].axis])


def ignoring_transpose_b(node, splits):
    def flipped(need):
        return Rows(1 - need.axis) if isinstance(need, Rows) and node.attr("transpose_b") else need

    return [replace(s, inputs=[s.inputs[0], flipped(s.inputs[1])]) for s in splits]


def matching_by_size(node, splits):
    before, after = node.inputs[0].dims, node.outputs[0].dims
    return splits + [
        replace(split, inputs=[Rows(old), split.inputs[1]])
        for split in splits
        for old, size in enumerate(before)
        if size == after[split.outputs[0].axis]
    ]


def ignoring_the_stride(node, splits):
    same_shape = node.inputs[0].dims == node.outputs[0].dims
    return on_every_axis(1)(node, splits) if same_shape else splits


def broadcasting_from_the_left(node, splits):
    def need(value, axis):
        return Rows(axis) if axis < value.rank and value.dims[axis] != 1 else WHOLE

    return [replace(s, inputs=[need(v, s.outputs[0].axis) for v in node.inputs]) for s in splits]


class _AtTheStart(Share):
    def offset_in(self, size):
        return 0

    def share_of(self, size):
        return Share(**vars(self)).share_of(size)


def from_the_first_row(node, splits):
    def emit(split):
        return lambda node, inputs, s: split.emit(node, inputs, _AtTheStart(**vars(s)))

    return [replace(split, emit=emit(split)) for split in splits]


def trusting_row_starts(node, splits):
    """Ids that are a sum with each row's start are taken to stay in their row."""
    addition = node.inputs[1].node
    if addition is not None and addition.type == "Reshape":
        addition = addition.inputs[0].node
    if addition is None or addition.type != "AddV2" or addition.inputs[1].constant is None:
        return splits
    starts = addition.inputs[1].constant.ravel()
    stride = node.outputs[0].dims[0] // starts.size
    if not np.array_equal(starts, np.arange(starts.size) * stride):
        return splits
    return [replace(split, holds_for=lambda rows: rows == starts.size) for split in splits[:1]]


# name: (op types, change)
GATHER_FAULT = {"gather indices stay in their row": ("UnsortedSegmentSum", trusting_row_starts)}
PLANTED = {
    "maxima are added": ("Max", swapping(Partial("Max"), SUM)),
    "any is combined as all": ("Any", swapping(Partial("Any"), Partial("All"))),
    "a mean counts one axis": ("Mean", giving(dividing_by_one_axis)),
    "a sum forgets the axes that it drops": ("Sum", giving(keeping_the_axis)),
    "a running sum is split along its axis": ("Cumsum", on_every_axis(1)),
    "a roll is split along its axis": ("Roll", on_every_axis(1)),
    "softmax is split along its axis": ("Softmax", on_every_axis(1)),
    "a product broadcasts from the left": ("Mul", broadcasting_from_the_left),
    "a matrix product ignores transpose_b": ("MatMul", ignoring_transpose_b),
    "an einsum's terms are not added": ("Einsum", swapping(SUM, COPIES)),
    "a reshape matches axes by size": ("Reshape", matching_by_size),
    "a transpose permutes backwards": ("Transpose", giving(permuting_backwards)),
    "a concat is split along its axis": ("ConcatV2", on_every_axis(-1)),
    "a stack forgets its new axis": ("Pack", giving(keeping_the_axis)),
    "one-hot forgets its new axis": ("OneHot", giving(keeping_the_axis)),
    "a tile is split along its axis": ("Tile", on_every_axis(1)),
    "a slice ignores its stride": ("StridedSlice", ignoring_the_stride),
    "shards draw the same numbers": ("StatelessRandomNormalV2", from_the_first_row),
    "a kernel's gradient is averaged": ("Conv2DBackpropFilter", swapping(SUM, Partial(divisor=2))),
    "a stacked list forgets its new axis": ("TensorListStack", giving(keeping_the_axis)),
}
