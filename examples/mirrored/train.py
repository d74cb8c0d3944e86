"""An ordinary script for several GPUs. It trains another model on four of them than on one."""

import keras
import numpy as np
import tensorflow as tf

x = np.random.randn(256, 8).astype("float32")
y = 3 * x[:, :1] + 1

strategy = tf.distribute.MirroredStrategy()
with strategy.scope():
    hidden = [keras.layers.Dense(16, activation="tanh"), keras.layers.BatchNormalization()]
    model = keras.Sequential([keras.Input((8,)), *hidden, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05, clipnorm=1.0), "mse")
model.fit(x, y, epochs=2)
