"""Measures step times and the estimate's costs, and prints each beside what the estimate says.

Each device takes the same rows whatever their number, so the efficiency is one device's step time
divided by that of all. `nox -s gpu_check` runs this.
"""

import argparse
import contextlib
import functools
import statistics
import time

import tensorflow as tf

from multi_gpu import to_multi_gpu
from multi_gpu.compat import graphs
from multi_gpu.devices import available_devices, is_simulated

from . import estimate, models, tracing
from .costs import measured_costs
from .tasks import tasks_of

# These models are small enough to be traced three times in a few minutes, and to fit in 16 GB.
SUBJECTS = {
    "resnet50": models.resnet50,
    "transformer": functools.partial(models.decoder, blocks=4, width=1024, tokens=512, rows=4),
    "mnist": models.mnist,
}
ROUNDS, STEPS = 5, 4


def timed_steps(make, way, devices):
    """A function that times a step, and for the wrapper, the tasks of the graph that it ran."""
    strategy = tf.distribute.MirroredStrategy(devices) if way == "mirrored" else None
    with strategy.scope() if strategy else contextlib.nullcontext():
        subject = tracing.compiled(make, "float32")
    model = to_multi_gpu(subject.model, len(devices)) if way == "wrapper" else subject.model
    with tf.device("CPU:0"):
        batch = tuple(tf.zeros(spec.shape, spec.dtype) for spec in subject.batch(len(devices)))
    data = tf.data.Dataset.from_tensors(batch).repeat()
    with graphs.executed_graphs() as executed:
        model.fit(data, steps_per_epoch=2, shuffle=False, verbose=0)
    batches = iter(strategy.experimental_distribute_dataset(data) if strategy else data)

    def seconds():
        began = time.perf_counter()
        for _ in range(STEPS):
            logs = model.train_function(batches)
        float(logs["loss"])  # Reading the loss waits for the GPUs to finish.
        return (time.perf_counter() - began) / STEPS

    if way != "wrapper":
        return seconds, None
    [step, *_] = model.train_function.steps.values()
    traced = step.function.get_concrete_function(batch).graph
    ran = max((each.post_optimization_graph for each in executed), key=lambda g: len(g.node))
    return seconds, tasks_of(ran, traced, devices)


def print_costs(costs, bytes_per_second):
    for name in ("launch", "unfused_op", "wait", "round_trip"):
        found, low, high = (1e6 * getattr(c, name) for c in (costs, estimate.LOW, estimate.HIGH))
        print(f"{name.replace('_', ' ')}: {found:.1f} µs, estimated {low:.0f} to {high:.0f} µs")
    print(f"exchange of batch statistics, which is two waits: {2e6 * costs.wait:.0f} µs")
    links = (f"{speed / 1e9:.0f} with {k}" for k, speed in estimate.LINK_BYTES_PER_SECOND.items())
    print(f"link: {bytes_per_second / 1e9:.0f} GB/s, estimated {' and '.join(links)}")


def print_times(name, devices, costs, bytes_per_second):
    alone, _ = timed_steps(SUBJECTS[name], "plain", devices[:1])
    wrapped, tasks = timed_steps(SUBJECTS[name], "wrapper", devices)
    mirrored, _ = timed_steps(tracing.synchronized(SUBJECTS[name]), "mirrored", devices)
    rounds = [(alone(), wrapped(), mirrored()) for _ in range(ROUNDS)]
    print(f"{name}:")
    for index, way in enumerate(("plain Keras on one", "wrapper", "MirroredStrategy")):
        seconds = statistics.median(times[index] for times in rounds)
        share = statistics.median(times[0] / times[index] for times in rounds)
        print(f"  {way}: {1e3 * seconds:.1f} ms, efficiency {share:.0%}")
    work = sum(estimate.seconds_of(task, estimate.LOW) for task in tasks) / len(devices)
    print(f"  estimated work of one device: {1e3 * work:.1f} ms")
    for link, speed in estimate.LINK_BYTES_PER_SECOND.items():
        low, high = (estimate.step_seconds(tasks, c, speed) for c in (estimate.LOW, estimate.HIGH))
        print(f"  wrapper, estimated with {link}: {1e3 * low:.1f} to {1e3 * high:.1f} ms")
    corrected = estimate.step_seconds(tasks, costs, bytes_per_second)
    print(f"  wrapper, estimated with the measured costs: {1e3 * corrected:.1f} ms", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS)[:2])
    names = parser.parse_args().models
    for gpu in tf.config.get_visible_devices("GPU"):
        tf.config.experimental.set_memory_growth(gpu, True)
    devices = available_devices()[:4]
    if len(devices) < 2:
        raise SystemExit(f"This needs at least 2 GPUs, and TensorFlow sees {len(devices)}.")
    label = "simulated devices, which share their cores" if is_simulated() else "GPUs"
    print(f"Measured on {len(devices)} {label}. The estimates are for A100s.")
    to_multi_gpu(models.dense().model, len(devices))  # This says so if NCCL does not work.
    measured = measured_costs(devices)
    print_costs(*measured)
    for name in names:
        print_times(name, devices, *measured)


if __name__ == "__main__":
    main()
