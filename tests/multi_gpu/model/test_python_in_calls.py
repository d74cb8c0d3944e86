"""An eager call of a wrapped model reads and changes Python values as a plain one does."""

import dataclasses
import types
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from multi_gpu import UnsplitWarning, to_multi_gpu
from multi_gpu.compat import KERAS_3, functions, keras
from multi_gpu.model.tracing import Tracer

from ..conformance.harness import assert_wrapping_changes_nothing, uneven_count
from ..conformance.models.parts import layers
from .test_tapes import batch, either_way, spelled_out

GAIN = 1.0


class Running(keras.Model):
    """Its call is `work(self, dense(x))`."""

    shift = 0.0

    def __init__(self, work, **attributes):
        super().__init__()
        self.dense, self.work = layers.Dense(2), work
        for name, value in attributes.items():
            setattr(self, name, value)

    def build(self, shape):
        """Without it, Keras 3 would call the model once more to build it."""

    def call(self, x):
        return self.work(self, self.dense(x))


@dataclasses.dataclass
class Box:
    value: object


@either_way
def test_tensors_that_the_call_keeps(trace):
    def scenario(wrap):
        outside = []

        def work(self, y):
            self.penalty = tf.reduce_mean(y**2)
            self.dense.seen = {"pair": (y, 1), "list": [y * 2]}
            outside[:] = [Box(tf.sin(y))]
            return tf.tanh(outside[0].value)

        handle = wrap(model := Running(work))
        model(batch())

        @trace
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(handle(x)) + handle.penalty
            kept = [model.dense.seen["pair"][0], model.dense.seen["list"][0], outside[0].value]
            return kept, spelled_out(tape.gradient(loss, [*kept, *model.trainable_weights]))

        return model, [step(batch() * turn) for turn in (1, 2, 3)]

    assert_wrapping_changes_nothing(scenario)


def test_a_state_that_is_carried_from_call_to_call_in_an_attribute():
    def work(self, y):
        self.carried = y if self.carried is None else tf.tanh(self.carried + y)
        return Box(self.carried * 2)

    def scenario(wrap):
        handle = wrap(model := Running(work, carried=None))
        with tf.GradientTape() as tape:
            outputs = [handle(batch() * turn).value for turn in (1, 2, 3, 4)]
        return model, [outputs, tape.gradient(outputs[-1], model.trainable_weights)]

    assert_wrapping_changes_nothing(scenario)


def test_values_that_change_between_calls(monkeypatch):
    def scenario(wrap):
        enclosed, config = 1.0, types.SimpleNamespace(power=[1])

        def work(self, y):
            y = (y * self.table * self.box.value["scale"]) ** config.power[0]
            return self.inner(y * GAIN * enclosed + self.shift)

        inner = keras.Sequential([layers.Dense(2), layers.ReLU()])
        model = Running(work, inner=inner, table=np.ones(2), box=Box({"scale": 1.0}))
        handle, seen = wrap(model), []

        def change_enclosed():
            nonlocal enclosed
            enclosed = -2.0

        with monkeypatch.context() as patch:
            for change in (
                lambda: handle(batch()),
                lambda: setattr(inner.layers[1], "negative_slope", 0.5),
                lambda: setattr(inner.layers[0], "activation", tf.sin),
                lambda: model.table.fill(2),
                lambda: model.box.value.update(scale=0.25),
                lambda: config.power.insert(0, 2),
                lambda: patch.setitem(globals(), "GAIN", 3.0),
                lambda: patch.setattr(Running, "shift", 1.0),
                change_enclosed,
            ):
                change()
                seen.append(handle(batch()))
        assert len({each.numpy().tobytes() for each in seen}) == len(seen)
        return model, seen

    assert_wrapping_changes_nothing(scenario)


