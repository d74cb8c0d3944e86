"""Runs jobs as processes, in one virtual environment for each version."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
from filelock import FileLock

from gpu_matrix import assets
from gpu_matrix.environments import locks, pythons
from gpu_matrix.environments.backends.base import (
    SANDBOX_ARGUMENTS,
    Exit,
    Job,
    Mount,
    Poll,
    free_addresses,
    kernel_cache_variables,
)
from gpu_matrix.environments.locks import Software
from gpu_matrix.environments.status import BackendName

# A cell that runs no script of the user's gets only these from the shell.
_INHERITED = ("PATH", "LD_LIBRARY_PATH", "LANG", "LC_ALL", "TZ", "USER")
# Only this process holds the job's input open, so even `kill -9` of it ends the job's whole group.
_TETHER = 'exec 3<&0 </dev/null; (read _ <&3; kill -KILL 0) & exec "$@" 3<&-'
_GRACE_SECONDS = 10


class VenvBackend:
    name: BackendName = "venv"

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._folders: dict[Software, Path] = {}

    def prepare(self, software: Software, log: Path) -> str:
        lock = locks.lock_for(software, log)
        name = f"{software.name}-{assets.digest(locks.entries(lock))[:12]}"
        folder = self._folders[software] = assets.cache_dir() / "venvs" / name
        python, ready = folder / "bin" / "python", folder / "ready"
        with FileLock(f"{folder}.lock"):
            if not (ready.exists() and python.exists()) or locks.wrongly_installed(lock, folder):
                shutil.rmtree(folder, ignore_errors=True)
                pythons.make_venv(software.python, folder, log)
                locks.install(lock, folder, log)
                ready.touch()
            os.utime(folder)  # `gpu-matrix cache` reads this as its last use.
        return f"venv:{name}"

    def locate(self, mount: Mount) -> str:
        return str(mount.source)

    def addresses(self, workers: int, network: bool = False) -> list[str]:
        return free_addresses(workers)

    @contextmanager
    def start(self, jobs: Sequence[Job]) -> Iterator[list[Poll]]:
        with ExitStack() as cleanup:
            polls: list[Poll] = []
            peers = cleanup.enter_context(self._temporary()) if len(jobs) > 1 else None
            for job in jobs:
                process = self._start(job, cleanup.enter_context(self._temporary()), peers)
                cleanup.callback(_end, process)
                polls.append(partial(_poll, process, job.memory_bytes))
            yield polls

    def _temporary(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(dir=self._scratch.resolve())

    def _start(self, job: Job, home: str, peers: str | None) -> subprocess.Popen[bytes]:
        folder, kernels = self._folders[job.software], self._scratch.resolve() / "kernels"
        command = [str(folder / "bin" / "python"), *job.arguments]
        variables = _variables(job, folder, home) | kernel_cache_variables(str(kernels))
        if job.sandbox:
            kernels.mkdir(exist_ok=True)
            kept = [str(job.work_dir.resolve()), str(kernels), *([peers] if peers else [])]
            variables |= job.sandbox.launch(job, store=home, kept=kept, peers=peers)
            command[:0] = [sys.executable, *SANDBOX_ARGUMENTS]
        else:
            command[:0] = ["/bin/sh", "-c", _TETHER, "sh"]
        with job.log.open("ab") as log:
            return subprocess.Popen(
                command,
                cwd=job.work_dir,
                env=variables,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def close(self) -> None:
        """Every process has ended with its context."""


def _variables(job: Job, folder: Path, home: str) -> dict[str, str]:
    variables = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    # TensorFlow can miss the CUDA libraries and tools that pip installs, and then sees no GPU.
    nvidia = "lib/python*/site-packages/nvidia/*"
    for name, found in (
        ("PATH", [folder / "bin", *sorted(folder.glob(f"{nvidia}/bin"))]),
        ("LD_LIBRARY_PATH", sorted(folder.glob(f"{nvidia}/lib"))),
    ):
        variables[name] = os.pathsep.join(filter(None, [*map(str, found), variables.get(name)]))
    return {
        **(job.sandbox.variables if job.sandbox else {}),
        **variables,
        **job.variables,
        "HOME": home,
        "TMPDIR": home,
        "CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in job.gpus) or "-1",
    }


def _poll(process: subprocess.Popen[bytes], memory_bytes: int | None) -> Exit | None:
    if (code := process.poll()) is not None:
        return Exit(code if code >= 0 else 128 - code)
    if memory_bytes and _memory_in_use(process.pid) > memory_bytes:
        return Exit(128 + signal.SIGKILL, out_of_memory=True)
    return None


def _memory_in_use(pid: int) -> int:
    """Leaves out mapped libraries, which the kernel can drop, as a container's limit does."""
    total = 0
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            memory = process.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total


def _end(process: subprocess.Popen[bytes]) -> None:
    """A job ends when its input closes. A sandbox then also ends processes that left its group."""
    assert process.stdin
    process.stdin.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
