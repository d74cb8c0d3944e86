"""What the user has chosen for a run, beside the matrix file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gpu_matrix.matrix.cells import DEFAULT_PROFILE

DEFAULT_OUT = Path("artifacts")


@dataclass(frozen=True, kw_only=True)
class LaunchOptions:
    """For anything that starts Python in a cell."""

    matrix: Path | None = None
    profile: str = DEFAULT_PROFILE
    backend: Literal["auto", "docker", "podman", "venv"] = "auto"
    require_gpu: bool = False
    data: Path | None = None
    out: Path = DEFAULT_OUT


@dataclass(frozen=True, kw_only=True)
class RunOptions(LaunchOptions):
    only: tuple[str, ...] = ()
    resume: bool = False
    initial_weights: Path | None = None
    newest: bool = False


@dataclass(frozen=True, kw_only=True)
class CheckOptions(LaunchOptions):
    script: Path
    old: tuple[str, ...]
    new: tuple[str, ...]
    arguments: tuple[str, ...] = ()
    bisect: bool = False
    python: str | None = None
    timeout_seconds: float = 1800  # for one run of the script
