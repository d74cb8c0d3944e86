"""Traces a training step for GPUs that are not there. Nothing is run."""

import contextlib
import functools
from unittest import mock

import tensorflow as tf
from tensorflow.python.eager.context import LogicalDevice, PhysicalDevice

from multi_gpu import to_multi_gpu
from multi_gpu.compat import KERAS_3, calls, keras
from multi_gpu.model import nccl_check
from multi_gpu.model.steps import Step
from multi_gpu.partition.emit import compilable

from .executed import add_logical_cpus, stand_in_names

POLICIES = ("float32", "mixed_float16")


def gpu_names(count):
    return [f"/job:localhost/replica:0/task:0/device:GPU:{index}" for index in range(count)]


@contextlib.contextmanager
def pretended_gpus(count):
    """Makes TensorFlow list GPUs, so that Keras chooses XLA and cuDNN, and the wrapper NCCL."""
    add_logical_cpus()
    pretended = {
        "list_physical_devices": [
            PhysicalDevice(f"/physical_device:GPU:{index}", "GPU") for index in range(count)
        ],
        "list_logical_devices": [LogicalDevice(name, "GPU") for name in gpu_names(count)],
    }

    def listing(real, gpus):
        return lambda kind=None: real(kind) + (gpus if kind in (None, "GPU") else [])

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(nccl_check, "require_all_reduce"))
        # The variables are really in host memory.
        patches.enter_context(mock.patch.object(compilable, "is_on", lambda h, _: h is not None))
        for config in {tf.config, tf.compat.v2.config}:
            for name, gpus in pretended.items():
                fake = listing(getattr(config, name), gpus)
                patches.enter_context(mock.patch.object(config, name, fake))
            details = {"device_name": "A100", "compute_capability": (8, 0)}
            patches.enter_context(
                mock.patch.object(config.experimental, "get_device_details", return_value=details)
            )
        yield


def compiled(make, policy, **options):
    keras.mixed_precision.set_global_policy(policy)
    try:
        keras.utils.set_random_seed(0)
        subject = make()
        loss = "sparse_categorical_crossentropy"
        subject.model.compile(subject.optimizer, loss, metrics=["accuracy"], **options)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    return subject


def _build(subject):
    """Keras 3's metrics would otherwise make their variables on a GPU that is not there."""
    if KERAS_3:
        row = [tf.zeros([1, *spec.shape[1:]], spec.dtype) for spec in (subject.x, subject.y)]
        subject.model._symbolic_build(data_batch=tuple(row))


def wrapped_step(subject, devices, shards=None):
    """The concrete function of the wrapper's step."""
    _build(subject)
    sharding = to_multi_gpu(subject.model, devices, shards).sharding
    step = Step(subject.model, "train", sharding, calls.wants_xla(subject.model))
    return step.function.get_concrete_function(subject.batch(devices))


def plain_step(subject):
    """Plain Keras's step on one device's share of the batch."""
    _build(subject)
    step = subject.model.train_step
    if calls.wants_xla(subject.model):
        step = tf.function(step, jit_compile=True, autograph=calls.STEPS_USE_AUTOGRAPH)

    def on_one_gpu(batch):
        with tf.device(gpu_names(1)[0]):
            return step(batch)

    function = tf.function(on_one_gpu, autograph=calls.STEPS_USE_AUTOGRAPH)
    return function.get_concrete_function(subject.batch(1))


def synchronized(make):
    """Like `make`, but the model's batch normalization takes its statistics from all devices."""

    def make_synchronized():
        layer = keras.layers.BatchNormalization
        always = functools.partialmethod(layer.__init__, synchronized=True)
        with mock.patch.object(layer, "__init__", always):
            return make()

    return make_synchronized


def mirrored_step(make, policy, devices):
    """MirroredStrategy's step, which Keras does not compile, with its default all-reduce."""
    strategy = tf.distribute.MirroredStrategy(
        stand_in_names(devices), tf.distribute.NcclAllReduce()
    )
    with strategy.scope():
        subject = compiled(synchronized(make), policy, jit_compile=False)
        _build(subject)

    def on_all(batches):
        def step():
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            return subject.model.train_step(batches[int(tf.get_static_value(replica))])

        return strategy.experimental_local_results(strategy.run(step))[0]

    function = tf.function(on_all, autograph=False)
    return function.get_concrete_function([subject.batch(1)] * devices)
