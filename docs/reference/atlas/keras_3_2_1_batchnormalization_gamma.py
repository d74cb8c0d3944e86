"""Prints other values in two releases of Keras, on the TensorFlow backend."""

import keras
import numpy as np


def show(label, values):
    flat = np.ravel(np.asarray(values, "float64"))
    checksum = flat @ np.cos(np.arange(flat.size)) / flat.size**0.5
    print(f"{label}: mean {flat.mean():.6g}, deviation {flat.std():.6g}, checksum {checksum:.6g}")


print("Keras", getattr(keras, "__version__", 2))
keras.utils.set_random_seed(0)
random = np.random.RandomState(0)

x = random.normal(size=(4, 3, 2, 4)).astype("float32")
layer = keras.layers.BatchNormalization(trainable=False)
x_in = keras.Input(batch_shape=(4, 3, 2, 4), dtype="float32")
from_x = keras.layers.Dense(4, use_bias=False)(x_in)
y = layer(from_x)
model = keras.Model([x_in], keras.layers.Identity()(y))
for weight in [weight for each in model.layers[:-2] for weight in each.trainable_weights]:
    shape = tuple(weight.shape)
    values = np.random.RandomState(1).normal(size=shape) / np.prod(shape[:-1]) ** 0.5
    weight.assign(values.astype("float32"))

model.compile(keras.optimizers.SGD(0.1), "mse")
predicted = model.predict_on_batch([x])
show("unchanged prediction", predicted)
before = [weight.numpy() for weight in model.layers[-2].weights]
loss = model.train_on_batch([x], random.normal(size=predicted.shape))
changes = [np.ravel(new.numpy() - old) for old, new in zip(before, model.layers[-2].weights)]
show("change of the weights", np.sort(np.concatenate([[0], *changes])))
