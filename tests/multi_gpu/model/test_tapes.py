"""A tape sees in a wrapped call what it sees in a plain one."""

import numpy as np
import pytest
import tensorflow as tf

from multi_gpu import UnsplitWarning, placement, to_multi_gpu
from multi_gpu.compat import keras

from ..conformance.harness import (
    assert_same,
    assert_wrapping_changes_nothing,
    precision,
    uneven_count,
)
from ..conformance.models.parts import Apply, layers
from ..conformance.registry import Draw

either_way = pytest.mark.parametrize(
    "trace",
    [lambda f: f, pytest.param(tf.function, marks=pytest.mark.slow)],
    ids=["eager", "traced"],
)


def batch():
    return tf.constant(Draw(7).normal(3))


def spelled_out(gradients):
    """Which gradients are None or sparse, and the values of all others."""
    flat = tf.nest.flatten(gradients)
    kinds = [(each is not None) + isinstance(each, tf.IndexedSlices) for each in flat]
    return kinds, [tf.convert_to_tensor(each) for each in flat if each is not None]


def two_heads(second=None):
    inputs = keras.Input((3,))
    body = layers.Dense(4, "tanh")(inputs)
    return keras.Model(inputs, [layers.Dense(1)(body), (second or layers.Dense(2))(body)])


def chain():
    """Each output follows from the one before, and also from hidden tensors before that."""
    inputs = keras.Input((3,))
    hidden = layers.BatchNormalization()(layers.Dense(4)(inputs))
    first = layers.Dense(4, "tanh")(hidden)
    second = layers.Dense(4, "tanh")(layers.Add()([first, hidden]))
    score = layers.Dense(1)(layers.Concatenate()([second, first, hidden]))
    return keras.Model(inputs, [first, second, score])


@either_way
def test_an_output_that_the_loss_does_not_use_gets_no_gradient(trace):
    def scenario(wrap):
        handle = wrap(model := two_heads())

        def step(x, head):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(handle(x)[head] ** 2)
            return spelled_out(tape.gradient(loss, [x, *model.trainable_weights]))

        seen = [trace(step)(batch(), head) for head in (0, 1, 0)]
        assert list(map(int, seen[0][0])).count(0) == 3
        return model, seen

    assert_wrapping_changes_nothing(scenario)


def test_an_unused_output_with_an_infinite_or_undefined_slope_does_no_harm():
    def scenario(wrap):
        odd = Apply(lambda x: tf.sqrt(x - x) + tf.raw_ops.Mod(x=x, y=x + 2))
        handle = wrap(model := two_heads(odd))
        with tf.GradientTape() as tape:
            used, _ = handle(batch())
        gradients = spelled_out(tape.gradient(used, model.trainable_weights))
        with tf.GradientTape() as tape:
            _, unused = handle(batch())
        with pytest.raises(LookupError, match="Mod"):
            tape.gradient(unused, model.trainable_weights)
        return model, gradients

    assert_wrapping_changes_nothing(scenario)


@either_way
def test_gradients_between_outputs(trace):
    def scenario(wrap):
        handle = wrap(model := chain())

        def step(x):
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(x)
                outputs = first, second, score = handle(x, training=True)
                losses = [score, second, first, tf.reduce_sum(first**2) + tf.reduce_sum(score)]
            sources = [x, *outputs, *model.trainable_weights]
            return [spelled_out(tape.gradient(loss, sources)) for loss in losses]

        return model, trace(step)(batch())

    assert_wrapping_changes_nothing(scenario)


def test_grad_cam_on_a_frozen_base():
    def scenario(wrap):
        model = chain()
        for layer in model.layers[:4]:
            layer.trainable = False
        with tf.GradientTape() as tape:
            outputs = wrap(model)(batch())
        return model, spelled_out(tape.gradient(outputs[-1], [outputs, model.trainable_weights]))

    assert_wrapping_changes_nothing(scenario)


def test_a_tape_around_a_function_that_calls_the_model():
    def scenario(wrap):
        handle = wrap(model := two_heads())
        x = batch()
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.function(lambda x: tf.reduce_sum(handle(x)[0] ** 2))(x)
        return model, spelled_out(tape.gradient(loss, [x, *model.trainable_weights]))

    assert_wrapping_changes_nothing(scenario)


