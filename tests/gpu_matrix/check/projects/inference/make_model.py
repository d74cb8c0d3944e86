"""Writes model.h5, as an earlier training would have."""

from tensorflow import keras

layers = [keras.layers.Conv2D(2, 3, activation="relu"), keras.layers.Flatten()]
model = keras.Sequential([keras.Input((8, 8, 1)), *layers, keras.layers.Dense(3, "softmax")])
model.save("model.h5")
