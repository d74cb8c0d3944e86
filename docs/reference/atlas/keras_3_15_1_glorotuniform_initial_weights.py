"""Prints other values in two releases of Keras, on the TensorFlow backend."""

import keras
import numpy as np

print("Keras", getattr(keras, "__version__", 2))
keras.utils.set_random_seed(0)
random = np.random.RandomState(0)

x = random.normal(size=(4, 5, 4)).astype("float32")
sizes = {}
for _ in range(50):
    layer = keras.layers.MultiHeadAttention(
        num_heads=2,
        key_dim=2,
        dropout=0.25,
        attention_axes=(1,),
    )
    x = layer(x, x, training=True)
    for weight in layer.weights:
        sizes.setdefault(tuple(weight.shape), []).append(np.abs(weight.numpy()).mean())
for shape in sorted(sizes):
    print(f"mean size of the initial weights of shape {shape}: {np.mean(sizes[shape]):.4g}")
