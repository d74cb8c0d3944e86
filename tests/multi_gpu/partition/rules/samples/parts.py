"""Shapes and operands that several samples use."""

import tensorflow as tf

CUBE, IMAGES, VOLUMES = (3, 6, 3), (3, 6, 6, 3), (3, 3, 3, 3, 3)
# Too large for the reader to fold its `ZerosLike`, and a batch of square matrices.
SQUARES = (3, 6, 6)


def size(x, axis):
    return tf.shape(x)[axis]


def indices(x, count):
    """Integers below `count`, one for each element of `x`."""
    return tf.cast(x * 1000, tf.int32) % count


def complex_from(x):
    return tf.complex(x, tf.cos(9 * x))
