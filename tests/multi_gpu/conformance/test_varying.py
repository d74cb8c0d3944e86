"""One graph serves all shapes, and work whose size depends on the data is spread too."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from multi_gpu import placement, to_multi_gpu
from multi_gpu.compat import keras
from multi_gpu.devices import available_devices
from multi_gpu.model.tracing import Tracer

from .harness import (
    assert_same,
    assert_wrapping_changes_nothing,
    at_most_available,
    must_split,
    precision,
    xla_allowed,
)
from .varying import VARYING, Net, dataset_of, steps_and_targets

four_devices = pytest.mark.skipif(len(available_devices()) < 4, reason="needs four devices")
SIZES = (5, 3, 7, 1, 9, 11)


def over(*quick):
    """All the models, of which the default run has only these."""
    marked = [pytest.param(n, marks=[pytest.mark.slow] * (n not in quick)) for n in VARYING]
    return pytest.mark.parametrize("name", marked)


def as_tensors(batch):
    return tf.nest.map_structure(lambda x: x if tf.is_tensor(x) else tf.constant(x), batch)


def trained(name, wrap, sizes=SIZES):
    model, batch = VARYING[name]()
    data = dataset_of([as_tensors(batch(size)) for size in sizes])
    return model, wrap(model).fit(data, shuffle=False, verbose=0).history


@over(*VARYING.keys() - {"recurrent", "stretched"})
def test_all_shapes_train_as_on_one_device_in_one_graph(name):
    with mock.patch.object(Tracer, "finish", autospec=True, side_effect=Tracer.finish) as graphs:
        assert_wrapping_changes_nothing(lambda wrap: trained(name, wrap))
    # Keras 3.16 gives the first shape a graph of its own. Where two sizes that differ happen to be
    # equal, or a tensor has one row, that takes another.
    assert graphs.call_count <= 2 + (name in ("stretched", "graph_network"))


def test_a_size_of_one_is_broadcast_in_the_graph_of_any_other():
    assert_wrapping_changes_nothing(lambda wrap: trained("stretched", wrap, (3, 2, 5, 4, 7)))


@four_devices
@over(
    "top_k_experts",
    "einsum_experts",
    "graph_network",
    "sparse_dense",
    "sparse_product",
    "mapped_rows",
)
def test_the_busiest_of_four_devices_has_little_over_its_share(name):
    with precision("float32"), must_split():
        model, batch = VARYING[name]()
        x, y = batch(40)
        if name == "selected_rows":
            x = np.abs(x) * np.resize(np.float32([1, -1]), (len(x), 1, 1))
        assert placement(to_multi_gpu(model, 4), x, y).busiest_work_share <= 0.35


@four_devices
def test_a_sparse_input_is_looked_up_on_all_devices():
    """Keras does that with gathers, which count for nothing as matrix work."""
    with precision("float32"):
        model, batch = VARYING["sparse_dense"]()
        report = placement(to_multi_gpu(model, 4), *batch(48))
    looked_up = 8 * 48 * 16 * 4
    assert [w.largest_tensor_bytes for w in report.devices.values()][1:] == [looked_up // 4] * 3


@four_devices
def test_an_expert_gets_no_rows_from_another_device():
    def traffic(size):
        with precision("float32"):
            model, batch = VARYING["top_k_experts"]()
            report = placement(to_multi_gpu(model, 4), *batch(size))
        return list(report.devices.values())[-1].bytes_in

    tokens, width = 2 * (140 - 40), 8 * 4
    # Each token brings its input and, from the mask, its place for two experts.
    assert traffic(140) - traffic(40) < tokens * (4 * 4 + 2 * 16 + width / 2)


@over("transformer", "graph_network")
def test_the_bits_depend_neither_on_the_devices_nor_on_the_order_of_shapes(name):
    def step_on_each(sizes, n_gpus):
        with precision("float32"), must_split():
            model, batch = VARYING[name]()
            parallel, ends = to_multi_gpu(model, n_gpus, shards=4), {}
            start = [(variable, variable.numpy()) for variable in model.variables]
            for size in sizes:
                for variable, value in start:
                    variable.assign(value)
                parallel.fit(tf.data.Dataset.from_tensors(batch(size)), shuffle=False, verbose=0)
                ends |= {f"{size}: {at}": w for at, w in enumerate(model.get_weights())}
            return ends

    assert_same(step_on_each((9, 7), at_most_available(4)), step_on_each((7, 9), 1), tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["convolutions", "transformer"])
def test_sizes_stay_open_under_xla(name):
    def scenario(wrap):
        def with_xla(model):
            model.compile(keras.optimizers.SGD(0.05), model.loss, jit_compile=True)
            return wrap(model)

        with xla_allowed():
            return trained(name, with_xla, (5, 3, 7))

    assert_wrapping_changes_nothing(scenario)


@pytest.mark.parametrize("carry", ["row number", "running total"])
def test_a_loop_over_rows_whose_turns_are_not_independent_stays_exact(carry):
    def forward(x, dropout, first, head):
        h = first(tf.reduce_mean(x, 1))
        if carry == "running total":
            return tf.scan(lambda total, row: head(row[None])[0] + total / 2, h, h[0, :2])
        rows = tf.TensorArray(h.dtype, tf.shape(h)[0]).unstack(h)

        def turn(at, done):
            return at + 1, done.write(at, head(rows.read(at)[None])[0] * tf.cast(at, h.dtype))

        start = 0, tf.TensorArray(h.dtype, tf.shape(h)[0])
        return tf.while_loop(lambda at, _: at < tf.shape(h)[0], turn, start)[1].stack()

    def scenario(wrap):
        model = Net(forward, (4, 8), (8, 2))
        return model, wrap(model).train_on_batch(*steps_and_targets(3))

    assert_wrapping_changes_nothing(scenario, unsplit="each turn needs the one before")


def test_a_custom_loop_may_leave_the_length_open():
    def scenario(wrap):
        model, batch = VARYING["top_k_experts"]()
        handle = wrap(model)

        @tf.function(input_signature=[tf.TensorSpec((8, None, 4), "float64")], autograph=False)
        def gradients(x):
            with tf.GradientTape() as tape:
                y = handle(x, training=False)
            return y, tape.gradient(y, model.trainable_weights)

        return model, [gradients(batch(size)[0]) for size in (3, 1)]

    assert_wrapping_changes_nothing(scenario)
