"""An ordinary training script. Keras 3.14 changed the penalty of its first layer."""

import argparse

import keras
import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()

x = np.random.randn(512, 8).astype("float32")
y = (x[:, 0] + x[:, 1] > 0).astype("int64")

penalty = keras.regularizers.L2(1e-4)
model = keras.Sequential(
    [
        keras.Input((8,)),
        keras.layers.Dense(16, activation="tanh", activity_regularizer=penalty),
        keras.layers.Dense(2, activation="softmax"),
    ]
)
model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x, y, epochs=args.epochs, validation_split=0.25)
model.save("model.keras")
