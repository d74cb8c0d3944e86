"""`verify` and `placement` take the data that `fit` takes."""

import numpy as np
import pytest
import tensorflow as tf

from multi_gpu import placement, to_multi_gpu, verify
from multi_gpu.compat import keras
from multi_gpu.diagnostics.batches import Batch, first_batch

X = np.arange(12.0).reshape(6, 2)


class Pairs(keras.utils.Sequence):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return X, np.ones(6)


@pytest.mark.parametrize("data", [Pairs, lambda: iter([(X, np.ones(6))])])
def test_a_python_source_gives_its_first_batch_in_the_models_float_type(data):
    x, y, weights = first_batch(None, Batch(data(), None, None), None)
    assert (x.dtype, x.shape, y.shape, weights) == (tf.float32, (6, 2), (6,), None)


class Lengths(keras.Model):
    """Its loops preprocess raw texts, as those of a keras-hub task do."""

    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1)
        self(tf.ones((1, 1)))

    def call(self, x):
        return self.dense(x)

    def preprocess_samples(self, x, y=None, sample_weight=None):
        lengths = tf.cast(tf.strings.length(x), tf.float32)[:, None]
        return lengths, 2 * lengths

    def fit(self, x, **options):
        return super().fit(x.map(self.preprocess_samples), **options)

    def predict(self, x, **options):
        return super().predict(x.map(self.preprocess_samples), **options)


def test_raw_texts_are_preprocessed_as_fit_would(all_devices):
    model, texts = Lengths(), ["a", "bb", "ccc", "dddd"]
    model.compile("sgd", "mse")
    report = verify(model, texts, n_gpus=all_devices)
    assert (report.ok, report.rows, report.notes) == (True, 4, ())
    work = placement(to_multi_gpu(model, all_devices), texts).devices.values()
    assert sum(each.rows for each in work) == 4
