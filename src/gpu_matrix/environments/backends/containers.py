"""Runs jobs in containers: read-only, with exactly their GPUs and by default no network."""

import os
import socket
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from filelock import FileLock

from gpu_matrix import assets
from gpu_matrix.environments import script_variables
from gpu_matrix.environments.backends import images
from gpu_matrix.environments.backends.base import (
    SANDBOX_ARGUMENTS,
    Job,
    Mount,
    Poll,
    Sandbox,
    free_addresses,
    kernel_cache_variables,
)
from gpu_matrix.environments.backends.container_spec import (
    HOST_NETWORK,
    SHARED_LABEL,
    ContainerSpec,
)
from gpu_matrix.environments.backends.docker_engine import Engine
from gpu_matrix.environments.backends.gpus import Gpu
from gpu_matrix.environments.locks import Software
from gpu_matrix.environments.status import BackendName
from gpu_matrix.errors import HostError
from gpu_matrix.sandbox.plan import SYSTEM_FOLDERS, outermost

OWNER_LABEL = "gpu-matrix.owner"
_GROUP_LABEL = "gpu-matrix.group"
NOBODY = 65534
_NEVER_WHOLE = {*SYSTEM_FOLDERS, "opt", "var"}
_PORT = 2222
_GRACE_SECONDS = 30
_TRIAL_SECONDS = 120
# The run holds a lock on /alive, which the system frees even after `kill -9`. An engine in a
# virtual machine may not share that lock, and then only the time limit is left.
_TETHER = "flock -n /alive true || (flock /alive true; kill -KILL -1) &"


def owner_id(out: Path) -> str:
    """The label for the containers of the run that holds this output folder."""
    return assets.digest([socket.gethostname(), str(out.resolve())])[:16]


class DockerBackend:
    name: BackendName = "docker"

    def __init__(self, engine: Engine, base: str, out: Path, scratch: Path) -> None:
        self._engine = engine
        self._base = base
        self._scratch = scratch
        self._owner = owner_id(out)
        self._kernels = scratch / "kernels"
        self._tags: dict[Software, str] = {}
        self._alive = FileLock(scratch / "alive", mode=0o644, thread_local=False)

    def check_usable(self, gpus: Sequence[Gpu]) -> None:
        """An engine can answer and yet lack the Container Toolkit, or not see this host's files."""
        # An engine that cannot find this file may mount a new folder in its place.
        probe = self._scratch / "probe"
        probe.touch()
        trial = ContainerSpec(
            image=self._base,
            command=["test", "-f", "/input"],
            user=_user(),
            readable={"/input": probe},
            labels={OWNER_LABEL: self._owner},
            gpu_ids=[gpu.uuid for gpu in gpus],
        )
        try:
            self._try(trial)
        except HostError as error:
            needs = "this host's files and GPUs" if gpus else "this host's files"
            raise HostError(f"a container cannot be given {needs} ({error})") from error
        finally:
            # This also removes the containers of an earlier run that was killed.
            self._remove_containers()

    def _try(self, trial: ContainerSpec) -> None:
        container = self._engine.start(trial)
        deadline = time.monotonic() + _TRIAL_SECONDS
        while (end := self._engine.poll(container)) is None:
            if time.monotonic() > deadline:
                raise HostError(f"a trial container did not end in {_TRIAL_SECONDS} seconds")
            time.sleep(0.05)
        if end.code:
            raise HostError(f"{self._engine.name} does not see {self._scratch}")

    def prepare(self, software: Software, log: Path) -> str:
        tag = images.ensure_image(self._engine, self._base, software, self._scratch, log)
        self._tags[software] = tag
        return self._engine.image_id(tag) or tag

    def locate(self, mount: Mount) -> str:
        return f"/input/{mount.name}"

    def addresses(self, workers: int, network: bool = False) -> list[str]:
        if network:
            return free_addresses(workers)
        if self._engine.podman:
            return [f"127.0.0.1:{_PORT + index}" for index in range(workers)]
        return [f"worker-{index}:{_PORT}" for index in range(workers)]

    @contextmanager
    def start(self, jobs: Sequence[Job]) -> Iterator[list[Poll]]:
        with ExitStack() as cleanup:
            for job in jobs:
                job.log.touch()
                for path in (job.work_dir, job.log):
                    cleanup.enter_context(self._writable_in_container(path, job))
            if any(job.gpus for job in jobs):
                self._kernels.mkdir(exist_ok=True)
                cleanup.enter_context(self._writable_in_container(self._kernels, jobs[0]))
            cleanup.enter_context(self._alive)
            group = f"gpu-matrix-{uuid.uuid4().hex[:12]}"
            labels = {OWNER_LABEL: self._owner, _GROUP_LABEL: group}
            cleanup.callback(self._engine.remove_all, f"{_GROUP_LABEL}={group}")
            if jobs[0].sandbox and jobs[0].sandbox.plan.network:
                network: str | None = HOST_NETWORK
            else:
                network = self._connect(jobs[0], group, labels) if len(jobs) > 1 else None
            specs = [self._spec(job, network, at, labels) for at, job in enumerate(jobs)]
            yield [partial(self._engine.poll, self._engine.start(spec)) for spec in specs]

    def close(self) -> None:
        with suppress(HostError):
            self._remove_containers()

    def _connect(self, job: Job, group: str, labels: dict[str, str]) -> str:
        """Make a network on which the workers reach each other and nothing else."""
        if not self._engine.podman:
            self._engine.create_network(group, labels)
            return group
        # Podman opens no firewall for an internal network, so Docker's rules can silently cut it.
        # The workers share the loopback of a container that only waits.
        waiting = ContainerSpec(
            image=self._tags[job.software],
            command=["sh", "-c", f"{_TETHER} sleep {round(job.timeout_seconds) + _GRACE_SECONDS}"],
            user=_user(),
            readable={"/alive": Path(self._alive.lock_file)},
            labels=labels | {SHARED_LABEL: "network"},
        )
        return self._engine.start(waiting)

    def _remove_containers(self) -> None:
        self._engine.remove_all(f"{OWNER_LABEL}={self._owner}")

    def _spec(
        self, job: Job, network: str | None, index: int, labels: dict[str, str]
    ) -> ContainerSpec:
        # The container writes its own log and keeps its own time, so neither depends on this
        # process or on the engine staying up.
        timeout = ["timeout", "--signal=KILL", str(round(job.timeout_seconds) + _GRACE_SECONDS)]
        shell = ["sh", "-c", f'{_TETHER} exec "$@" >>/log 2>&1', "sh"]
        sandbox = ["python", *SANDBOX_ARGUMENTS] if job.sandbox else []
        devices = kernel_cache_variables("/kernels") if job.gpus else {"CUDA_VISIBLE_DEVICES": "-1"}
        spec = ContainerSpec(
            image=self._tags[job.software],
            command=[*shell, *timeout, *sandbox, "python", *job.arguments],
            variables={**job.variables, "USER": "cell", **devices},
            user=_user(),
            work_dir="/output",
            readable={self.locate(mount): mount.source for mount in job.mounts}
            | {"/alive": Path(self._alive.lock_file)},
            writable={"/output": job.work_dir, "/log": job.log}
            | ({"/kernels": self._kernels} if job.gpus else {}),
            labels=labels,
            gpu_ids=[gpu.uuid for gpu in job.gpus],
            memory_bytes=job.memory_bytes,
            network=network,
            hostname=f"worker-{index}" if network not in (None, HOST_NETWORK) else None,
        )
        return _with_sandbox(spec, job, job.sandbox) if job.sandbox else spec

    @contextmanager
    def _writable_in_container(self, path: Path, job: Job) -> Iterator[None]:
        """Let the container's user write to `path` for a while."""
        as_nobody = os.getuid() == 0 and not job.sandbox
        before = path.stat()
        if self._engine.remaps_users:
            path.chmod(0o777)
        if as_nobody:
            _give(path, NOBODY, NOBODY)
        try:
            yield
        finally:
            if as_nobody:
                _give(path, before.st_uid, before.st_gid)
            path.chmod(before.st_mode)


