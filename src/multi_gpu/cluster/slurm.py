"""Reads who the workers are from the `srun` step that started this process."""

import functools
import logging
import math
import os
from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from multi_gpu.cluster import slurm_shells
from multi_gpu.cluster.config import ClusterConfig, SlurmTask, Worker, read_timeout
from multi_gpu.cluster.errors import ClusterError
from multi_gpu.compat.slurm import expand_hosts, expand_task_counts
from multi_gpu.devices import take_share_of_gpus

logger = logging.getLogger("multi_gpu")

# Each step takes a block of ports. The blocks end below 32768, where the ports that Linux hands out
# by itself begin.
_FIRST_PORT, _BLOCK_SIZE, _BLOCKS = 12000, 16, 997
_BLOCKS_BETWEEN_STEPS = 389  # This keeps a job's later steps away from the blocks of the next jobs.

_T = TypeVar("_T")


def is_switched_on() -> bool:
    """Whether the user has asked that the tasks of a step train one model."""
    return _switch() == "1"


def _switch() -> str:
    """The value of MULTI_GPU_SLURM. TF_CONFIG names the workers itself, so it counts as "0"."""
    if os.environ.get("TF_CONFIG", "").strip():
        return "0"
    switch = os.environ.get("MULTI_GPU_SLURM", "").strip()
    if switch not in ("", "0", "1"):
        raise ClusterError(f"MULTI_GPU_SLURM must be 0 or 1, not {switch!r}.")
    return switch


def _is_one_of_several_tasks() -> bool:
    if os.environ.get("SLURM_STEP_NUM_TASKS", "") in ("", "1"):
        return False
    return not (slurm_shells.is_interactive() or slurm_shells.is_batch_script())


def announce(config: ClusterConfig | None) -> None:
    """Tells a user who has started several tasks whether they train together."""
    if config and config.slurm:
        _say_once(
            f"the {len(config.workers)} tasks of Slurm step {config.slurm.step} train one model "
            f"together, and this is {config.me}."
        )
    elif config is None and _is_one_of_several_tasks() and not _switch():
        _say_once(
            f"each of the {os.environ['SLURM_STEP_NUM_TASKS']} tasks of this Slurm step trains "
            "alone. Set MULTI_GPU_SLURM=1 to train one model together, or MULTI_GPU_SLURM=0 to "
            "hide this."
        )


@functools.cache
def _say_once(message: str) -> None:
    logger.warning("multi_gpu: %s", message)


def read_step() -> ClusterConfig | None:
    """Returns None unless `srun` has started several tasks, and they are to train one model."""
    if not (_is_one_of_several_tasks() and is_switched_on()):
        return None
    nodes = _read_nodes(_read("SLURM_STEP_NUM_TASKS", _number))
    host = _own_node(list(nodes))
    place = _read_index("SLURM_LOCALID", nodes[host])
    job, step = _read("SLURM_JOB_ID", _number), _read("SLURM_STEP_ID", _number)
    first_port = _first_port(job, step, max(nodes.values()))
    addresses = [f"{node}:{first_port + task}" for node in nodes for task in range(nodes[node])]
    return ClusterConfig(
        workers=tuple(Worker("worker", *entry) for entry in enumerate(addresses)),
        # SLURM_PROCID is not the rank, since `-m cyclic` does not number the tasks node by node.
        rank=addresses.index(f"{host}:{first_port + place}"),
        timeout=read_timeout(os.environ),
        slurm=SlurmTask(f"{job}.{step}", place, nodes[host]),
    )


def divide_gpus(task: SlurmTask) -> None:
    """Gives each task of a node its own GPUs, unless Slurm or the user has done so."""
    if task.tasks_on_node == 1:
        return
    on_node = os.environ.get("SLURM_GPUS_ON_NODE", "")
    if on_node.isdecimal():
        all_see_the_same = len(tf.config.list_physical_devices("GPU")) >= int(on_node)
    else:
        all_see_the_same = "CUDA_VISIBLE_DEVICES" not in os.environ
    if all_see_the_same:
        take_share_of_gpus(task.place_on_node, task.tasks_on_node)


def _read_nodes(tasks: int) -> dict[str, int]:
    """The number of tasks on each node, in the order of SLURM_STEP_NODELIST."""
    hosts = _read("SLURM_STEP_NODELIST", expand_hosts)
    counts = _read("SLURM_STEP_TASKS_PER_NODE", expand_task_counts)
    if not len(set(hosts)) == len(hosts) == len(counts) or sum(counts) != tasks or 0 in counts:
        raise _unusable(
            f"SLURM_STEP_NUM_TASKS={tasks}, "
            f"SLURM_STEP_NODELIST={os.environ['SLURM_STEP_NODELIST']} and "
            f"SLURM_STEP_TASKS_PER_NODE={os.environ['SLURM_STEP_TASKS_PER_NODE']} do not agree"
        )
    _read_index("SLURM_PROCID", tasks)
    return dict(zip(hosts, counts, strict=True))


def _own_node(hosts: list[str]) -> str:
    """The name comes first, since a heterogeneous job numbers its nodes in another order."""
    if not (name := os.environ.get("SLURMD_NODENAME")):
        return hosts[_read_index("SLURM_NODEID", len(hosts))]
    if name not in hosts:
        raise _unusable(f"SLURMD_NODENAME={name} is not in SLURM_STEP_NODELIST")
    return name


def _first_port(job: int, step: int, ports: int) -> int:
    """The step's first port, which all its tasks compute alike and other steps rarely share."""
    if chosen := os.environ.get("MULTI_GPU_SLURM_PORT", "").strip():
        highest = 65536 - ports
        if not chosen.isdecimal() or not 0 < int(chosen) <= highest:
            raise ClusterError(
                f"MULTI_GPU_SLURM_PORT must be a port from 1 to {highest}, not {chosen!r}."
            )
        return int(chosen)
    block = (job + step * _BLOCKS_BETWEEN_STEPS) * math.ceil(ports / _BLOCK_SIZE) % _BLOCKS
    return _FIRST_PORT + block * _BLOCK_SIZE


def _read(name: str, parse: Callable[[str], _T]) -> _T:
    if not (text := os.environ.get(name, "")):
        raise _unusable(f"{name} is not set")
    try:
        return parse(text)
    except ValueError:
        raise _unusable(f"{name}={text} cannot be read") from None


def _read_index(name: str, count: int) -> int:
    if (index := _read(name, _number)) >= count:
        raise _unusable(f"{name} is {index}, and should be below {count}")
    return index


def _number(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(text)
    return int(text)


def _unusable(cause: str) -> ClusterError:
    return ClusterError(
        f"The tasks of this Slurm step cannot find each other: {cause}. Pass srun's variables on "
        "unchanged, or name the workers in TF_CONFIG."
    )
