"""Everything that passes between the host and a cell. It needs only the standard library."""

import json
import os
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

SPEC_VARIABLE = "GPU_MATRIX_CELL"
LEGACY_VARIABLE = "TF_USE_LEGACY_KERAS"

# Written in the cell's working directory.
PROGRESS_FILE = "progress.txt"
INITIAL_WEIGHTS_FILE = "initial-weights.npz"

GENERATED = "generated"
"""The folder in an editable project's metadata with the files that its build adds to the source."""
NEARLY_FULL_BYTES = 2**16  # A disk with less room than this counts as full.


class CellError(Exception):
    """The cell is not what the host asked for, or its workload cannot be used."""


_TOOL_FOLDERS = {".git", ".hg", ".nox", ".tox", "node_modules", "__pycache__"}


@dataclass(frozen=True)
class NotebookCell:
    number: int  # among the cells of every kind
    source: str
    may_fail: bool = False


@dataclass(frozen=True)
class ScriptSpec:
    """Every path is absolute, and as the user's own shell sees it."""

    path: str  # It is empty for a module of an installed package.
    folder: str  # where it starts
    arguments: list[str] = field(default_factory=list)
    import_paths: list[str] = field(default_factory=list)
    own_epochs: bool = True  # or else a cell trains for as many as the matrix says
    module: str | None = None  # If given, it runs as with `python -m`.
    command: str | None = None  # If given, it calls the function that `entry` names.
    entry: str = ""
    cells: list[NotebookCell] | None = None  # If given, it is a notebook.

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "ScriptSpec":
        cells: Any = fields["cells"] and [NotebookCell(**each) for each in fields["cells"]]
        return cls(**fields | {"cells": cells})


def is_tool_folder(folder: Path) -> bool:
    """Whether it is an environment or a tool's cache, and so holds none of a script's own files."""
    marks = ("pyvenv.cfg", "conda-meta")
    return folder.name in _TOOL_FOLDERS or any(os.path.lexists(folder / mark) for mark in marks)


@dataclass(frozen=True)
class WorkloadSpec:
    module: str = "multi_gpu_bench.models.mnist_cnn"
    file: str | None = None  # takes the place of `module`
    folder: str | None = None  # holds the modules that the workload may import
    function: str = "workload"
    metric: str = "accuracy"
    data: dict[str, str] = field(default_factory=dict)
    script: ScriptSpec | None = None  # takes the place of `module` and `file`


@dataclass(frozen=True)
class CellSpec:
    id: str
    tensorflow: str
    keras: str | None = None
    legacy_keras: bool = False
    gpus: int = 1
    workers: int = 1
    simulated: bool = True
    plain: bool = False
    shards: int | None = None
    epochs: int = 3
    batch_size: int = 128
    train_rows: int | None = None
    seed: int = 0
    threads: int = 2
    workload: WorkloadSpec = WorkloadSpec()
    initial_weights: str | None = None  # None for the first cell of a run, which stores them

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def read_spec() -> CellSpec:
    """The spec of the cell that this process runs in."""
    if SPEC_VARIABLE not in os.environ:
        raise CellError(f"{SPEC_VARIABLE} is not set: start this through gpu-matrix.")
    fields = json.loads(os.environ[SPEC_VARIABLE])
    script = fields["workload"].pop("script", None)
    workload = WorkloadSpec(**fields["workload"], script=script and ScriptSpec.from_fields(script))
    return CellSpec(**{**fields, "workload": workload})


def report_progress(text: str, folder: Path = Path()) -> None:
    """The host shows this beside the cell's name."""
    (folder / PROGRESS_FILE).write_text(text, encoding="utf-8")


# A replay. The host writes a request for each side, and each side appends lines of reports.

OWN_CODE = "own code"
"""The kind of a call that is a step of the program's own, outside Keras's loops."""

TO_FOLLOWER, TO_LEADER = "to-follower.pipe", "to-leader.pipe"
# The host writes these while the sides run.
SUSPECTS_FILE, TIMED_FILE = "suspects.json", "timed.json"


@dataclass(frozen=True)
class Limits:
    """How much training a replay follows."""

    seconds: float = 120
    search_seconds: float = 40  # for all the reproducers of one check
    steps: int | None = None  # If given, it bounds each `fit` in place of the time.
    extra_steps: int = 0  # what a `fit` may take beyond `steps`, so that it keeps its epochs
    step_bytes: int | None = None  # If given, batches are cut so that their activations fit.


@dataclass(frozen=True)
class Timed:
    """The steps to time."""

    trains: bool  # or else the program only runs its models
    method: str | None = None  # "fit", "evaluate" or "predict". Without one, every step counts.
    position: int = 0  # among the program's calls of that method
    most_steps_per_turn: int = 1000


