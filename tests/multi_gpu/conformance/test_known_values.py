"""Models so small that the right result can be worked out by hand."""

import numpy as np
import pytest

from multi_gpu import to_multi_gpu, unwrap
from multi_gpu.compat import keras

from .models.parts import compiled, contrastive_loss, layers

pytestmark = pytest.mark.filterwarnings("error::multi_gpu.UnsplitWarning")

ONE_TO_EIGHT = np.arange(1, 9)


def column(values):
    return np.array(values, "float32").reshape(-1, 1)


def line(n_gpus, *, start=0.0, penalty=None, optimizer=None, **options):
    """y = w x, with mean squared error and SGD at 0.1."""
    dense = layers.Dense(1, use_bias=False, kernel_regularizer=penalty)
    model = keras.Sequential([keras.Input((1,)), dense])
    model.set_weights([column([start])])
    return compiled(to_multi_gpu(model, n_gpus), optimizer or keras.optimizers.SGD(0.1), **options)


def fit_ones(model, y, batch_size=8, **options):
    """One epoch with every x at 1. Returns the logs and w."""
    x = column([1] * len(y))
    history = model.fit(x, column(y), batch_size=batch_size, shuffle=False, verbose=0, **options)
    logs = {name: values[0] for name, values in history.history.items()}
    return logs | {"w": model.get_weights()[0].item()}


def close_to(expected):
    return pytest.approx(expected, rel=1e-6)


@pytest.mark.fast
def test_one_step(n_gpus):
    assert fit_ones(line(n_gpus), ONE_TO_EIGHT) == close_to({"loss": 25.5, "w": 0.9})


def test_a_weight_penalty_counts_once(n_gpus):
    model = line(n_gpus, start=1.0, penalty=keras.regularizers.L2(0.5))
    assert fit_ones(model, ONE_TO_EIGHT) == close_to({"loss": 18.0, "w": 1.6})


def test_five_rows(n_gpus):
    assert fit_ones(line(n_gpus), [1, 2, 3, 4, 5], 5) == close_to({"loss": 11.0, "w": 0.6})


@pytest.mark.fast
def test_a_last_batch_of_one_row(n_gpus):
    logs = fit_ones(line(n_gpus), [2] * 9)
    # The two batches lose 4 and 2.56. Early Keras 3 logs their mean without weighing by rows.
    plain = fit_ones(compiled(unwrap(line(1)), keras.optimizers.SGD(0.1)), [2] * 9)
    assert plain["loss"] in (close_to(3.84), close_to(3.28))
    assert logs == close_to({"loss": plain["loss"], "w": 0.72})


def test_sample_weights_that_silence_whole_shards(n_gpus):
    model = line(n_gpus, weighted_metrics=[keras.metrics.MeanSquaredError(name="error")])
    logs = fit_ones(model, ONE_TO_EIGHT, sample_weight=np.repeat([0.0, 1.0], 4))
    assert logs == close_to({"loss": 21.75, "error": 43.5, "w": 0.65})


def test_gradients_are_clipped_after_they_are_summed(n_gpus):
    model = line(n_gpus, optimizer=keras.optimizers.SGD(0.1, global_clipnorm=4))
    assert fit_ones(model, [-4] * 4 + [10] * 4)["w"] == close_to(0.4)


def test_a_loss_sees_every_row_of_the_batch(n_gpus):
    model = line(n_gpus, loss=contrastive_loss)
    loss = model.evaluate(column([1] * 8), column(ONE_TO_EIGHT), batch_size=8, verbose=0)
    assert loss == close_to(np.log(8))


def test_moving_statistics_are_those_of_whole_batches(n_gpus):
    norm = layers.BatchNormalization(momentum=0.9)
    model = compiled(to_multi_gpu(keras.Sequential([keras.Input((1,)), norm]), n_gpus))
    x = column(range(1, 10))
    model.fit(x, x, batch_size=8, shuffle=False, verbose=0)
    statistics = [norm.moving_mean.numpy().item(), norm.moving_variance.numpy().item()]
    assert statistics == close_to([1.305, 1.2825])


def test_each_row_keeps_its_recurrent_state_until_it_is_reset(n_gpus):
    ones = {"kernel_initializer": "ones", "recurrent_initializer": "ones"}
    adder = layers.SimpleRNN(1, activation=None, use_bias=False, stateful=True, **ones)
    model = to_multi_gpu(keras.Sequential([keras.Input((1, 1), batch_size=4), adder]), n_gpus)

    def predict():
        x = column([1, 2, 3, 4])[..., None]
        return model.predict(x, batch_size=4, verbose=0).ravel().tolist()

    assert predict() == [1, 2, 3, 4]
    assert predict() == [2, 4, 6, 8]
    model.reset_states()
    assert predict() == [1, 2, 3, 4]
