"""An UnsplitWarning comes whenever one device has well over its share, and only then."""

import numpy as np
import pytest
import tensorflow as tf

from multi_gpu import UnsplitWarning, placement, to_multi_gpu
from multi_gpu.compat import keras
from multi_gpu.devices import available_devices

pytestmark = [
    pytest.mark.filterwarnings("error::multi_gpu.UnsplitWarning"),
    pytest.mark.skipif(len(available_devices()) < 2, reason="needs two devices"),
]

WIDTH = 512
X = np.random.RandomState(0).normal(size=(16, WIDTH)).astype("float32")


class Net(keras.Model):
    def __init__(self, forward):
        super().__init__()
        self.first, self.second = keras.layers.Dense(WIDTH), keras.layers.Dense(WIDTH)
        for layer in (self.first, self.second):
            layer(X)
        self.forward = forward
        self.compile("sgd", "mse", jit_compile=False)

    def call(self, x):
        return self.forward(self, x)


def by_rows(net, x):
    return net.second(net.first(x))


def through_slots(net, x):
    """Slots of its own, which follow from no row."""
    return net.first(x) + tf.reduce_mean(net.second(tf.ones((101, WIDTH))), 0)


def compiled_apart(net, x):
    return tf.function(lambda x: by_rows(net, x - tf.reduce_mean(x, 0)), jit_compile=True)(x)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [(through_slots, r"about (\d\d|100)% .*not divided: \S+"), (compiled_apart, "jit_compile")],
)
def test_work_that_stays_whole_is_named_though_its_shapes_are_static(forward, cause):
    with pytest.warns(UnsplitWarning, match=cause):
        to_multi_gpu(Net(forward), 2).train_on_batch(X, X)


@pytest.mark.parametrize("mixes_rows", [False, True])
def test_the_products_in_a_switch_are_divided(mixes_rows):
    def routed(net, x):
        def first():
            return net.first(x - tf.reduce_mean(x, 0) if mixes_rows else x)

        index = tf.cast(x[0, 0], tf.int32)
        return tf.switch_case(index, [first, lambda: by_rows(net, x), lambda: tf.tanh(x)])

    def train(wrap):
        keras.utils.set_random_seed(0)
        handle = wrap(Net(routed))
        for index in (0, 1, 7):
            handle.train_on_batch(X - X[0, 0] + index, X)
        return handle

    plain, parallel = train(lambda net: net), train(lambda net: to_multi_gpu(net, 2))
    for found, expected in zip(parallel.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    assert placement(parallel, X, X).busiest_work_share == 0.5


def test_a_batch_too_small_to_go_round_is_named():
    wide = keras.Sequential([keras.Input((16, WIDTH)), keras.layers.Dense(WIDTH)])
    wide.compile("sgd", "mse")
    with pytest.warns(UnsplitWarning, match=r"100% .*has 1 row"):
        to_multi_gpu(wide, 2).train_on_batch(X[None], X[None])


def test_a_short_last_batch_is_no_cause():
    rows = np.stack([X] * 5)
    wide = keras.Sequential([keras.Input((16, WIDTH)), keras.layers.Dense(WIDTH)])
    wide.compile("sgd", "mse")
    history = to_multi_gpu(wide, 2).fit(rows, rows, batch_size=4, verbose=0).history
    assert np.isfinite(history["loss"]).all()


def test_an_input_that_all_rows_share_does_not_pass_for_the_batch():
    def train(wrap):
        keras.utils.set_random_seed(0)
        handle = wrap(Net(lambda net, x: by_rows(net, x["context"] + x["rows"])))
        handle.fit(data, verbose=0)
        return handle

    data = tf.data.Dataset.from_tensors(({"context": X[:1], "rows": X}, X))
    plain, parallel = train(lambda net: net), train(lambda net: to_multi_gpu(net, 2))
    np.testing.assert_allclose(parallel.get_weights()[0], plain.get_weights()[0], atol=1e-6)
    assert placement(parallel, data).busiest_work_share == 0.5
