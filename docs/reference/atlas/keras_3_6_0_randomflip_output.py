"""Prints other values in two releases of Keras, on the TensorFlow backend."""

import keras
import numpy as np

print("Keras", getattr(keras, "__version__", 2))
keras.utils.set_random_seed(0)
random = np.random.RandomState(0)

x = random.uniform(0, 255, size=(4, 8, 8, 3)).astype("float32")
layer = keras.layers.RandomFlip()


def forward(x, training):
    y = layer(x, training=training)
    return y


draws = np.array([forward(x, training=True) for _ in range(100)], "float64")
unchanged = np.isclose(draws, forward(x, training=False))
print(f"over 100 calls: mean {draws.mean():.4g}, deviation {draws.std(axis=0).mean():.4g}")
print(f"share of values that training leaves as they are: {unchanged.mean():.4g}")
rows = unchanged.reshape(100, 4, -1).all(axis=2)
print(f"share of such rows: {rows.mean():.4g}")
apart = np.abs(np.diff(draws - draws.mean(axis=0), axis=1)).mean()
print(f"difference between the noise of two rows: {apart:.4g}")
