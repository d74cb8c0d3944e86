"""The cells of a matrix, and how a run selects among them."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from gpu_matrix.environments.releases import Environment
from gpu_matrix.errors import SelectionError
from gpu_matrix.matrix.records import Acceptance

BUILTIN_WORKLOAD = "mnist"
DEFAULT_PROFILE = "quick"
FULL_PROFILE = "full"


@dataclass(frozen=True)
class Settings:
    """How a cell trains and is judged. The defaults are those of the profile `full`."""

    epochs: int = 12
    batch_size: int = 128
    train_rows: int | None = None
    seed: int = 0
    threads: int = 2
    onednn: bool = True
    tests: Literal["none", "fast", "all"] = "all"
    floor: float | None = None  # For a metric whose goal is min, it is a ceiling.
    tolerance_plain: float = 0.02
    tolerance_versions: float = 0.02
    timeout_seconds: float = 3 * 3600
    memory_bytes: int | None = 8 * 2**30
    # These tolerances stand in the matrix file. For the others, the noise is measured.
    written_tolerances: frozenset[Literal["plain", "versions"]] = frozenset()
    written_epochs: bool = False  # If False, a script chooses its own number of epochs.


@dataclass(frozen=True)
class Workload:
    """What a cell trains. With no file, module or script, it is MNIST. Paths are absolute.

    `folder` holds the matrix file. A script starts there, and `module` is looked for there first.
    """

    name: str = BUILTIN_WORKLOAD
    file: Path | None = None
    module: str | None = None
    folder: Path | None = None
    function: str = "build"
    metric: str = "accuracy"
    goal: Literal["max", "min"] = "max"
    requirements: tuple[str, ...] = ()
    data: Mapping[str, Path] = field(default_factory=dict, hash=False)
    script: Path | str | None = None  # Text is "-m MODULE", or a command.
    arguments: tuple[str, ...] = ()
    network: bool = False

    @property
    def builtin(self) -> bool:
        return self.file is None and self.module is None and self.script is None


@dataclass(frozen=True)
class Cell:
    """One training run. `gpus` counts per worker; a baseline is plain Keras and has no shards."""

    environment: Environment
    workload: Workload
    gpus: int
    workers: int
    shards: int | None
    profile: str
    settings: Settings

    @property
    def baseline(self) -> bool:
        return self.shards is None

    @property
    def devices(self) -> int:
        return self.gpus * self.workers

    @property
    def id(self) -> str:
        if self.baseline:
            return self.baseline_id
        return self._id(f"gpu{self.gpus}" + (f"-w{self.workers}" if self.workers > 1 else ""))

    @property
    def baseline_id(self) -> str:
        return self._id("plain")

    def plain(self) -> "Cell":
        """The run of plain Keras on one device that this cell is measured against."""
        settings = replace(self.settings, tests="none")
        return replace(self, gpus=1, workers=1, shards=None, settings=settings)

    def _id(self, devices: str) -> str:
        workload = "" if self.workload.builtin else f"-{self.workload.name}"
        return f"{self.environment.id}-{devices}{workload}"


@dataclass(frozen=True)
class Profile:
    """The ids of the cells that a profile runs, and its settings by workload name."""

    ids: frozenset[str]
    settings: Mapping[str, Settings]


@dataclass(frozen=True)
class Matrix:
    """A matrix file, read and checked. `all_cells` have the settings of the default profile."""

    path: Path
    all_cells: tuple[Cell, ...]
    profiles: Mapping[str, Profile]
    accept: tuple[Acceptance, ...] = ()

    def with_settings_of(self, profile: str) -> tuple[Cell, ...]:
        """Every cell, whether or not `profile` runs it."""
        if profile not in self.profiles:
            raise SelectionError(
                f"{self.path} has no profile {profile!r}. Choose from: {', '.join(self.profiles)}."
            )
        settings = self.profiles[profile].settings
        return tuple(
            replace(cell, profile=profile, settings=settings[cell.workload.name])
            for cell in self.all_cells
        )

    def cells(self, profile: str = DEFAULT_PROFILE) -> tuple[Cell, ...]:
        """The cells that `profile` runs."""
        every = self.with_settings_of(profile)
        return tuple(cell for cell in every if cell.id in self.profiles[profile].ids)


@dataclass(frozen=True)
class Selection:
    cells: tuple[Cell, ...]
    rows_left_out: tuple[str, ...]

    @property
    def baselines(self) -> tuple[Cell, ...]:
        return tuple({cell.baseline_id: cell.plain() for cell in self.cells}.values())


def select(
    matrix: Matrix, profile: str | None = DEFAULT_PROFILE, only: Sequence[str] = ()
) -> Selection:
    """The cells of a run. Without a profile, it selects among all cells.

    Each glob in `only` picks among the profile's cells. One that matches none of them is
    tried on the whole matrix, so that any cell can be run by its id with any profile.
    """
    cells = matrix.all_cells if profile is None else matrix.cells(profile)
    if only:
        ids = {cell.id for glob in split_globs(only) for cell in _matching(glob, cells, matrix)}
        every = matrix.with_settings_of(profile or DEFAULT_PROFILE)
        cells = tuple(cell for cell in every if cell.id in ids)
    if not cells:
        raise SelectionError(
            f"--only is empty, so it selects no cell of {matrix.path}. See `gpu-matrix list`."
        )
    rows = {cell.environment for cell in cells}
    left_out = (cell.environment.id for cell in matrix.all_cells if cell.environment not in rows)
    return Selection(cells, tuple(dict.fromkeys(left_out)))


def with_successor(
    selection: Selection, successor_of: Callable[[Environment], Environment]
) -> Selection:
    """The cells of the selection's newest row, and the same cells on the releases after it."""
    newest = max((cell.environment for cell in selection.cells), key=lambda row: row.sort_key)
    rows = dict.fromkeys([newest, successor_of(newest)])
    own = [cell for cell in selection.cells if cell.environment == newest]
    cells = tuple(
        replace(cell, environment=row)
        for workload in dict.fromkeys(cell.workload for cell in own)
        for row in rows
        for cell in own
        if cell.workload == workload
    )
    all_rows = {*selection.rows_left_out, *(cell.environment.id for cell in selection.cells)}
    return Selection(cells, tuple(sorted(all_rows - {row.id for row in rows})))


def split_globs(only: Sequence[str]) -> list[str]:
    """One argument may hold several globs, separated by commas or spaces."""
    return [glob for argument in only for glob in argument.replace(",", " ").split()]


def _matching(glob: str, preferred: Sequence[Cell], matrix: Matrix) -> list[Cell]:
    for cells in (preferred, matrix.all_cells):
        if found := [cell for cell in cells if fnmatchcase(cell.id.lower(), glob.lower())]:
            return found
    ids = [cell.id for cell in matrix.all_cells]
    widened = f"*{glob.strip('*')}*"
    if any(fnmatchcase(cell_id.lower(), widened.lower()) for cell_id in ids):
        suggestion = widened
    else:
        suggestion = difflib.get_close_matches(glob, ids, n=1, cutoff=0)[0]
    raise SelectionError(
        f"--only {glob!r} matches no cell of {matrix.path}. Did you mean {suggestion!r}? "
        "`gpu-matrix list` shows the ids."
    )
