"""Frozen weights stay on the devices, and any write to one is still seen."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from multi_gpu import placement, to_multi_gpu, weights_sha256
from multi_gpu.compat import backing_variable, graphs, keras
from multi_gpu.compat.buffers import sharing_check
from multi_gpu.devices import available_devices
from multi_gpu.partition.emit import mirrors

WIDTH = 256
X, Y = np.random.default_rng(0).normal(size=(2, 8, WIDTH)).astype("float32")


class LowRank(keras.layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.kernel = self.add_weight(shape=(WIDTH, WIDTH), trainable=False, name="kernel")
        self.down = self.add_weight(shape=(WIDTH, 8), name="down")
        self.up = self.add_weight(shape=(8, WIDTH), name="up")

    def call(self, x):
        return tf.tanh(x @ (self.kernel + 0.5 * tf.matmul(self.down, self.up)))


def tuned(dtype="float32", xla=False):
    keras.utils.set_random_seed(0)
    frozen = keras.layers.Dense(WIDTH, trainable=False, dtype=dtype)
    layers = [LowRank(dtype=dtype), frozen, LowRank(dtype=dtype)]
    model = keras.Sequential([keras.Input((WIDTH,)), *layers])
    model.compile(keras.optimizers.SGD(1.0), "mse", jit_compile=xla)
    return model


@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_only_the_trainable_weights_and_their_gradients_travel(all_devices, dtype):
    report = placement(to_multi_gpu(tuned(dtype), all_devices), X, Y)
    one_frozen_kernel = WIDTH * WIDTH * 2
    assert max(work.bytes_out for work in report.devices.values()) < 1.5 * one_frozen_kernel


def writes(model, folder):
    kernel = model.layers[1].kernel
    yield
    model.layers[1].bias.assign_add(tf.ones(WIDTH))
    yield
    kernel.assign(kernel * 2)
    yield
    tf.function(lambda: kernel.assign_add(tf.ones(kernel.shape) / WIDTH))()
    yield
    variable = backing_variable(kernel)
    tf.function(lambda: [variable.assign(variable / 2), None][1], jit_compile=True)()
    yield
    keras.optimizers.SGD(0.5).apply_gradients([(tf.ones(kernel.shape) / WIDTH, variable)])
    yield
    with ThreadPoolExecutor() as other_thread:
        other_thread.submit(variable[1].assign, tf.zeros(WIDTH)).result()
    yield
    checkpoint = tf.train.Checkpoint(kernel=variable)
    saved = checkpoint.write(str(folder / "kernel"))
    # After a sparse write, TensorFlow changes a variable's memory in place.
    for value in (3.0, -3.0):
        variable.scatter_nd_update([[0, 0]], [value])
        yield
    checkpoint.read(saved)
    yield
    model.set_weights([weight[::-1] for weight in model.get_weights()])
    yield


def test_every_kind_of_write_is_seen(all_devices, tmp_path):
    def losses(model):
        return [model.train_on_batch(X, Y) for _ in writes(model, tmp_path)]

    plain = tuned()
    spread, alone = (to_multi_gpu(tuned(), count, shards=4) for count in (all_devices, 1))
    np.testing.assert_allclose(losses(spread), losses(plain), rtol=1e-5)
    for found, expected in zip(spread.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    losses(alone)
    assert weights_sha256(alone) == weights_sha256(spread)


@pytest.mark.usefixtures("xla_allowed")
def test_a_compiled_step_sees_every_kind_of_write(all_devices, tmp_path):
    plain, parallel = tuned(), to_multi_gpu(tuned(xla=True), min(all_devices, 2))
    found, expected = (
        [m.train_on_batch(X, Y) for _ in writes(m, tmp_path)] for m in (parallel, plain)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize(("xla", "variables_on"), [(False, None), (False, "all"), (True, None)])
@pytest.mark.usefixtures("xla_allowed")
def test_only_what_was_written_is_sent(all_devices, monkeypatch, capfd, xla, variables_on):
    if all_devices < 2:
        pytest.skip("one device has no copies")
    parallel = to_multi_gpu(tuned(xla=xla), 2, variables_on=variables_on)
    kernel, send, sent = parallel.layers[1].kernel, mirrors._Mirrored.send, []
    monkeypatch.setattr(mirrors._Mirrored, "send", lambda one: sent.append(send(one)))

    def sends_in_two_steps():
        sent.clear()
        for _ in range(2):
            parallel.train_on_batch(X, Y)
        return len(sent)

    assert sends_in_two_steps() == 0
    backing_variable(kernel).scatter_nd_update([[0, 0]], [1.0])
    assert sends_in_two_steps() == 1
    assert "check fail" not in capfd.readouterr().err


def test_looking_for_writes_moves_no_data_and_gives_the_host_no_result(all_devices):
    pairs = []
    for device in available_devices()[:all_devices]:
        variable = graphs.eager_variable(X, device)
        pairs.append((variable.handle, graphs.eager_variable(variable, device)))
    with graphs.executed_graphs() as functions:
        assert sharing_check(pairs)()
    kinds = {node.op for f in functions for graph in f.partition_graphs for node in graph.node}
    assert kinds - {"NoOp"} == {"_Arg", "ReadVariableOp", "_ScopedAllocatorConcat"}


def test_a_frozen_mask_of_bools_is_mirrored_too(all_devices):
    class Pruned(LowRank):
        def __init__(self):
            super().__init__()
            self.kept = tf.Variable(np.eye(WIDTH, dtype=bool), trainable=False)

        def call(self, x):
            return super().call(x) @ tf.where(self.kept, self.kernel, 0.0)

    def losses(wrap):
        keras.utils.set_random_seed(0)
        model = wrap(keras.Sequential([keras.Input((WIDTH,)), pruned := Pruned()]))
        model.compile("sgd", "mse", jit_compile=False)
        first = model.train_on_batch(X, Y)
        pruned.kept.assign(~pruned.kept)
        return first, model.train_on_batch(X, Y)

    expected = losses(lambda model: model)
    assert losses(lambda model: to_multi_gpu(model, all_devices)) == pytest.approx(expected, 1e-5)


def test_a_large_variable_that_the_step_writes_is_read_afresh(all_devices):
    class Halving(LowRank):
        def call(self, x):
            first = super().call(x)
            self.kernel.assign(self.kernel / 2)
            return super().call(first)

    def build():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((WIDTH,)), Halving()])
        model.compile("sgd", "mse", jit_compile=False)
        return model

    expected = build().train_on_batch(X, Y)
    assert to_multi_gpu(build(), all_devices).train_on_batch(X, Y) == pytest.approx(expected, 1e-5)


class Lookup(keras.layers.Layer):
    def __init__(self, words, is_tied):
        super().__init__()
        self.table = self.add_weight(shape=(words, WIDTH), trainable=False, name="table")
        self.scale = self.add_weight(shape=(), initializer="ones", name="scale")
        self.is_tied = is_tied

    def call(self, ids):
        rows = tf.gather(self.table, ids) * self.scale
        return tf.matmul(rows, self.table, transpose_b=True) if self.is_tied else rows


@pytest.mark.parametrize(
    ("words", "is_tied", "rows_travel"),
    [(1000, False, False), (9000, True, False), (9000, False, True)],
)
def test_a_frozen_table_is_kept_everywhere_unless_that_costs_more(
    all_devices, words, is_tied, rows_travel
):
    def build():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((8,), dtype="int32"), Lookup(words, is_tied)])
        model.compile("sgd", "mse", jit_compile=False)
        return model

    ids, y = np.arange(64, dtype="int32").reshape(8, 8), np.ones((8, 8, 1), "float32")
    report = placement(to_multi_gpu(build(), all_devices), ids, y)
    sent = sum(work.bytes_out for work in report.devices.values())
    assert (sent > ids.size * WIDTH) == rows_travel

    ways = [(1, None), (all_devices, None), (all_devices, "cpu")]
    plain, *wrapped = (
        build(),
        *(to_multi_gpu(build(), n, shards=4, variables_on=on) for n, on in ways),
    )
    losses = [[model.train_on_batch(ids, y) for _ in range(2)] for model in (plain, *wrapped)]
    np.testing.assert_allclose(losses[1], losses[0], rtol=1e-5)
    assert len({weights_sha256(model) for model in wrapped}) == 1
