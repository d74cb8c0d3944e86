import numpy as np
import pytest
import tensorflow as tf

from multi_gpu import RetraceWarning, placement, to_multi_gpu
from multi_gpu.compat import KERAS_3, keras


class Noisy(keras.Model):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def call(self, x, training=None):
        return x + tf.cast(self.draw(tf.shape(x)), x.dtype)


def all_stateless_draws(shape):
    draws = [
        sample(shape, [1, 2], dtype=dtype)
        for sample in (tf.random.stateless_uniform, tf.random.stateless_normal)
        for dtype in (tf.float16, tf.bfloat16, tf.float32, tf.float64)
    ]
    draws += [tf.random.stateless_uniform(shape, [3, 4], 0, 9, t) for t in (tf.int32, tf.int64)]
    return draws


@pytest.mark.parametrize("rows", [7, 2])
def test_shards_draw_their_own_rows_of_the_batch_draw(all_devices, rows):
    class Draws(keras.Model):
        def call(self, x):
            # Five samples a row, so that shards start part-way through a Philox counter.
            return [tf.cast(x, draw.dtype) + draw for draw in all_stateless_draws(tf.shape(x))]

    x = tf.zeros((rows, 5))
    for found, whole in zip(to_multi_gpu(Draws(), all_devices)(x), Draws()(x), strict=True):
        np.testing.assert_array_equal(found.numpy().astype(float), whole.numpy().astype(float))


@pytest.mark.skipif(not KERAS_3, reason="Keras 2 uses raw tf.random, which draws on one device")
def test_no_device_draws_for_another(all_devices):
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dropout(0.5), keras.layers.Dense(1)])
    report = placement(to_multi_gpu(model, all_devices), tf.zeros((24, 8)))
    assert [work.random_samples for work in report.devices.values()] == [
        8 * 24 // all_devices
    ] * all_devices


def shuffled(shape):
    numbers = tf.range(tf.reduce_prod(shape))
    single = tf.random.shuffle(numbers[:1], seed=4)
    return tf.reshape(tf.random.shuffle(numbers, seed=5) + single, shape)


def in_a_loop(shape):
    def turn(count, total):
        return count + 1, tf.random.uniform(tf.shape(total), seed=5) - 2 * total

    # Plain TensorFlow's overlapping turns would draw in any order.
    start = (0, tf.zeros(shape))
    return tf.while_loop(lambda count, _: count < 3, turn, start, parallel_iterations=1)[1]


def in_branches(shape):
    branches = [lambda: tf.random.normal(shape, seed=5), lambda: in_a_loop(shape)]
    choice = tf.random.uniform((), 0, 2, tf.int32, seed=6)
    return tf.switch_case(choice, branches) + 3 * tf.cond(choice > 0, *branches)


@pytest.mark.parametrize(
    "draw",
    [
        lambda shape: tf.random.uniform(shape, seed=5),
        lambda shape: tf.random.normal(shape, seed=5),
        lambda shape: tf.random.truncated_normal(shape, seed=5),
        lambda shape: tf.random.uniform(shape, 0, 1000, tf.int32, seed=5),
        shuffled,
        in_a_loop,
        in_branches,
    ],
    ids=["uniform", "normal", "truncated", "integers", "shuffled", "loop", "branches"],
)
@pytest.mark.filterwarnings("error::multi_gpu.RetraceWarning")
def test_a_raw_stream_goes_on_through_a_short_batch(all_devices, draw):
    plain, parallel = Noisy(draw), to_multi_gpu(Noisy(draw), all_devices)
    passes = []
    # Every Keras runs the last two shapes in one graph.
    for rows in (11, 10, 11):
        x = tf.data.Dataset.from_tensor_slices(np.zeros((rows, 3), "float32")).batch(4)
        passes.append(parallel.predict(x, verbose=0))
        np.testing.assert_array_equal(passes[-1], plain.predict(x, verbose=0))
    assert not np.array_equal(passes[0], passes[2])


def poisson(shape):
    return tf.random.poisson(shape, 3.0, seed=5)


def in_a_dataset(shape):
    def add_noise(total, _):
        return total + tf.random.uniform(tf.shape(total), seed=5)

    return tf.data.Dataset.range(3).reduce(tf.zeros(shape), add_noise)


@pytest.mark.parametrize(
    ("draw", "name"),
    [
        (poisson, "Poisson"),
        (lambda shape: tf.switch_case(shape[0] % 2, [lambda: poisson(shape)] * 2), "Poisson"),
        (in_a_dataset, "Uniform"),
    ],
    ids=["alone", "in a branch", "in a dataset"],
)
def test_a_stream_that_cannot_go_on_is_named(draw, name):
    parallel = to_multi_gpu(Noisy(draw), 1)
    with pytest.warns(RetraceWarning, match=f"{name}.* random stream"):
        for rows in (4, 3, 2):
            parallel.predict_on_batch(np.zeros((rows, 3), "float32"))