@either_way
def test_a_second_derivative_is_none_where_the_first_does_not_depend_on_a_weight(trace):
    def scenario(wrap):
        handle = wrap(model := two_heads())

        def step(x):
            with tf.GradientTape() as outer:
                with tf.GradientTape() as inner:
                    inner.watch(x)
                    score = handle(x)[0]
                penalty = tf.reduce_sum(inner.gradient(score, x) ** 2)
            return spelled_out(outer.gradient(penalty, model.trainable_weights))

        return model, trace(step)(batch())

    assert_wrapping_changes_nothing(scenario)


def test_a_second_derivative_at_an_inner_output_is_refused_by_name():
    handle = to_multi_gpu(chain(), uneven_count())
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            first, _, score = handle(np.ones((4, 3), "float32"))
        slope = inner.gradient(score, first)
    with pytest.raises(NotImplementedError, match=r"second derivative.*unwrap"):
        outer.gradient(slope, first)


class Either(keras.Model):
    def __init__(self):
        super().__init__()
        self.sides = [layers.Dense(2), layers.Dense(2)]
        for side in self.sides:
            side.build((None, 3))

    def call(self, x):
        return tf.cond(x[0, 0] > 0, lambda: self.sides[0](x), lambda: self.sides[1](x)), x


@either_way
def test_the_side_of_a_branch_that_was_not_taken_and_an_input_that_is_passed_on(trace):
    def scenario(wrap):
        handle = wrap(model := Either())

        @trace
        def step(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y, same = handle(x)
            return spelled_out(tape.gradient(y, [same, *model.trainable_weights]))

        return model, [step(batch()), step(-batch())]

    assert_wrapping_changes_nothing(scenario)


def test_sparse_gradients_a_jacobian_and_a_weight_that_is_watched_by_hand():
    def scenario(wrap):
        stack = [layers.Embedding(5, 3), layers.BatchNormalization(), layers.SimpleRNN(2)]
        handle = wrap(model := keras.Sequential([keras.Input((4,), dtype="int32"), *stack]))
        words, mean = np.arange(28).reshape(7, 4) % 5, stack[1].moving_mean
        with tf.GradientTape() as tape:
            tape.watch(mean if isinstance(mean, tf.Variable) else mean.value)
            y = handle(words)
        gradients = tape.gradient(y, [mean, *model.trainable_weights])
        small = two_heads()
        with tf.GradientTape() as tape:
            y = wrap(small)(batch())[1]
        return model, [spelled_out(gradients), tape.jacobian(y, small.trainable_weights[0])]

    assert_wrapping_changes_nothing(scenario)


def test_forward_mode_is_right_and_says_that_it_runs_on_one_device():
    def tangent(wrap):
        with precision("float64"), tf.autodiff.ForwardAccumulator(x := batch(), x * 2) as forward:
            return {"tangent": forward.jvp(wrap(two_heads())(x)[0]).numpy()}

    with pytest.warns(UnsplitWarning, match="ForwardAccumulator"):
        wrapped = tangent(lambda model: to_multi_gpu(model, uneven_count(), shards=3))
    assert_same(wrapped, tangent(lambda model: model), 1e-12)


def test_the_gradients_have_the_same_bits_on_any_device_count(all_devices):
    def gradients(devices):
        with precision("float32"):
            handle = to_multi_gpu(model := chain(), devices, shards=4)
            with tf.GradientTape() as tape:
                first, _, score = handle(Draw(23).normal(3).astype("float32"), training=True)
                loss = tf.reduce_sum(first**2) + tf.reduce_sum(tf.sin(score))
            found = tape.gradient(loss, [first, *model.trainable_weights])
            return [each.numpy().tobytes() for each in found]

    assert gradients(all_devices) == gradients(1)


def test_every_device_does_its_share_of_a_backward_pass_in_levels(all_devices):
    report = placement(to_multi_gpu(chain(), all_devices), np.ones((24, 3), "float32"))
    assert report.busiest_work_share == pytest.approx(1 / all_devices)
    assert all(work.backward_ops for work in report.devices.values())
