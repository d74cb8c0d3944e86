import os
import signal
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from multi_gpu import to_multi_gpu, weights_sha256
from multi_gpu.callbacks import CheckpointError, ExactResume, ResumeWarning, checkpoint, description
from multi_gpu.compat import keras, models
from multi_gpu.devices import is_simulated

from . import runs
from .runs import STEPS, Crash, CrashBefore, classifier, fit

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error::multi_gpu.callbacks.ResumeWarning")


def assert_resumes_exactly(folder, train, crash_before, every_steps=1):
    """`train(callbacks, resumed)` gives a model and its history."""
    unbroken, history = train([ExactResume(folder / "unbroken")], False)
    with pytest.raises(Crash):
        train([ExactResume(folder / "broken", every_steps), CrashBefore(crash_before)], False)
    resumed, rest = train([ExactResume(folder / "broken", every_steps)], True)

    assert weights_sha256(resumed) == weights_sha256(unbroken)
    assert 0 < len(rest["loss"]) < len(history["loss"])
    assert rest == {name: values[-len(rest[name]) :] for name, values in history.items()}


@pytest.mark.parametrize(
    ("data", "crash_before"),
    [
        ("arrays", STEPS + 2),
        ("dataset", 2 * STEPS + 4),  # the first batch after it is a short one
        pytest.param("unknown length", STEPS + 4, marks=slow),
        pytest.param("arrays", STEPS, marks=slow),
        pytest.param("dataset", 2 * STEPS, marks=slow),
        pytest.param("unknown length", 2 * STEPS + 1, marks=slow),
        pytest.param("endless", STEPS + 2, marks=slow),
        pytest.param("generator", STEPS + 2, marks=slow),
    ],
)
def test_a_plain_model_resumes_on_any_kind_of_data(tmp_path, data, crash_before):
    def train(callbacks, _resumed):
        model = classifier()
        return model, fit(model, callbacks, data)

    assert_resumes_exactly(tmp_path, train, crash_before)


def test_finished_epochs_need_not_be_replayed(tmp_path):
    def train(callbacks):
        model = classifier()
        return model, fit(model, callbacks, shuffle=False)

    unbroken, history = train([ExactResume(tmp_path / "unbroken")])
    with pytest.raises(Crash):
        train([ExactResume(tmp_path / "broken"), CrashBefore(STEPS + 2)])
    resumed, rest = train([ExactResume(tmp_path / "broken", replay_finished_epochs=False)])
    assert weights_sha256(resumed) == weights_sha256(unbroken)
    assert rest["loss"] == history["loss"][1:]


