"""Finds a batch's *moments*, such as its variance, from the same all-reduce as its mean.

The deviations from the batch's mean cannot be added up before that mean is known. So each shard
measures its deviations d from its own mean c instead. For the batch's mean m, and the shard's n
samples x, it holds that

    Σ(x - m)  = Σd + n·(c - m)
    Σ(x - m)² = Σd² + 2·(c - m)·Σd + n·(c - m)²

No term is much larger than the result, so no digits are lost, as they are in Σx² - n·m². Σd would
be 0 but for the rounding of c, which it makes up for.
"""

from collections.abc import Sequence

import tensorflow as tf


def own_deviations(x: tf.Tensor, total: tf.Tensor, index: int, shards: int) -> tf.Tensor:
    """A table with c, Σd and Σd² in this shard's row, and zeros in the other shards' rows.

    `total` is Σx, with the summed axes kept.
    """
    axes = [axis for axis, size in enumerate(total.shape) if size == 1]
    centre = total / max(_samples(x, total), 1)
    deviations = x - centre
    row = [centre, tf.reduce_sum(deviations, axes), tf.reduce_sum(deviations * deviations, axes)]
    own = tf.stack([tf.reshape(entry, [-1]) for entry in row])
    return tf.pad(own[None], [[index, shards - 1 - index], [0, 0], [0, 0]])


def merged_moment(
    power: int, table: tf.Tensor, mean: tf.Tensor, pieces: Sequence[tf.Tensor]
) -> tf.Tensor:
    """The mean of (x - m) to the `power` 1 or 2, given the sum of the tables and x's `pieces`."""
    counts = [_samples(piece, mean) for piece in pieces]
    centres, sums, squares = tf.unstack(table, axis=1)
    gaps = centres - tf.reshape(mean, [-1])
    terms = sums + gaps * [[count] for count in counts]
    if power == 2:
        # If all samples are equal, rounding could leave this just below zero.
        terms = tf.abs(squares + gaps * (sums + terms))
    return tf.reduce_sum(terms, 0) / sum(counts)


def _samples(x: tf.Tensor, statistic: tf.Tensor) -> int:
    return x.shape.num_elements() // statistic.shape.num_elements()
