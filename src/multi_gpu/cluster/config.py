"""Reads who the workers are from TF_CONFIG, and how long to wait from MULTI_GPU_TIMEOUT."""

import json
import socket
from collections.abc import Mapping
from dataclasses import dataclass

import pytimeparse2

from multi_gpu.cluster.errors import ClusterError

# Estimator and Google's cloud services call the chief "master".
_CHIEF_JOBS = ("chief", "master")
_TRAINING_JOBS = (*_CHIEF_JOBS, "worker")
_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclass(frozen=True)
class Worker:
    job: str
    index: int
    address: str

    @property
    def task(self) -> str:
        return f"/job:{self.job}/replica:0/task:{self.index}"

    @property
    def port(self) -> int:
        return int(self.address.rpartition(":")[2])

    def __str__(self) -> str:
        name = "the chief" if self.job in _CHIEF_JOBS else f"worker {self.index}"
        return f"{name} ({self.address})"


@dataclass(frozen=True)
class SlurmTask:
    step: str  # The step is written as squeue shows it, such as 1234.0.
    place_on_node: int
    tasks_on_node: int


@dataclass(frozen=True)
class ClusterConfig:
    workers: tuple[Worker, ...]  # The workers are in order of rank, with the chief first.
    rank: int
    timeout: float
    slurm: SlurmTask | None = None  # This is None if the workers come from TF_CONFIG.

    @property
    def me(self) -> Worker:
        return self.workers[self.rank]

    @property
    def peers(self) -> list[Worker]:
        return [worker for worker in self.workers if worker != self.me]

    @property
    def patience(self) -> float:
        """How long to wait for a peer. The rest of the time limit is for ending the processes."""
        return self.timeout * 2 / 3

    @property
    def jobs(self) -> dict[str, list[str]]:
        jobs: dict[str, list[str]] = {}
        for worker in self.workers:
            jobs.setdefault(worker.job, []).append(worker.address)
        return jobs


def read_config(environment: Mapping[str, str]) -> ClusterConfig | None:
    """Returns None for a process that trains alone."""
    try:
        document = json.loads(environment.get("TF_CONFIG", "").strip() or "{}")
        jobs, task = document.get("cluster", {}), document.get("task", {})
        workers = _list_workers(jobs)
        job = task.get("type")
        index = int(task.get("index", 0))
    except (ValueError, TypeError, AttributeError) as error:
        raise ClusterError(f"TF_CONFIG is not valid: {error}. Example: {_EXAMPLE}") from None
    if job == "evaluator":
        return None
    other_jobs = sorted(name for name in set(jobs) - {*_TRAINING_JOBS, "evaluator"} if jobs[name])
    if other_jobs:
        raise ClusterError(
            f"TF_CONFIG has the jobs {other_jobs}; only 'chief' (or 'master') and 'worker' can "
            "train together."
        )
    if len(workers) < 2:
        return None
    for rank, worker in enumerate(workers):
        if (worker.job, worker.index) == (job, index):
            return ClusterConfig(workers, rank, read_timeout(environment))
    raise ClusterError(
        f"TF_CONFIG's task (type {job!r}, index {index}) is not one of its cluster's: "
        f"{', '.join(map(str, workers))}."
    )


def _list_workers(jobs: Mapping[str, list[str]]) -> tuple[Worker, ...]:
    workers: list[Worker] = []
    for job in _TRAINING_JOBS:
        addresses = jobs.get(job, [])
        if not isinstance(addresses, list):
            raise ValueError(f"{job!r} must be a list of host:port")
        for index, address in enumerate(addresses):
            host, _, port = address.rpartition(":")
            if not host or not port.isdecimal() or not 0 < int(port) < 65536:
                raise ValueError(f"{address!r} is not host:port")
            if any(address == worker.address for worker in workers):
                raise ValueError(f"{address} is listed twice")
            workers.append(Worker(job, index, address))
    if sum(worker.job in _CHIEF_JOBS for worker in workers) > 1:
        raise ValueError("only one task can be the 'chief' or 'master'")
    return tuple(workers)


def read_timeout(environment: Mapping[str, str]) -> float:
    text = environment.get("MULTI_GPU_TIMEOUT") or "120s"
    seconds = pytimeparse2.parse(text)
    if not (isinstance(seconds, int | float) and 0 < seconds < 1e6):
        raise ClusterError(
            f"MULTI_GPU_TIMEOUT must be seconds, above 0 and below a million, not {text!r}."
        )
    return float(seconds)


def require_free_port(worker: Worker, under_slurm: bool = False) -> None:
    """Names a port that is in use. TensorFlow would only say that gRPC could not start."""
    # Like gRPC, take the port on every interface.
    dualstack = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dualstack else socket.AF_INET
    try:
        socket.create_server(("", worker.port), family=family, dualstack_ipv6=dualstack).close()
    except OSError as error:
        how = " with MULTI_GPU_SLURM_PORT" if under_slurm else ""
        raise ClusterError(
            f"{worker} cannot listen on port {worker.port}: {error.strerror}. "
            f"End the process that holds the port, or choose another{how}."
        ) from None
