"""Functions with `jit_compile=True` run on every shard, still under XLA."""

from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

from multi_gpu import to_multi_gpu
from multi_gpu.compat import keras

pytestmark = pytest.mark.filterwarnings("error::multi_gpu.UnsplitWarning")

X, Y = np.random.default_rng(0).normal(size=(2, 7, 3, 3, 4)).astype("float32")


class Compiled(keras.layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.kernel = self.add_weight(shape=(4, 4), name="kernel")

    def call(self, x):
        return self.function(lambda f: tf.function(f, jit_compile=True), x, self.kernel)


LAYERS = {
    "grouped convolution": lambda: keras.layers.Conv2D(4, 2, padding="same", groups=2),
    "a variable inside": lambda: Compiled(lambda jit, x, w: jit(lambda x: tf.tanh(x @ w))(x)),
    "a mean over the batch": lambda: Compiled(
        lambda jit, x, w: x - jit(lambda x: tf.reduce_mean(x @ w, 0))(x)
    ),
    "one in another": lambda: Compiled(
        lambda jit, x, w: jit(lambda x: x * jit(lambda x: tf.sin(x @ w))(x))(x)
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_every_shard_calls_its_own(all_devices, name):
    def build():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Dense(4), LAYERS[name]()])
        model.compile("sgd", "mse", jit_compile=False)
        return model

    plain, parallel = build(), to_multi_gpu(build(), all_devices)
    for model in (plain, parallel):
        model.train_on_batch(X, Y)
    for found, expected in zip(parallel.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    step = parallel.make_train_function().step().function
    ops = step.get_concrete_function((tf.constant(X), tf.constant(Y))).graph.get_operations()
    calls = Counter(op.device for op in ops if "PartitionedCall" in op.type and op.outputs)
    assert list(calls.values()) == [2] * all_devices  # forward and backward


def test_a_float16_mean_keeps_xlas_kernel(all_devices):
    """TensorFlow's own overflows on a CPU."""
    mean = tf.function(lambda x: tf.reduce_mean(x, 1), jit_compile=True)

    class Means(keras.Model):
        def call(self, x):
            return mean(tf.cast(x, tf.float16))

    found = to_multi_gpu(Means(), all_devices)(tf.fill((4, 1024), 512.0))
    np.testing.assert_array_equal(found, [512] * 4)
