import textwrap
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gpu_matrix.cell.workloads import hash_arrays, load_workload
from gpu_matrix.protocol import CellError, CellSpec, WorkloadSpec
from multi_gpu_bench.models import mnist_cnn

STORED_BY_KERAS_2 = Path(__file__).parent / "fixtures" / "initial-weights-v1.npz"

PRELUDE = """
import numpy as np
import tensorflow as tf
from tensorflow import keras

def compiled(*layers):
    model = keras.Sequential([keras.Input((1,)), *(layers or [keras.layers.Dense(1)])])
    model.compile("sgd", "mse")
    return model

x = np.arange(10, dtype="float32").reshape(10, 1)
"""

# Keras 2 lists `scale` last and Keras 3 first, and every weight has the same shape.
SUBCLASSED = """
class Scaled(keras.Model):
    def __init__(self):
        super().__init__()
        self.first = keras.layers.Dense(1, use_bias=False, name="first")
        self.second = keras.layers.Dense(1, use_bias=False, name="second")
        self.scale = self.add_weight(name="scale", shape=(1, 1), initializer="zeros")

    def call(self, inputs):
        return self.second(self.first(inputs)) * self.scale

def workload():
    model = Scaled()
    model.compile("sgd", "mse")
    return model, (x, x), (x, x)
"""


def spec_for(folder, source, **settings):
    file = folder / "random.py"
    file.write_text(PRELUDE + textwrap.dedent(source))
    workload = WorkloadSpec(file=str(file), data={"images": "/data/images"})
    return CellSpec("cell", "2", batch_size=4, workload=workload, **settings)


def returning(folder, expression, **settings):
    return load_workload(spec_for(folder, f"def workload(): return {expression}", **settings))


def rows(workload, epoch):
    return [x.numpy().ravel().tolist() for x, _ in workload.dataset(workload.epoch(epoch))]


def test_the_order_of_rows_depends_on_the_seed_and_epoch_alone(tmp_path):
    workload = returning(tmp_path, "compiled(), (x, 2 * x), (x, x)")
    first = np.random.RandomState([0, 0]).permutation(10).tolist()
    assert rows(workload, 0) == [first[:4], first[4:8], first[8:]]
    assert rows(workload, 1) != rows(workload, 0)
    assert rows(replace(workload, seed=1), 0) != rows(workload, 0)
    assert all(np.all(y == 2 * x) for x, y in workload.dataset(workload.epoch(1)))


@pytest.mark.parametrize(
    "expression",
    [
        "compiled(), tf.data.Dataset.from_tensor_slices((x, x)).batch(4), (x, x)",
        "stateful(), (x, x), (x, x)",
    ],
)
def test_datasets_and_stateful_models_keep_their_order(tmp_path, expression):
    source = f"""
    def stateful():
        layers = [keras.layers.Reshape((1, 1)), keras.layers.SimpleRNN(1, stateful=True)]
        model = keras.Sequential([keras.Input((1,), batch_size=4), *layers])
        model.compile("sgd", "mse")
        return model

    def workload():
        return {expression}
    """
    workload = load_workload(spec_for(tmp_path, source, train_rows=8))
    assert rows(workload, 3) == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize(
    "data", ["[x, wide], wide, wide[:, 0]", "{'a': x, 'b': wide}, x", "[x, x], x, None"]
)
def test_arrays_train_as_keras_would_batch_them_and_without_autotuning(tmp_path, data):
    source = f"""
    def workload():
        wide = x.astype("float64") / 7
        inputs = [keras.Input((1,), name=name) for name in "ab"]
        outputs = keras.layers.Dense(1)(keras.layers.Concatenate()(inputs))
        data = ({data})
        named = dict(zip("ab", inputs)) if isinstance(data[0], dict) else inputs
        model = keras.Model(named, outputs)
        model.compile("adam", "mse")
        return model, data, data
    """
    ours, theirs = (load_workload(spec_for(tmp_path, source)) for _ in range(2))
    batches = ours.dataset(ours.train)
    ours.model.fit(batches, shuffle=False, verbose=0)
    arrays = dict(zip(("x", "y", "sample_weight"), theirs.train, strict=False))
    theirs.model.fit(**arrays, batch_size=4, shuffle=False, verbose=0)
    assert hash_arrays(ours.model.get_weights()) == hash_arrays(theirs.model.get_weights())
    assert batches.options().autotune.enabled is False


def test_the_function_gets_what_it_asks_for(tmp_path):
    source = """
    def workload(seed, data):
        return compiled(), (x + seed, x), (x + len(data["images"].parts), x)
    """
    workload = load_workload(spec_for(tmp_path, source, seed=7))
    assert (workload.train[0].min(), workload.test[0].min()) == (7, 3)


def test_the_data_hash_sees_one_changed_label(tmp_path):
    same, again, other = (
        returning(tmp_path, f"compiled(), ({{'a': x}}, x), (x, {labels})").data_sha256()
        for labels in ("x", "x", "np.minimum(x, 8)")
    )
    assert same == again != other


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("compiled()", r"random.py:workload must return \(model, train, test\)"),
        ("'model', (x, x), (x, x)", "returned a builtins.str"),
        ("keras.Sequential([keras.layers.Dense(1)]), (x, x), (x, x)", "not compiled"),
        ("compiled(), x, x", "must return"),
        ("compiled(), (x, x[:3]), (x, x)", r"equal numbers of rows, not \(10, 1\), \(3, 1\)"),
        ("compiled(), (x[:0], x[:0]), (x, x)", "equal numbers of rows"),
        ("compiled(), tf.data.Dataset.range(3).repeat(), (x, x)", "endless"),
    ],
)
def test_a_wrong_return_value_is_named(tmp_path, expression, message):
    with pytest.raises(CellError, match=message):
        returning(tmp_path, expression)


def test_a_missing_function_is_named(tmp_path):
    with pytest.raises(CellError, match=r"random\.py:workload: there is no such function"):
        load_workload(spec_for(tmp_path, ""))


def test_stored_weights_replace_those_that_a_cell_draws(tmp_path):
    stored = tmp_path / "weights.npz"
    first = returning(tmp_path, "compiled(), (x, x), (x, x)", seed=1)
    first.save_weights(stored)
    drawn = returning(tmp_path, "compiled(), (x, x), (x, x)", seed=2)
    loaded = returning(tmp_path, "compiled(), (x, x), (x, x)", seed=2, initial_weights=str(stored))
    hashes = [hash_arrays(each.model.get_weights()) for each in (first, loaded, drawn)]
    assert hashes[0] == hashes[1] != hashes[2]
    assert loaded.weights_sha256 == first.weights_sha256

    wider = "compiled(keras.layers.Dense(2)), (x, x), (x, x)"
    with pytest.raises(CellError, match=r"cannot start alike: .*kernel"):
        returning(tmp_path, wider, initial_weights=str(stored))


def test_weights_stored_by_keras_2_reach_the_same_layers(tmp_path):
    spec = spec_for(tmp_path, SUBCLASSED, initial_weights=str(STORED_BY_KERAS_2))
    model = load_workload(spec).model
    weights = (model.first.kernel, model.second.kernel, model.scale)
    assert [weight.numpy().item() for weight in weights] == [1, 2, 3]


def test_the_mnist_cnn_starts_from_the_same_weights_in_every_keras():
    model = mnist_cnn.build(seed=0)
    assert model.count_params() == 1_199_882
    assert float(model.optimizer.learning_rate) == 1.0
    assert hash_arrays(model.get_weights()).startswith("14d838f6f558ba7e")
