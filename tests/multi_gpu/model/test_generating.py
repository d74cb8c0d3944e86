"""`generate` on a model that is set up as keras-hub's are, so that the test needs no keras-hub."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from multi_gpu import UnsplitWarning, to_multi_gpu
from multi_gpu.compat import keras
from multi_gpu.model.tracing import Tracer

from ..conformance.harness import must_split

X = np.arange(8, dtype="float32").reshape(4, 2)


class Generator(keras.Model):
    def __init__(self, in_graph=True):
        super().__init__()
        self.dense = keras.layers.Dense(2)
        self.dense(X)
        self.in_graph, self.generate_function, self.gain = in_graph, None, 1.0

    def generate_step(self, x, shift):
        return self.dense(x) * self.gain + shift

    def make_generate_function(self):
        if self.generate_function is None:
            step = self.generate_step
            self.generate_function = tf.function(step) if self.in_graph else step
        return self.generate_function

    def generate(self, x):
        return self.make_generate_function()(x, shift=3.0)


def test_generate_is_divided_once_for_each_function_of_the_plain_model():
    parallel = to_multi_gpu(model := Generator(), 1, shards=2)
    counted = mock.patch.object(Tracer, "plan", autospec=True, side_effect=Tracer.plan)
    with must_split(), counted as planned:
        for model.gain in (1.0, 2.0):
            model.generate_function = None  # keras-hub does this in `compile`.
            for _ in range(2):
                np.testing.assert_allclose(parallel.generate(X), model.generate(X), atol=1e-5)
    assert planned.call_count == 2


def test_an_eager_generate_is_right_and_is_named():
    model = Generator(in_graph=False)
    with pytest.warns(UnsplitWarning, match="generate is not divided"):
        found = to_multi_gpu(model, 1, shards=2).generate(X)
    np.testing.assert_array_equal(found, model.generate(X))
