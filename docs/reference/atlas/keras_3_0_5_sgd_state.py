"""Prints other values in two releases of Keras, on the TensorFlow backend."""

import numpy as np
from tensorflow import keras  # TF_USE_LEGACY_KERAS picks one

print("Keras", getattr(keras, "__version__", 2))
keras.utils.set_random_seed(0)
random = np.random.RandomState(0)

x = random.normal(size=(32, 3)).astype("float32")
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), keras.layers.Dense(2)])
y = random.normal(size=(32, 2)).astype("float32")
y[0] = np.inf  # so that the first step is skipped
optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(learning_rate=0.05))
model.compile(optimizer, "mse")
model.fit(x, y, batch_size=16, shuffle=False, verbose=0)
print("steps that are counted:", optimizer.inner_optimizer.iterations.numpy())
