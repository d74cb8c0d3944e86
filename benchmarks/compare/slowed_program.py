"""A program whose step the variable FAULT makes about a quarter slower, with the same results."""

import os
import sys
import time

import keras
import numpy as np
import tensorflow as tf

FAULT, BOUND_BY = os.environ["FAULT"], sys.argv[1]  # Each may be "work" or "pipeline".


class Ballast(keras.layers.Layer):
    """Most of a step's work. It adds exactly zero, which TensorFlow cannot know beforehand."""

    def call(self, x):
        matrix = np.random.RandomState(0).normal(0, 1 / 16, (256, 256)).astype("float32")
        y = tf.stop_gradient(x)
        for _ in range(31 if FAULT == "work" else 24):
            y = tf.tanh(y @ matrix)
        return x + tf.stop_gradient(tf.nn.relu(y - 2))


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        if BOUND_BY == "pipeline":
            end = time.thread_time() + (0.05 if FAULT == "pipeline" else 0.04)
            while time.thread_time() < end:
                np.sort(np.arange(10_000) % 97)
        x = np.random.RandomState(index).normal(size=(512, 16)).astype("float32")
        return x, x[:, :1]


middle = [] if BOUND_BY == "pipeline" else [Ballast()]
model = keras.Sequential(
    [keras.Input((16,)), keras.layers.Dense(256), *middle, keras.layers.Dense(1)]
)
model.compile("sgd", "mse")
model.fit(Batches(), shuffle=False, verbose=0)
