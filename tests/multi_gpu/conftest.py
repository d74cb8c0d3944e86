import os

import pytest
import tensorflow as tf
from tensorflow.python.framework import config

import multi_gpu
from multi_gpu.compat import tested
from multi_gpu.devices import available_devices, is_simulated

MOST_DEVICES = 4

# Tests and the processes that they start share GPUs, and the first would take all their memory.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
if not is_simulated() and not tf.config.list_physical_devices("GPU"):
    multi_gpu.simulate_devices(MOST_DEVICES)
multi_gpu.make_reproducible()
tf.random.set_seed(0)  # deterministic ops refuse to draw without one, whichever test is first
tested.warn_once_if_untested()  # here, and not in a test that takes warnings for errors
# TF32 keeps 10 bits of each factor, far too few for a comparison with one device.
tf.config.experimental.enable_tensor_float_32_execution(False)


def device_counts():
    if listed := os.environ.get("MULTI_GPU_TEST_DEVICES"):
        return [int(count) for count in listed.split(",")]
    return list(range(1, min(len(available_devices()), MOST_DEVICES) + 1))


def pytest_generate_tests(metafunc):
    if "n_gpus" in metafunc.fixturenames:
        metafunc.parametrize("n_gpus", device_counts())


@pytest.fixture
def all_devices():
    """The largest device count under test."""
    return max(device_counts())


@pytest.fixture
def xla_allowed():
    """Keras turns `jit_compile` off under op determinism."""
    config.disable_op_determinism()
    yield
    config.enable_op_determinism()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (is_simulated() or len(available_devices()) < 2):
        pytest.skip("needs at least two real GPUs")
