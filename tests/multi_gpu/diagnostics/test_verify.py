"""`verify` passes what is right, names the layer of what is wrong, and leaves no trace."""

import random

import numpy as np
import pytest
import tensorflow as tf

from multi_gpu import DeviceError, to_multi_gpu, verify
from multi_gpu.compat import keras, metric_variables, optimizer_variables, state_variables
from multi_gpu.compat.introspection import is_compiled
from multi_gpu.diagnostics.verify import check

from ..conformance.harness import assert_same, precision, variables_of
from ..conformance.models import CASES
from ..conformance.models.custom_steps import GAN, VAE
from ..conformance.models.parts import Apply, OwnStep, compiled, layers, mean_square, regression
from ..conformance.registry import Draw


@pytest.fixture(autouse=True)
def fresh_keras():
    with precision("float32"):
        yield


def noisy_regression():
    middle = layers.BatchNormalization(), layers.Dropout(0.25, seed=1)
    return regression(Draw(7), *middle, optimizer=keras.optimizers.Adam(0.01), metrics=["mae"])


def test_a_sound_model_passes_and_the_report_shows_every_stage(all_devices):
    model, (x, y) = noisy_regression()
    report = verify(to_multi_gpu(model, all_devices), x, y, n_gpus=sorted({1, all_devices}))
    assert report.ok and report and report.first_layer is None
    assert [result.n_gpus for result in report.results] == sorted({1, all_devices})
    differences = report.results[-1].differences
    assert differences.keys() == {"outputs", "loss", "gradients", "weights", "state"}
    assert differences["gradients"] < 1e-5
    assert "same as one device (7 rows" in str(report)


class Saboteur(layers.Layer):
    """The identity, until `fault` is set."""

    fault = None

    def build(self, input_shape):
        self.total = self.add_weight(name="total", shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        self.total.assign_add(2.0 if self.fault == "state" else 1.0)
        if self.fault == "outputs":
            return x * 1.001
        if self.fault == "rows":
            return x[::-1]
        if self.fault == "gradients":
            return 2 * x - tf.stop_gradient(x)
        if self.fault == "loss":
            self.add_loss(tf.constant(0.01))
        if self.fault == "crash":
            raise RuntimeError("planted")
        return x


@pytest.fixture
def plant(monkeypatch):
    """Makes the wrapper faulty: the layer misbehaves in wrapped runs only."""

    def model_with(fault):
        def faulty_wrapper(model, **options):
            # `verify` restores the layer after each run, so this lasts for one.
            vars(saboteur)["fault"] = fault if "call" in vars(saboteur) else None
            return to_multi_gpu(model, **options)

        monkeypatch.setattr(check, "to_multi_gpu", faulty_wrapper)
        saboteur = Saboteur(name="saboteur")
        block = keras.Sequential([layers.Dense(4, name="before"), saboteur], name="block")
        return regression(Draw(7), block)

    return model_with


@pytest.mark.parametrize(
    ("fault", "stage", "layer"),
    [
        ("outputs", "outputs", "block/saboteur"),
        ("gradients", "gradients", "block/before"),
        ("state", "state", "block/saboteur"),
        ("loss", "loss", None),
    ],
)
def test_a_planted_fault_is_found_where_it_starts(plant, all_devices, fault, stage, layer):
    model, (x, y) = plant(fault)
    report = verify(model, x, y, n_gpus=all_devices)
    assert not report.ok and not report
    assert report.first_layer == layer
    assert report.results[0].differences[stage] > 1e-4
    where = f"layer {layer!r}" if layer else "the model itself"
    assert f"the first difference is in the {stage} of {where}" in str(report)


def test_a_fault_in_the_gradients_is_found_under_loss_scaling(plant, all_devices):
    model, (x, y) = plant("gradients")
    compiled(model, keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.01)))
    report = verify(model, x, y, n_gpus=all_devices)
    assert "the first difference is in the gradients of layer 'block/before'" in str(report)


def test_a_crash_of_the_wrapped_model_alone_is_a_finding(plant, all_devices):
    model, (x, y) = plant("crash")
    report = verify(model, x, y, n_gpus=all_devices)
    assert not report.ok
    assert "only the wrapped model fails" in str(report) and "planted" in str(report)
    assert model.predict_on_batch(x).shape == (7, 2)


def test_a_fault_is_found_without_a_loss(plant, all_devices):
    model, (x, _) = plant("rows")
    report = verify(model, x, n_gpus=all_devices)
    assert report.first_layer == "block/saboteur"
    assert "stand-in loss" in str(report)


def values_of(model):
    variables = state_variables(model) | optimizer_variables(model) | metric_variables(model)
    return {name: variable.numpy() for name, variable in variables.items()}


def test_a_model_in_training_is_left_as_it_was(all_devices):
    model, (x, y) = noisy_regression()
    model.fit(x, y, verbose=0)
    values, attributes = values_of(model), dict(vars(model))
    python_random, numpy_random = random.getstate(), np.random.get_state()[1].copy()

    assert verify(model, x, y, n_gpus=all_devices).ok

    assert_same(values_of(model), values, tolerance=0)
    assert vars(model).keys() == attributes.keys()
    assert all(value is attributes[name] for name, value in vars(model).items())
    assert not any("call" in vars(layer) for layer in model.layers)
    assert random.getstate() == python_random
    np.testing.assert_array_equal(np.random.get_state()[1], numpy_random)


class TracedStep(OwnStep):
    @tf.function
    def train_step(self, data):
        return OwnStep.train_step(self, data)


def with_a_traced_step(draw):
    network, data = regression(draw, layers.Dropout(0.25))
    return compiled(TracedStep(network, mean_square), "adam", loss=None), data


