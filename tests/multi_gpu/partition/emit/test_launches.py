"""Under XLA, a step takes few launches, and computes what plain Keras does."""

from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

from multi_gpu import to_multi_gpu, weights_sha256
from multi_gpu.compat import graphs, keras
from multi_gpu.devices import available_devices
from multi_gpu.partition.emit import exchange, launches

pytestmark = [
    pytest.mark.usefixtures("xla_allowed"),
    pytest.mark.filterwarnings("error::multi_gpu.UnsplitWarning"),
    pytest.mark.skipif(len(available_devices()) < 2, reason="needs two devices"),
]

layers = keras.layers
X, Y = np.random.default_rng(0).normal(size=(2, 7, 16)).astype("float32")


def compiled(make_layers, optimizer="sgd", jit_compile=True):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((16,)), *make_layers(), layers.Dense(16)])
    model.compile(optimizer, "mse", jit_compile=jit_compile)
    return model


def step_ops(model):
    step = to_multi_gpu(model, 2).make_train_function().step().function
    return step.get_concrete_function((tf.constant(X), tf.constant(Y))).graph.get_operations()


def calls_in(ops):
    return [op for op in ops if "PartitionedCall" in op.type]


def launches_on_each_device(ops):
    return [count for _, count in sorted(Counter(op.device for op in calls_in(ops)).items())]


def all_reduces(ops):
    return [op for op in ops if op.type in ("CollectiveReduceV2", "NcclAllReduce")]


def train(model, x=X):
    for _ in range(2):
        model.train_on_batch(x, Y)
    return model


def assert_same_weights(found, expected):
    for pair in zip(found.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-6)


@pytest.fixture
def routes_of_gpus(monkeypatch):
    monkeypatch.setattr(exchange, "FAST_ALL_REDUCE_ON", ("CPU", "GPU"))


@pytest.fixture
def gradients_leave_early(monkeypatch):
    monkeypatch.setattr(launches, "LEAST_GRADIENT_BYTES", 1024)


@pytest.mark.parametrize("dtype", ["float32", "mixed_float16"])
def test_the_update_is_one_launch_and_leaves_no_arithmetic_uncompiled(dtype):
    optimizer = keras.optimizers.Adam()
    if dtype == "mixed_float16":
        optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer)
    ops = step_ops(compiled(lambda: [layers.Dense(16, dtype=dtype) for _ in range(3)], optimizer))
    assert launches_on_each_device(ops) == [2, 1]
    assert {op.type for op in ops}.isdisjoint({"Mul", "AddV2", "Sum", "If", "AssignAddVariableOp"})


def normalised(count=1):
    pairs = ((layers.Dense(16), layers.BatchNormalization()) for _ in range(count))
    return [layer for pair in pairs for layer in pair]


@pytest.mark.usefixtures("routes_of_gpus")
def test_each_batch_normalization_takes_two_exchanges_and_equal_launches_share_a_function():
    ops = step_ops(compiled(lambda: normalised(4)))
    assert len(all_reduces(ops)) == 2 * 8
    assert launches_on_each_device(ops) == [10, 9]
    assert len({op.get_attr("f").name for op in calls_in(ops) if op.device.endswith(":1")}) < 9


@pytest.mark.usefixtures("routes_of_gpus")
def test_each_device_hears_directly_that_all_have_their_statistics():
    gates = [op for op in step_ops(compiled(normalised)) if op.name.startswith("exchange/ready")]
    assert list(Counter(gate.device for gate in gates).values()) == [2, 2]
    assert all(len({op.device for op in gate.control_inputs}) == 2 for gate in gates)


@pytest.mark.usefixtures("routes_of_gpus")
def test_merged_statistics_are_those_of_the_whole_batch_far_from_zero():
    def build():
        return compiled(lambda: [layers.BatchNormalization(momentum=0.0)])

    x = X + 1e4
    parallel = to_multi_gpu(build(), 2)
    parallel.train_on_batch(x, Y)
    variance = parallel.layers[0].moving_variance.numpy()
    np.testing.assert_allclose(variance, x.astype("float64").var(0), rtol=1e-5)
    assert_same_weights(train(to_multi_gpu(build(), 2)), train(build()))


def deep():
    return [layers.Dense(16, "gelu") for _ in range(3)]


@pytest.mark.usefixtures("gradients_leave_early")
def test_a_gradient_leaves_before_the_next_is_computed_and_cheap_ops_are_repeated():
    calls = [op for op in calls_in(step_ops(compiled(deep))) if op.device.endswith(":1")]
    kinds = [{op.type for op in graphs.called_graphs(c)[0].get_operations()} for c in calls]
    assert sum("MatMul" in each for each in kinds) == 4
    assert sum("BiasAdd" in each for each in kinds) > 1


@pytest.mark.parametrize(
    "variables_on", [None, *(pytest.param(on, marks=pytest.mark.slow) for on in ("all", "cpu"))]
)
@pytest.mark.usefixtures("gradients_leave_early")
def test_both_promises_hold_when_the_backward_pass_is_cut(all_devices, variables_on):
    def build():
        optimizer = keras.optimizers.SGD(0.1, 0.9, global_clipnorm=0.5)
        return compiled(lambda: [layers.Dense(16, "gelu"), *normalised()], optimizer)

    alone, spread = (train(to_multi_gpu(build(), n, 2, variables_on)) for n in (1, 2))
    assert weights_sha256(alone) == weights_sha256(spread)
    assert_same_weights(spread, plain := train(build()))
    if variables_on:
        assert_same_weights(train(to_multi_gpu(build(), all_devices, None, variables_on)), plain)


def test_what_xla_cannot_run_stays_uncompiled():
    def in_python(x):
        tf.debugging.assert_less(x, 100.0)
        return x + tf.ensure_shape(
            tf.numpy_function(np.sin, [tf.stop_gradient(x)], x.dtype), x.shape
        )

    def build(jit_compile):
        model = compiled(lambda: [layers.Lambda(in_python, (16,))], jit_compile=jit_compile)
        assert model.jit_compile == jit_compile
        return model

    parallel = train(to_multi_gpu(build(True), 2))
    with pytest.raises(tf.errors.InvalidArgumentError):
        parallel.train_on_batch(X * 1e6, Y)
    assert_same_weights(parallel, train(build(False)))


class Repeated(keras.layers.Layer):
    """A loop that mixes rows, and so spans the devices."""

    def build(self, shape):
        self.kernel = self.add_weight(name="kernel", shape=(16, 16))

    def call(self, x):
        def turn(count, y):
            return count + 1, tf.tanh((y - tf.reduce_mean(y, 0)) @ self.kernel)

        return tf.while_loop(lambda count, _: count < 3, turn, (0, x), maximum_iterations=3)[1]


def test_a_loop_that_spans_the_devices_has_launches_of_its_own():
    def build():
        return compiled(lambda: [Repeated()])

    assert_same_weights(train(to_multi_gpu(build(), 2)), train(build()))
    loop = next(op for op in step_ops(build()) if "While" in op.type)
    inner = [node.op for node in graphs.definitions_within(loop)]
    assert "PartitionedCall" in inner
    assert "MatMul" not in inner
