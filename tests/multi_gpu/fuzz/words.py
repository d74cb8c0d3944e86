"""The names that a program's source can use."""

import numpy as np
import tensorflow as tf

from multi_gpu.compat import keras

layers = keras.layers
f64, i32 = tf.float64, tf.int32


def noise(shape, seed):
    return np.random.default_rng(seed).uniform(-1, 1, shape)


def weight(model, shape):
    return model.add_weight(name=f"w{len(model.weights)}", shape=shape, initializer="zeros")


def built(layer, shape):
    layer.build(shape)
    layer.built = True
    return layer


def opened(function, x):
    """`function(x)` in a graph that does not know the size of the first axis."""
    spec = tf.TensorSpec([None, *x.shape[1:]], x.dtype)
    return tf.function(function, input_signature=[spec], autograph=False)(x)


def slope(function, x):
    """A gradient as a value of the forward pass."""
    with tf.GradientTape() as tape:
        tape.watch(x)
        (y,) = function(x)
    return tf.convert_to_tensor(tape.gradient(y, x, y, unconnected_gradients="zero"))


@tf.custom_gradient
def centred_gradient(x):
    """A gradient that is not the derivative, and that mixes rows."""
    return x * 2, lambda upstream: upstream - tf.reduce_mean(upstream)
