"""The assertion that users put in their own tests."""

import os
import subprocess
import sys

import pytest

from multi_gpu import DeviceError, testing

from .conformance.models.parts import layers, regression
from .conformance.registry import Draw

USERS_TESTS = """
import numpy as np

from multi_gpu import to_multi_gpu
from multi_gpu.compat import keras
from multi_gpu.diagnostics.verify import check
from multi_gpu.testing import assert_same_as_one_device

x = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")


def build():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, name="hidden")])
    model.compile("sgd", "mse")
    return model


def test_sound():
    report = assert_same_as_one_device(build(), x, x)
    assert [result.n_gpus for result in report.results] == [1, 2, 4]


def test_faulty(monkeypatch):
    def faulty(model, n_gpus, shards):
        if n_gpus == 4:
            model.layers[-1].bias.assign(np.ones(3, "float32") + model.layers[-1].bias.numpy())
        return to_multi_gpu(model, n_gpus)

    monkeypatch.setattr(check, "to_multi_gpu", faulty)
    assert_same_as_one_device(build(), x, x)
"""


def test_it_needs_no_set_up_and_its_failure_names_the_layer(tmp_path):
    (tmp_path / "test_model.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    variables = os.environ | {"MULTI_GPU_SIMULATE": "", "CUDA_VISIBLE_DEVICES": "-1"}
    shown = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert "1 failed, 1 passed" in shown.stdout, shown.stdout + shown.stderr
    assert "With n_gpus=4, the first difference is in the outputs of layer 'hidden'" in shown.stdout
    assert "testing.py" not in shown.stdout.partition("warnings summary")[0]


def test_it_does_not_pass_on_one_device_alone(monkeypatch):
    monkeypatch.setattr(testing, "available_devices", lambda: ["/device:GPU:0"])
    model, (x, y) = regression(Draw(7), layers.Dense(2))
    with pytest.raises(DeviceError, match=r"needs two devices.*MULTI_GPU_SIMULATE=4"):
        testing.assert_same_as_one_device(model, x, y)
