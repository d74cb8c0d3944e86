"""The stored `explanation.json`: where two sides differ, and why."""

from enum import StrEnum
from pathlib import Path

from gpu_matrix.stored import Record, Versioned, load

EXPLANATION_FILE = "explanation.json"


class Kind(StrEnum):
    """How two sides differ, from the least to the most serious."""

    IDENTICAL = "identical"
    ROUNDING = "rounding only"
    RANDOM_STREAM = "different random stream"
    COMPUTATION = "different computation"

    @property
    def severity(self) -> int:
        return list(Kind).index(self)


class Place(Record):
    step: int  # It is 0 outside the steps.
    difference: float | None  # the largest of any entry, or None where `detail` says why not
    scale: float  # the first side's largest entry, or for a weight the largest of its update
    detail: str | None = None
    stage: str
    site: str


class Cause(Place):
    """The first place where one layer, loss or optimizer differs, and the others where it does."""

    kind: Kind
    source: str
    also: list[Place] = []


class Difference(Record):
    """One cause of a different computation."""

    source: str  # such as "layer dense (Dense)"
    text: str
    places: list[str] = []
    size: float | None = None  # the largest gap, as a share of the values at its place


class Explanation(Versioned):
    cell_a: str
    cell_b: str
    kind: Kind
    causes: list[Cause]  # beyond rounding, earliest first
    first_rounding: Place | None = None
    steps: int
    sites: int  # compared in each step
    simulated: bool = False
    packages: dict[str, tuple[str | None, str | None]] = {}  # those that differ
    notes: list[str] = []
    not_compared: list[str] = []
    fingerprint: str = ""  # It tells --resume whether both cells are still the same.


def load_explanation(path: Path) -> Explanation:
    """Read an explanation, given the file or its folder."""
    return load(Explanation, path / EXPLANATION_FILE if path.is_dir() else path)
