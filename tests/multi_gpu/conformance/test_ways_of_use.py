"""Ways of feeding and calling a wrapped model other than `fit` on a dataset."""

import numpy as np
import pytest
import tensorflow as tf

from multi_gpu import UnsplitWarning, stateful_multi_gpu, to_multi_gpu
from multi_gpu.compat import KERAS_3, keras

from .harness import (
    assert_same,
    assert_wrapping_changes_nothing,
    must_split,
    named_arrays,
    precision,
    uneven_count,
)
from .models import CASES
from .models.parts import Apply, compiled, descend, keras_3_up_to, layers, regression, sandwich
from .registry import FLOAT64_TOLERANCE, Draw


def noisy_regression(rows):
    return regression(Draw(rows), layers.BatchNormalization(), layers.Dropout(0.25))


def in_batches(x, y):
    return [(x[start : start + 7], y[start : start + 7]) for start in range(0, len(x), 7)]


class Batches(keras.utils.Sequence):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def endless(x, y):
    return tf.data.Dataset.from_tensor_slices((x, y)).repeat().batch(7).filter(lambda *_: True)


FEEDS = {
    "shuffled arrays": lambda x, y: {"x": x, "y": y, "batch_size": 7, "shuffle": True},
    "tensors": lambda x, y: {"x": tf.constant(x), "y": tf.constant(y), "batch_size": 7},
    "validation split": lambda x, y: {"x": x, "y": y, "batch_size": 7, "validation_split": 0.3},
    "class weights": lambda x, y: {
        "x": x,
        "y": np.eye(2)[(y[:, 0] > 0) * 1],
        "batch_size": 7,
        "class_weight": {0: 0.25, 1: 2.0},
    },
    "generator": lambda x, y: {"x": (b for b in in_batches(x, y) * 4), "steps_per_epoch": 3},
    "sequence": lambda x, y: {"x": Batches(in_batches(x, y))},
    "endless dataset": lambda x, y: {"x": endless(x, y), "steps_per_epoch": 2},
}


@pytest.mark.parametrize("feed", FEEDS.values(), ids=FEEDS)
def test_every_input_that_fit_takes(feed):
    def scenario(wrap):
        model, data = regression(Draw(16), layers.Dropout(0.25))
        options = {"shuffle": False, "epochs": 2, "verbose": 0} | feed(*data)
        return model, wrap(model).fit(**options).history

    assert_wrapping_changes_nothing(scenario)


def test_sequences_whose_length_changes_from_batch_to_batch():
    def scenario(wrap):
        stack = [keras.Input((None, 2)), layers.Conv1D(2, 2), layers.GlobalMaxPooling1D()]
        model, draw = compiled(keras.Sequential(stack)), Draw(5)
        handle = wrap(model)
        return model, [handle.train_on_batch(draw.normal(n, 2), draw.normal(2)) for n in (3, 5, 3)]

    assert_wrapping_changes_nothing(scenario)


