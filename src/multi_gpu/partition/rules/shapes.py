"""Ops that move elements about: each rule follows an axis from input to output."""

import math
from collections.abc import Iterator

import tensorflow as tf

from multi_gpu.partition.ir.layout import WHOLE, Need, Rows, Sizes, Split
from multi_gpu.partition.ir.values import Node
from multi_gpu.partition.rules.arithmetic import broadcast_need
from multi_gpu.partition.rules.registry import axes_of, named_axes, rule
from multi_gpu.sharding import Shard


@rule("Reshape ExpandDims Squeeze")
def _reshape(node: Node) -> Iterator[Split]:
    before, after = node.inputs[0].dims, node.outputs[0].dims
    for old in range(len(before)):
        for new in range(len(after)):
            # With as much in front of both axes, a share of one is the same share of the other.
            if math.prod(before[:old]) == math.prod(after[:new]):
                needs: list[Need] = [Rows(old), Sizes(after, new)]
                # Squeeze would also drop the axis of a one-row shard, so all three reshape.
                yield Split(needs, [Rows(new)], _reshape_piece, [node.inputs[0], node.outputs[0]])


def _reshape_piece(node: Node, inputs: list[tf.Tensor], shard: Shard) -> list[tf.Tensor]:
    return [tf.raw_ops.Reshape(tensor=inputs[0], shape=inputs[1])]


@rule("Transpose ConjugateTranspose")
def _transpose(node: Node) -> Iterator[Split]:
    for new, old in enumerate(named_axes(node.inputs[1], node.inputs[0].rank)):
        yield Split([Rows(old), WHOLE], [Rows(new)])


@rule("ConcatV2")
def _concat(node: Node) -> Iterator[Split]:
    output = node.outputs[0]
    joined = named_axes(node.inputs[-1], output.rank)
    for axis in axes_of(output):
        if axis not in joined:
            yield Split([*[Rows(axis)] * (len(node.inputs) - 1), WHOLE], [Rows(axis)])


@rule("Split SplitV")
def _split(node: Node) -> Iterator[Split]:
    source, operand = (1, 0) if node.type == "Split" else (0, 2)
    divided = named_axes(node.inputs[operand], node.inputs[source].rank)
    for axis in axes_of(node.inputs[source]):
        if axis not in divided:
            needs: list[Need] = [WHOLE] * len(node.inputs)
            needs[source] = Rows(axis)
            yield Split(needs, [Rows(axis)] * len(node.outputs))


@rule("Pack")
def _pack(node: Node) -> Iterator[Split]:
    added = node.attr("axis") % node.outputs[0].rank
    for axis in axes_of(node.inputs[0]):
        yield Split([Rows(axis)] * len(node.inputs), [Rows(axis + (axis >= added))])


@rule("Unpack")
def _unpack(node: Node) -> Iterator[Split]:
    removed = node.attr("axis") % node.inputs[0].rank
    for axis in axes_of(node.inputs[0]):
        if axis != removed:
            yield Split([Rows(axis)], [Rows(axis - (axis > removed))] * len(node.outputs))


@rule("OneHot")
def _one_hot(node: Node) -> Iterator[Split]:
    added = node.attr("axis") % node.outputs[0].rank
    for axis in axes_of(node.inputs[0]):
        yield Split([Rows(axis), WHOLE, WHOLE, WHOLE], [Rows(axis + (axis >= added))])


def _unchanged_axes(node: Node) -> list[int]:
    before, after = node.inputs[0].dims, node.outputs[0].dims
    return [axis for axis, size in enumerate(before) if size == after[axis]]


@rule("Pad PadV2 MirrorPad MirrorPadGrad")
def _pad(node: Node) -> Iterator[Split]:
    for axis in _unchanged_axes(node):
        yield Split([Rows(axis), *[WHOLE] * (len(node.inputs) - 1)], [Rows(axis)])


@rule("Slice")
def _slice(node: Node) -> Iterator[Split]:
    for axis in _unchanged_axes(node):
        yield Split([Rows(axis), WHOLE, Sizes(node.outputs[0].dims, axis)], [Rows(axis)])


@rule("Tile")
def _tile(node: Node) -> Iterator[Split]:
    before, after = node.inputs[0].dims, node.outputs[0].dims
    if 0 in before:
        return
    multiples = tuple(new // old for old, new in zip(before, after, strict=True))
    for axis, multiple in enumerate(multiples):
        if multiple == 1:
            yield Split([Rows(axis), WHOLE], [Rows(axis)])
        elif before[axis] == 1:
            yield Split([WHOLE, Sizes(multiples, axis)], [Rows(axis)])


@rule("BroadcastTo")
def _broadcast(node: Node) -> Iterator[Split]:
    output = node.outputs[0]
    for axis in axes_of(output):
        source = broadcast_need(node.inputs[0], axis, output.rank)
        yield Split([source, Sizes(output.dims, axis)], [Rows(axis)])


@rule("Fill")
def _fill(node: Node) -> Iterator[Split]:
    output = node.outputs[0]
    for axis in axes_of(output):
        yield Split([Sizes(output.dims, axis), WHOLE], [Rows(axis)])


@rule("GatherV2")
def _gather(node: Node) -> Iterator[Split]:
    table, indices, operand = node.inputs
    (looked_up,) = named_axes(operand, table.rank)
    shared = node.attr("batch_dims")
    shared += indices.rank if shared < 0 else 0
    for axis in axes_of(table):
        if axis < shared:
            yield Split([Rows(axis), Rows(axis), WHOLE], [Rows(axis)])
        elif axis != looked_up:
            shift = indices.rank - shared - 1 if axis > looked_up else 0
            yield Split([Rows(axis), WHOLE, WHOLE], [Rows(axis + shift)])
    # It is cheaper to look a few rows up where a large table lives than to copy it round.
    if table.is_kept_everywhere or table.nbytes <= node.outputs[0].nbytes:
        for axis in range(shared, indices.rank):
            yield Split([WHOLE, Rows(axis), WHOLE], [Rows(looked_up + axis - shared)])
