"""Prints other values in two releases of Keras, on the TensorFlow backend."""

import numpy as np
from tensorflow import keras  # TF_USE_LEGACY_KERAS picks one

print("Keras", getattr(keras, "__version__", 2))
keras.utils.set_random_seed(0)
random = np.random.RandomState(0)

x = random.normal(size=(4, 4)).astype("float32")
layer = keras.layers.Dense(
    units=4,
    kernel_regularizer=keras.regularizers.L1L2(l1=0.01),
    activity_regularizer=keras.regularizers.L2(),
)


def forward(x, training):
    y = layer(x, training=training)
    return y


forward(x, training=False)
for weight in layer.trainable_weights:
    shape = tuple(weight.shape)
    values = np.random.RandomState(1).normal(size=shape) / np.prod(shape[:-1]) ** 0.5
    weight.assign(values.astype("float32"))
forward(x, training=True)
print(f"penalty: {float(sum(layer.losses)):.6g}")