def test_a_dropout_rate_that_changes():
    model = keras.Sequential([keras.Input((500,)), keras.Sequential([layers.Dropout(0.5)])])
    handle, largest = to_multi_gpu(model, uneven_count()), []
    for model.layers[0].layers[0].rate in (0.5, 0.5, 0.75, 0.5):
        largest.append(np.max(handle(np.ones((4, 500), "float32"), training=True)))
    assert largest == [2, 2, 4, 2]


def test_a_value_that_only_a_custom_gradient_reads():
    def work(self, y):
        return tf.custom_gradient(lambda y: (tf.identity(y), lambda dy: dy * -self.weight))(y)

    def scenario(wrap):
        handle, seen = wrap(model := Running(work)), []
        for model.weight in (0.5, 0.5, 2.0):
            with tf.GradientTape() as tape:
                y = handle(batch())
            seen.append(tape.gradient(y, model.trainable_weights))
        return model, seen

    assert_wrapping_changes_nothing(scenario)


def counting(self, y):
    self.calls += 1
    return y * min(self.calls, 2)


def drawing(self, y):
    return y * (np.random.rand() > 0.5) + self.generator.integers(2)


def printing(self, y):
    print("called")
    return y


@pytest.mark.parametrize("work", [counting, drawing, printing])
def test_side_effects_happen_once_for_each_call(work, capsys):
    def scenario(wrap):
        handle = wrap(model := Running(work, calls=0, generator=np.random.default_rng(1)))
        outputs = [handle(batch()) for _ in range(6)]
        return model, [outputs, model.calls, capsys.readouterr().out.count("called")]

    assert_wrapping_changes_nothing(scenario)


def test_a_call_that_cannot_be_traced_has_its_side_effects_once():
    model = Running(lambda self, y: counting(self, y).numpy(), calls=0)
    model.dense.build((None, 3))
    with pytest.warns(UnsplitWarning, match="cannot be traced"):
        to_multi_gpu(model, 1, shards=2)(np.ones((4, 3), "float32"))
    assert model.calls == 1


def test_a_tensor_kept_inside_a_branch_is_right_and_is_named():
    def work(self, y):
        def keep():
            self.kept = y * 2
            return y

        return tf.cond(y[0, 0] > -100, keep, lambda: y)

    model = Running(work)
    model(x := np.ones((4, 3), "float32"))
    with pytest.warns(UnsplitWarning, match="inside a loop or branch"):
        y = to_multi_gpu(model, 1, shards=2)(x * 2)
    np.testing.assert_array_equal(model.kept, y * 2)


def test_a_model_that_is_called_twice_in_a_layer_keeps_the_losses_of_both_calls():
    def scenario(wrap):
        inner = keras.Sequential([keras.Input((2,)), layers.Dense(2, activity_regularizer="l2")])
        model = Running(lambda self, y: self.inner(self.inner(y)), inner=wrap(inner))
        for _ in range(2):
            model(batch())
        return model, model.losses

    assert_wrapping_changes_nothing(scenario)


@pytest.mark.parametrize(("work", "traces"), [(lambda self, y: self.inner(y), 0), (counting, 3)])
def test_python_runs_only_if_it_must_and_a_graph_is_divided_only_once(work, traces):
    stack = [
        layers.RepeatVector(3),
        layers.GRU(2, dropout=0.25 * KERAS_3, activity_regularizer="l2"),
        layers.BatchNormalization(),
        layers.Dropout(0.25),
    ]
    inner = keras.Sequential([keras.Input((2,)), *stack])
    handle = to_multi_gpu(Running(work, inner=inner, calls=2), uneven_count())

    def step():
        with tf.GradientTape() as tape:
            y = handle(np.random.rand(4, 3).astype("float32"), training=True)
        tape.gradient(y, handle.trainable_weights)

    step(), step()
    with (
        mock.patch.object(functions, "trace_once", wraps=functions.trace_once) as traced,
        mock.patch.object(Tracer, "plan") as planned,
    ):
        step(), step(), step()
    assert (traced.call_count, planned.call_count) == (traces, 0)
