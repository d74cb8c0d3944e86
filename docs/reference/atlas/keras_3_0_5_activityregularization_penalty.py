"""Prints other values in two releases of Keras, on the TensorFlow backend."""

import numpy as np
from tensorflow import keras  # TF_USE_LEGACY_KERAS picks one

print("Keras", getattr(keras, "__version__", 2))
keras.utils.set_random_seed(0)
random = np.random.RandomState(0)

x = random.normal(size=(4, 3, 4)).astype("float32")
layer = keras.layers.ActivityRegularization(l1=0.01, l2=0.01)


def forward(x, training):
    y = layer(x, training=training)
    return y


forward(x, training=True)
print(f"penalty: {float(sum(layer.losses)):.6g}")
