"""The models and the ways of training them. Runs in a child process, which imports TensorFlow."""

import contextlib
import gc
import resource
import time

import numpy as np
import tensorflow as tf

import multi_gpu
from multi_gpu.compat import keras
from multi_gpu.devices import available_devices, is_simulated
from multi_gpu_bench.datasets.steady_input import without_autotuning
from multi_gpu_bench.models import mnist_cnn
from multi_gpu_bench.models.gru import build_gru
from multi_gpu_bench.models.resnet56 import build_resnet56

FIXED_SHARDS = 4
TOKENS, VOCABULARY, WIDTH = 64, 1000, 128

_running = {}


def build_transformer():
    layers = keras.layers
    tokens = keras.Input((TOKENS,), dtype="int32")
    x = layers.Embedding(VOCABULARY, WIDTH)(tokens)
    for _ in range(2):
        attended = layers.MultiHeadAttention(4, WIDTH // 4, dropout=0.1)(x, x, use_causal_mask=True)
        x = layers.LayerNormalization()(x + attended)
        widened = layers.Dense(4 * WIDTH, activation="relu")(x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(layers.Dense(WIDTH)(widened)))
    return keras.Model(tokens, layers.Dense(VOCABULARY, activation="softmax")(x))


def build(name, rows, mirrored):
    """An uncompiled model, its optimizer, and a batch of noise, which takes as long as data."""
    random = np.random.default_rng(0)
    if name == "transformer":
        text = random.integers(VOCABULARY, size=(2, rows, TOKENS), dtype="int32")
        return build_transformer(), keras.optimizers.Adam(), tuple(text)
    model, optimizer = {
        "mnist_cnn": lambda: (mnist_cnn.build(), keras.optimizers.Adadelta(1.0)),
        "resnet56": lambda: (
            build_resnet56(synchronized=mirrored),
            keras.optimizers.SGD(0.01, 0.9),
        ),
        "gru": lambda: (build_gru(rows), keras.optimizers.Adam()),
    }[name]()
    images = random.random((rows, *model.input_shape[1:]), dtype="float32")
    return model, optimizer, (images, random.integers(10, size=rows, dtype="int32"))


def set_up(devices, threads):
    """Use GPUs if there are enough, and say whether the devices are simulated."""
    if len(tf.config.list_physical_devices("GPU")) < devices:
        multi_gpu.simulate_devices(devices)
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    # Keras imports much on its first fit, which would count against whoever goes first.
    warm_up = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    warm_up.compile("sgd", "mse")
    warm_up.fit(np.zeros((2, 1)), np.zeros((2, 1)), verbose=0)
    return is_simulated()


def start(way, name, rows, devices, shards=FIXED_SHARDS):
    """Build a contestant and take its first step. Returns the seconds that this took."""
    gc.collect()  # or a full collection falls on whoever happens to cross its threshold
    began = time.perf_counter()
    strategy = None
    if way == "mirrored":
        strategy = tf.distribute.MirroredStrategy(available_devices()[:devices])
    with strategy.scope() if strategy else contextlib.nullcontext():
        model, optimizer, batch = build(name, rows, mirrored=bool(strategy))
        if way in ("wrapper", "fixed"):
            model = multi_gpu.to_multi_gpu(model, devices, shards if way == "fixed" else None)
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    data = without_autotuning(tf.data.Dataset.from_tensors(batch).repeat())
    model.fit(data, steps_per_epoch=1, shuffle=False, verbose=0)
    seconds = time.perf_counter() - began
    _running[way] = (
        model,
        iter(strategy.experimental_distribute_dataset(data) if strategy else data),
    )
    return seconds


def step_seconds(way, steps):
    model, batches = _running[way]
    began = time.perf_counter()
    for _ in range(steps):
        logs = model.train_function(batches)
    float(logs["loss"])  # a GPU may still be at work
    return (time.perf_counter() - began) / steps


def peak_bytes():
    """Peak memory so far: of the fullest GPU, or of the process if devices are simulated."""
    if is_simulated():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return max(tf.config.experimental.get_memory_info(gpu)["peak"] for gpu in available_devices())


def scaling(name, rows, devices, shards):
    """The busiest device's work as a multiple of 1/N, and its traffic against a ring's."""
    model, optimizer, batch = build(name, rows, mirrored=False)
    parallel = multi_gpu.to_multi_gpu(model, devices, shards)
    parallel.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    report = multi_gpu.placement(parallel, *batch)
    return (
        report.busiest_work_share * devices,
        report.busiest_traffic_bytes / report.ring_traffic_bytes,
    )
