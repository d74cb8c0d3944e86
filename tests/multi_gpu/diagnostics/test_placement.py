import numpy as np
import pytest
import tensorflow as tf

from multi_gpu import placement, to_multi_gpu, weights_sha256
from multi_gpu.compat import backing_variable, graphs, keras, optimizer_variables
from multi_gpu.devices import available_devices, host_device, is_simulated, local_name

ROWS = 24
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(ROWS, 8, 8, 3)).astype("float32")
Y = RANDOM.integers(10, size=ROWS)


def classifier(compiled=True):
    layers = keras.layers
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input(X.shape[1:]),
            layers.Conv2D(8, 3),
            layers.Flatten(),
            layers.Dense(256),
            layers.Dropout(0.5),
            layers.Dense(10, activation="softmax"),
        ]
    )
    if compiled:
        model.compile("adam", "sparse_categorical_crossentropy")
    return model


@pytest.mark.fast
def test_every_device_gets_its_share_of_the_rows_and_of_both_passes(n_gpus):
    model = classifier()
    before = weights_sha256(model)
    report = placement(to_multi_gpu(model, n_gpus), X, Y)
    convolution, dense = 2 * 6 * 6 * 8 * 27, 2 * (288 * 256 + 256 * 10)
    assert list(report.devices) == available_devices()[:n_gpus]
    for work in report.devices.values():
        assert work.rows == ROWS // n_gpus
        assert work.forward_ops and work.backward_ops
        # The images need no gradient, so the convolution has one backward product, not two.
        assert work.flops == work.rows * (2 * convolution + 3 * dense)
    assert report.busiest_work_share == pytest.approx(1 / n_gpus)
    assert ("simulated" in str(report)) == is_simulated()
    assert weights_sha256(model) == before


def test_idle_devices_show(all_devices):
    report = placement(to_multi_gpu(classifier(), all_devices), X[:1], Y[:1])
    busy = [bool(work.rows or work.backward_ops or work.flops) for work in report.devices.values()]
    assert busy == [True] + [False] * (all_devices - 1)
    assert report.busiest_work_share == 1


def test_a_gradient_tape_runs_the_backward_pass_on_every_device(all_devices):
    report = placement(to_multi_gpu(classifier(compiled=False), all_devices), X)
    assert all(work.backward_ops for work in report.devices.values())
    assert report.busiest_work_share == pytest.approx(1 / all_devices)


@pytest.mark.parametrize("shards", [None, 4])
def test_traffic_is_within_twice_a_rings(all_devices, shards):
    report = placement(to_multi_gpu(classifier(), all_devices, shards), X, Y)
    assert (
        report.ring_traffic_bytes <= report.busiest_traffic_bytes <= 2 * report.ring_traffic_bytes
    )


@pytest.mark.parametrize("loss", ["sparse_categorical_crossentropy", "categorical_crossentropy"])
def test_no_device_holds_the_whole_batchs_outputs(all_devices, loss):
    classes = 50
    model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Dense(classes, "softmax")])
    model.compile("sgd", loss, metrics=["accuracy"])
    labels = RANDOM.integers(classes, size=X.shape[:3])
    targets = labels if "sparse" in loss else np.eye(classes, dtype="float32")[labels]
    report = placement(to_multi_gpu(model, all_devices), X, targets)
    largest = max(work.largest_tensor_bytes for work in report.devices.values())
    assert largest == 4 * labels.size * classes // all_devices


@pytest.mark.parametrize("layer", ["GRU", "LSTM", "SimpleRNN"])
def test_nothing_crosses_devices_at_each_turn_of_a_loop(all_devices, layer):
    model = keras.Sequential([keras.Input((5, 3)), getattr(keras.layers, layer)(4)])
    model.compile("sgd", "mse", jit_compile=False)
    with graphs.executed_graphs() as functions:
        to_multi_gpu(model, all_devices).train_on_batch(X[:, 0, :5], X[:, 0, :4, 0])
    turns = {}
    for function in functions:
        for node in function.post_optimization_graph.node:
            if node.op == "NextIteration":
                turns.setdefault(node.name.partition("/")[0], set()).add(node.device)
    assert len(turns) == all_devices or not is_simulated()  # on GPUs, cuDNN needs no loop
    assert all(len(devices) == 1 for devices in turns.values()), turns


