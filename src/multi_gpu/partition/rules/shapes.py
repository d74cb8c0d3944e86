"""Ops that move elements about: each rule follows an axis from input to output."""

import math
from collections.abc import Iterator

import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.partition.ir.layout import WHOLE, Need, Rows, Sizes, Split
from multi_gpu.partition.ir.shares import Share
from multi_gpu.partition.ir.sizes import Size, could_be_negative
from multi_gpu.partition.ir.values import Node
from multi_gpu.partition.rules.factors import Factors, along, declare, factors, splits_from
from multi_gpu.partition.rules.registry import Shapes, entries, named_axes, rule, sizing

declare({"#->*": "Fill"})
declare({"*,#->*": "BroadcastTo"}, broadcasts=True)


@sizing("""RandomStandardNormal RandomUniform StatelessRandomNormalV2 StatelessRandomUniformIntV2
    StatelessRandomUniformV2 StatelessTruncatedNormalV2 StridedSliceGrad""")
def _stated_by_first_operand(node: Node) -> Shapes:
    return [entries(node.inputs[0])]


@sizing("Reshape")
def _reshaped(node: Node) -> Shapes:
    stated = entries(node.inputs[1])
    unsure = [at for at, size in enumerate(stated) if size is None or could_be_negative(size)]
    if len(unsure) > 1 and stated.count(-1) == 1 and None not in stated:
        unsure = [stated.index(-1)]  # A Reshape allows only one negative size.
    rest = math.prod(
        size for at, size in enumerate(stated) if at not in unsure and size is not None
    )
    can_divide = len(unsure) == 1 and rest and node.inputs[0].rank is not None
    left = math.prod(node.inputs[0].dims) // rest if can_divide else None
    return [[left if at in unsure else size for at, size in enumerate(stated)]]


@sizing("ExpandDims Squeeze")
def _expanded_or_squeezed(node: Node) -> Shapes:
    dims: list[Size | None] = list(node.inputs[0].dims)
    if node.type == "ExpandDims":
        dims.insert(named_axes(node.inputs[1], len(dims) + 1)[0], 1)
        return [dims]
    dropped = [axis % len(dims) for axis in node.attr("squeeze_dims")]
    return [[size for axis, size in enumerate(dims) if axis not in dropped]] if dropped else []


@rule("Reshape ExpandDims Squeeze")
def _reshape(node: Node) -> Iterator[Split]:
    before, after = node.inputs[0].dims, node.outputs[0].dims
    for old in range(len(before)):
        for new in range(len(after)):
            # If the axes before them hold equally many elements, cutting either axis cuts the same
            # data.
            if math.prod(before[:old]) == math.prod(after[:new]):
                needs: list[Need] = [Rows(old), Sizes(after, new)]
                # Squeeze would also drop the axis of a one-row shard, so all three reshape.
                split = Split(needs, [Rows(new)], _reshape_piece, [node.inputs[0], node.outputs[0]])
                split.has_one_size = math.prod(before[old + 1 :]) == math.prod(after[new + 1 :])
                yield split


def _reshape_piece(node: Node, inputs: list[tf.Tensor], shard: Share) -> list[tf.Tensor]:
    return [graphs.add_op("Reshape", inputs, "Reshape", T=inputs[0].dtype, Tshape=inputs[1].dtype)]


@factors("Transpose ConjugateTranspose")
def _transpose(node: Node) -> Factors:
    rank = node.inputs[0].rank
    return Factors([range(rank)], [named_axes(node.inputs[1], rank)])


@factors("ConcatV2")
def _concat(node: Node) -> Factors:
    rank = node.outputs[0].rank
    term = along(rank, *named_axes(node.inputs[-1], rank))
    return Factors([term] * (len(node.inputs) - 1), [term])


@factors("Split SplitV")
def _split(node: Node) -> Factors:
    source, axis = (1, 0) if node.type == "Split" else (0, 2)
    rank = node.inputs[source].rank
    term = along(rank, *named_axes(node.inputs[axis], rank))
    return Factors([*[()] * source, term], [term] * len(node.outputs))


@factors("Pack Unpack OneHot")
def _with_another_axis(node: Node) -> Factors:
    rank = (node.inputs if node.type == "Unpack" else node.outputs)[0].rank
    longer = along(rank, node.attr("axis") % rank)
    shorter = [label for label in longer if label is not None]
    if node.type == "Unpack":
        return Factors([longer], [shorter] * len(node.outputs))
    return Factors([shorter] * (len(node.inputs) if node.type == "Pack" else 1), [longer])


@sizing("Pad PadV2 MirrorPad MirrorPadGrad")
def _padded(node: Node) -> Shapes:
    margins, sign = entries(node.inputs[1]), -1 if node.type == "MirrorPadGrad" else 1
    triples = zip(node.inputs[0].dims, margins[::2], margins[1::2], strict=True)
    return [[None if a is None or b is None else size + sign * (a + b) for size, a, b in triples]]


@sizing("Slice")
def _sliced(node: Node) -> Shapes:
    source, starts, lengths = node.inputs
    shape: list[Size | None] = []
    for size, start, length in zip(source.dims, entries(starts), entries(lengths), strict=True):
        if length == -1 and start is not None:
            shape.append(size - start)
        else:
            shape.append(None if length is None or could_be_negative(length) else length)
    return [shape]


@factors("Pad PadV2 MirrorPad MirrorPadGrad Slice")
def _unchanged_axes(node: Node) -> Factors:
    pairs = enumerate(zip(node.inputs[0].dims, node.outputs[0].dims, strict=True))
    term = [axis if before == after else None for axis, (before, after) in pairs]
    return Factors([term], [term], shape_operand=2 if node.type == "Slice" else None)


@sizing("Tile")
def _tiled(node: Node) -> Shapes:
    pairs = zip(node.inputs[0].dims, entries(node.inputs[1]), strict=True)
    return [[None if multiple is None else size * multiple for size, multiple in pairs]]


@rule("Tile")
def _tile(node: Node) -> Iterator[Split]:
    yield from splits_from(_unchanged_axes(node), node)
    before, after = node.inputs[0].dims, node.outputs[0].dims
    for axis, size in enumerate(before):
        if size == 1 != after[axis] and 0 not in before:
            multiples = tuple(new // old for old, new in zip(before, after, strict=True))
            yield Split([WHOLE, Sizes(multiples, axis)], [Rows(axis)])


@sizing("Range")
def _range_shape(node: Node) -> Shapes:
    (start,), (limit,), (step,) = map(entries, node.inputs)
    return [[limit]] if (start, step) == (0, 1) else []


@factors("XlaDynamicUpdateSlice")
def _update_slice(node: Node) -> Factors:
    """An axis can be split if the update fills it, since the op then moves the start back to 0."""
    whole, update = (value.dims for value in node.inputs[:2])
    axes = range(len(whole))
    partly = [axis for axis in axes if whole[axis] != update[axis]]
    return Factors([axes, along(len(axes), *partly)], [axes], fixed=partly)
