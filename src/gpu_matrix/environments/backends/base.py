"""What a backend is asked to do, and how its processes are watched."""

import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from gpu_matrix.environments.backends.gpus import Gpu
from gpu_matrix.environments.installers import NO_SPACE, read_tail
from gpu_matrix.environments.locks import Software
from gpu_matrix.environments.status import BackendName, Status
from gpu_matrix.errors import DiskFullError, EngineLostError, HostError
from gpu_matrix.protocol import NEARLY_FULL_BYTES
from gpu_matrix.sandbox.inside import HiddenValues
from gpu_matrix.sandbox.plan import FAILURE_CODE, FAILURE_MARK, PLAN_VARIABLE, Plan

SANDBOX_ARGUMENTS = ("-P", "-m", "gpu_matrix.sandbox")
_POLL_SECONDS = 0.1


class Mount(NamedTuple):
    """A file or folder that a job may read. `Backend.locate` says where the job finds it."""

    source: Path
    name: str


@dataclass(frozen=True)
class Sandbox:
    """What a job that runs a user's script may see. `script_files.find_files` makes one."""

    plan: Plan
    variables: Mapping[str, str] = field(repr=False)  # the shell's, which the job's override

    def hide(self, text: str) -> str:
        """Replace the values of the shell's variables in a file that a job has written."""
        return HiddenValues({name: self.variables[name] for name in self.plan.hidden}).hide(text)

    def launch(self, job: "Job", **of_the_backend: Any) -> dict[str, str]:
        """The variable that tells `python -m gpu_matrix.sandbox` what to do."""
        values = {**self.variables, **job.variables}
        hidden = [name for name in self.plan.hidden if values[name] == self.variables[name]]
        return {PLAN_VARIABLE: replace(self.plan, hidden=hidden, **of_the_backend).to_json()}


@dataclass(frozen=True)
class Job:
    """One Python process. It may write only to `work_dir`, where it starts."""

    software: Software
    arguments: Sequence[str]
    variables: Mapping[str, str]
    work_dir: Path
    log: Path
    timeout_seconds: float
    mounts: Sequence[Mount] = ()
    gpus: Sequence[Gpu] = ()
    memory_bytes: int | None = None
    sandbox: Sandbox | None = None  # each job gets its own view of the files


def kernel_cache_variables(folder: str) -> dict[str, str]:
    """A GPU newer than a wheel's kernels compiles them, which can take half an hour each time."""
    return {"CUDA_CACHE_PATH": folder, "CUDA_CACHE_MAXSIZE": str(2**32 - 1)}


def free_addresses(count: int) -> list[str]:
    with ExitStack() as stack:
        free = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"localhost:{each.getsockname()[1]}" for each in free]


class Exit(NamedTuple):
    code: int  # 128 + N after signal N
    out_of_memory: bool = False


class Outcome(NamedTuple):
    status: Status
    reason: str | None = None
    worker: int = 0  # the first to fail


# Gives None while its process runs.
Poll = Callable[[], Exit | None]
# Yields one job after another, and is sent the outcome of each. While it waits for processes of
# its own, it yields None.
Lane = Generator[Job | None, Any, None]
_T = TypeVar("_T")


class Backend(Protocol):
    name: BackendName

    def prepare(self, software: Software, log: Path) -> str:
        """Build the image or virtual environment unless it is there, and return its id."""

    def locate(self, mount: Mount) -> str: ...

    def addresses(self, workers: int, network: bool = False) -> list[str]:
        """Where the jobs of one `start` can listen for each other."""

    def start(self, jobs: Sequence[Job]) -> AbstractContextManager[list[Poll]]:
        """Start the jobs together. None of them outlives the context."""

    def close(self) -> None: ...


def run_jobs(
    backend: Backend, jobs: Sequence[Job], tick: Callable[[], None] = lambda: None
) -> Outcome:
    """Run the workers of one step until all have finished, one has failed, or time is up."""
    with watched(backend, jobs) as look:
        while (outcome := look()) is None:
            tick()
            time.sleep(_POLL_SECONDS)
        return outcome