def _with_sandbox(spec: ContainerSpec, job: Job, sandbox: Sandbox) -> ContainerSpec:
    """The script's files are mounted read-only, and its view is built in folders in memory."""
    plan = sandbox.plan
    shown = [Path(each) for each in (*plan.places, *plan.downloads)]
    present = [each for each in outermost(shown) if each.exists()]
    mounted = {str(place): f"/input/files/{number}" for number, place in enumerate(present)}
    folders = (Path(plan.home), Path(plan.folder), *shown)
    temporary = [*map(str, outermost(_top(each) for each in folders if len(each.parts) > 1))]
    store = "/tmp/.gpu-matrix"
    launch = sandbox.launch(
        job,
        store=store,
        kept=[*temporary, *spec.writable],
        peers=f"{store}/names" if spec.hostname else None,
        mounted=mounted,
    )
    return replace(
        spec,
        variables={
            **script_variables.for_a_container(sandbox.variables),
            **spec.variables,
            **launch,
        },
        # The script reads what its user can read, without a copy of the files.
        user=f"{os.getuid()}:{os.getgid()}",
        capabilities=["DAC_OVERRIDE"] if os.getuid() == 0 else [],
        readable={**spec.readable, **{inside: Path(place) for place, inside in mounted.items()}},
        temporary=temporary,
    )


def _top(path: Path) -> Path:
    """The folder below the root, unless a container needs its own files there."""
    if path.parts[1] not in _NEVER_WHOLE:
        return Path(*path.parts[:2])
    return path.parent if path.is_file() else path


def _user() -> str:
    return f"{os.getuid()}:{os.getgid()}" if os.getuid() else f"{NOBODY}:{NOBODY}"


def _give(path: Path, user: int, group: int) -> None:
    for each in (path, *path.rglob("*")):
        with suppress(FileNotFoundError):
            os.lchown(each, user, group)
