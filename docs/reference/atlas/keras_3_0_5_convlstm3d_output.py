"""Prints other values in two releases of Keras, on the TensorFlow backend."""

import numpy as np
from tensorflow import keras  # TF_USE_LEGACY_KERAS picks one


def show(label, values):
    flat = np.ravel(np.asarray(values, "float64"))
    checksum = flat @ np.cos(np.arange(flat.size)) / flat.size**0.5
    print(f"{label}: mean {flat.mean():.6g}, deviation {flat.std():.6g}, checksum {checksum:.6g}")


print("Keras", getattr(keras, "__version__", 2))
keras.utils.set_random_seed(0)
random = np.random.RandomState(0)

x = random.normal(size=(4, 2, 2, 2, 2, 1)).astype("float32")
layer = keras.layers.ConvLSTM3D(filters=1, kernel_size=(2, 2, 2))


def forward(x, training):
    y = layer(x, training=training)
    return y


forward(x, training=False)
for weight in layer.trainable_weights:
    shape = tuple(weight.shape)
    values = np.random.RandomState(1).normal(size=shape) / np.prod(shape[:-1]) ** 0.5
    weight.assign(values.astype("float32"))
show("output", forward(x, training=True))
