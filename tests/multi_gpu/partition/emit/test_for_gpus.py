"""Steps that are traced for GPUs and never run, so that no GPU is needed."""

import pytest
import tensorflow as tf

from multi_gpu.cluster import Cluster
from multi_gpu.cluster.collectives import Group
from multi_gpu.compat import keras
from multi_gpu.devices import host_device
from multi_gpu.model.steps import Step
from multi_gpu.sharding import Sharding


@pytest.mark.parametrize(("logical_gpus_on_a_card", "all_reduces"), [(0, 2), (1, 2), (2, 0)])
def test_nccl_is_used_only_between_cards(monkeypatch, logical_gpus_on_a_card, all_reduces):
    model = keras.Sequential([keras.Input((256,)), keras.layers.Dense(256)])
    model.compile("sgd", "mse")
    sharding = Sharding(("/device:GPU:0", "/device:GPU:1"), host_device())
    parts = [tf.config.LogicalDeviceConfiguration()] * logical_gpus_on_a_card or None
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["a card"])
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda card: parts)
    batch = tf.zeros((4, 256)), tf.zeros((4, 256))
    graph = Step(model, "train", sharding, xla=False).function.get_concrete_function(batch).graph
    assert sum(op.type == "NcclAllReduce" for op in graph.get_operations()) == all_reduces


def test_between_workers_gradients_go_by_nccl_one_after_another():
    cluster = object.__new__(Cluster)
    vars(cluster).update(rank=0, size=2, each_has_its_own_gpu=True, agree=lambda *_: None)
    cluster._steps, cluster._gpus = Group(0, 0, 2), Group(3, 0, 2)
    model = keras.Sequential([keras.Input((256,)), *(keras.layers.Dense(256) for _ in range(2))])
    model.compile("sgd", "mse")
    sharding = Sharding(("/device:GPU:0", "/device:GPU:1"), host_device(), cluster=cluster)
    batch = tf.zeros((4, 256)), tf.zeros((4, 256))
    graph = Step(model, "train", sharding, xla=False).function.get_concrete_function(batch).graph
    first, second = (op for op in graph.get_operations() if op.type == "CollectiveReduceV2")
    for op in (first, second):
        assert op.device.endswith("GPU:0")
        assert op.get_attr("communication_hint") == b"nccl"
    # TensorFlow hangs the order on the op's constant inputs.
    assert any(first in key.op.control_inputs for key in second.inputs)
