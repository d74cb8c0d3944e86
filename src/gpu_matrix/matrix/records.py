"""The stored formats: `<out>/<cell id>/result.json` and `<out>/summary.json`.

Within one schema version fields are only ever added, so readers ignore those they do not know.
"""

from datetime import datetime
from pathlib import Path
from statistics import median
from typing import Literal

from gpu_matrix.environments.status import BackendName, Status
from gpu_matrix.replay.accepting import Acceptance as Acceptance
from gpu_matrix.replay.explanation import Difference
from gpu_matrix.stored import Record, Versioned, load

SUMMARY_FILE = "summary.json"
RESULT_FILE = "result.json"


class Provenance(Record):
    """What a cell ran on. Environment variables are never stored, as they may hold secrets."""

    image_id: str | None = None
    python: str | None = None
    packages: dict[str, str] = {}
    benchmark_sha256: str | None = None  # the workload's code and settings, not the wrapper's
    data_sha256: str | None = None
    initial_weights_sha256: str | None = None
    drawn_weights_sha256: str | None = None  # the model's own, before stored ones were loaded
    seed: int | None = None
    threads: dict[str, int] = {}  # intra_op, inter_op
    onednn: bool | None = None
    tf32: bool | None = None
    cpu: str | None = None
    cpu_generation: str | None = None
    cpu_count: int | None = None
    gpus: list[str] = []  # model names
    driver: str | None = None
    cuda: str | None = None
    cudnn: str | None = None

    @property
    def processor(self) -> str | None:
        return f"{self.cpu} ({self.cpu_generation})" if self.cpu_generation else self.cpu

    def has_cpu_of(self, other: "Provenance") -> bool:
        """If either result lacks the processor's generation, only the names are compared."""
        generations = {self.cpu_generation, other.cpu_generation} - {None}
        return self.cpu == other.cpu and len(generations) < 2


class SuiteCounts(Record):
    """How the wrapper's tests went inside a cell."""

    total: int = 0
    failed: int = 0
    skipped: int = 0
    failures: list[str] = []  # test ids


class Turn(Record):
    """The times of a few training steps, and of the fixed reference work that ran after them."""

    steps: int
    seconds: float
    cpu_seconds: float
    reference_runs: int
    reference_seconds: float
    reference_cpu_seconds: float
    serial_seconds: float  # of a second reference, which uses one core
    serial_cpu_seconds: float


class Spread(Record):
    """Whether a cell with several devices really used them."""

    cause: str | None = None  # why the model ran on one device; None if it did not
    detail: str = ""


class CellResult(Versioned):
    id: str
    tensorflow: str  # as the matrix file spells it; the exact version is in provenance.packages
    keras: str | None = None
    environment: str  # cells that share their software share this name, such as "tf2.22"
    workload: str = "mnist"
    gpus: int  # for each worker
    workers: int = 1
    plain: bool = False  # plain Keras, without the wrapper
    shards: int | None = None
    backend: BackendName
    simulated: bool
    status: Status
    reason: str | None = None  # why the status is not "passed"

    first_epoch_seconds: float | None = None  # includes tracing
    epoch_seconds: list[float] = []  # the later epochs
    history: dict[str, list[float | None]] = {}  # every epoch; None where not finite
    metric: str = "accuracy"
    accuracy: float | None = None  # the stored name of `metric_value`
    weights_sha256: str | None = None
    tests: SuiteCounts | None = None
    seconds: float | None = None  # the whole cell
    peak_memory_bytes: int | None = None
    turns: list[Turn] = []
    spread: Spread | None = None  # for a cell on several devices
    reruns: list[float | None] = []  # `metric` after perturbed runs, which measure its noise
    notes: list[str] = []  # the parts of a script that were left out
    own_strategy: bool = False  # The script's strategy has divided the work, and not the wrapper.

    # Set by the verdict.
    speedup: float | None = None  # against plain Keras in the same environment
    speedup_interval: tuple[float, float] | None = None
    efficiency: float | None = None
    match: bool | None = None  # None where it was compared with nothing

    logs: dict[str, str] = {}  # label -> path relative to <out>
    reproduce: str = ""  # a shell command
    fingerprint: str = ""  # of every input: --resume reruns a cell whose fingerprint has changed
    provenance: Provenance = Provenance()

    @property
    def metric_value(self) -> float | None:
        """`metric` on the test data."""
        return self.accuracy

    @property
    def devices(self) -> int:
        return self.gpus * self.workers

    @property
    def median_epoch_seconds(self) -> float | None:
        return median(self.epoch_seconds) if self.epoch_seconds else None


class Criteria(Record):
    """What the verdict asks of one workload's metric."""

    metric: str = "accuracy"
    higher_is_better: bool = True
    floor: float | None = None  # the worst value that passes: a ceiling where lower is better
    plain_tolerance: float  # absolute, against plain Keras in the same environment
    version_tolerance: float  # absolute, between environments
    # The user gave no tolerance for these comparisons, so they are judged by measured noise.
    measured: list[Literal["plain", "versions"]] = []


class Finding(Record):
    """What a replay found between two cells."""

    cell_a: str
    cell_b: str
    kind: str  # such as "different computation"; "unexplained" where the replay itself failed
    headline: str
    details: list[str] = []
    path: str | None = None  # the whole explanation, relative to <out>
    differences: list[Difference] = []
    not_compared: list[str] = []


CheckKind = Literal[
    "ran", "identical", "floor", "plain", "versions", "compared", "computation", "spread"
]


class Check(Record):
    """One question that the verdict asked, and its answer."""

    kind: CheckKind
    passed: bool
    message: str
    cells: list[str] = []
    finding: Finding | None = None
    accepted: Acceptance | None = None  # the entry without which it would have failed
    to_accept: Acceptance | None = None  # the entry that would cover this failure


class RunInfo(Record):
    id: str
    started: datetime
    seconds: float | None = None
    profile: str
    backend: BackendName
    backend_reason: str = ""
    simulated: bool
    commit: str | None = None
    dirty: bool | None = None
    tool_version: str = ""
    command: str = ""
    rows_left_out: list[str] = []  # the matrix's environments in which no cell was selected


class Summary(Versioned):
    verdict: Literal["pass", "fail"]
    reasons: list[str] = []  # why it failed, or what a pass has shown
    notes: list[str] = []  # what was accepted, what was not compared, and unused `accept` entries
    run: RunInfo
    criteria: dict[str, Criteria] = {}  # by workload
    checks: list[Check] = []
    cells: list[CellResult]
    baselines: list[CellResult] = []


def load_summary(path: Path) -> Summary:
    """Read a summary, given the file or the folder of its run."""
    return load(Summary, path / SUMMARY_FILE if path.is_dir() else path)


def load_result(path: Path) -> CellResult:
    """Read one cell's result, given the file or the cell's folder."""
    return load(CellResult, path / RESULT_FILE if path.is_dir() else path)
