"""The stored formats: `<out>/<cell id>/result.json` and `<out>/summary.json`.

Within one schema version fields are only ever added, so readers ignore those they do not know.
"""

from datetime import datetime
from enum import StrEnum
from pathlib import Path
from statistics import median
from typing import Literal

from gpu_matrix.formats.stored import Record, Versioned, load

SUMMARY_FILE = "summary.json"
RESULT_FILE = "result.json"

BackendName = Literal["docker", "venv"]


class Status(StrEnum):
    PASSED = "passed"  # it ran to the end and its tests passed; the verdict judges its figures
    FAILED = "failed"  # a test or the benchmark failed
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    BUILD_FAILED = "build_failed"
    ENGINE_LOST = "engine_lost"
    DISK_FULL = "disk_full"
    INTERRUPTED = "interrupted"
    MISSING = "missing"  # it was expected and has no result
    SKIPPED = "skipped"  # the host has too few GPUs for it


class Provenance(Record):
    """What a cell ran on. Named facts only: the process environment is never stored."""

    image_id: str | None = None
    python: str | None = None
    packages: dict[str, str] = {}
    benchmark_sha256: str | None = None  # the workload's code and settings, not the wrapper's
    data_sha256: str | None = None
    initial_weights_sha256: str | None = None
    seed: int | None = None
    threads: dict[str, int] = {}  # intra_op, inter_op
    onednn: bool | None = None
    tf32: bool | None = None
    cpu: str | None = None
    cpu_count: int | None = None
    gpus: list[str] = []  # model names
    driver: str | None = None
    cuda: str | None = None
    cudnn: str | None = None


class SuiteCounts(Record):
    """How the wrapper's tests went inside a cell."""

    total: int = 0
    failed: int = 0
    skipped: int = 0
    failures: list[str] = []  # test ids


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

    # Set by the verdict.
    speedup: float | None = None  # against plain Keras in the same environment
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


class Finding(Record):
    """What `gpu-matrix explain` found between two cells."""

    cell_a: str
    cell_b: str
    kind: str  # such as "different computation"; "unexplained" where the replay itself failed
    headline: str
    details: list[str] = []
    path: str | None = None  # the whole explanation, relative to <out>


class Check(Record):
    """One question that the verdict asked, and its answer."""

    kind: Literal["ran", "identical", "floor", "plain", "versions", "compared"]
    passed: bool
    message: str
    cells: list[str] = []
    finding: Finding | None = None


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


class Summary(Versioned):
    verdict: Literal["pass", "fail"]
    reasons: list[str] = []  # why it failed; on a pass, what was shown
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