def wait_for(work: Generator[None, None, _T]) -> _T:
    """The result of a generator that yields whenever it is waiting."""
    with closing(work):
        while True:
            try:
                next(work)
            except StopIteration as end:
                result: _T = end.value
                return result
            time.sleep(_POLL_SECONDS)


def run_lanes(backend: Backend, lanes: Iterable[Lane], width: int) -> None:
    """Run the jobs of each lane in their order, and those of `width` lanes side by side."""
    waiting = iter(lanes)
    running: list[Iterator[None]] = []
    with ExitStack() as cleanup:
        while True:
            for lane in islice(waiting, width - len(running)):
                running.append(cleanup.enter_context(closing(_drive(backend, lane))))
            if not running:
                return
            running = [each for each in running if next(each, "done") is None]
            time.sleep(_POLL_SECONDS if running else 0)


def _drive(backend: Backend, lane: Lane) -> Generator[None, None, None]:
    """Yields whenever the lane's job is still running."""
    with closing(lane), suppress(StopIteration):
        job = next(lane)
        while True:
            while job is None:
                yield
                job = next(lane)
            try:
                with watched(backend, [job]) as look:
                    while (outcome := look()) is None:
                        yield
            except (EngineLostError, DiskFullError):
                raise
            except HostError as error:  # the engine would not start this container
                outcome = Outcome(Status.CRASHED, str(error))
            if outcome.status is Status.DISK_FULL:
                raise DiskFullError(outcome.reason)
            job = lane.send(outcome)


@contextmanager
def watched(backend: Backend, jobs: Sequence[Job]) -> Iterator[Callable[[], Outcome | None]]:
    with backend.start(jobs) as polls:
        yield partial(_outcome, jobs, polls, time.monotonic() + jobs[0].timeout_seconds)


def _outcome(jobs: Sequence[Job], polls: Sequence[Poll], deadline: float) -> Outcome | None:
    exits = [poll() for poll in polls]
    if failed := [(index, end) for index, end in enumerate(exits) if end and end.code]:
        # A killed worker is reported first, since its death makes the others fail.
        index, end = max(failed, key=lambda each: each[1].code > 128)
        status, reason = _explain_exit(jobs[index], end)
        prefix = f"worker {index}: " if len(jobs) > 1 else ""
        return Outcome(status, prefix + reason, index)
    if all(exits):
        return Outcome(Status.PASSED)
    if time.monotonic() > deadline:
        return Outcome(Status.TIMEOUT, "it was stopped at its time limit")
    return None


def _fullest(job: Job) -> Path:
    folders = (Path(tempfile.gettempdir()), job.work_dir, job.log.parent)
    return min(folders, key=lambda folder: shutil.disk_usage(folder).free)


def _explain_exit(job: Job, end: Exit) -> tuple[Status, str]:
    tail = read_tail(job.log)
    if end.out_of_memory:
        limit = f" at its limit of {job.memory_bytes / 2**20:.0f} MiB" if job.memory_bytes else ""
        return Status.OUT_OF_MEMORY, f"it was killed for lack of memory{limit}"
    if NO_SPACE in tail.lower() or shutil.disk_usage(_fullest(job)).free < NEARLY_FULL_BYTES:
        return Status.DISK_FULL, f"no space was left on the disk of {_fullest(job)}"
    if job.sandbox and end.code == FAILURE_CODE and FAILURE_MARK in tail:
        raise HostError(FAILURE_MARK + tail.rpartition(FAILURE_MARK)[2].strip())
    if end.code - 128 in set(signal.Signals):
        return Status.CRASHED, f"it was killed by {signal.Signals(end.code - 128).name}"
    last = [line.strip() for line in tail.splitlines() if line.strip()][-1:]
    return Status.CRASHED, ": ".join([f"it ended with exit code {end.code}", *last])[:400]
