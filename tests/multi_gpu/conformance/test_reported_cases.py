"""Faults that users of other multi-GPU wrappers have reported.

Those that come down to "the weights differ" are registered in conformance/models/known_faults.py.
"""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from multi_gpu import placement, to_multi_gpu
from multi_gpu.compat import keras

from .harness import (
    BRIEF,
    assert_as_on_one_device,
    assert_same,
    assert_same_bits,
    precision,
    uneven_count,
    variables_of,
)
from .models import CASES
from .models.parts import compiled, layers, regression, sandwich
from .registry import FLOAT64_TOLERANCE, Draw

pytestmark = pytest.mark.filterwarnings("error::multi_gpu.UnsplitWarning")


@pytest.mark.fast
def test_the_mnist_cnn_with_dropout_trains_as_on_one_device(all_devices):
    assert_as_on_one_device(CASES["mnist_cnn"], BRIEF, all_devices)


@pytest.mark.fast
def test_the_mnist_cnn_with_dropout_has_the_same_bits_with_fixed_shards(all_devices):
    assert_same_bits(CASES["mnist_cnn"], BRIEF, all_devices)


def test_a_gru_takes_a_batch_of_35(n_gpus):
    assert_as_on_one_device(CASES["gru_on_35_rows"], BRIEF, n_gpus)


@pytest.mark.parametrize("rows", [1, 3, 11])
def test_predict_returns_every_row_in_order(n_gpus, rows):
    doubler = layers.Dense(1, kernel_initializer=keras.initializers.Constant(2.0))
    model = to_multi_gpu(keras.Sequential([keras.Input((1,)), doubler]), n_gpus)
    x = np.arange(rows, dtype="float32")[:, None]
    np.testing.assert_array_equal(model.predict(x, batch_size=8, verbose=0), 2 * x)


def test_logs_stay_finite_and_accuracy_at_most_one_over_hundreds_of_steps(all_devices):
    x = Draw(901).normal(
        3
    )  # Each step leaves a device without rows, and the last step all but one.
    model = to_multi_gpu(sandwich(), all_devices)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    compiled(model, keras.optimizers.SGD(0.2), loss, metrics=["accuracy"])
    steps = []
    record = keras.callbacks.LambdaCallback(on_batch_end=lambda _, logs: steps.append(dict(logs)))
    model.fit(x, (x[:, 0] > 0).astype("int32"), batch_size=3, callbacks=[record], verbose=0)
    assert len(steps) == 301
    assert all(np.isfinite(step["loss"]) and 0 <= step["accuracy"] <= 1 for step in steps)
    assert steps[-1]["accuracy"] > 0.8


def test_adam_saved_on_four_devices_goes_on_on_two(tmp_path, all_devices):
    def start():
        return regression(Draw(7), optimizer=keras.optimizers.Adam(0.01))

    with precision("float64"):
        unbroken, data = start()
        unbroken.fit(*data, epochs=4, verbose=0)
    with precision("float64"):
        first = to_multi_gpu(start()[0], all_devices)
        first.fit(*data, epochs=2, verbose=0)
        first.save(tmp_path / "half.keras")
        loaded = keras.models.load_model(tmp_path / "half.keras")
        to_multi_gpu(loaded, min(2, all_devices)).fit(*data, epochs=2, verbose=0)
    expected, actual = (dict(enumerate(variables_of(m).values())) for m in (unbroken, loaded))
    assert_same(actual, expected, FLOAT64_TOLERANCE)


LOAD_WITHOUT_THE_LIBRARY = """
import json, sys
sys.modules["multi_gpu"] = None  # Any import of it now fails.
import numpy as np, tensorflow as tf

folder = sys.argv[1]
x = np.load(folder + "/x.npy")
found = {}
for name in ("saved", "checkpoint"):
    model = tf.keras.models.load_model(f"{folder}/{name}.keras")
    found[name] = {
        "class": type(model).__name__,
        "layers": [layer.name for layer in model.layers],
        "optimizer": [v.numpy().tolist() for v in model.optimizer.variables],
        "outputs": model(x).numpy().tolist(),
    }
model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
model.load_weights(folder + "/saved.weights.h5")
found["weights"] = model(x).numpy().tolist()
exported = tf.saved_model.load(folder + "/export")
found["export"] = exported.serve(x).numpy().tolist()
print(json.dumps(found))
"""


def python(code, *arguments, **environment):
    inherited = {k: v for k, v in os.environ.items() if k != "MULTI_GPU_SIMULATE"}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=inherited | environment, capture_output=True, text=True)


def test_everything_that_is_saved_loads_without_this_library(tmp_path):
    model, (x, y) = regression(Draw(7), layers.BatchNormalization(), optimizer="adam")
    parallel = to_multi_gpu(model, uneven_count())
    checkpoint = keras.callbacks.ModelCheckpoint(str(tmp_path / "checkpoint.keras"))
    parallel.fit(x, y, epochs=2, callbacks=[checkpoint], verbose=0)
    parallel.save(tmp_path / "saved.keras")
    parallel.save_weights(str(tmp_path / "saved.weights.h5"))
    parallel.export(str(tmp_path / "export"))
    np.save(tmp_path / "x.npy", x)

    process = python(LOAD_WITHOUT_THE_LIBRARY, tmp_path, CUDA_VISIBLE_DEVICES="")

    assert process.returncode == 0, process.stderr
    found = json.loads(process.stdout.splitlines()[-1])
    outputs = pytest.approx(model(x).numpy(), abs=1e-5)
    for name in ("saved", "checkpoint"):
        assert found[name]["class"] == "Sequential"
        assert found[name]["layers"] == [layer.name for layer in model.layers]
        assert found[name]["optimizer"] == [v.numpy().tolist() for v in model.optimizer.variables]
        assert np.array(found[name]["outputs"]) == outputs
    assert np.array(found["weights"]) == outputs
    assert np.array(found["export"]) == outputs


def test_every_device_does_forward_and_backward_work(n_gpus):
    model, (x, y) = regression(Draw(12), layers.Dropout(0.5), layers.BatchNormalization())
    devices = placement(to_multi_gpu(model, n_gpus), x, y).devices.values()
    assert [device.rows for device in devices] == [12 // n_gpus] * n_gpus
    assert all(device.forward_ops and device.backward_ops for device in devices)


def test_without_a_gpu_training_does_not_go_on_on_the_cpu():
    code = (
        "import tensorflow as tf, multi_gpu\n"
        "model = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1)])\n"
        "multi_gpu.to_multi_gpu(model, 2)"
    )
    process = python(code, CUDA_VISIBLE_DEVICES="")
    assert process.returncode != 0
    assert "Asked for 2 GPU(s), but TensorFlow sees 0" in process.stderr
    assert "simulate_devices" in process.stderr
