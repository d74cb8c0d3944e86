"""Looking inside layers, optimizers and graphs."""

import numpy as np
import pytest
import tensorflow as tf

from multi_gpu.compat import execution, fit_loop, initializers, introspection, keras, probing, rates


def test_a_shared_layer_has_one_path():
    shared = keras.layers.Dense(2, name="shared")
    inner = keras.Sequential([shared], name="inner")
    x = keras.Input((2,), name="x")
    paths = introspection.layer_paths(keras.Model(x, shared(inner(x))))
    assert [path for path, layer in paths.items() if layer is shared] == ["inner/shared"]


def test_a_temporary_seed_repeats_its_draws_and_is_undone():
    def draw():
        with introspection.tensorflow_seed(3, eager=True):
            return float(tf.random.uniform([]))

    before = tf.compat.v1.get_seed(1)
    assert draw() == draw()
    assert tf.compat.v1.get_seed(1) == before


def test_the_body_of_a_branch_is_control_flow():
    def in_control_flow():
        return any(map(execution.is_control_flow, execution.enclosing_graphs()))

    def look(flag):
        inside = tf.cond(flag, in_control_flow, lambda: False)
        return in_control_flow(), inside

    assert list(map(bool, tf.function(look)(tf.constant(True)))) == [False, True]


def test_gradients_can_be_watched_and_replaced():
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    layer.build((1, 1))
    optimizer, seen = keras.optimizers.SGD(1.0), []
    original = getattr(optimizer, probing.APPLY_METHOD)

    def triple(gradient, weight):
        seen.append(gradient)
        return 3 * gradient

    vars(optimizer)[probing.APPLY_METHOD] = probing.intercept_gradients(optimizer, original, triple)
    optimizer.apply_gradients([(tf.ones((1, 1)), layer.kernel)])
    assert [gradient.numpy().item() for gradient in seen] == [1]
    assert layer.get_weights()[0].item() == -3


def test_the_next_rate_follows_the_step_counter():
    optimizer = keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5))
    optimizer.iterations.assign(2)
    assert rates.learning_rate(optimizer) == pytest.approx(0.25)
    assert rates.schedule_of(keras.optimizers.SGD(1.0)) is None


def test_an_initializer_draws_by_the_given_seed():
    source, variable = keras.initializers.GlorotUniform(seed=0), tf.Variable(tf.zeros((2, 4)))
    first, again, other = (initializers.draw(source, variable, seed) for seed in (1, 1, 2))
    assert first.shape == (2, 4)
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_a_graphs_writes_and_unsaved_draws_are_found():
    read, written = tf.Variable(1.0), tf.Variable(1.0)
    step = tf.function(lambda: written.assign(read + tf.random.uniform([])))
    graph = step.get_concrete_function().graph
    assert list(map(id, fit_loop.written_variables(graph))) == [id(written)]
    assert fit_loop.unsaved_random_ops(graph) == ["RandomUniform"]


def test_an_unsaved_draw_is_found_inside_nested_functions():
    draw = tf.function(lambda: tf.random.normal([]))
    step = tf.function(lambda flag: tf.cond(flag, tf.function(lambda: draw()), lambda: 0.0))
    graph = step.get_concrete_function(tf.TensorSpec([], tf.bool)).graph
    assert fit_loop.unsaved_random_ops(graph) == ["RandomStandardNormal"]
