"""One worker of compare.py. For each line of input it runs a round and prints seconds a step."""

import json
import os
import sys
import time

CONTENDER, MODEL = sys.argv[1:3]
BATCH, STEPS, ROUNDS = map(int, sys.argv[3:])
# Hidden while multi_gpu is imported, which would otherwise claim the collectives first.
TF_CONFIG = os.environ.pop("TF_CONFIG") if CONTENDER == "strategy" else None

import tensorflow as tf  # noqa: E402

from multi_gpu import to_multi_gpu  # noqa: E402
from multi_gpu.compat import keras  # noqa: E402
from multi_gpu_bench.datasets import mnist  # noqa: E402
from multi_gpu_bench.models import mnist_cnn  # noqa: E402
from multi_gpu_bench.models.resnet56 import build_resnet56  # noqa: E402


def build() -> keras.Model:
    keras.utils.set_random_seed(1)
    if MODEL == "mnist_cnn":
        return mnist_cnn.build()
    model = build_resnet56(synchronized=CONTENDER == "strategy")
    optimizer = keras.optimizers.SGD(0.01, momentum=0.9)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def batches(size: int, workers: int = 1, index: int = 0) -> tf.data.Dataset:
    digits = mnist.load_subset()
    images, labels = mnist.scale(digits.x_train[:2048]), digits.y_train[:2048].astype("int32")
    if MODEL == "resnet56":
        images = tf.image.resize(images.repeat(3, axis=-1), (32, 32))
    rows = tf.data.Dataset.from_tensor_slices((images, labels)).shard(workers, index)
    return rows.repeat().batch(size, drop_remainder=True).prefetch(2)


class Turns(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        input()
        self._started = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        print((time.perf_counter() - self._started) / STEPS, flush=True)


def run_wrapper() -> None:
    parallel = to_multi_gpu(build(), 1, shards=2 if CONTENDER == "shards" else None)
    parallel.fit(
        batches(BATCH),
        epochs=ROUNDS,
        steps_per_epoch=STEPS,
        callbacks=[Turns()],
        shuffle=False,
        verbose=0,
    )


def run_strategy() -> None:
    os.environ["TF_CONFIG"] = TF_CONFIG
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model = build()
        model.optimizer.build(model.trainable_weights)

    def replica_step(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            predicted = model(images, training=True)
            losses = keras.losses.sparse_categorical_crossentropy(labels, predicted)
            loss = tf.reduce_sum(losses) / BATCH + sum(model.losses) / 2
        weights = model.trainable_weights
        model.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        hits = keras.metrics.sparse_categorical_accuracy(labels, predicted)
        return tf.stack([loss, tf.reduce_sum(hits) / BATCH])

    @tf.function
    def step(iterator: tf.distribute.DistributedIterator) -> tf.Tensor:
        return strategy.reduce("SUM", strategy.run(replica_step, next(iterator)), axis=None)

    index = json.loads(TF_CONFIG)["task"]["index"]
    data = strategy.distribute_datasets_from_function(lambda _: batches(BATCH // 2, 2, index))
    iterator, turns = iter(data), Turns()
    for epoch in range(ROUNDS):
        turns.on_epoch_begin(epoch)
        for _ in range(STEPS):
            step(iterator).numpy()
        turns.on_epoch_end(epoch)


if __name__ == "__main__":
    run_strategy() if CONTENDER == "strategy" else run_wrapper()
    sys.stdin.read()  # exiting now would take time from the pair whose turn it is
