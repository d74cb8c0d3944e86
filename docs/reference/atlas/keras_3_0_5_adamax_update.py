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

x = random.randint(5, size=32)  # an embedding's gradient is sparse, and rows repeat
model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(6, 2)])
y = random.normal(size=(32, 2)).astype("float32")
model.set_weights([random.normal(size=each.shape) for each in model.get_weights()])
optimizer = keras.optimizers.Adamax(learning_rate=0.01)
model.compile(optimizer, "mse")
before = model.get_weights()
model.fit(x, y, batch_size=16, epochs=1, shuffle=False, verbose=0)
changes = [np.ravel(new - old) for old, new in zip(before, model.get_weights())]
show("change of the weights in 2 steps", np.concatenate(changes))