@pytest.mark.parametrize(
    "build",
    [
        with_a_traced_step,
        *[CASES[n].build for n in ("gan", "raw_tensorflow_random", "stateful_gru")],
    ],
    ids=lambda build: build.__name__,
)
def test_training_goes_on_as_if_verify_had_never_run(build, all_devices):
    def trained(verified):
        with precision("float32"):
            model, data = build(Draw(16))
            if verified:
                unbuilt = optimizer_variables(model).keys()
                report = verify(model, *data, n_gpus=all_devices)
                assert report.ok and "gradients" in report.results[0].differences, report
                assert optimizer_variables(model).keys() == unbuilt
            model.fit(*data, batch_size=16, epochs=2, shuffle=False, verbose=0)
            return dict(enumerate(variables_of(model).values()))

    assert_same(trained(verified=True), trained(verified=False), tolerance=0)


def test_an_uncompiled_model_has_its_gradients_checked_and_stays_uncompiled(all_devices):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2), layers.BatchNormalization()])
    report = verify(model, Draw(7).normal(3), Draw(7).normal(2), n_gpus=all_devices)
    assert report.ok and "gradients" in report.results[0].differences
    assert not is_compiled(model)


def test_a_layer_whose_output_size_depends_on_the_data(all_devices):
    class Positives(layers.Layer):
        def call(self, x):
            return tf.boolean_mask(x, x > 0)

    positives = Positives()
    middle = Apply(lambda x: x - tf.reduce_sum(positives(x)))
    middle.positives = positives
    model, (x, y) = regression(Draw(7), middle)
    assert verify(model, x, y, n_gpus=all_devices).ok


def test_a_model_that_amplifies_rounding_passes_with_a_note(all_devices):
    chaos = Apply(lambda x: tf.sin(30 * (x - tf.reduce_mean(x, axis=0))))
    model, (x, y) = regression(Draw(32), chaos, Apply(chaos.function), Apply(chaos.function))
    report = verify(model, x, y, n_gpus=all_devices)
    assert report.ok, report
    if all_devices > 1:
        assert "amplifies rounding" in str(report)


def test_a_dataset_gives_its_first_batch_and_arrays_their_first_rows(all_devices):
    model, data = regression(Draw(200))
    batches = tf.data.Dataset.from_tensor_slices(data).batch(5)
    assert verify(model, batches, n_gpus=all_devices).rows == 5
    assert verify(model, *data, n_gpus=all_devices).rows == 128


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"n_gpus": ()}, ValueError, "n_gpus is empty"),
        ({"n_gpus": (1, 999)}, DeviceError, "999"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"y": np.zeros((3, 2))}, ValueError, r"same number of rows.*\[3, 7\]"),
        ({"x": "rows.csv"}, TypeError, "not str"),
        ({"y": np.full((7, 2), np.nan)}, ValueError, "loss is not finite"),
    ],
)
def test_bad_input_is_an_error_and_not_a_finding(change, error, message):
    model, (x, y) = regression(Draw(7))
    with pytest.raises(error, match=message):
        verify(model, **{"x": x, "y": y, "n_gpus": 1} | change)


def application(name):
    def build(draw):
        model = getattr(keras.applications, name)(weights=None, input_shape=(32, 32, 3), classes=5)
        compiled(model, "adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model, (draw.uniform(32, 32, 3), draw.integers(5))

    build.__name__ = name
    return build


def transformer(draw):
    tokens = keras.Input((12,), dtype="int32")
    x = layers.Embedding(50, 16, mask_zero=True)(tokens)
    for _ in range(2):
        attended = layers.MultiHeadAttention(2, 8, dropout=0.1)(x, x, use_causal_mask=True)
        x = layers.LayerNormalization()(layers.Add()([x, attended]))
        widened = layers.Dropout(0.1)(layers.Dense(32, activation="gelu")(x))
        x = layers.LayerNormalization()(layers.Add()([x, layers.Dense(16)(widened)]))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model = compiled(keras.Model(tokens, layers.Dense(50)(x)), "adamw", loss)
    return model, (draw.padded_tokens(50, 12), draw.integers(50, 12))


def image_encoder(outputs):
    convolve = layers.Conv2D(8, 3, strides=2, activation="relu")
    stack = [convolve, layers.Dropout(0.25), layers.Flatten(), layers.Dense(outputs)]
    return keras.Sequential([keras.Input((16, 16, 1)), *stack])


def image_decoder():
    stack = [layers.Dense(256), layers.Reshape((8, 8, 4)), layers.BatchNormalization()]
    enlarge = layers.Conv2DTranspose(1, 3, strides=2, padding="same", activation="sigmoid")
    return keras.Sequential([keras.Input((4,)), *stack, layers.LeakyReLU(), enlarge])


def convolutional_vae(draw):
    return compiled(VAE(image_encoder(8), image_decoder()), "adam", None), (
        draw.uniform(16, 16, 1),
    )


def convolutional_gan(draw):
    return compiled(GAN(image_decoder(), image_encoder(1)), "adam", None), (
        draw.uniform(16, 16, 1),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        transformer,
        convolutional_vae,
        convolutional_gan,
        *map(application, ["MobileNet", "EfficientNetB0", "VGG16"]),
    ],
    ids=lambda build: build.__name__,
)
def test_real_architectures_pass_and_are_split(build, all_devices):
    model, data = build(Draw(18))
    report = verify(model, *data, n_gpus=[count for count in (1, 2, 4) if count <= all_devices])
    print(report)
    assert report.ok, report
    assert "on one device" not in " ".join(report.notes)
