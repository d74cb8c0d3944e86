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

x = random.normal(size=(4, 5, 3)).astype("float32")
x[::2, 3:] = 0  # padding
before_1 = keras.layers.LSTM(return_sequences=True, units=2)
layer = keras.layers.LSTM(units=2)


def forward(x, training):
    y = before_1(keras.layers.Masking()(x), training=training)
    y = layer(y, training=training)
    return y


forward(x, training=False)
for weight in before_1.trainable_weights + layer.trainable_weights:
    shape = tuple(weight.shape)
    values = np.random.RandomState(1).normal(size=shape) / np.prod(shape[:-1]) ** 0.5
    weight.assign(values.astype("float32"))
show("output", forward(x, training=True))
