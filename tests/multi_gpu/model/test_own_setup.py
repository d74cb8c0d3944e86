"""What the user has set up around a step runs on the wrapped model as on the plain one."""

import functools
import time

import numpy as np
import pytest
import tensorflow as tf

from multi_gpu import UnsplitWarning, to_multi_gpu
from multi_gpu.compat import KERAS_3, keras

from ..conformance.harness import must_split

X, Y = np.ones((8, 1), "float32"), np.arange(1, 9, dtype="float32")


def line(kind=keras.Sequential):
    """One step on X and Y takes its weight from 0 to 0.9."""
    model = kind([keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


def wrap(model):
    return to_multi_gpu(model, 1, shards=2)


def weight_after_a_step(model):
    model.set_weights([np.zeros((1, 1))])
    model.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    return pytest.approx(model.get_weights()[0].item())


def then_halve(model, step):
    @functools.wraps(step)
    def halving(batches):
        logs = step(batches)
        model.weights[0].assign(model.weights[0] / 2)
        return logs

    return halving


class Halving(keras.Sequential):
    def make_train_function(self, force=False):
        if self.train_function is None or force:
            keras.Model.make_train_function(self, force)
            step = then_halve(self, self.train_function)
            self.train_function = lambda batches: step(batches)
        return self.train_function

    def make_test_function(self):
        super().make_test_function(force=True)
        self.test_function = then_halve(self, self.test_function)
        return self.test_function

    def make_predict_function(self, force=False):
        super().make_predict_function(force=True)
        predict = self.predict_function
        self.predict_function = lambda batches: predict(batches) + 1
        return self.predict_function

    def reset_states(self):
        return "own"


def test_a_classs_own_functions_run_around_divided_steps():
    model = line(Halving)
    parallel = wrap(model)
    with must_split():
        for each in (model, parallel, parallel, model):
            assert weight_after_a_step(each) == 0.45
        assert parallel.last_batch_rows == 8
        parallel.evaluate(X, Y, verbose=0)
        assert parallel.predict(X[:3], verbose=0) == pytest.approx(1.225)
        assert parallel.last_batch_rows == 3
    assert parallel.reset_states() == "own"


def test_the_plain_model_keeps_its_own_function_and_can_be_compiled_again():
    parallel = wrap(model := line(Halving))
    assert weight_after_a_step(parallel) == 0.45
    model.compile(keras.optimizers.SGD(0.2), "mse")
    assert [weight_after_a_step(each) for each in (parallel, model)] == [0.9, 0.9]


def assign(model):
    model.make_train_function()
    model.train_function = then_halve(model, model.train_function)


def replace_maker(model):
    make = model.make_train_function

    def make_train_function(force=False):
        make(force=True)
        model.train_function = then_halve(model, model.train_function)
        return model.train_function

    model.make_train_function = make_train_function


@pytest.mark.parametrize("set_up", [assign, replace_maker])
def test_a_function_that_is_set_on_the_wrapped_model(set_up):
    set_up(parallel := wrap(line()))
    with must_split():
        assert [weight_after_a_step(parallel) for _ in range(2)] == [0.45, 0.45]


@pytest.mark.parametrize("set_up", [assign, replace_maker])
def test_a_function_around_the_plain_models_step_is_right_and_is_named(set_up):
    set_up(model := line())
    with pytest.warns(UnsplitWarning, match="own train_function"):
        assert weight_after_a_step(wrap(model)) == 0.45


def test_compiling_drops_an_assigned_function():
    assign(parallel := wrap(line()))
    parallel.compile(keras.optimizers.SGD(0.1), "mse")
    assert weight_after_a_step(parallel) == 0.9


def test_a_function_of_keras_for_another_step_is_not_taken_for_this_one():
    model = line()
    model.make_test_function()
    model.train_function = model.test_function
    with pytest.warns(UnsplitWarning, match="own train_function"):
        assert weight_after_a_step(wrap(model)) == 0


@pytest.mark.skipif(KERAS_3, reason="Keras 3's own train_function cannot be traced")
def test_a_step_inside_a_tf_function_is_right_and_is_named():
    assign(parallel := wrap(line()))
    parallel.train_function = tf.function(parallel.train_function.__wrapped__)
    with pytest.warns(UnsplitWarning, match="tf.function"):
        assert weight_after_a_step(parallel) == 0.45


def test_a_dataset_is_not_read_ahead_against_its_options():
    target, options = tf.Variable(1.0), tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    data = tf.data.Dataset.from_tensors(X).repeat().map(lambda x: (x, x * target))
    parallel = wrap(line())
    raising = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: (time.sleep(0.1), target.assign_add(1.0))
    )
    given = {"epochs": 2, "steps_per_epoch": 1, "shuffle": False, "verbose": 0}
    parallel.fit(data.with_options(options), callbacks=[raising], **given)
    assert parallel.get_weights()[0].item() == pytest.approx(0.56)


@pytest.mark.parametrize("loop", ["fit", "evaluate", "predict"])
def test_a_loop_gets_the_users_own_dataset(loop):
    data = tf.data.Dataset.from_tensors((X, Y))
    kind = type("Passing", (keras.Sequential,), {loop: lambda self, x: x})
    assert getattr(wrap(line(kind)), loop)(data) is data
