"""Measures what a launch, an unfused op, a wait and a round trip cost on these devices."""

import statistics
import time

import tensorflow as tf

from multi_gpu.partition.emit.all_reduce import all_reduce
from multi_gpu.partition.emit.exchange import barrier

from .estimate import HIGH

LINKS_IN_A_CHAIN, ROUNDS = 50, 9
LARGE_BYTES = 2**26


def median_seconds(run):
    run()
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def on_each(devices, function, tensors):
    results = []
    for device, tensor in zip(devices, tensors, strict=True):
        with tf.device(device):
            results.append(function(tensor))
    return results


def seconds_of_one(link, devices, numbers=64, links=LINKS_IN_A_CHAIN):
    """What `link` adds to a chain. It takes a tensor on each device, and gives one on each."""
    variables = on_each(devices, tf.Variable, [tf.zeros(numbers)] * len(devices))

    def chain_seconds(length):
        @tf.function(autograph=False)
        def chain():
            tensors = on_each(devices, tf.identity, variables)
            for _ in range(length):
                tensors = link(on_each(devices, barrier, tensors))
            return tensors[0][0]

        return median_seconds(lambda: chain().numpy())

    return max(chain_seconds(links + 1) - chain_seconds(1), 1e-9) / links


def measured_costs(devices):
    """The `Costs`, and the bytes that a device sends in a second."""
    first, compiled = devices[:1], tf.function(tf.sin, jit_compile=True)
    launch, unfused_op = (
        seconds_of_one(lambda tensors, op=op: on_each(first, op, tensors), first)
        for op in (compiled, tf.sin)
    )
    exchange = seconds_of_one(lambda tensors: all_reduce(tensors, is_awaited=True), devices)
    large = seconds_of_one(all_reduce, devices, LARGE_BYTES // 4, links=2)
    with tf.device(devices[0]):
        one = tf.ones([])
        round_trip = median_seconds(lambda: (one + one).numpy())
    # An exchange is two waits: for the news that all are ready, and for the all-reduce.
    costs = HIGH._replace(
        launch=launch, unfused_op=unfused_op, wait=exchange / 2, round_trip=round_trip
    )
    return costs, 2 * LARGE_BYTES * (len(devices) - 1) / len(devices) / large
