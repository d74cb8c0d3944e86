"""What new shapes and the first step cost on four devices, against plain Keras.

    python -m benchmarks.shapes [--rounds 3] [MODEL ...]

Each run has a process of its own, the two take turns, and a ratio is the median over the rounds.
"""

import argparse
import functools
import multiprocessing
import resource
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

SHAPES = range(5, 45)
VARYING = ("transformer", "convolutions", "recurrent", "graph_network", "top_k_experts")
OF_ONE_SHAPE = ("mnist_cnn", "resnet56", "gru", "rand_augment")


def subject(name):
    """A compiled model and its batches."""
    import tensorflow as tf

    from benchmarks.speed import contestants
    from multi_gpu.compat import keras
    from tests.multi_gpu.conformance import varying

    if name in VARYING:
        build = varying.VARYING[name]
        model, batch = build(blocks=2) if name == "transformer" else build()
        model.compile("adam", model.loss)
        batches = [tf.nest.map_structure(tf.constant, batch(size)) for size in SHAPES]
        return model, varying.dataset_of(batches)
    model, optimizer, (x, y) = contestants.build(
        name.replace("rand_augment", "mnist_cnn"), 16, False
    )
    if name == "rand_augment":
        x, colour = tf.tile(x, [1, 1, 1, 3]), keras.Input((*x.shape[1:-1], 3))
        augmented = keras.layers.RandAugment(value_range=(0, 1))(colour)
        model = keras.Model(colour, model(augmented[..., :1]))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model, tf.data.Dataset.from_tensors((x, y))


def measure(name, wraps):
    """CPU seconds of the first step and of all, and the MB that the last 30 shapes add."""
    import multi_gpu
    from benchmarks.speed import contestants
    from multi_gpu.compat import keras

    warnings.simplefilter("ignore")
    is_simulated = contestants.set_up(devices=4, threads=2)
    model, batches = subject(name)
    marks = []

    def mark(*_, **__):
        marks.append((time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))

    mark()
    handle = multi_gpu.to_multi_gpu(model, 4) if wraps else model
    marker = keras.callbacks.LambdaCallback(on_train_batch_end=mark)
    handle.fit(batches, shuffle=False, verbose=0, callbacks=[marker])
    (start, _), (first, _), (end, peak) = marks[0], marks[1], marks[-1]
    return first - start, end - start, (peak - marks[:11][-1][1]) / 1024, is_simulated


def in_a_new_process(name, wraps):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, name, wraps).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=[*VARYING, *OF_ONE_SHAPE])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.models:
        run = functools.partial(in_a_new_process, name)
        rounds = [(run(False), run(True)) for _ in range(options.rounds)]

        def median(figure, rounds=rounds):
            return statistics.median(figure(*pair) for pair in rounds)

        line = f"{name}{' (simulated)' * rounds[0][0][3]}:"
        for at, label in enumerate(("first step", "40 shapes")[: 1 + (name in VARYING)]):
            seconds = median(lambda plain, _, at=at: plain[at])
            ratio = median(lambda plain, ours, at=at: ours[at] / plain[at])
            line += f" {label} {ratio:.2f}× of {seconds:.1f} s;"
        if name in VARYING:
            added = [median(lambda *pair, at=at: pair[at][2]) for at in (1, 0)]
            line += " the last 30 add {:.0f} MB, against {:.0f} MB".format(*added)
        print(line, flush=True)


if __name__ == "__main__":
    main()
