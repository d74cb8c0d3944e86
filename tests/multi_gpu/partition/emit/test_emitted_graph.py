"""What decides speed and memory on real GPUs, read from the graph of a step."""

import graphlib
import sys
from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

from multi_gpu import to_multi_gpu, weights_sha256
from multi_gpu.compat import KERAS_3, graphs, keras
from multi_gpu.devices import local_name
from multi_gpu.sharding import Sharding

X, Y = np.random.default_rng(0).normal(size=(2, 12, 5, 4)).astype("float32")


def compiled(*layers, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(X.shape[1:]), *layers])
    model.compile("sgd", "mse", **options)
    return model


def step_ops(parallel):
    step = parallel.make_train_function().step().function
    return step.get_concrete_function((tf.constant(X), tf.constant(Y))).graph.get_operations()


def everything_before(op):
    found, pending = set(), [op]
    while pending:
        op = pending.pop()
        fresh = {*(tensor.op for tensor in op.inputs), *op.control_inputs} - found
        found |= fresh
        pending += fresh
    return found


def test_a_shard_starts_when_the_one_before_it_on_the_device_has_finished():
    dense = keras.layers.Dense
    ops = step_ops(
        to_multi_gpu(compiled(dense(4), keras.layers.Dropout(0.5), dense(4)), 1, shards=3)
    )
    products = [
        [op for op in ops if "MatMul" in op.type and op.name.startswith(f"shard_{index}/")]
        for index in range(3)
    ]
    for later, earlier in ((0, 1), (1, 2)):
        assert len(products[earlier]) == 5  # two forward, three backward
        assert set(products[earlier]) <= everything_before(products[later][0])


@pytest.mark.parametrize(("shards", "expected"), [(None, True), (4, False)])
def test_gradients_use_all_reduce_unless_shards_are_fixed(all_devices, shards, expected):
    model = compiled(keras.layers.Dense(4096), keras.layers.Dense(4))
    ops = step_ops(to_multi_gpu(model, all_devices, shards))
    devices = {op.device for op in ops if op.type in ("CollectiveReduceV2", "NcclAllReduce")}
    assert len(devices) == (all_devices if expected and all_devices > 1 else 0)


def test_the_more_devices_send_a_gradient_the_sooner_all_reduce_takes_over(n_gpus):
    model = compiled(keras.layers.Dense(1600), keras.layers.Dense(4))  # two kernels of 25 kB
    ops = step_ops(to_multi_gpu(model, n_gpus))
    assert any(op.type in ("CollectiveReduceV2", "NcclAllReduce") for op in ops) == (n_gpus > 2)


def test_batch_norms_gradient_tiles_nothing_to_the_size_of_the_activations(all_devices):
    dense = keras.layers.Dense
    model = compiled(dense(7), keras.layers.BatchNormalization(), dense(4))
    ops = step_ops(to_multi_gpu(model, all_devices))
    made = {op.type for op in ops if op.outputs and op.outputs[0].shape[1:] == (5, 7)}
    assert "Mul" in made
    assert made.isdisjoint({"Tile", "BroadcastTo", "RealDiv"})


def test_a_failed_assertion_changes_no_weight_and_training_goes_on(all_devices):
    def checked(x):
        with tf.control_dependencies([tf.debugging.assert_less(x, 100.0)]):
            return x * 1

    model = compiled(keras.layers.Dense(2048), keras.layers.Lambda(checked), keras.layers.Dense(4))
    parallel = to_multi_gpu(model, all_devices)
    before = weights_sha256(model)
    with pytest.raises(tf.errors.InvalidArgumentError):
        parallel.train_on_batch(X * 1e6, Y)
    assert weights_sha256(model) == before
    model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
    parallel.reset_metrics()
    assert parallel.train_on_batch(X, Y) == pytest.approx(np.mean(Y**2))


def test_no_all_reduce_starts_before_every_shard_and_assertion_is_through(all_devices):
    """Members that wait for a failed one hang under NCCL, or abort all later collectives."""

    def checked(x):
        tf.debugging.assert_less(x, 100.0)
        return x * 1

    model = compiled(keras.layers.Dense(4096), keras.layers.Lambda(checked), keras.layers.Dense(4))
    ops = step_ops(to_multi_gpu(model, all_devices))
    members = [op for op in ops if op.type in ("CollectiveReduceV2", "NcclAllReduce")]
    assert len(members) == (3 * all_devices if all_devices > 1 else 0)
    for member in members:
        before = everything_before(member)
        assert sum(other.inputs[0].op in before for other in members) >= all_devices
        assert any("Assert" in op.name for op in before)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("layer", ["GRU", "LSTM"])
