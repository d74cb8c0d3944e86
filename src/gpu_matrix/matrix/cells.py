"""The cells of a matrix, and how a run selects among them."""

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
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
    """How a cell trains and is judged. For a metric whose goal is min, `floor` is a ceiling."""

    epochs: int
    batch_size: int
    train_rows: int | None
    seed: int
    threads: int
    onednn: bool
    tests: Literal["none", "fast", "all"]
    floor: float | None
    tolerance_plain: float
    tolerance_versions: float
    timeout_seconds: float
    memory_bytes: int | None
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
    sha256: str
    all_cells: tuple[Cell, ...]
    profiles: Mapping[str, Profile]
    accept: tuple[Acceptance, ...] = ()

    def profile(self, name: str) -> Profile:
        if name not in self.profiles:
            raise SelectionError(
                f"{self.path} has no profile {name!r}. Choose from: {', '.join(self.profiles)}."
            )
        return self.profiles[name]

    def cells(self, profile: str = DEFAULT_PROFILE) -> tuple[Cell, ...]:
        """The cells that `profile` runs."""
        ids = self.profile(profile).ids
        return self.with_profile((cell for cell in self.all_cells if cell.id in ids), profile)

    def with_profile(self, cells: Iterable[Cell], profile: str) -> tuple[Cell, ...]:
        settings = self.profile(profile).settings
        return tuple(
            replace(cell, profile=profile, settings=settings[cell.workload.name]) for cell in cells
        )


@dataclass(frozen=True)
class Selection:
    cells: tuple[Cell, ...]
    baselines: tuple[Cell, ...]
    rows_left_out: tuple[str, ...] = ()


def select(matrix: Matrix, profile: str = DEFAULT_PROFILE, only: Sequence[str] = ()) -> Selection:
    """The cells of a run, and the baselines that they need.

    Each glob in `only` picks among the profile's cells. One that matches none of them is
    tried on the whole matrix, so that any cell can be run by its id with any profile.
    """
    cells = matrix.cells(profile)
    globs = split_globs(only)
    if only:
        ids = {cell.id for glob in globs for cell in _matching(glob, cells, matrix)}
        cells = matrix.with_profile((cell for cell in matrix.all_cells if cell.id in ids), profile)
    if not cells:
        what = "--only is empty, so it" if only else f"The profile {profile!r}"
        raise SelectionError(f"{what} selects no cell of {matrix.path}. See `gpu-matrix list`.")
    baselines = {cell.baseline_id: cell for cell in cells}
    rows = {cell.environment for cell in cells}
    left_out = dict.fromkeys(
        c.environment.id for c in matrix.all_cells if c.environment not in rows
    )
    return Selection(cells, tuple(cell.plain() for cell in baselines.values()), tuple(left_out))


def with_successor(
    selection: Selection, successor_of: Callable[[Environment], Environment]
) -> Selection:
    """The cells of the selection's newest row, and the same cells on the releases after it."""
    newest = max((cell.environment for cell in selection.cells), key=lambda row: row.sort_key)
    rows = dict.fromkeys([newest, successor_of(newest)])

    def in_both(cells: Sequence[Cell]) -> tuple[Cell, ...]:
        own = [cell for cell in cells if cell.environment == newest]
        by_workload = dict.fromkeys(cell.workload.name for cell in own)
        return tuple(
            replace(cell, environment=row)
            for name in by_workload
            for row in rows
            for cell in own
            if cell.workload.name == name
        )

    dropped = (cell.environment.id for cell in selection.cells)
    left_out = dict.fromkeys([*selection.rows_left_out, *dropped]).keys() - {r.id for r in rows}
    return Selection(
        in_both(selection.cells), in_both(selection.baselines), tuple(sorted(left_out))
    )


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
