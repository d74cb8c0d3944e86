"""Finds the GPUs that a run may use, and keeps cells off each other's."""

import os
import platform
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from packaging.version import Version

from gpu_matrix.errors import HostError

# WSL2 keeps nvidia-smi here, which is not on the PATH of a service such as a CI runner.
_WSL_FOLDER = "/usr/lib/wsl/lib"


class UnusableGpusError(HostError):
    """The machine has GPUs, and cells cannot run on them."""

    def __init__(self, found: str, remedy: str) -> None:
        super().__init__(found)
        self.remedy = remedy


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    driver: str


def installed_gpus() -> list[Gpu]:
    """The GPUs in nvidia-smi's order. Raises a HostError if the driver is there but fails."""
    rows = re.findall(r"^(GPU-\S+), *([^,]*), *(.*)", _query("driver_version,name"), re.MULTILINE)
    return [Gpu(uuid, name.strip(), driver) for uuid, driver, name in rows]


def compute_capabilities() -> dict[str, Version]:
    """Each GPU's compute capability by its UUID. An old driver reports none."""
    return {uuid: Version(text) for uuid, text in _values("compute_cap", r"\d+\.\d+").items()}


def _query(fields: str) -> str:
    """A line for each GPU, with its UUID and these fields."""
    program = shutil.which("nvidia-smi") or f"{_WSL_FOLDER}/nvidia-smi"
    command = [program, f"--query-gpu=uuid,{fields}", "--format=csv,noheader"]
    try:
        reply = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    except FileNotFoundError:
        return ""
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HostError(f"nvidia-smi failed: {error}") from error
    if reply.returncode and "No devices were found" not in reply.stdout:
        raise HostError(f"nvidia-smi failed: {(reply.stdout + reply.stderr).strip()[:300]}")
    return reply.stdout


def _values(field: str, pattern: str) -> dict[str, str]:
    """A field of nvidia-smi by UUID, for the GPUs whose value matches `pattern`."""
    with suppress(HostError):
        return dict(re.findall(rf"^(GPU-\S+), ({pattern})$", _query(field), re.MULTILINE))
    return {}


def visible_gpus() -> list[Gpu]:
    """The whole GPUs that CUDA_VISIBLE_DEVICES allows. Raises if cells can use none of them."""
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is not None and allowed.strip() in ("", "-1"):
        return []
    gpus = installed_gpus() if allowed is None else _choose(installed_gpus(), allowed)
    if not gpus:
        return []
    if (machine := platform.machine()) != "x86_64":
        # The `and-cuda` extra would install NVIDIA's libraries all the same.
        found = f"TensorFlow's wheels for {machine} are built without CUDA"
        raise UnusableGpusError(found, "For real GPUs, use an x86-64 host.")
    # nvidia-smi lists a GPU that MIG has divided, but CUDA can use only one of its instances.
    divided = _values("mig.mode.current", "Enabled")
    if whole := [gpu for gpu in gpus if gpu.uuid not in divided]:
        return whole
    found = "the GPUs are in MIG mode, and cells need whole GPUs"
    raise UnusableGpusError(found, "Turn MIG off, or use other GPUs.")


def _choose(gpus: Sequence[Gpu], allowed: str) -> list[Gpu]:
    """Read `allowed` as CUDA does: indices or starts of UUIDs, up to the first invalid one."""
    chosen: list[Gpu] = []
    for entry in (entry.strip() for entry in allowed.split(",")):
        if entry.startswith("MIG-"):
            problem = "CUDA_VISIBLE_DEVICES names a MIG instance, and cells need whole GPUs"
            raise UnusableGpusError(problem, "Name whole GPUs, or unset it.")
        if entry.isdecimal():
            found = list(gpus[int(entry) : int(entry) + 1])
        else:
            found = [gpu for gpu in gpus if entry.startswith("GPU-") and gpu.uuid.startswith(entry)]
        if len(found) != 1 or found[0] in chosen:
            break
        chosen += found
    return chosen


@contextmanager
def lease(gpus: Sequence[Gpu], count: int, waiting: Callable[[], None]) -> Iterator[list[Gpu]]:
    """Hold `count` of `gpus` against every other run on this machine, waiting if need be.

    It takes all of them or none, so that two runs cannot each hold what the other waits for.
    """
    while True:
        with ExitStack() as file_locks:
            held: list[Gpu] = []
            for gpu in gpus:
                if len(held) < count:
                    with suppress(Timeout):
                        file_locks.enter_context(_file_lock(gpu))
                        held.append(gpu)
            if len(held) == count:
                yield held
                return
        waiting()
        time.sleep(0.5)


def _file_lock(gpu: Gpu) -> FileLock:
    # Every job must find the same folder, and CI runners give each job its own TMPDIR.
    folder = Path(os.environ.get("GPU_MATRIX_LOCKS") or "/tmp/gpu-matrix-locks")
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(PermissionError):  # Another user made the folder and has set its mode.
        folder.chmod(0o777)
    return FileLock(folder / re.sub(r"[^\w-]", "_", gpu.uuid), timeout=0, mode=0o666)
