"""Under XLA, an op is compiled in every step or in none, so the bits never depend on the past."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from multi_gpu import to_multi_gpu, weights_sha256
from multi_gpu.compat import keras
from multi_gpu.partition.emit.compilable import DataFlow, compilable

LENGTHS = range(3, 19)  # TensorFlow's own clustering stops compiling after about 11 shapes.


def predicted(parallel, x):
    return parallel.predict_on_batch(x).tobytes()


def trained(parallel, x):
    before = parallel.get_weights()
    parallel.train_on_batch(x, x[..., :4])
    after = weights_sha256(parallel)
    parallel.set_weights(before)
    return after


def bits_of_two_calls(use, n_gpus, lengths):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(8, "gelu"), keras.layers.Dense(4, "softmax")]
    model = keras.Sequential([keras.Input((None, 16)), *layers])
    model.compile(keras.optimizers.SGD(1.0), "mse", jit_compile=True)
    parallel = to_multi_gpu(model, n_gpus, shards=2)
    batches = {n: np.random.default_rng(n).random((4, n, 16), "f") for n in lengths}
    return {n: {use(parallel, x), use(parallel, x)} for n, x in batches.items()}


@pytest.mark.parametrize("use", [predicted, trained])
@pytest.mark.usefixtures("xla_allowed")
def test_16_shapes_give_the_same_bits_in_every_call_on_any_device_count(all_devices, use):
    # The first shape gets a graph of its own, with known sizes, so both runs start with the same.
    first, *others = reversed(LENGTHS)
    on_one = bits_of_two_calls(use, 1, [first, *others])
    on_two = bits_of_two_calls(use, min(all_devices, 2), [first, *reversed(others)])
    assert [n for n in LENGTHS if len(on_one[n] | on_two[n]) > 1] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--tf_xla_enable_lazy_compilation=true --tf_xla_async_compilation=true",
        "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit",
    ],
)
def test_the_bits_hold_with_the_users_own_flags(flags):
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", __file__, "-k", "test_16_shapes"],
        env=os.environ | {"TF_XLA_FLAGS": flags},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr


def uncompiled_types(graph):
    types = {op.type for op in set(graph.get_operations()) - compilable(graph, DataFlow(graph))}
    return types - {"Placeholder", "NoOp", "Shape"}


def graph_of(function):
    specs = tf.TensorSpec([None, 4]), tf.TensorSpec([], tf.int32)
    return tf.function(function, autograph=False).get_concrete_function(*specs).graph


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, n: tf.sin(tf.reshape(x, [tf.shape(x)[0], 2, 2])) * tf.cast(n, "float"), set()),
        (lambda x, n: tf.sin(tf.gather(x, n)), set()),
        (lambda x, n: tf.sin(x[n]), {"StridedSlice"}),
        (lambda x, n: tf.cos(tf.reduce_sum(tf.sin(x[:n]))), {"StridedSlice", "Sin", "Sum"}),
        (lambda x, n: tf.sin(tf.gather_nd(x, tf.where(x > 0))), {"Where", "GatherNd", "Sin"}),
        (lambda x, n: tf.fill(tf.shape(tf.where(x > 0)), 1), {"Where", "Fill"}),
    ],
)
def test_only_ops_whose_sizes_depend_on_the_data_stay_uncompiled(function, expected):
    assert uncompiled_types(graph_of(function)) - {"Identity"} == expected


def test_a_loops_body_tells_the_batchs_sizes_from_its_own_counter():
    found = []

    def loop(x, n):
        shape = tf.shape(x)

        def body(index, total):
            total += tf.reduce_sum(tf.reshape(x, shape)[index])
            found.append(uncompiled_types(tf.compat.v1.get_default_graph()))
            return index + 1, total

        return tf.while_loop(lambda index, _: index < n, body, [0, 0.0])

    graph_of(loop)
    assert found == [{"StridedSlice"}]
