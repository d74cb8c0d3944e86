"""Where plain Keras leaves a size open, so does the wrapper, and it still divides the work."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from multi_gpu import to_multi_gpu
from multi_gpu.compat import keras

from .harness import (
    Schedule,
    assert_as_on_one_device,
    assert_wrapping_changes_nothing,
    over,
    precision,
    seeded,
    uneven_count,
)
from .models import CASES
from .models.parts import Apply, compiled, layers, sandwich
from .registry import Draw

SHORT_LAST_BATCH = Schedule(batches=1, extra_rows=4)


def shape_sensitive(**options):
    """Its result tells which sizes its trace knew."""

    def scaled(x):
        return x * (1 + 0.5 * (x.shape[0] is None) + 0.25 * (x.shape[1] is None))

    stack = [keras.Input((None, 2)), Apply(scaled), layers.Dense(2)]
    return compiled(keras.Sequential([*stack, layers.GlobalMaxPooling1D()]), **options)


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_fit_evaluate_and_predict_show_a_layer_what_plain_keras_shows_it(steps_per_execution):
    def scenario(wrap):
        model, draw = shape_sensitive(steps_per_execution=steps_per_execution), Draw(25)
        handle, x, y = wrap(model), draw.normal(3, 2), draw.normal(2)
        return model, [
            handle.fit(x, y, batch_size=7, epochs=2, shuffle=False, verbose=0).history,
            handle.evaluate(x, y, batch_size=7, verbose=0),
            handle.predict(x, batch_size=7, verbose=0),
        ]

    assert_wrapping_changes_nothing(scenario)


@pytest.mark.parametrize("examples", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_any_order_of_shapes_opens_the_sizes_that_plain_keras_opens(examples):
    shapes = st.tuples(st.integers(3, 4), st.integers(2, 3), st.booleans())

    @seeded(examples)
    @given(st.lists(shapes, min_size=3, max_size=4, unique=True))
    def check(calls):
        def scenario(wrap):
            model, seen = shape_sensitive(), []
            handle = wrap(model)
            for rows, length, whole_epoch in calls:
                x, y = Draw(rows).normal(length, 2), Draw(rows).normal(2)
                if whole_epoch:
                    seen.append(handle.fit(x, y, batch_size=3, shuffle=False, verbose=0).history)
                else:
                    seen.append(handle.train_on_batch(x, y))
                seen += [handle.test_on_batch(x, y), handle.predict_on_batch(x)]
            return model, seen

        assert_wrapping_changes_nothing(scenario)

    check()


@pytest.mark.parametrize("steps_per_execution", [1, 3])
def test_each_outputs_logged_loss_weighs_a_short_batch_as_keras_does(steps_per_execution):
    def scenario(wrap):
        inputs, draw = keras.Input((3,)), Draw(17)
        model = keras.Model(inputs, [layers.Dense(1)(inputs), layers.Dense(2)(inputs)])
        compiled(model, loss=["mse", "mae"], steps_per_execution=steps_per_execution)
        handle, x, y = wrap(model), draw.normal(3), (draw.normal(1), draw.normal(2))
        history = handle.fit(x, y, batch_size=7, epochs=2, shuffle=False, verbose=0).history
        return model, (history, handle.evaluate(x, y, batch_size=7, verbose=0))

    assert_wrapping_changes_nothing(scenario)


@over(
    CASES[name]
    for name in ("batch_norm", "uneven_masks", "categories_and_text", "weights_inside_control_flow")
)
def test_a_short_last_batch_is_divided_too(case):
    assert_as_on_one_device(case, SHORT_LAST_BATCH, uneven_count())


def in_python(x):
    centred = tf.numpy_function(lambda v: v - v.mean(axis=0), [tf.stop_gradient(x)], x.dtype)
    centred.set_shape(x.shape)
    return centred


def under_xla(x):
    return tf.function(tf.sin, jit_compile=True)(x)


def on_the_batch_size(x):
    return tf.cond(tf.shape(x)[0] > 5, lambda: tf.concat([x, x], 0)[::2], lambda: tf.sin(x))


def in_nested_loops(x):
    def across_features(step):
        return tf.transpose(tf.scan(lambda total, v: tf.sin(total + v), tf.transpose(step)))

    return tf.reduce_sum(tf.map_fn(across_features, tf.stack([x, 2 * x])), axis=0)


def after_a_loop_that_grows(x):
    _, grown = tf.while_loop(
        lambda turn, _: turn < 2,
        lambda turn, v: (turn + 1, tf.concat([v, tf.sin(v)], 0)),
        (0, tf.stop_gradient(x)),
        shape_invariants=(tf.TensorShape(()), tf.TensorShape((None, 4))),
    )
    return x * tf.reduce_mean(grown, axis=0) / tf.cast(tf.shape(grown)[0], x.dtype)


@pytest.mark.parametrize(
    "function", [in_python, under_xla, on_the_batch_size, in_nested_loops, after_a_loop_that_grows]
)
def test_the_batch_size_is_found_again_behind(function):
    def scenario(wrap):
        model, draw = compiled(sandwich(Apply(function))), Draw(11)
        handle, x, y = wrap(model), draw.normal(3), draw.normal(2)
        return model, handle.fit(x, y, batch_size=7, shuffle=False, verbose=0).history

    assert_wrapping_changes_nothing(scenario)


def test_a_recurrent_layer_is_divided_with_rows_and_length_both_open():
    def scenario(wrap):
        stack = [keras.Input((None, 2)), layers.Masking(), layers.LSTM(2, return_sequences=True)]
        model = compiled(keras.Sequential([*stack, layers.Dense(2)]))
        handle = wrap(model)
        batches = [Draw(rows).normal(length, 2) for rows, length in [(5, 2), (4, 3)]]
        return model, [handle.train_on_batch(x, -x) for x in batches]

    assert_wrapping_changes_nothing(scenario)


def test_a_shape_that_a_layer_states_wrongly_is_an_error():
    def misstated(x):
        doubled = tf.numpy_function(lambda v: np.vstack([v, v]), [x], x.dtype)
        doubled.set_shape(x.shape)
        return doubled

    with precision("float64"):
        model = to_multi_gpu(sandwich(Apply(misstated)), uneven_count())
        with pytest.raises(tf.errors.InvalidArgumentError, match="not compatible with expected"):
            model.predict(Draw(11).normal(3), batch_size=7, verbose=0)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_branchs_gradient_gets_its_own_intermediates_and_not_the_others(sign, in_a_loop):
    def rolled(x, divisor):
        return lambda: tf.roll(tf.sin(x), tf.shape(x)[0] // divisor, axis=1)

    def branched(x):
        return tf.cond(sign * tf.reduce_sum(x * x) > 0, rolled(x, 2), rolled(x, 3))

    def looped(x):
        return tf.while_loop(lambda n, _: n < 2, lambda n, v: (n + 1, branched(v)), (0, x))[1]

    def scenario(wrap):
        model, draw = compiled(sandwich(Apply(looped if in_a_loop else branched))), Draw(11)
        handle, x, y = wrap(model), draw.normal(3), draw.normal(2)
        return model, handle.fit(x, y, batch_size=7, shuffle=False, verbose=0).history

    assert_wrapping_changes_nothing(scenario)


@pytest.mark.parametrize("sign", [1, -1])
def test_branches_with_products_of_other_shapes_are_divided(sign):
    def through(x, width):
        kernel = tf.constant(Draw(4).normal(width))
        return lambda: tf.tanh(tf.sin(x @ kernel) @ tf.transpose(kernel))

    def branched(x):
        return tf.cond(sign * tf.reduce_sum(x * x) > 0, through(x, 2), through(x, 5))

    def scenario(wrap):
        model, draw = compiled(sandwich(Apply(branched))), Draw(11)
        handle, x, y = wrap(model), draw.normal(3), draw.normal(2)
        return model, handle.fit(x, y, batch_size=7, shuffle=False, verbose=0).history

    assert_wrapping_changes_nothing(scenario)
