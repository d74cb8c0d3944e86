"""This machine as a place for cells: its GPUs, its backend, and the code that they run."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path

from gpu_matrix import assets
from gpu_matrix.environments import cache, installers, staging
from gpu_matrix.environments.backends import choose_backend, gpus
from gpu_matrix.environments.backends.base import Backend, Mount
from gpu_matrix.environments.backends.gpus import Gpu
from gpu_matrix.environments.locks import Software
from gpu_matrix.environments.options import HostOptions
from gpu_matrix.environments.out_folder import BUILD_LOGS, hold
from gpu_matrix.errors import HostError
from gpu_matrix.interrupts import uninterrupted


class Host:
    def __init__(self, args: HostOptions, scratch: Path) -> None:
        self.out: Path = args.out.resolve()
        self.scratch = scratch
        self.gpus, self.simulation_reason = _find_gpus(args.require_gpu)
        self.code = Mount(scratch / "code", "code")
        self.code_sha256 = staging.stage_code(self.code.source)
        self._args = args
        self._image_ids: dict[Software, str] = {}

    @property
    def simulated(self) -> bool:
        return not self.gpus

    @cached_property
    def _choice(self) -> tuple[Backend, str]:
        log = assets.cache_dir() / "base-image.log"
        return choose_backend(self._args.backend, self.gpus, self.out, self.scratch, log)

    @property
    def backend(self) -> Backend:
        return self._choice[0]

    @property
    def backend_reason(self) -> str:
        return self._choice[1]

    @property
    def cells_run_as_nobody(self) -> bool:
        return os.getuid() == 0 and self._args.backend != "venv"

    def build_log(self, software: Software) -> Path:
        return self.out / BUILD_LOGS / f"{software.name}.log"

    def prepare(self, software: Software) -> str:
        """Build the image or virtual environment if need be, and return its id."""
        if software not in self._image_ids:
            self._image_ids[software] = self.backend.prepare(software, self.build_log(software))
        return self._image_ids[software]

    def lease(
        self, count: int, waiting: Callable[[], None] = lambda: None
    ) -> AbstractContextManager[list[Gpu]]:
        """`count` GPUs for this run alone; none where devices are simulated."""
        if self.gpus and count > len(self.gpus):
            raise HostError(f"The cell needs {count} GPUs, and this host has {len(self.gpus)}.")
        return gpus.lease(self.gpus, count if self.gpus else 0, waiting)

    def variables(self, onednn: bool, legacy_keras: bool) -> dict[str, str]:
        """The environment of any Python in a cell."""
        return {
            "PYTHONPATH": f"{self.backend.locate(self.code)}/src",
            "PYTHONHASHSEED": "0",
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
            "TF_ENABLE_ONEDNN_OPTS": str(int(onednn)),
            "TF_USE_LEGACY_KERAS": str(int(legacy_keras)),
        }

    def close(self) -> None:
        with uninterrupted():
            installers.stop_tools()
            if "_choice" in vars(self):
                self.backend.close()


@contextmanager
def scratch_for(out: Path) -> Iterator[Path]:
    """A temporary folder. Meanwhile no other run can use the output folder, or prune the cache."""
    with (
        hold(out),
        cache.held(),
        tempfile.TemporaryDirectory(prefix="gpu-matrix-", ignore_cleanup_errors=True) as scratch,
    ):
        yield Path(scratch)


def _find_gpus(required: bool) -> tuple[list[Gpu], str]:
    """The GPUs, or why there are none."""
    try:
        found = gpus.visible_gpus()
        hidden = "CUDA_VISIBLE_DEVICES" in os.environ
        reason = "CUDA_VISIBLE_DEVICES leaves no GPU" if hidden else "this host has no NVIDIA GPU"
    except HostError as error:
        found, reason = [], str(error)
    if required and not found:
        raise HostError(f"--require-gpu was given, but {reason}. Try `gpu-matrix doctor`.")
    return found, "" if found else reason
