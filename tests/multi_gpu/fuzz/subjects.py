"""The model that runs a program, and its data."""

import numpy as np
import tensorflow as tf

from multi_gpu.compat import KERAS_3, keras


class Subject(keras.Model):
    def __init__(self, build=lambda model: None, program=None):
        super().__init__()
        self.program = program
        if not KERAS_3:
            self.built = True  # Keras 2 refuses to list the weights of an unbuilt model
        build(self)

    def build(self, input_shape):
        self.built = True

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs, training=None):
        return self.program(self, *inputs)


def randomize(model, seed):
    random = np.random.default_rng(seed)
    for variable in model.trainable_weights:
        variable.assign(random.uniform(-1, 1, variable.shape))


def batch(shape, seed):
    """`x`, and `ids`: as many integers for each row as there are rows, each below that number."""
    random, rows = np.random.default_rng(seed), shape[0]
    return random.uniform(-1, 1, shape), random.integers(rows, size=(rows, rows), dtype="int32")
