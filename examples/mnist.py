"""Train a convolutional network on MNIST on two devices, after checking it against one.

With two GPUs:  python examples/mnist.py
Without:        MULTI_GPU_SIMULATE=2 python examples/mnist.py
"""

from tensorflow import keras

from multi_gpu import to_multi_gpu, verify
from multi_gpu_bench.datasets import mnist

digits = mnist.load_subset()  # Ships with the package, so there is nothing to download.
x_train, x_test = mnist.scale(digits.x_train), mnist.scale(digits.x_test)

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((28, 28, 1)),
        keras.layers.Conv2D(16, 3, activation="relu"),
        keras.layers.MaxPooling2D(2),
        keras.layers.Dropout(0.25),
        keras.layers.Flatten(),
        keras.layers.Dense(10, activation="softmax"),
    ],
    name="digits",
)
model.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy", metrics=["accuracy"])

print(verify(model, x_train, digits.y_train, n_gpus=(1, 2)))

parallel = to_multi_gpu(model, n_gpus=2)
parallel.fit(x_train, digits.y_train, batch_size=100, epochs=2, verbose=2)

# The two share their weights, so the plain model is trained too.
_, accuracy = model.evaluate(x_test, digits.y_test, verbose=0)
print(f"test accuracy: {accuracy:.3f}")
