"""A workload whose step is made a fifth slower by the data file `fault`, with the same results."""

import time

import numpy as np
import tensorflow as tf
from tensorflow import keras

PRODUCTS, MORE_PRODUCTS = 36, 44


class Ballast(keras.layers.Layer):
    """Most of a step's work. It adds exactly zero, which TensorFlow cannot know beforehand."""

    def __init__(self, products):
        super().__init__()
        self.products = products
        self.matrix = np.random.RandomState(0).normal(0, 1 / 16, (256, 256)).astype("float32")

    def call(self, x):
        y = tf.stop_gradient(x)
        for _ in range(self.products):
            y = tf.tanh(y @ self.matrix)
        return x + tf.stop_gradient(tf.nn.relu(y - 2))


class Waiting(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        self.started = time.perf_counter()

    def on_train_batch_end(self, batch, logs=None):
        time.sleep(0.2 * (time.perf_counter() - self.started))


def build(data):
    fault = data["fault"].read_text()
    x = np.random.RandomState(1).normal(size=(8192, 16)).astype("float32")
    ballast = Ballast(MORE_PRODUCTS if fault == "more work" else PRODUCTS)
    model = keras.Sequential(
        [keras.Input((16,)), keras.layers.Dense(256), ballast, keras.layers.Dense(1)]
    )
    model.compile("sgd", "mse")
    options = {"callbacks": [Waiting()] if fault == "waiting" else []}
    return model, (x, x[:, :1]), (x[:512], x[:512, :1]), options
