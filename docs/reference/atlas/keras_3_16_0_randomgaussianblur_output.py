"""Prints other values in two releases of Keras, on the TensorFlow backend."""

import keras
import numpy as np


def show(label, values):
    flat = np.ravel(np.asarray(values, "float64"))
    checksum = flat @ np.cos(np.arange(flat.size)) / flat.size**0.5
    print(f"{label}: mean {flat.mean():.6g}, deviation {flat.std():.6g}, checksum {checksum:.6g}")


print("Keras", getattr(keras, "__version__", 2))
keras.utils.set_random_seed(0)
random = np.random.RandomState(0)

x = random.uniform(0, 255, size=(4, 8, 8, 3)).astype("float32")
layer = keras.layers.RandomGaussianBlur(seed=1)


def forward(x, training):
    y = layer(x, training=training)
    return y


show("output", forward(x, training=True))