def test_variables_move_to_the_cpu_while_the_devices_compute(all_devices):
    with tf.device(available_devices()[-1]):
        model, twin = classifier(), classifier()
        for trained in (model, twin):
            trained.train_on_batch(X[:4], Y[:4])
    parallel = to_multi_gpu(model, all_devices, variables_on="cpu")
    report = placement(parallel, X, Y)
    assert set(report.variables.values()) == {host_device()}
    assert {local_name(slot.device) for slot in optimizer_variables(model).values()} == {
        host_device()
    }
    assert all(work.backward_ops for work in report.devices.values())
    # The plain model was traced before the move, and must follow it.
    np.testing.assert_array_equal(model.predict_on_batch(X), twin.predict_on_batch(X))
    before = weights_sha256(model)
    model.train_on_batch(X[:4], Y[:4])
    assert weights_sha256(model) != before


def test_variables_stay_where_they_are_by_default(all_devices):
    with tf.device(available_devices()[-1]):
        model = classifier()
    to_multi_gpu(model, all_devices).train_on_batch(X, Y)
    assert {local_name(backing_variable(weight).device) for weight in model.weights} == {
        available_devices()[-1]
    }


def test_a_step_without_targets_gets_its_batch_as_fit_gives_it(all_devices):
    class Autoencoder(keras.Sequential):
        def train_step(self, x):
            return super().train_step((x * 0.5, x))

    model = Autoencoder([keras.Input(X.shape[1:]), keras.layers.Dense(3)])
    model.compile("sgd", "mse")
    report = placement(to_multi_gpu(model, all_devices), X)
    assert report.busiest_work_share == pytest.approx(1 / all_devices)


def test_work_whose_size_depends_on_the_data_is_counted_as_it_ran(all_devices):
    class Routed(keras.Model):
        def __init__(self):
            super().__init__()
            self.expert = keras.layers.Dense(300)

        def call(self, x):
            return x + tf.reduce_mean(self.expert(tf.boolean_mask(x, x[:, 0] > 0)))

    model, x = Routed(), -np.ones((12, 3), "float32")
    x[[0, 1, 11], 0] = 1
    model(x)
    model.compile("sgd", "mse", jit_compile=False)
    report = placement(to_multi_gpu(model, all_devices), x, x)
    rows = np.zeros(all_devices)
    np.add.at(rows, [0, 0, -1], 1)
    assert [work.flops for work in report.devices.values()] == list(rows * 2 * 2 * 3 * 300)
    assert "estimate" not in str(report)


def test_a_plain_model_is_refused():
    with pytest.raises(TypeError, match="to_multi_gpu"):
        placement(classifier(), X, Y)


@pytest.mark.gpu
def test_real_gpus_share_the_work_and_leave_the_weights_on_the_host():
    count = min(len(available_devices()), 4)
    report = placement(to_multi_gpu(classifier(), count, variables_on="cpu"), X, Y)
    assert all("GPU" in device and work.backward_ops for device, work in report.devices.items())
    assert all("CPU" in device for device in report.variables.values())


def test_work_in_a_compiled_call_and_on_a_sparse_input_is_counted(all_devices):
    class Products(keras.Model):
        def __init__(self):
            super().__init__()
            self.kernel = self.add_weight(shape=(8, 8), name="kernel")

        def call(self, x):
            sparse = tf.SparseTensor([[0, 0], [1, 1], [2, 5]], [1.0, 2.0, 3.0], (8, 8))
            kernel = tf.stop_gradient(tf.sparse.sparse_dense_matmul(sparse, self.kernel))
            return tf.function(lambda x: x @ kernel, jit_compile=True)(x) + self.kernel[0]

    model = Products()
    model.compile("sgd", "mse", jit_compile=False)
    x = np.ones((12, 8), "float32")
    report = placement(to_multi_gpu(model, all_devices), x, x)
    # Each device works the small kernel out for itself.
    flops = [work.flops for work in report.devices.values()]
    assert flops == [2 * 12 * 8 * 8 // all_devices + 2 * 3 * 8] * all_devices


@pytest.mark.usefixtures("xla_allowed")
def test_under_xla_the_report_is_of_the_step_that_xla_gets(all_devices):
    """XLA makes normal samples in pairs of rows, so a shard of one row draws its neighbour too."""
    devices = min(all_devices, 2)

    def drawn(jit_compile):
        def add_noise(x):
            return x + tf.random.stateless_normal(tf.shape(x), tf.cast(x[0, :2], tf.int32))

        noise = keras.layers.Lambda(add_noise, output_shape=(8,))
        model = keras.Sequential([keras.Input((8,)), noise, keras.layers.Dense(8)])
        model.compile("sgd", "mse", jit_compile=jit_compile)
        x = np.ones((2, 8), "float32")
        report = placement(to_multi_gpu(model, devices), x, x)
        return [work.random_samples for work in report.devices.values()]

    assert drawn(False) == [16 // devices] * devices
    assert drawn(True) == [16] * devices