@pytest.mark.filterwarnings("error::multi_gpu.UnsplitWarning")
def test_each_device_gets_its_own_cudnn_ops(all_devices, monkeypatch, layer, masked):
    recurrent = getattr(keras.layers, layer)(4, return_sequences=True)
    model = compiled(*[keras.layers.Masking()] * masked, recurrent, jit_compile=False)
    monkeypatch.setattr(Sharding, "device_type", "GPU")
    if KERAS_3:
        backend = sys.modules["keras.src.backend.tensorflow.rnn"]
        monkeypatch.setattr(backend, "_is_gpu_available", lambda: True)
    ops = step_ops(to_multi_gpu(model, all_devices))
    found = Counter(
        (op.device, "Backprop" in inner.op)
        for op in ops
        for inner in graphs.definitions_within(op)
        if inner.op.startswith("CudnnRNN")
    )
    assert list(found.values()) == [1] * 2 * all_devices
    assert not any("While" in op.type for op in ops)


@pytest.mark.usefixtures("xla_allowed")
def test_xla_compiles_each_devices_work_and_keeps_the_bits(all_devices):
    hashes = set()
    for n_gpus in {1, all_devices}:
        keras.utils.set_random_seed(0)  # A layer takes its seed when it is made.
        model = compiled(keras.layers.Dense(8, "tanh"), keras.layers.Dense(4), jit_compile=True)
        parallel = to_multi_gpu(model, n_gpus, shards=4)
        with graphs.executed_graphs() as functions:
            parallel.train_on_batch(X, Y)
        nodes = [n for f in functions for graph in f.partition_graphs for n in graph.node]
        compiled_on = {local_name(n.device) for n in nodes if "_XlaMustCompile" in n.attr}
        assert compiled_on == set(map(local_name, parallel.sharding.devices))
        hashes.add(weights_sha256(model))
    assert len(hashes) == 1


def test_no_read_of_a_variable_races_with_a_write(all_devices):
    shared = keras.layers.BatchNormalization()
    inputs = keras.Input(X.shape[1:])
    hidden = shared(keras.layers.Dense(4, "swish")(shared(inputs)))  # swish has a custom gradient
    model = keras.Model(inputs, keras.layers.Dropout(0.5)(hidden))
    model.compile("adam", "mse")
    with graphs.executed_graphs() as functions:
        to_multi_gpu(model, all_devices, shards=4).train_on_batch(X, Y)
    nodes = max((function.post_optimization_graph.node for function in functions), key=len)
    earlier = {}
    sources = {n.name: {name.lstrip("^").split(":")[0] for name in n.input} for n in nodes}
    for name in graphlib.TopologicalSorter(sources).static_order():
        earlier[name] = sources[name].union(*(earlier[source] for source in sources[name]))
    reads = [node for node in nodes if node.op == "ReadVariableOp"]
    writes = [node for node in nodes if node.op.startswith("Assign")]
    pairs = [(r.name, w.name) for r in reads for w in writes if r.input[0] == w.input[0]]
    assert len(pairs) > 20
    assert [(r, w) for r, w in pairs if r not in earlier[w] and w not in earlier[r]] == []


def test_shards_run_the_same_kernels_whether_or_not_they_share_a_device(all_devices):
    def kernels(n_gpus):
        model = keras.Sequential(
            [
                keras.Input((5, 4, 1)),
                keras.layers.Conv2D(4, 2, padding="same", activation="relu"),
                keras.layers.Dense(1, "relu"),
            ]
        )
        model.compile("sgd", "mse")
        with graphs.executed_graphs() as functions:
            to_multi_gpu(model, n_gpus, shards=4).train_on_batch(X[..., None], Y[..., None])
        nodes = [n for f in functions for graph in f.partition_graphs for n in graph.node]
        return Counter(n.op for n in nodes if any(k in n.op for k in ("Conv", "MatMul", "Bias")))

    shared = kernels(1)
    assert shared.total() >= 16
    assert shared == kernels(all_devices)