@dataclass(frozen=True)
class Request:
    """What one process is to do. Without a script it runs the workload of its cell."""

    reports: str  # the file to append them to, in the working directory
    leads: bool = True
    limits: Limits = Limits()
    script: ScriptSpec | None = None
    tries_files: bool = False  # The follower loads the model files that the leader writes.
    devices: int | None = None  # If given, the program gets so many, whatever it asks for.
    keeps_strategy: bool = True  # or else the wrapper takes the place of the program's own
    other_code: bool = False  # The other side runs another version of the program.
    other_devices: bool = False  # The other side has another number of them.
    trial: int | None = None  # If given, it replays nothing, and trains a perturbed run alone.
    is_timed: bool = False  # It compares nothing, and takes turns at the steps in TIMED_FILE.

    @property
    def may_work_otherwise(self) -> bool:
        """Whether the other side may reach the same result by another way."""
        return self.other_code or self.other_devices

    @classmethod
    def from_json(cls, text: str) -> "Request":
        fields = json.loads(text)
        script = fields["script"] and ScriptSpec.from_fields(fields["script"])
        return cls(**fields | {"limits": Limits(**fields["limits"]), "script": script})


@dataclass
class Gap:
    step: int  # It is 0 outside the steps.
    difference: float | None  # the largest of any entry, or None where `detail` says why not
    scale: float  # the leader's largest entry, or for a weight the largest of its update
    detail: str | None = None
    only_in: str | None = None  # With "a" or "b", `detail` says what only that side does.


@dataclass
class Draw:
    """The leader's value at a random site, among the follower's redraws of one step."""

    nearest: bool  # whether the follower's own draw is nearer to it than every redraw
    ranks: dict[str, float]  # by statistic: how many redraws are below it


@dataclass
class Moment:
    """A statistic of some random values, with its mean, variance and count on each side."""

    statistic: str
    a: tuple[float, float, int]
    b: tuple[float, float, int]


@dataclass
class SiteReport:
    key: str
    stage: str
    label: str
    makers: list[str]  # One of these computed the value.
    others: list[str] = field(default_factory=list)  # These had a hand in it.
    random: bool = False
    first_rounding: Gap | None = None
    first_difference: Gap | None = None
    draws: list[Draw] = field(default_factory=list)
    moments: list[Moment] = field(default_factory=list)


@dataclass(frozen=True)
class LoneVariable:
    """A variable that only one side has."""

    label: str
    maker: str
    trainable: bool


@dataclass(frozen=True)
class Unpaired:
    side: str  # "a" or "b"
    does: str  # what only that side does, such as "logs accuracy"


@dataclass
class Comparison:
    """What the follower has seen in one call. The sites are in the order of the work."""

    last_step: int
    redraws: int
    sites: list[SiteReport]
    rows: int | None = None  # to which batches were cut, if they were
    only_in_a: list[LoneVariable] = field(default_factory=list)
    only_in_b: list[LoneVariable] = field(default_factory=list)
    unpaired: list[Unpaired] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)


@dataclass
class SavedFile:
    """What came of loading a file of the leader's in the follower."""

    outcome: str  # "same", "loads", "differs", "fails" or "not tried"
    file: str | None = None
    detail: str = ""


@dataclass
class Progress:
    """A call of the program, together with its repeats on the same model from the same line."""

    number: int
    kind: str  # such as "fit", "save" or "own code"
    where: str | None  # such as train.py:12
    count: int
    steps: int
    planned_steps: int | None  # It is None if the data does not tell its length.


@dataclass
class CallReport(Progress):
    comparison: Comparison
    saved: SavedFile | None
    trains: bool = False


class Outcome(StrEnum):
    ENDED = "ended"  # The program ran to its end.
    CRASHED = "crashed"
    PARTED = "parted"  # The follower does `text` where the leader does `other`.
    STOPPED = "stopped"  # A loop of the program's own has used up the budget.
    CUT_OFF = "cut off"  # The other side could not go on.
    REFUSED = "refused"  # The program cannot be followed, for the reason in `text`.
    RESTART = "restart"  # The program must start again, with `variables` set.
    FAILED = "failed"  # The replay went wrong, through no fault of the program's.


@dataclass
class Ending:
    outcome: Outcome
    where: str | None = None
    text: str = ""
    other: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    has_shortened: bool = False  # Some of the training was left out before this.


@dataclass
class Suspect:
    """A cause for which the host wants a reproducer."""

    call: int
    source: str
    stage: str
    site: str
    detail: str


@dataclass
class Reproduction:
    suspect: int  # its position in the host's list
    source: str
    old_output: str
    new_output: str


@dataclass
class Start:
    """A program's way from its first line to the end of TensorFlow's import."""

    seconds: float
    peak_bytes: int


@dataclass
class TimedTurn:
    """Some steps that a side took while the other stood still.

    The first turn is the way from the end of TensorFlow's import to the end of the first step.
    """

    steps: int
    seconds: float
    peak_bytes: int
    gpu_peak_bytes: int = 0


@dataclass
class Report:
    """One line from a side. It fills in only one of the fields."""

    packages: dict[str, str] | None = None  # Among them is tf-keras only if that is its Keras.
    progress: Progress | None = None
    call: CallReport | None = None  # It replaces any earlier report with the same number.
    note: str | None = None
    not_compared: str | None = None  # a whole part of the program
    metric_value: float | None = None  # of a perturbed run
    start: Start | None = None
    turn: TimedTurn | None = None
    edit: str | None = None  # a diff that puts the wrapper in the place of a strategy
    ending: Ending | None = None
    reproduction: Reproduction | None = None
    has_searched: bool = False  # No more reproductions will come.