def test_a_batch_that_also_holds_tensors_without_rows():
    class Scorer(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def call(self, x):
            scores = tf.matmul(self.dense(x["queries"]), self.dense(x["shelf"]), transpose_b=True)
            return scores / x["temperature"]

    def scenario(wrap):
        # The shelf has twice as many entries as the batch has rows, and is not part of any row.
        x = {
            "queries": Draw(7).normal(3),
            "shelf": Draw(14).uniform(3),
            "temperature": np.array(2.0),
        }
        model = compiled(Scorer())
        model(x)
        batches = tf.data.Dataset.from_tensors((x, Draw(7).normal(14))).repeat(2)
        return model, wrap(model).fit(batches, shuffle=False, verbose=0).history

    assert_wrapping_changes_nothing(scenario)


def test_predictions_that_are_ragged_sparse_or_text():
    class Decoder(keras.Sequential):
        def predict_step(self, data):
            scores = self(data)
            chosen = tf.ragged.boolean_mask(scores, scores > 0)
            words = tf.gather(tf.constant(["no", "yes"]), tf.argmax(scores, axis=1))
            # Before 3.6, plain `predict` fails on a sparse result.
            sparse = [] if keras_3_up_to(5) else [tf.sparse.from_dense(scores)]
            return chosen, chosen.to_tensor(shape=(None, 2)), *sparse, words

    def scenario(wrap):
        model = Decoder([keras.Input((3,)), layers.Dense(2)])
        return model, wrap(model).predict(Draw(10).normal(3), batch_size=7, verbose=0)

    assert_wrapping_changes_nothing(scenario)


def test_batch_methods_and_callbacks_that_change_the_model():
    def scenario(wrap):
        model, (x, y) = noisy_regression(7)
        handle = wrap(model)
        halve = keras.callbacks.LearningRateScheduler(lambda _, rate: float(rate) / 2)
        handle.fit(x, y, epochs=2, shuffle=False, callbacks=[halve], verbose=0)
        handle.set_weights([weight / 2 for weight in handle.get_weights()])
        return model, [
            handle.train_on_batch(x, y),
            handle.test_on_batch(x, y),
            handle.predict_on_batch(x),
        ]

    assert_wrapping_changes_nothing(scenario)


def test_freezing_layers_and_compiling_again():
    def scenario(wrap):
        model, (x, y) = regression(Draw(7), layers.BatchNormalization())
        handle = wrap(model)
        before = handle.train_on_batch(x, y)
        for layer in handle.layers[:2]:
            layer.trainable = False
        compiled(handle, keras.optimizers.SGD(0.5), "mae")
        return model, [before, handle.train_on_batch(x, y)]

    assert_wrapping_changes_nothing(scenario)


def test_a_model_that_was_trained_and_loaded_beforehand_stays_compiled(n_gpus, tmp_path):
    def scenario(wrap):
        model, (x, y) = regression(Draw(7), optimizer="adam")
        model.train_on_batch(x, y)
        model.save(tmp_path / "model.keras")
        loaded = keras.models.load_model(tmp_path / "model.keras")
        return loaded, wrap(loaded).train_on_batch(x, y)

    assert_wrapping_changes_nothing(scenario, n_gpus)


def test_the_plain_and_the_wrapped_model_can_take_turns():
    def scenario(wrap):
        model, (x, y) = regression(Draw(7), layers.BatchNormalization(), optimizer="adam")
        return model, [each.train_on_batch(x, y) for each in [model, wrap(model)] * 2]

    assert_wrapping_changes_nothing(scenario)


def loop_step(model, optimizer, x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(y - model(x, training=True))) + sum(model.losses)
    descend(optimizer, tape, loss, model.trainable_weights)
    return loss


def signed_function(step):
    return tf.function(step, input_signature=[tf.TensorSpec((None, n), "float64") for n in (3, 2)])


@pytest.mark.parametrize(
    ("trace", "unsplit"),
    [
        pytest.param(lambda step: step, None, id="eager"),
        pytest.param(tf.function, None, id="traced"),
        pytest.param(signed_function, "shard sizes are fixed when tracing", id="open batch size"),
    ],
)
def test_a_gradient_tape_loop(trace, unsplit):
    def scenario(wrap):
        regularised = layers.Dense(
            4, kernel_regularizer="l2", activity_regularizer=keras.regularizers.L1L2(0.01)
        )
        # Keras 2 draws other masks eagerly than in a graph, and the wrapper runs a graph.
        noise = [layers.Dropout(0.25)] if KERAS_3 else []
        model = sandwich(layers.BatchNormalization(), *noise, regularised)
        handle, optimizer, draw = wrap(model), keras.optimizers.SGD(0.05), Draw(9)
        optimizer.build(model.trainable_weights)
        step = trace(lambda x, y: loop_step(handle, optimizer, x, y))
        batches = in_batches(tf.constant(draw.normal(3)), tf.constant(draw.normal(2)))
        return model, [step(*batch) for batch in batches * 2]

    assert_wrapping_changes_nothing(scenario, unsplit=unsplit)


def test_second_derivatives_and_a_persistent_tape_around_the_wrapped_model():
    def scenario(wrap):
        model = sandwich(layers.BatchNormalization(), Apply(tf.nn.silu))
        x = tf.constant(Draw(7).normal(3))
        with tf.GradientTape(persistent=True) as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                outputs = tf.sin(wrap(model)(x, training=True))
            penalty = tf.reduce_sum(tf.square(inner.gradient(outputs, x)))
        return model, [outer.gradient(loss, model.trainable_weights) for loss in (penalty, outputs)]

    assert_wrapping_changes_nothing(scenario)


@pytest.mark.parametrize("traced", [False, True])
def test_second_derivatives_keep_a_custom_gradient(traced):
    @tf.custom_gradient
    def reversing(x):
        return tf.identity(x), lambda gradient: -gradient

    def penalty_gradients(wrap):
        with precision("float64"):
            model, x = sandwich(Apply(reversing), Apply(tf.sin)), tf.constant(Draw(7).normal(3))
            handle = wrap(model)

            def step():
                with tf.GradientTape() as outer:
                    with tf.GradientTape() as inner:
                        inner.watch(x)
                        outputs = tf.sin(handle(x))
                    penalty = tf.reduce_sum(tf.square(inner.gradient(outputs, x)))
                return outer.gradient(penalty, model.trainable_weights)

            return named_arrays("gradient", (tf.function(step) if traced else step)())

    with pytest.warns(UnsplitWarning, match="custom_gradient"):
        wrapped = penalty_gradients(lambda model: to_multi_gpu(model, uneven_count(), shards=3))
    assert_same(wrapped, penalty_gradients(lambda model: model), tolerance=1e-9)


def test_a_mask_leaves_the_wrapped_model_with_its_output():
    def scenario(wrap):
        model, (x, y) = CASES["uneven_masks"].build(Draw(7))
        outputs, loss = wrap(model)(x), keras.losses.MeanSquaredError()
        masked = loss(y, outputs)
        assert masked != loss(y, tf.constant(outputs.numpy()))
        return model, masked

    assert_wrapping_changes_nothing(scenario)


@pytest.mark.parametrize("wrap_outer", [False, True])
def test_a_wrapped_model_inside_another_model(wrap_outer):
    def scenario(wrap):
        inner, (x, y) = noisy_regression(14)
        inputs = keras.Input((3,))
        model = compiled(keras.Model(inputs, layers.Dense(2)(wrap(inner)(inputs))))
        handle = wrap(model) if wrap_outer else model
        return model, handle.fit(x, y, batch_size=7, shuffle=False, verbose=0).history

    assert_wrapping_changes_nothing(scenario)


def test_stateful_multi_gpu_needs_no_even_batch(n_gpus):
    def inputs_generator(batch_size):
        return keras.Input((3, 2), batch_size=batch_size)

    def model_generator(batch_size):
        inputs = inputs_generator(batch_size)
        return keras.Model(inputs, layers.SimpleRNN(2, stateful=True)(inputs))

    def outcome(build):
        with precision("float64"), must_split():
            model, draw = compiled(build()), Draw(14)
            x, y = draw.normal(3, 2), draw.normal(2)
            model.fit(x, y, batch_size=7, shuffle=False, verbose=0)
            return named_arrays("seen", [model.get_weights(), model.layers[-1].states[0].numpy()])

    wrapped = outcome(lambda: stateful_multi_gpu(inputs_generator, model_generator, 7, n_gpus))
    assert_same(wrapped, outcome(lambda: model_generator(7)), FLOAT64_TOLERANCE)
