"""A run that differs from its checkpoint is refused by name, unless the user allows it."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

from multi_gpu import CheckpointError, ExactResume, weights_sha256
from multi_gpu.compat import keras

from .runs import STEPS, fit

optimizers = keras.optimizers
pytestmark = pytest.mark.filterwarnings("error::multi_gpu.callbacks.ResumeWarning")


class Own(keras.layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)


def build(units=2, own=lambda x: tf.sin(x) * 2, optimizer=None, loss="mse", **dense):
    keras.utils.set_random_seed(7)
    hidden = keras.layers.Dense(units, **{"activation": "relu"} | dense)
    model = keras.Sequential([keras.Input((3,)), hidden, Own(own), keras.layers.Dense(1)])
    model.compile(optimizer() if optimizer else optimizers.Adam(0.5), loss)
    return model


def halving():
    return keras.callbacks.LearningRateScheduler(lambda _, rate: float(rate) / 2)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    fit(model := build(), [halving(), ExactResume(folder)], epochs=1)
    return folder, model


@pytest.fixture
def folder(first_run, tmp_path):
    return shutil.copytree(first_run[0], tmp_path / "copy")


CHANGES = {
    "activation was relu and is tanh": {"activation": "tanh"},
    "kernel_regularizer was None and is L2": {"kernel_regularizer": "l2"},
    "loss was mean_squared_error and is mean_absolute_error": {"loss": "mae"},
    "optimizer 0 was Adam and is Adamax": {"optimizer": lambda: optimizers.Adamax(0.5)},
    "learning_rate was 0.5 and is 0.125": {"optimizer": lambda: optimizers.Adam(0.125)},
    "beta_1 was 0.9 and is 0.5": {"optimizer": lambda: optimizers.Adam(0.5, 0.5)},
    "step has gained Neg": {"own": lambda x: -tf.sin(x) * 2},
    "gained the number 7 and lost the number 2": {"own": lambda x: tf.sin(x) * 7},
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_change_that_keeps_the_shapes_is_named(folder, message):
    model = build(**CHANGES[message])
    before = weights_sha256(model)
    with pytest.raises(CheckpointError, match=f"{message}.*allow_changes=True"):
        fit(model, [ExactResume(folder)])
    assert weights_sha256(model) == before


def test_another_spelling_and_a_second_fit_of_the_same_model_are_no_change(first_run, folder):
    assert (
        fit(build(loss="mean_squared_error", name="other"), [ExactResume(folder)], epochs=1) == {}
    )
    assert fit(first_run[1], [ExactResume(folder)], epochs=1) == {}


@pytest.mark.parametrize(
    ("change", "rate", "steps"),
    [
        ({"loss": "mae"}, 0.25, 2 * STEPS),
        ({"optimizer": lambda: optimizers.Adam(0.125)}, 0.125, 2 * STEPS),
        ({"optimizer": lambda: optimizers.Adamax(0.5)}, 0.5, STEPS),
        ({"optimizer": lambda: optimizers.SGD(0.0625)}, 0.0625, STEPS),
    ],
    ids=["loss", "rate", "optimizer of the same shapes", "optimizer of other shapes"],
)
def test_an_allowed_change_takes_effect_and_becomes_the_run(first_run, folder, change, rate, steps):
    model, started = build(**change), []
    watch = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: started.append(weights_sha256(model))
    )
    fit(model, [watch, ExactResume(folder, allow_changes=True)], epochs=2)
    assert started == [weights_sha256(first_run[1])]
    found = model.optimizer.learning_rate.numpy(), model.optimizer.iterations.numpy()
    np.testing.assert_equal(found, (rate, steps))
    assert fit(build(**change), [ExactResume(folder)], epochs=2) == {}


def test_the_weights_must_fit_even_so(folder):
    with pytest.raises(CheckpointError, match=r"float32\[3, 2\].*float32\[3, 5\]"):
        fit(build(units=5), [ExactResume(folder, allow_changes=True)])
