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

x = random.normal(size=(4, 1)).astype("float32")
layer = keras.layers.Discretization(
    bin_boundaries=np.linspace(0.1, 0.9, 2).reshape((2,)).tolist(),
)
x_in = keras.Input(batch_shape=(4, 1), dtype="float32")
from_x = x_in
y = layer(from_x)
model = keras.Model([x_in], keras.layers.Identity()(y))
for weight in model.trainable_weights:
    shape = tuple(weight.shape)
    values = np.random.RandomState(1).normal(size=shape) / np.prod(shape[:-1]) ** 0.5
    weight.assign(values.astype("float32"))

show("prediction", model.predict_on_batch([x]))