def test_a_wrapped_model_that_resumes_at_a_short_batch_keeps_its_graphs(tmp_path):
    class Telltale(keras.layers.Layer):
        def call(self, x):
            return x if x.shape[0] is None else x / 2

    def train(callbacks, _resumed):
        keras.utils.set_random_seed(7)
        model = keras.Sequential([keras.Input((3,)), Telltale(), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model, fit(to_multi_gpu(model, 1, shards=2), callbacks, "dataset")

    assert_resumes_exactly(tmp_path, train, STEPS + 4)


@slow
def test_a_run_resumes_on_another_device_count(tmp_path, all_devices):
    def train(callbacks, resumed):
        model = to_multi_gpu(classifier(), 1 if resumed else all_devices, shards=4)
        return model, fit(model, callbacks)

    assert_resumes_exactly(tmp_path, train, STEPS + 4, every_steps=4)


def test_recurrent_state_is_restored(tmp_path, all_devices):
    x = np.random.RandomState(0).normal(size=(20, 3, 2)).astype("float32")

    def train(callbacks, resumed):
        keras.utils.set_random_seed(7)
        inputs = keras.Input((3, 2), batch_size=5)
        model = keras.Model(inputs, keras.layers.GRU(2, stateful=True, dropout=0.2)(inputs))
        model.compile("adam", "mse")
        model = to_multi_gpu(model, 1 if resumed else all_devices, shards=4)
        options = {"batch_size": 5, "epochs": 2, "shuffle": False, "verbose": 0}
        return model, model.fit(x, x[:, 0], callbacks=callbacks, **options).history

    assert_resumes_exactly(tmp_path, train, 6)


@slow
@pytest.mark.parametrize(
    ("options", "optimizer", "crash_before"),
    [
        ({"steps_per_execution": 2}, {}, 4),
        ({"run_eagerly": True}, {}, 7),
        ({}, {"use_ema": True, "weight_decay": 0.1}, 7),
    ],
)
def test_compile_options(tmp_path, options, optimizer, crash_before):
    def train(callbacks, _resumed):
        model = classifier(optimizer=keras.optimizers.Adam(0.05, **optimizer), **options)
        return model, fit(model, callbacks)

    assert_resumes_exactly(tmp_path, train, crash_before)


@slow
@pytest.mark.parametrize("policy", ["mixed_float16", "bfloat16"])
def test_half_precision(tmp_path, policy):
    def train(callbacks, _resumed):
        model = classifier()
        return model, fit(model, callbacks)

    keras.mixed_precision.set_global_policy(policy)
    try:
        assert_resumes_exactly(tmp_path, train, 7)
    finally:
        keras.mixed_precision.set_global_policy("float32")


class Holder(keras.layers.Layer):
    def __init__(self, optimizer):
        super().__init__()
        self.held = optimizer


# How a model keeps an optimizer, and how it gets at it again.
KEEPING = {
    "attribute": (lambda optimizer: optimizer, lambda kept: kept),
    "list in a dict": (lambda optimizer: {"all": [optimizer]}, lambda kept: kept["all"][0]),
    "sublayer": (Holder, lambda kept: kept.held),
    "helper": (lambda optimizer: SimpleNamespace(held=optimizer), lambda kept: kept.held),
}


class TwoOptimizers(keras.Model):
    """Builds its layers and both optimizers only in the first step, as a GAN does."""

    def __init__(self, keeping):
        super().__init__()
        keep, self.fetch = KEEPING[keeping]
        self.parts = [keras.layers.Dense(3), keras.layers.Dense(3)]
        self.first, self.second = keep(keras.optimizers.Adam(0.1)), keras.optimizers.RMSprop(0.1)
        self.tracker = keras.metrics.Mean(name="loss")

    def train_step(self, data):
        for part, optimizer in zip(self.parts, (self.fetch(self.first), self.second), strict=True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(
                    tf.square(self.parts[0](data[0]) * self.parts[1](data[0]) - 1)
                )
            weights = part.trainable_weights
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}


def two_optimizers(keeping):
    keras.utils.set_random_seed(7)
    model = TwoOptimizers(keeping)
    model.compile()
    return model


@pytest.mark.parametrize(
    "keeping", [name if "list" in name else pytest.param(name, marks=slow) for name in KEEPING]
)
def test_a_custom_step_with_two_optimizers(tmp_path, keeping):
    def train(callbacks, _resumed):
        model = two_optimizers(keeping)
        return model, fit(model, callbacks)

    assert_resumes_exactly(tmp_path, train, STEPS)


@pytest.mark.parametrize("keeping", [pytest.param("attribute", marks=slow), "list in a dict"])
def test_version_1_resumes_and_names_the_optimizers_that_it_lacks(tmp_path, monkeypatch, keeping):
    with monkeypatch.context() as released:
        released.setattr(checkpoint, "FORMAT_VERSION", 1)
        released.setattr(models, "optimizers", models.direct_optimizers)
        released.setattr(description, "describe", lambda *_: {})
        fit(first := two_optimizers(keeping), [ExactResume(tmp_path)], epochs=1)
    lacking = pytest.warns(ResumeWarning, match="(?i)no checkpoint holds.*(adam|iteration)")
    with nullcontext() if keeping == "attribute" else lacking:
        fit(resumed := two_optimizers(keeping), [ExactResume(tmp_path)], epochs=1)
    assert weights_sha256(resumed) == weights_sha256(first)
    np.testing.assert_equal(*([v.numpy() for v in m.second.variables] for m in (first, resumed)))
    assert resumed.fetch(resumed.first).iterations.numpy() == STEPS * (keeping == "attribute")


class Shuffling(keras.utils.Sequence):
    def __init__(self):
        super().__init__()
        (self.x, self.y), self.order = runs.arrays(), np.arange(runs.ROWS)

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        rows = self.order[index * 7 : index * 7 + 7]
        return self.x[rows], self.y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def shuffled_rows():
    return tf.data.Dataset.from_tensor_slices(runs.arrays()).shuffle(runs.ROWS).batch(4)


@pytest.mark.parametrize(
    "data",
    [
        lambda: {"x": Shuffling(), "validation_data": Shuffling(), "validation_freq": 2},
        pytest.param(
            lambda: {"validation_data": shuffled_rows(), "validation_steps": 2}, marks=slow
        ),
        pytest.param(
            lambda: {"validation_data": shuffled_rows().filter(lambda *_: True)}, marks=slow
        ),
    ],
    ids=["one generator for both", "some steps", "unknown length"],
)
def test_validation_data_is_replayed(tmp_path, data):
    def train(callbacks, _resumed):
        model = classifier()
        return model, fit(model, callbacks, "dataset", epochs=5, shuffle=False, **data())

    assert_resumes_exactly(tmp_path, train, 3 * STEPS + 1)


@slow
def test_other_callbacks_go_on_where_they_were(tmp_path):
    """The rate falls each epoch and on a plateau, and training stops early at its best weights."""

    def train(callbacks, _resumed):
        model = classifier()
        others = [
            keras.callbacks.LearningRateScheduler(lambda _, rate: float(rate) * 0.9),
            keras.callbacks.ReduceLROnPlateau("val_loss", patience=2, min_delta=10),
            keras.callbacks.EarlyStopping("val_loss", 10, patience=4, restore_best_weights=True),
        ]
        return model, fit(model, callbacks + others, epochs=9, validation_data=runs.arrays())

    assert_resumes_exactly(tmp_path, train, 2 * STEPS - 2)
    assert train([ExactResume(tmp_path / "broken")], True)[1] == {}


def test_kill_during_a_write(tmp_path, all_devices):
    environment = os.environ | ({"MULTI_GPU_SIMULATE": "1"} if is_simulated() else {})
    killed = subprocess.run([sys.executable, runs.__file__, tmp_path / "a", "8"], env=environment)
    assert killed.returncode == -signal.SIGKILL
    assert list((tmp_path / "a").glob(".*.partial"))
    assert ExactResume(tmp_path / "a").saved_position() == (1, 2, 7)

    hashes = set()
    for folder in "ab":
        model = to_multi_gpu(classifier(), all_devices, shards=4)
        fit(model, [ExactResume(tmp_path / folder)])
        hashes.add(weights_sha256(model))
    assert len(hashes) == 1


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    model = classifier()
    fit(model, [ExactResume(folder, every_steps=2, settings={"data": "first"})])
    return folder, weights_sha256(model)


def test_a_finished_run_is_restored_and_not_trained_again(finished_run):
    folder, expected = finished_run
    model = classifier()
    assert fit(model, [ExactResume(folder, settings={"data": "first"})]) == {}
    assert weights_sha256(model) == expected
    assert len(fit(model, [], epochs=2)["loss"]) == 2  # a later fit starts at its own first epoch


def test_a_damaged_checkpoint_gives_way_to_the_one_before(finished_run):
    folder, expected = finished_run
    latest = max(folder.glob("*.npz"))
    latest.write_bytes(latest.read_bytes()[:-100])
    model = classifier()
    with pytest.warns(ResumeWarning, match=f"{latest.name} is damaged.*step-000000014"):
        fit(model, [ExactResume(folder, settings={"data": "first"})])
    assert weights_sha256(model) == expected


@pytest.mark.parametrize(
    ("units", "data", "options", "message"),
    [
        (5, "first", {}, "another model.*units was 6 and is 5"),
        (6, "second", {}, "data was first and is second"),
        (6, "first", {"batch_size": 4}, "steps_per_epoch was 5 and is 9"),
        (6, "first", {"initial_epoch": 5, "epochs": 6}, "initial_epoch is 5"),
    ],
)
def test_checkpoints_of_another_run_are_refused(finished_run, units, data, options, message):
    model = classifier(units)
    before = weights_sha256(model)
    with pytest.raises(CheckpointError, match=message):
        fit(model, [ExactResume(finished_run[0], settings={"data": data})], **options)
    assert weights_sha256(model) == before


def test_what_cannot_be_exact_is_named(tmp_path):
    counter, constant = tf.Variable(0.0, name="counter"), tf.Variable(1.0, name="constant")

    class Noise(keras.layers.Layer):
        def call(self, x):
            return x * constant + counter.assign_add(1.0) + tf.random.normal(tf.shape(x))

    def train(seed):
        keras.utils.set_random_seed(seed)
        model = keras.Sequential([keras.Input((3,)), Noise(), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        fit(model, [ExactResume(tmp_path)], epochs=seed)

    train(1)
    with pytest.warns(ResumeWarning) as caught:
        train(2)
    messages = " ".join(str(warning.message) for warning in caught)
    assert "(counter:0, RandomStandardNormal)" in messages
    assert "do not share a global seed" in messages
