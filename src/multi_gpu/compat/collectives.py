"""The private TensorFlow names behind multi-worker collectives.

MultiWorkerMirroredStrategy uses the same ones, but it starts TensorFlow at once, blocks until
every peer is there, and aborts the process from C++ when one is lost.
"""

from collections.abc import Callable

import tensorflow as tf
from tensorflow.python.eager import context

start_tensorflow: Callable[[], None] = context.ensure_initialized
global_seed: Callable[[], int | None] = context.global_seed
"""The seed given to `tf.random.set_seed`, if any."""


def tensorflow_has_started() -> bool:
    """Whether it is too late to configure its devices and its cluster."""
    return context.context()._context_handle is not None


class _LateServerDef:
    """A ServerDef that is filled in when TensorFlow starts and serialises it.

    The server creates the devices and thread pools, so it must see the settings that a script
    makes after its imports.
    """

    def __init__(self, server: tf.train.ServerDef, before_start: Callable[[], None]) -> None:
        self._server = server
        self._before_start = before_start
        self.job_name = server.job_name
        self.task_index = server.task_index

    def SerializeToString(self) -> bytes:
        self._before_start()
        self._server.default_session_config.CopyFrom(context.context().config)
        return self._server.SerializeToString()


def serve_collectives_on_start(
    jobs: dict[str, list[str]], job: str, index: int, leader: str, before_start: Callable[[], None]
) -> None:
    """Makes TensorFlow open this worker's port when it starts, without starting it."""
    server = tf.train.ServerDef(
        cluster=tf.train.ClusterSpec(jobs).as_cluster_def(),
        job_name=job,
        task_index=index,
        protocol="grpc",
    )
    context.context().configure_collective_ops(
        collective_leader=leader,
        scoped_allocator_enabled_ops=(),
        device_filters=(f"/job:{job}/task:{index}",),
    )
    context.context().enable_collective_ops(_LateServerDef(server, before_start))


def check_peer(task: str, seconds: float) -> None:
    """Raises a `tf.errors.OpError` unless the peer's server answers in time."""
    context.context().check_collective_ops_peer_health(task, timeout_in_ms=int(seconds * 1000))


def abort_collectives(message: str) -> None:
    """Fails every pending and future collective of this process."""
    context.context().abort_collective_ops(tf.errors.UNAVAILABLE, message)


def run_unordered(tensor: tf.Tensor) -> None:
    """Makes the op behind `tensor` always run, without ordering it among other stateful ops."""
    if tf.executing_eagerly():
        return
    dependencies = getattr(tensor.graph, "experimental_acd_manager", None)
    if dependencies is not None:
        dependencies.run_independently(tensor.op)
