"""A missing or broken NCCL is named when the model is wrapped. Logical CPUs stand in for GPUs."""

import threading
from types import SimpleNamespace

import pytest
import tensorflow as tf

from multi_gpu import DeviceError, to_multi_gpu
from multi_gpu.compat import keras
from multi_gpu.devices import available_devices, host_device, is_simulated
from multi_gpu.model import nccl_check
from multi_gpu.partition.emit import all_reduce
from multi_gpu.sharding import Sharding

pytestmark = pytest.mark.skipif(len(available_devices()) < 2, reason="needs two devices")


@pytest.fixture(autouse=True)
def as_on_gpus(monkeypatch):
    monkeypatch.setattr(Sharding, "device_type", "GPU")
    nccl_check.require_all_reduce.cache_clear()


def wrap(n_gpus=2, **options):
    return to_multi_gpu(keras.Sequential([keras.layers.Dense(1)]), n_gpus, **options)


def test_a_working_all_reduce_is_tried_once():
    wrap(), wrap()
    assert nccl_check.require_all_reduce.cache_info()[:2] == (1, 1)


def missing(term, size, group, instance):
    return tf.raw_ops.NcclAllReduce(input=term, reduction="sum", num_devices=size, shared_name="")


def failing(term, *_):
    return tf.debugging.check_numerics(term / 0, "NCCL: unhandled system error")


@pytest.mark.parametrize(
    ("collective", "message"),
    [
        (missing, r"(?s)NcclAllReduce.*tensorflow\[and-cuda\].*shards=2"),
        (failing, r"(?s)unhandled system error.*NCCL_DEBUG=INFO.*shards=2"),
        (lambda term, *_: term + 1, r"(?s)wrong sum.*NCCL_P2P_DISABLE=1"),
    ],
    ids=["missing", "failing", "wrong"],
)
def test_the_error_has_the_cause_and_a_remedy_that_works(monkeypatch, collective, message):
    if collective is missing and not is_simulated():
        pytest.skip("only a CPU lacks the kernel")
    monkeypatch.setattr(all_reduce, "_collective", collective)
    with pytest.raises(DeviceError, match=message):
        wrap()
    assert wrap(shards=2).sharding.count == 2
    assert wrap(1).sharding.count == 1


def test_workers_that_never_answer_end_the_wait(monkeypatch):
    monkeypatch.setattr(nccl_check, "PATIENCE_SECONDS", 0.05)
    released = threading.Event()
    cluster = SimpleNamespace(
        size=3, each_has_its_own_gpu=True, all_reduce=lambda _: released.wait()
    )
    sharding = Sharding(tuple(available_devices()[:1]), host_device(), cluster=cluster)
    with pytest.raises(DeviceError, match=r"(?s)no answer.*NCCL_SOCKET_IFNAME.*shards=3"):
        nccl_check.require_nccl(sharding)
    released.set()
