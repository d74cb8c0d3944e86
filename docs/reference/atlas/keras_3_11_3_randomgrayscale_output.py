"""Prints other values in two releases of Keras, on the TensorFlow backend."""

import keras
import numpy as np

print("Keras", getattr(keras, "__version__", 2))
keras.utils.set_random_seed(0)
random = np.random.RandomState(0)

x = random.uniform(0, 255, size=(4, 8, 8, 3)).astype("float32")
layer = keras.layers.RandomGrayscale()
x_in = keras.Input(batch_shape=(4, 8, 8, 3), dtype="float32")
from_x = x_in
y = layer(from_x)
model = keras.Model([x_in], keras.layers.Identity()(y))
for weight in model.trainable_weights:
    shape = tuple(weight.shape)
    values = np.random.RandomState(1).normal(size=shape) / np.prod(shape[:-1]) ** 0.5
    weight.assign(values.astype("float32"))


def forward(x, training):
    return model([x], training=training)


draws = np.array([forward(x, training=True) for _ in range(100)], "float64")
unchanged = np.isclose(draws, forward(x, training=False))
print(f"over 100 calls: mean {draws.mean():.4g}, deviation {draws.std(axis=0).mean():.4g}")
print(f"share of values that training leaves as they are: {unchanged.mean():.4g}")
rows = unchanged.reshape(100, 4, -1).all(axis=2)
print(f"share of such rows: {rows.mean():.4g}")
apart = np.abs(np.diff(draws - draws.mean(axis=0), axis=1)).mean()
print(f"difference between the noise of two rows: {apart:.4g}")
