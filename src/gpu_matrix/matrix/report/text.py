"""How figures and outcomes are worded, the same in every report."""

from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import BaseModel

from gpu_matrix.environments.status import Status
from gpu_matrix.matrix.records import CellResult, Summary
from gpu_matrix.matrix.verdict.pairs import WRAPPER
from gpu_matrix.terminal import printable

BLANK = "-"
_WIDEST_INTERVAL = 1.3  # A speed-up is noisy if its interval's ends have a larger ratio.
_REMEDIES = {
    "versions": "Where two versions differ, keep the earlier one or change the part that is named.",
    WRAPPER: "Where the wrapper differs from plain Keras, train without it and report the fault.",
    "spread": "Where a cell ran on one device, remove the cause that is named.",
}
SIMULATED_NOTE = (
    "Logical CPU devices stood in for GPUs. They share the same cores, "
    "so times show overhead, not GPU speed-up."
)


_Model = TypeVar("_Model", bound=BaseModel)


def with_each_text(record: _Model, change: Callable[[str, str], str]) -> _Model:
    """A copy in which every text, at any depth, is `change(name of its field, text)`."""

    def visit(field: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {visit("", key): visit(key, item) for key, item in value.items()}
        if isinstance(value, list):
            return [visit(field, item) for item in value]
        return change(field, value) if isinstance(value, str) else value

    return type(record).model_validate(visit("", record.model_dump()))


def printable_copy(record: _Model) -> _Model:
    return with_each_text(record, lambda _, text: text if text.isprintable() else printable(text))


def seconds(value: float | None) -> str:
    if value is None:
        return BLANK
    if value < 0.1:
        return f"{value * 1000:.3g} ms"
    return f"{value:.2f} s" if value < 100 else f"{value:.0f} s"


def duration(value: float) -> str:
    if value < 100:
        return f"{value:.0f} s"
    return f"{value / 60:.0f} min" if value < 7200 else f"{value / 3600:.1f} h"


def speedup(cell: CellResult) -> str:
    ratio = BLANK if cell.speedup is None else f"{cell.speedup:.2f}×"
    if cell.speedup_interval is None:
        return ratio
    low, high = cell.speedup_interval
    return f"{ratio} ({low:.2f} to {high:.2f}{', noisy' if is_noisy(cell) else ''})"


def is_noisy(cell: CellResult) -> bool:
    low, high = cell.speedup_interval or (1, 1)
    return high > _WIDEST_INTERVAL * low


def what_to_do(summary: Summary) -> str:
    """The advice that leads up to the entries for `accept`."""
    entries = [check.to_accept for check in summary.checks if check.to_accept]
    kinds = {
        "spread" if e.check == "spread" else WRAPPER if WRAPPER in e.between else "versions"
        for e in entries
    }
    accept = "To accept what you have reviewed, add its entry to the matrix file, with your reason:"
    return " ".join([*(remedy for kind, remedy in _REMEDIES.items() if kind in kinds), accept])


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


def is_simulated(summary: Summary) -> bool:
    return summary.run.simulated or any(cell.simulated for cell in summary.cells)


def speedup_heading(summary: Summary) -> str:
    return "speed-up (simulated)" if is_simulated(summary) else "speed-up"


def run_line(summary: Summary) -> str:
    run = summary.run
    facts = [count(len(summary.cells), "cell")]
    if skipped := sum(cell.status is Status.SKIPPED for cell in summary.cells):
        facts.append(f"{skipped} of them skipped")
    if run.rows_left_out:
        facts.append(f"{count(len(run.rows_left_out), 'row')} left out")
    facts += [f"profile {run.profile}", f"{run.backend} backend"]
    if run.commit:
        facts.append(f"commit {run.commit[:10]}{' (dirty)' if run.dirty else ''}")
    if run.seconds is not None:
        facts.append(duration(run.seconds))
    return ", ".join(facts)
