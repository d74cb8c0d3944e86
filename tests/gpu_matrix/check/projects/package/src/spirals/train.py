import argparse

import keras
import numpy as np
import tensorflow as tf

from .model import Classifier


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=4)
    x = np.random.randn(256, 2).astype("float32")
    rows = tf.data.Dataset.from_tensor_slices((x, (x.prod(axis=1) > 0).astype("int32")))
    model, optimizer = Classifier(), keras.optimizers.Adam(0.01)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            value = loss(y, model(x, training=True))
        optimizer.apply(tape.gradient(value, model.trainable_weights), model.trainable_weights)
        return value

    for epoch in range(parser.parse_args().epochs):
        print(epoch, np.mean([step(*batch) for batch in rows.shuffle(256).batch(32)]))


if __name__ == "__main__":
    main()
