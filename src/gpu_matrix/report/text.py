"""How figures and outcomes are worded, the same in every report."""

import re
from typing import Any, TypeVar

from pydantic import BaseModel

from gpu_matrix.formats.records import CellResult, Summary

BLANK = "-"
SIMULATED_NOTE = (
    "Logical CPU devices stood in for GPUs. They share the same cores, "
    "so times show overhead, not GPU speed-up."
)

_ANSI_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
# Control characters, what XML forbids, and the marks that reverse the direction of text.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)

_Model = TypeVar("_Model", bound=BaseModel)


def printable(text: str) -> str:
    """Log text without the codes that would steer a terminal or break an XML file."""
    return _UNPRINTABLE.sub("\ufffd", _ANSI_SEQUENCE.sub("", re.sub(r"\r\n?", "\n", text)))


def printable_copy(record: _Model) -> _Model:
    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {clean(key): clean(item) for key, item in value.items()}
        if isinstance(value, list):
            return [clean(item) for item in value]
        return printable(value) if isinstance(value, str) and not value.isprintable() else value

    return type(record).model_validate(clean(record.model_dump()))


def seconds(value: float | None) -> str:
    if value is None:
        return BLANK
    if value < 0.1:
        return f"{value * 1000:.3g} ms"
    return f"{value:.2f} s" if value < 100 else f"{value:.0f} s"


def duration(value: float | None) -> str:
    if value is None or value < 100:
        return BLANK if value is None else f"{value:.0f} s"
    return f"{value / 60:.0f} min" if value < 7200 else f"{value / 3600:.1f} h"


def ratio(value: float | None) -> str:
    return BLANK if value is None else f"{value:.2f}×"


def percent(value: float | None) -> str:
    return BLANK if value is None else f"{value:.0%}"


def metric(value: float | None, name: str) -> str:
    if value is None:
        return BLANK
    return f"{value:.2%}" if name.endswith("accuracy") and 0 <= value <= 1 else f"{value:.5g}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def devices(cell: CellResult) -> str:
    if cell.plain:
        return "plain"
    return f"{cell.workers} × {cell.gpus}" if cell.workers > 1 else str(cell.gpus)


def status(cell: CellResult) -> str:
    return cell.status.replace("_", " ")


def match(cell: CellResult) -> str:
    return {True: "yes", False: "NO", None: BLANK}[cell.match]


def is_simulated(summary: Summary) -> bool:
    return summary.run.simulated or any(cell.simulated for cell in summary.cells)


def metric_heading(summary: Summary) -> str:
    names = {cell.metric for cell in summary.cells}
    return names.pop() if len(names) == 1 else "metric"


def speedup_heading(summary: Summary) -> str:
    return "speed-up (simulated)" if is_simulated(summary) else "speed-up"


def run_line(summary: Summary) -> str:
    run = summary.run
    facts = [count(len(summary.cells), "cell"), f"profile {run.profile}", f"{run.backend} backend"]
    if run.commit:
        facts.append(f"commit {run.commit[:10]}{' (dirty)' if run.dirty else ''}")
    if run.seconds is not None:
        facts.append(duration(run.seconds))
    return ", ".join(facts)
