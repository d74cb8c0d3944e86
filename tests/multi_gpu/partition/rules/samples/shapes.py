"""Ops that move elements about, look them up or add them up by segment."""

import tensorflow as tf

from .parts import CUBE, IMAGES, complex_from, indices, size

raw = tf.raw_ops


def reshapes(x):
    rows, height, width = tf.unstack(tf.shape(x))
    shapes = ([-1, width], [height, -1], [rows, width, height], [-1], [rows, 1, -1])
    return [
        *(tf.reshape(x, shape) for shape in shapes),
        tf.reshape(x, tf.shape(x, tf.int64)[::-1][1:] * [1, tf.shape(x, tf.int64)[-1]]),
        tf.squeeze(tf.expand_dims(x, 1)),
        tf.squeeze(tf.expand_dims(x, -1), [-1]),
    ]


def joins_and_cuts(x):
    return [
        *(tf.concat([x, x * 2], axis) for axis in (0, -2)),
        *(tf.stack([x, x * 2, x * 3], axis) for axis in (0, -2, 3)),
        *(tf.unstack(x, 3, axis) for axis in (0, -1)),
        tf.split(x, 2, 1),
        tf.split(x, 3, -3),
        tf.split(x, [1, 2], -1),
        tf.split(x, [3, -1], 1),
    ]


def pads(x):
    margins = ([[0, 0], [2, 1], [0, 0]], [[1, 2], [0, 0], [0, 0]])
    modes = ("CONSTANT", "REFLECT", "SYMMETRIC")
    return [
        *(tf.pad(x, margin, mode) for margin in margins for mode in modes),
        *(raw.PadV2(input=x, paddings=margin, constant_values=2.0) for margin in margins),
    ]


def slices(x):
    return [
        tf.slice(x, [0, 3, 0, 0], [-1, 3, -1, 3]),
        tf.slice(x, [0, 0, 0, 0], [size(x, 0), 3, size(x, 2), 1]),
        tf.slice(x, [0, indices(x[0, 0, 0, 0], 3), 0, 0], [-1, 3, -1, -1]),
        x[:, 1:4],
        x[: size(x, 0), ::-1, None, ..., 0],
        x[..., ::2, :],
        x[:, indices(x[0, 0, 0, 0], 3)],
    ]


def repeats(x):
    return [
        tf.tile(x[:1], [size(x, 0), 2, 1]),
        tf.tile(x, [2, 1, 1]),
        tf.broadcast_to(x[:, :1], tf.concat([[3], tf.shape(x)], 0)),
        tf.broadcast_to(x[0, 0, 0], tf.shape(x, tf.int64)),
        tf.fill(tf.shape(x), x[0, 0, 0]),
        *(tf.one_hot(indices(x, 3), 3, axis=axis) for axis in (0, 1, -1)),
    ]


def gathers(x, y):
    return [
        *(tf.gather(x, indices(y, 3), axis=axis) for axis in (0, 1, -1)),
        tf.gather(x, indices(y[0, 0], 3), axis=1),
        tf.gather(x, indices(y, 3), batch_dims=1, axis=2),
        tf.gather(x, indices(y, 3), batch_dims=1, axis=1),
        tf.gather(x, indices(x, 3), batch_dims=2),
        tf.stop_gradient(raw.GatherV2(params=x, indices=indices(y, 3), axis=1, batch_dims=-1)),
    ]


def segment_sums(x, y):
    rows = size(x, 0)
    starts = size(x, -1) * tf.range(rows)[:, None]
    # Each way in which the graph can prove that an id stays in its own row.
    places = [
        indices(y, size(x, -1)),
        tf.argmax(x, -1, tf.int32),
        tf.squeeze(tf.math.top_k(tf.stop_gradient(x)).indices, -1),
        tf.minimum(tf.maximum(indices(y, 9) - 3, 0), size(x, -1) - 1),
    ]
    return [
        *(tf.math.unsorted_segment_sum(x, starts + each, size(x, -1) * rows) for each in places),
        # These ids stray into the row before.
        tf.math.unsorted_segment_sum(x, starts + places[0] - 1, size(x, -1) * rows),
        # Into fewer places than there are terms, and into more. An id of -1 drops its term.
        *(tf.math.unsorted_segment_sum(x, indices(y, n + 1) - 1, n) for n in (rows, 9 * rows)),
        tf.math.unsorted_segment_sum(x, indices(y[:, 0], rows), rows),
        tf.math.unsorted_segment_sum(x, indices(y[0, 0], rows), rows),
    ]


SAMPLES = {
    "Reshape ExpandDims Squeeze": (reshapes, CUBE),
    "Transpose ConjugateTranspose": (
        lambda x: [
            tf.transpose(x, [2, 0, 1]),
            tf.transpose(x),
            tf.math.imag(tf.transpose(complex_from(x), [1, 2, 0], conjugate=True)),
        ],
        CUBE,
    ),
    "ConcatV2 Pack Unpack Split SplitV": (joins_and_cuts, CUBE),
    "Pad PadV2 MirrorPad MirrorPadGrad": (pads, CUBE),
    "Slice StridedSlice StridedSliceGrad": (slices, IMAGES),
    "Tile BroadcastTo Fill OneHot": (repeats, CUBE),
    "GatherV2 UnsortedSegmentSum": (gathers, CUBE, (3, 6)),
    "UnsortedSegmentSum": (segment_sums, CUBE, (3, 6)),
    "ReverseSequence": (
        lambda x: [
            tf.reverse_sequence(x, indices(x[0, 0], 6) + 1, seq_axis=1, batch_axis=2),
            tf.reverse_sequence(x, indices(x[:, 0, 0], 6) + 1, seq_axis=1),
        ],
        CUBE,
    ),
}
