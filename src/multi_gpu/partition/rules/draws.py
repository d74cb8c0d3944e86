"""Lets a shard draw its own rows of a random tensor, without drawing the other rows.

Philox turns each counter value into a fixed number of samples, so a shard can start part-way
through the stream. Other samplers have no rule, and so draw the whole batch once.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.partition.ir.layout import WHOLE, Need, Rows, Split
from multi_gpu.partition.ir.shares import Share
from multi_gpu.partition.ir.values import RESERVATION, Node
from multi_gpu.partition.rules.registry import integers, rule

_COUNTER_BASED = "StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessRandomUniformIntV2"
_PHILOX = (tf.random.Algorithm.PHILOX.value, tf.random.Algorithm.AUTO_SELECT.value)
# These ops give a counter whose low word is far from overflowing, so an offset needs no carry.
_FRESH_COUNTERS = ("StatelessRandomGetKeyCounter", RESERVATION)


def splits_under_xla(node: Node, splits: list[Split]) -> list[Split]:
    """The splits that give the whole batch's samples under XLA, given those that do without it.

    XLA orders uniform samples as TensorFlow does. It makes normal ones in pairs of neighbours along
    one axis, which is the first of even size, or else the longest.
    """
    if not (splits and node.draws) or "Uniform" in node.type:
        return splits
    dims = node.outputs[0].dims
    axis = next((axis for axis, size in enumerate(dims) if size % 2 != 1), None)
    if axis is None:
        axis = dims.index(max(cast(tuple[int], dims)))
    elif dims[axis] % 2 != 0:  # Only the running step knows whether this size is even.
        return []
    return [replace(split, emit=functools.partial(_draw_rows, paired=axis)) for split in splits]


@rule(_COUNTER_BASED)
def _counter_based_draw(node: Node) -> Iterator[Split]:
    seeding = node.inputs[2].node
    fresh_counter = seeding is not None and seeding.type in _FRESH_COUNTERS
    is_sized = node.outputs[0].rank and node.outputs[0] not in node.outputs[0].measured_on
    if fresh_counter and is_sized and integers(node.inputs[3])[0] in _PHILOX:
        needs: list[Need] = [None, *[WHOLE] * (len(node.inputs) - 1)]
        yield Split(needs, [Rows(0)], _draw_rows)


def _draw_rows(
    node: Node, inputs: list[tf.Tensor], shard: Share, paired: int | None = None
) -> list[tf.Tensor]:
    """Draws a matrix that covers the shard's rows, and cuts them out of it.

    The matrix starts at a multiple of four lines, where a counter value and a pair start too. With
    a `paired` axis, each line is one position on that axis, whose size is rounded up to even.
    """
    _, key, counter, *rest = inputs
    rows, *others = node.outputs[0].dims
    shape = [shard.share_of(rows), *others]
    padded = [size + size % 2 if at and at == paired else size for at, size in enumerate(shape)]
    cut = len(shape) if paired is None else paired + 1
    lines_in_a_row, width = math.prod(padded[1:cut]), math.prod(padded[cut:])
    offset, own_lines = shard.offset_in(rows), math.prod(padded[:cut])
    surplus = offset % 4 * lines_in_a_row % 4
    lines = surplus + own_lines if paired is None else (surplus + own_lines + 1) // 2 * 2

    number = functools.partial(shard.number, dtype=tf.int64)
    before = number(offset) * number(lines_in_a_row) // 4 * 4 * number(width)
    samples_per_counter = 2 if node.outputs[0].dtype.size == 8 else 4
    skipped = tf.convert_to_tensor([before // samples_per_counter, 0], tf.int64)
    advanced = tf.bitcast(tf.bitcast(counter, tf.int64) + skipped, tf.uint64)
    size = tf.cast(shard.measure([lines, width]), node.inputs[0].dtype)
    (samples,) = graphs.copy_op(node.op, [size, key, advanced, *rest], "draw")
    if lines != own_lines:
        samples = tf.slice(samples, shard.measure([surplus, 0]), shard.measure([own_lines, width]))
    own = tf.reshape(samples, shard.measure(padded))
    return [own if padded == shape else tf.slice(own, [0] * len(shape), shard.measure(shape))]
