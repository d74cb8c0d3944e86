"""With variables_on="all", each device keeps and updates a part of the state."""

from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

from multi_gpu import placement, to_multi_gpu, unwrap, weights_sha256
from multi_gpu.callbacks import ExactResume
from multi_gpu.compat import KERAS_3, keras, models
from multi_gpu.devices import available_devices

pytestmark = pytest.mark.skipif(len(available_devices()) < 4, reason="needs four devices")

layers, optimizers = keras.layers, keras.optimizers
X, Y = np.random.default_rng(0).normal(size=(2, 16, 128)).astype("float32")


def transformer():
    tokens = keras.Input((4,), dtype="int32")
    x = layers.Embedding(100, 128)(tokens)
    for _ in range(4):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(512, "relu")(x)))
    model = keras.Model(tokens, layers.Dense(100, "softmax")(x))
    model.compile("adam", "sparse_categorical_crossentropy", jit_compile=False)
    return model


def fullest_share(model):
    held = Counter()
    for variable in (models.state_variables(model) | models.optimizer_variables(model)).values():
        held[variable.device] += variable.shape.num_elements()
    return max(held.values()) / held.total()


def traffic(parallel, x, y):
    report = placement(parallel, x, y)
    return report.busiest_traffic_bytes / report.ring_traffic_bytes


def test_a_transformer_has_a_quarter_of_its_state_on_each_device_for_a_rings_traffic():
    parallel = to_multi_gpu(transformer(), 4, variables_on="all")
    tokens = np.arange(32, dtype="int32").reshape(8, 4)
    assert traffic(parallel, tokens, tokens) <= 1.15
    assert fullest_share(parallel) <= 0.30


OPTIMIZERS = {
    "clipped": lambda: optimizers.AdamW(0.01, global_clipnorm=0.1, use_ema=True),
    "scaled loss": lambda: keras.mixed_precision.LossScaleOptimizer(optimizers.SGD(0.1, 0.9)),
    "of this Keras": lambda: (
        optimizers.SGD(0.1, 0.9, gradient_accumulation_steps=2)
        if KERAS_3
        else optimizers.SGD(0.1, 0.9, jit_compile=True)
    ),
}


def network(optimizer="clipped"):
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(128, "tanh") for _ in range(4)]
    model = keras.Sequential([keras.Input((128,)), *hidden, layers.LayerNormalization()])
    model.compile(OPTIMIZERS[optimizer](), "mse", jit_compile=False)
    return model


def fit(model, epochs=1, **options):
    model.fit(X, Y, 8, epochs, verbose=0, shuffle=False, **options)
    return model


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_both_promises_hold_and_the_update_stays_with_its_variable(optimizer):
    plain, alone = fit(network(optimizer)), fit(to_multi_gpu(network(optimizer), 1, 4))
    spread = fit(to_multi_gpu(network(optimizer), 4, 4, variables_on="all"))
    assert weights_sha256(spread) == weights_sha256(alone)
    for found, expected in zip(spread.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5)
    assert fullest_share(spread) <= 0.30
    assert traffic(spread, X[:4], Y[:4]) <= 1.15


def test_a_model_that_has_trained_goes_on_and_still_works_alone(tmp_path):
    expected = fit(fit(fit(network())))
    parallel = fit(to_multi_gpu(fit(network()), 4, variables_on="all"), validation_data=(X, Y))
    assert fullest_share(parallel) <= 0.30
    fit(unwrap(parallel))
    parallel.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    for found in (loaded(X), parallel(X), parallel.predict_on_batch(X)):
        np.testing.assert_allclose(found, expected(X), atol=1e-3)


def test_a_run_resumes_with_its_state_elsewhere(tmp_path):
    class Stop(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise InterruptedError

    with pytest.raises(InterruptedError):
        fit(to_multi_gpu(network(), 4, 4, "all"), 2, callbacks=[ExactResume(tmp_path), Stop()])
    resumed = fit(to_multi_gpu(network(), 2, 4, "all"), 2, callbacks=[ExactResume(tmp_path)])
    assert weights_sha256(resumed) == weights_sha256(fit(to_multi_gpu(network(), 1, 4), 2))


class Lazy(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden = [layers.Dense(128) for _ in range(4)]

    def call(self, x):
        return tf.add_n([layer(x) for layer in self.hidden])


@pytest.mark.parametrize("trace", [lambda step: step, tf.function], ids=["eager", "graph"])
def test_weights_that_a_direct_call_makes_are_spread_too(trace):
    def gradients(model):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(X) ** 2)
        return tape.gradient(loss, model.trainable_weights)

    parallel = to_multi_gpu(Lazy(), 4, variables_on="all")
    found = trace(lambda: gradients(parallel))()
    assert fullest_share(parallel) <= 0.30
    for ours, plain in zip(found, gradients(unwrap(parallel)), strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-6)


def test_weights_that_the_first_step_makes_are_spread_too():
    parallel = to_multi_gpu(Lazy(), 4, variables_on="all")
    parallel.compile("adam", "mse", jit_compile=False)
    before = fit(parallel, validation_data=(X, Y)).evaluate(X, Y, verbose=0)
    assert fullest_share(parallel) <= 0.30
    assert unwrap(fit(parallel)).evaluate(X, Y, verbose=0) < before
