"""A function with a version for GPUs, declared as Keras 2 declares its cuDNN one."""

import uuid

import pytest
import tensorflow as tf

from multi_gpu import to_multi_gpu
from multi_gpu.compat import keras
from multi_gpu.sharding import Sharding

from ...conformance.harness import (
    FLOAT64_TOLERANCE,
    assert_same,
    must_split,
    precision,
    variables_of,
)
from ...conformance.models.parts import compiled
from ...conformance.registry import Draw


def generic(x, kernel):
    return tf.tanh(x @ kernel)


def for_gpus(x, kernel):
    """Unlike real versions it gives other numbers, so that the result tells which one ran."""
    return tf.sin(x @ kernel) * tf.cos(x @ tf.transpose(kernel))


def in_two_versions(x, kernel):
    api = uuid.uuid4().hex
    called, registered = (
        tf.function(
            function,
            autograph=False,
            experimental_attributes={"api_implements": api, "api_preferred_device": device},
        )
        for function, device in ((generic, "CPU"), (for_gpus, "GPU"))
    )
    other = registered.get_concrete_function(x, kernel)
    other.add_to_graph()
    other.add_gradient_functions_to_graph()
    return called(called(x, kernel), kernel)


def twice(function):
    return lambda x, kernel: function(function(x, kernel), kernel)


class Applying(keras.layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.kernel = self.add_weight(shape=(3, 3), initializer="glorot_uniform")

    def call(self, x):
        return self.function(x, tf.convert_to_tensor(self.kernel))

    def compute_output_shape(self, input_shape):
        return input_shape


def by_fit(handle, x, y):
    handle.fit(x, y, batch_size=7, shuffle=False, verbose=0)


def under_a_tape(handle, x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((handle(x) - y) ** 2)
    weights = handle.trainable_weights
    for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
        weight.assign_sub(gradient)


@pytest.mark.parametrize("train", [by_fit, under_a_tape])
@pytest.mark.parametrize(("device_type", "expected"), [("GPU", for_gpus), ("CPU", generic)])
def test_both_passes_run_the_version_for_the_devices(
    monkeypatch, all_devices, train, device_type, expected
):
    monkeypatch.setattr(Sharding, "device_type", device_type)

    def outcome(function, wrap):
        with precision("float64"), must_split():
            stack = [keras.Input((3,)), keras.layers.Dense(3), Applying(function)]
            model, draw = compiled(keras.Sequential(stack)), Draw(11)
            handle, x, y = wrap(model), draw.normal(3), draw.normal(3)
            train(handle, x, y)
            return variables_of(model) | {"predicted": handle.predict(x, verbose=0)}

    assert_same(
        outcome(in_two_versions, lambda model: to_multi_gpu(model, all_devices)),
        outcome(twice(expected), lambda model: model),
        FLOAT64_TOLERANCE,
    )


@pytest.mark.parametrize("device_type", ["CPU", "GPU"])
def test_the_kind_of_device_is_read_from_its_name(device_type):
    name = f"/job:worker/replica:0/task:1/device:{device_type}:2"
    assert Sharding((name,), host=name).device_type == device_type
