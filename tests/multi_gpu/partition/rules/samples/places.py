"""Samples for ops that take places as data: gathers, scatters and sparse products."""

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from .arithmetic import FLAG_PAIRS
from .parts import CUBE, SQUARES, indices, size


def masks(x):
    """Of the rows, and of the steps within them. Each keeps some places and drops others."""
    first = x[:, 0, 0]
    return [first > tf.reduce_min(first), x[..., 0] > 0.5]


def places_in_masks(x):
    return [tf.where(mask) for mask in masks(x)]


def any_places(x):
    """Places in any row and in no order. None repeats, since an update would pick one at will."""
    order = tf.argsort(tf.reshape(x[..., 0], [-1]))[: 2 * size(x, 0)]
    pairs = tf.stack([order // size(x, 1), order % size(x, 1)], -1)
    return [tf.argsort(x[:, 0, 1])[:, None], pairs, tf.reshape(pairs, [size(x, 0), -1, 2])]


def repeated_places(x):
    return [*any_places(x), indices(x[..., :2], size(x, 0))]


def gathered(places):
    return lambda x: [tf.gather_nd(x, each) for each in places(x)]


def scattered(places):
    return lambda x: [
        tf.scatter_nd(each, tf.gather_nd(x, each), tf.shape(x, each.dtype)) for each in places(x)
    ]


def changed(scatter, places):
    return lambda x, y: [scatter(y, each, tf.gather_nd(x, each)) for each in places(x)]


def masked(x):
    return [
        *(tf.boolean_mask(x, mask) for mask in masks(x)),
        tf.boolean_mask(x, x[0, :, 0] > 0.5, axis=1),
    ]


def sparse_products(x, y):
    places = tf.where(x > 0.5)
    sparse = tf.SparseTensor(places, tf.gather_nd(x, places), tf.shape(x, tf.int64))
    return [tf.sparse.sparse_dense_matmul(sparse, y, *flags) for flags in FLAG_PAIRS]


def looked_up(x, table):
    places = tf.where(x > 0.7)
    weights = tf.SparseTensor(places, tf.gather_nd(x, places), tf.shape(x, tf.int64))
    weights = tf.sparse.fill_empty_rows(tf.sparse.map_values(tf.stop_gradient, weights), 0)[0]
    ids = weights.with_values(weights.indices[:, 1])
    return tf.nn.embedding_lookup_sparse(table, ids, weights, combiner="sum")


def updated_slices(x, y):
    step = indices(x[0, 0, 0], 3)
    # The last start is out of range, and XLA moves it back until the update fits.
    updates = [(y, [0, step, 0]), (y[:1], [1, step, 0]), (y, [1, 5, 0])]
    return [
        tf.stop_gradient(xla.dynamic_update_slice(x, update, tf.stack(start)))
        for update, start in updates
    ]


SAMPLES = {
    "GatherNd: of a mask": (gathered(places_in_masks), CUBE),
    "GatherNd: of any places": (gathered(repeated_places), CUBE),
    "GatherNd: with batch_dims": (
        lambda x: tf.gather_nd(x, indices(x[..., :1], size(x, 1)), batch_dims=1),
        CUBE,
    ),
    "ScatterNd: of a mask": (scattered(places_in_masks), CUBE),
    ": ScatterNd of any places": (scattered(repeated_places), CUBE),
    "TensorScatterAdd: of a mask": (changed(tf.tensor_scatter_nd_add, places_in_masks), CUBE, CUBE),
    ": TensorScatterAdd of any places": (
        changed(tf.tensor_scatter_nd_add, repeated_places),
        CUBE,
        CUBE,
    ),
    "TensorScatterUpdate: of a mask": (
        changed(tf.tensor_scatter_nd_update, places_in_masks),
        CUBE,
        CUBE,
    ),
    ": TensorScatterUpdate of any places": (
        changed(tf.tensor_scatter_nd_update, any_places),
        CUBE,
        CUBE,
    ),
    "GatherV2: in boolean_mask": (masked, CUBE),
    "SegmentSum": (lambda x: tf.math.segment_sum(x, tf.sort(indices(x[:, 0], 5))), (6, 3)),
    "GatherV2: in a lookup by sparse ids": (looked_up, (6, 6), (6, 3)),
    "SparseTensorDenseMatMul": (sparse_products, (6, 6), (6, 6)),
    "XlaDynamicUpdateSlice": (updated_slices, SQUARES, (3, 3, 6)),
}
