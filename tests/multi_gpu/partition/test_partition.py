"""The example in the docstring of `partition`, stage by stage."""

import numpy as np
import tensorflow as tf

from multi_gpu.devices import host_device, local_name, select_devices
from multi_gpu.partition import TracedFunction, partition
from multi_gpu.partition.emit.streams import Streams
from multi_gpu.partition.ir.layout import SUM, WHOLE, Rows
from multi_gpu.sharding import Sharding

X, W = np.arange(24, dtype="f").reshape(8, 3), np.arange(6, dtype="f").reshape(3, 2)


def test_a_product_and_a_sum_on_two_shards(all_devices):
    devices = select_devices(min(all_devices, 2))
    sharding = Sharding(tuple(devices), host_device(), fixed_shards=2)
    whole = tf.function(lambda x, w: tf.reduce_sum(x @ w, 0), autograph=False)
    traced = TracedFunction(whole.get_concrete_function(X, W), 1, lambda _: [8])
    emitter = partition(traced, sharding, Streams())
    program = emitter.plan.program
    layouts = {node.type: emitter.plan.layout(node.outputs[0]) for node in program.nodes}
    assert layouts == {"MatMul": Rows(0), "Const": WHOLE, "Sum": SUM}

    @tf.function(autograph=False)
    def divided(*tensors):
        for value, tensor in zip(program.inputs, tensors, strict=True):
            emitter.feed(value, tensor, devices[0])
        emitter.run(program.nodes)
        return emitter.finish([emitter.whole(program.outputs[0])])[0]

    ops = divided.get_concrete_function(X, W).graph.get_operations()
    products = [(local_name(op.device), op.inputs[0].shape) for op in ops if op.type == "MatMul"]
    assert products == [(local_name(devices[index]), (4, 3)) for index in (0, -1)]
    np.testing.assert_array_equal(divided(X, W), (X @ W).sum(0))
