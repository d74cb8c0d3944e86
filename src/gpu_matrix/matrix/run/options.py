"""The choices for a run that come from the command line and not from the matrix file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpu_matrix.environments.options import HostOptions
from gpu_matrix.matrix.cells import DEFAULT_PROFILE


@dataclass(frozen=True, kw_only=True)
class RunOptions(HostOptions):
    """The options of `run`. `explain` and `merge` have some of them."""

    matrix: Path | None = None
    profile: str = DEFAULT_PROFILE
    data: Path | None = None
    only: Sequence[str] = ()
    resume: bool = False
    initial_weights: Path | None = None
    newest: bool = False
