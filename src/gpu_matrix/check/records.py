"""The stored `check.json`."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from gpu_matrix.protocol import Outcome, SavedFile
from gpu_matrix.replay.accepting import Acceptance
from gpu_matrix.replay.explanation import Cause, Explanation
from gpu_matrix.stored import Record, Versioned, load

CHECK_FILE = "check.json"
# Version 1 has only calls of `fit`, and tells neither their steps nor how the script ended.
_SCHEMA_VERSION = 2

PackageChanges = dict[str, tuple[str | None, str | None]]


class Reproducer(Record):
    source: str
    old_output: str
    new_output: str
    file: str | None = None


class Boundary(Record):
    """A change is absent with one release of a package, and there with the other."""

    package: str
    before: str | None
    after: str | None
    skipped: list[str] = []  # the releases between them, which cannot run the script
    with_it: PackageChanges = {}  # what had to change with the package


class Change(Record):
    kind: Literal["computation", "saved model", "crash", "course", "slowdown"]
    call: int | None = None
    source: str
    text: str
    cause: Cause | None = None
    reproducer: Reproducer | None = None
    boundary: Boundary | None = None
    known: str | None = None  # the release that is known for such a change, and the remedy
    accepted: Acceptance | None = None  # the entry of pyproject.toml that covers it
    to_accept: Acceptance | None = None  # or else one that would


class Timing(Record):
    """From a run without probes. Each pair has the old side first."""

    kind: str
    where: str
    turns: int
    ratio: float  # of the time of a step, new over old
    interval: tuple[float, float]  # of 95%
    step_seconds: tuple[float, float]
    first_step_seconds: tuple[float, float]  # from the program's start
    peak_bytes: tuple[int, int]
    gpu_peak_bytes: tuple[int, int]


class CheckedCall(Record):
    """A call of the program, together with its repeats on the same model from the same line."""

    number: int
    kind: str = "fit"
    where: str
    count: int = 1
    steps: int = 0
    planned_steps: int | None = None  # It is None if the data does not tell its length.
    explanation: Explanation | None = None
    problem: str | None = None  # why there is no explanation; only version 1 has this
    saved: SavedFile | None = None


class UpgradeCheck(Versioned):
    schema_version: int = Field(default=_SCHEMA_VERSION, alias="schema")
    script: str
    arguments: list[str] = []
    old: str  # such as "Keras 3.13.2 on TensorFlow 2.22.0"
    new: str
    packages: PackageChanges
    settings: PackageChanges = {}  # what else differs: "code", "devices" and each "$VARIABLE"
    on_cpu: bool
    simulated: bool = False  # Logical CPU devices stood in for those that a side was given.
    fits: list[CheckedCall] = []  # Besides those of `fit`, it has the calls of every other kind.
    ending: Outcome | None = None  # It is None while the check runs, and if it was interrupted.
    changes: list[Change] = []
    timing: Timing | None = None
    edit: str | None = None  # a diff that puts the wrapper in the place of the program's strategy
    notes: list[str] = []
    not_compared: list[str] = []
    environments_tried: int | None = None  # by a bisection, between the old and the new

    @property
    def ended(self) -> bool:
        """Whether both sides ran the script to its end."""
        return self.ending is Outcome.ENDED

    @property
    def open_changes(self) -> list[Change]:
        return [change for change in self.changes if not change.accepted]

    @property
    def is_unknown(self) -> bool:
        """Whether the check cannot say that nothing changed."""
        return bool(self.not_compared) or any(call.problem for call in self.fits)


def load_check(path: Path) -> UpgradeCheck:
    """Read the result of `check` or `bisect`, given the file or its folder."""
    return load(UpgradeCheck, path / CHECK_FILE if path.is_dir() else path, _SCHEMA_VERSION)
