"""Small tensors travel together, and on GPUs batch statistics take one hop."""

import numpy as np
import pytest
import tensorflow as tf

from multi_gpu import placement, to_multi_gpu
from multi_gpu.compat import keras
from multi_gpu.devices import available_devices
from multi_gpu.partition.emit import exchange

pytestmark = pytest.mark.skipif(len(available_devices()) < 2, reason="needs two devices")

layers = keras.layers
X, Y = np.random.default_rng(0).normal(size=(2, 7, 3, 3, 4)).astype("float32")


def compiled(make_layers):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(X.shape[1:]), *make_layers()])
    model.compile("sgd", "mse", jit_compile=False)
    return model


def step_ops(parallel):
    step = parallel.make_train_function().step().function
    return step.get_concrete_function((tf.constant(X), tf.constant(Y))).graph.get_operations()


def transfers(ops):
    edges = {(tensor.name, tensor.device, op.device) for op in ops for tensor in op.inputs}
    return sum(source not in ("", target) for _, source, target in edges)


def test_more_small_weights_take_no_more_transfers(all_devices):
    def count(depth):
        model = compiled(lambda: [layers.Dense(4) for _ in range(depth)])
        return transfers(step_ops(to_multi_gpu(model, all_devices)))

    assert count(5) == count(2)


def normalised():
    return [layers.Dense(4), layers.BatchNormalization(), layers.Dense(4, "tanh")]


def many_small_kernels():
    return [*(layers.Dense(56, "tanh") for _ in range(6)), layers.Dense(4)]


# Batch normalization has one for the mean, one for the variance, and one for both gradients.
@pytest.mark.parametrize(("make_layers", "count"), [(normalised, 3), (many_small_kernels, 1)])
def test_small_sums_share_all_reduces(all_devices, monkeypatch, make_layers, count):
    monkeypatch.setattr(exchange, "FAST_ALL_REDUCE_ON", ("CPU", "GPU"))
    plain, parallel = compiled(make_layers), to_multi_gpu(compiled(make_layers), all_devices)
    for _ in range(3):
        assert parallel.train_on_batch(X, Y) == pytest.approx(plain.train_on_batch(X, Y), 1e-5)
    for found, expected in zip(parallel.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    kinds = [op.type for op in step_ops(parallel)]
    assert kinds.count("CollectiveReduceV2") + kinds.count("NcclAllReduce") == count * all_devices


def test_a_frozen_embedding_is_looked_up_on_every_device(all_devices):
    keras.utils.set_random_seed(0)
    table = layers.Embedding(50, 256, trainable=False)
    model = keras.Sequential([keras.Input((8,), dtype="int32"), table, layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False)
    tokens, y = np.arange(64, dtype="int32").reshape(8, 8) % 50, np.zeros((8, 8, 1), "float32")
    parallel = to_multi_gpu(model, all_devices)
    assert placement(parallel, tokens, y).busiest_traffic_bytes < 8 * 256 * 4 * 2
    expected = model.test_on_batch(tokens, y)
    model.reset_metrics()
    assert parallel.train_on_batch(tokens, y) == pytest.approx(expected, 1e-5)
