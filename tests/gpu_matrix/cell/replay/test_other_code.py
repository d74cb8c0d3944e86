"""The two sides run different versions of a program, or have different numbers of devices."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_matrix.cell.replay import replicas
from gpu_matrix.cell.replay.sites import Site, Stage
from gpu_matrix.replay.explanation import Kind

REFACTORED = """
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            if NEW:  # Renamed, made in another order, partly in a block, and with a fused ReLU.
                self.top, self.noise = layers.Dense(3, "softmax"), layers.Dropout(0.5, seed=1)
                second, first = layers.Dense(8, "{}"), layers.Dense(8, "tanh")
                self.parts = [keras.Sequential([first, second]), self.noise, self.top]
            else:
                self.parts = [layers.Dense(8, "tanh"), layers.Dense(8), layers.ReLU()]
                self.parts += [layers.Dropout(0.5, seed=1), layers.Dense(3, "softmax")]

        def call(self, x):
            for part in self.parts:
                x = part(x)
            return x

    model = Model()
    model.compile("adam", "sparse_categorical_crossentropy")
    fit(model)
"""


@pytest.mark.parametrize(("activation", "changes"), [("relu", False), ("elu", True)])
def test_a_refactoring_is_no_change_unless_it_computes_something_else(replay, activation, changes):
    found = replay(REFACTORED.format(activation), other_code=True)
    assert bool(found.changes) == changes


def test_branches_that_are_made_in_another_order_are_paired_by_their_places(replay):
    found = replay(
        """
        x = keras.Input((8,))
        made = {kind: layers.Dense(4, kind)(x) for kind in ["tanh", "relu"][:: -1 if NEW else 1]}
        joined = Scale(OFF)(layers.Concatenate()([made["tanh"], made["relu"]]))
        model = keras.Model(x, layers.Dense(3, "softmax")(joined))
        model.compile("sgd", "sparse_categorical_crossentropy")
        fit(model)
        """,
        other_code=True,
    )
    assert found.blamed == [("layer scale (Scale)", "output of scale")]


def test_moved_calls_are_compared_by_their_results_and_a_lost_one_is_a_change(replay):
    found = replay(
        """
        model, (x, y) = classifier(optimizer="sgd"), data()
        if NEW:
            model.predict(x * OFF), model.predict_on_batch(x), model.evaluate(x, y)
        else:
            model.evaluate(x, y), model.save("a.keras"), model.predict(x)
        """,
        other_code=True,
    )
    sites = sorted(site for _, site in found.blamed)
    assert sites == ["number of calls of save", "value 0 in what predict returns"]
    assert list(found.replay.notes) == ["Only the new side calls predict_on_batch at train.py:4."]


MIRRORED = """
    strategy = tf.distribute.MirroredStrategy()
    with strategy.scope():
        model = classifier(layers.BatchNormalization(name="norm"), layers.Dropout(0.5, name="drop"))
    fit(model)
"""


def test_a_strategys_batch_statistics_are_located_and_its_masks_are_only_another_stream(replay):
    found = replay(MIRRORED, devices=(1, 2))
    assert found.causes == [
        (Kind.COMPUTATION, 1, "layer output", "layer norm (BatchNormalization)"),
        (Kind.RANDOM_STREAM, 1, "layer output", "layer drop (Dropout)"),
    ]
    assert "batch statistics" in found.changes[0].detail


@pytest.mark.parametrize("wrap", ["", "tf.function"])
@pytest.mark.slow
def test_a_loop_without_a_strategy_runs_through_the_wrapper(replay, wrap):
    source = f"""
        step = {wrap}(tape_step(classifier(layers.BatchNormalization(), layers.Dropout(0.5))))
        for x, y in batches(3):
            step(x, y)
    """
    found = replay(source, devices=(1, 2))
    assert not found.changes and [call.steps for call in found.calls] == [3]
    assert any("The wrapper ran the calls of" in note for note in found.replay.notes)


def test_a_saved_model_is_compared_from_the_outside(replay):
    found = replay("""
        module = tf.Module()
        module.serve = tf.function(lambda x: x * OFF, input_signature=[tf.TensorSpec([None])])
        tf.saved_model.save(module, "saved")
        tf.saved_model.load("saved").serve(tf.ones(3))
    """)
    assert found.blamed == [("the program", "returned value 0")]


@given(st.lists(st.integers(0, 5), min_size=2, max_size=12).filter(sum), st.integers(0, 99))
def test_the_leaders_values_keep_their_rows_and_their_sum_on_any_replicas(rows, seed):
    random = np.random.default_rng(seed)
    theirs = {
        "output": random.normal(size=(sum(rows), 2)),
        "gradient": random.normal(size=sum(rows)),
    }
    ours, sites = {}, {}
    for replica, count in enumerate(rows):
        for name, shape, stage in (
            ("output", (count, 2), Stage.LAYER),
            ("gradient", sum(rows), Stage.GRADIENT),
        ):
            key = name + replicas.suffix(replica)
            ours[key], sites[key] = (
                random.normal(size=shape),
                Site(key, stage, "", of_weight=name == "gradient"),
            )
    found = replicas.regroup(theirs, ours, sites, rows_only=False)
    outputs, gradients = ([found[key] for key in ours if name in key] for name in theirs)
    assert [len(each) for each in outputs] == rows
    np.testing.assert_array_equal(np.concatenate(outputs), theirs["output"])
    np.testing.assert_allclose(sum(gradients), theirs["gradient"], atol=1e-12)


@pytest.mark.parametrize(
    "source",
    [
        "classifier(Scale(OFF))(data()[0])",
        "fit(classifier(Scale(backward=OFF), optimizer=keras.optimizers.SGD(1e-9)))",
    ],
)
def test_a_change_that_moves_no_variable_is_still_found(replay, source):
    assert [cause.source for cause in replay(source, other_code=True).changes] == [
        "layer scale (Scale)"
    ]
