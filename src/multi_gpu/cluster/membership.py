"""Makes this process a worker of the job that TF_CONFIG or Slurm describes."""

import atexit
import os

import tensorflow as tf

from multi_gpu.cluster import slurm
from multi_gpu.cluster.cluster import Cluster
from multi_gpu.cluster.config import ClusterConfig, read_config, require_free_port
from multi_gpu.cluster.errors import ClusterError
from multi_gpu.compat import collectives

_prepared: ClusterConfig | None = None
_cluster: Cluster | None = None


def join_cluster() -> None:
    """Arranges for this worker's port to open when TensorFlow starts. Starts nothing itself."""
    global _prepared
    if _prepared is not None or collectives.tensorflow_has_started():
        return
    try:
        config = _read_environment()
    except ClusterError:
        return  # An import should not fail; current_cluster() reports it.
    if config is not None:
        if config.slurm:
            slurm.divide_gpus(config.slurm)
        collectives.serve_collectives_on_start(
            config.jobs,
            config.me.job,
            config.me.index,
            leader=config.workers[0].task,
            before_start=lambda: require_free_port(config.me, config.slurm is not None),
        )
        _prepared = config


def current_cluster() -> Cluster | None:
    """The job's workers, or None for a process that trains alone.

    The first call waits for the other workers, within MULTI_GPU_TIMEOUT.
    """
    global _cluster
    if _cluster is None and (config := _current_config()) is not None:
        join_cluster()
        if _prepared is None:
            variable = "MULTI_GPU_SLURM" if config.slurm else "TF_CONFIG"
            raise ClusterError(
                f"{variable} asks for several workers, but TensorFlow started before it could be "
                f"set up for them. Set {variable} and import multi_gpu before making any tensor, "
                "data set or model, and do not create a tf.distribute strategy."
            )
        _cluster = _meet_peers(_prepared)
    return _cluster


def is_chief() -> bool:
    """Whether this process should write files: it trains alone, or it is the first worker."""
    config = _current_config()
    return config is None or config.rank == 0


def report_failure(error: BaseException) -> None:
    """Tells the other workers why this one gives up. An uncaught exception does so by itself."""
    if _cluster is not None:
        _cluster.watchdog.leave(error)


def _read_environment() -> ClusterConfig | None:
    return read_config(os.environ) or slurm.read_step()


def _current_config() -> ClusterConfig | None:
    config = _prepared or _read_environment()
    if config and config.slurm and _cluster is None and not slurm.is_switched_on():
        raise ClusterError(
            "TF_CONFIG or MULTI_GPU_SLURM was set too late: importing multi_gpu has already "
            f"made this process a worker of Slurm step {config.slurm.step}. Set the variable "
            "before that import."
        )
    if _cluster is None:
        slurm.announce(config)
    return config


def _meet_peers(config: ClusterConfig) -> Cluster:
    collectives.start_tensorflow()
    cluster = Cluster(config)
    cluster.watchdog.start()
    atexit.register(cluster.watchdog.leave)
    cluster.agree("the software", {"TensorFlow": tf.__version__})
    cluster.share_random_state()
    return cluster
