"""A summary arranged as the reports show it: by workload, then version, then device count."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpu_matrix.environments.status import Status
from gpu_matrix.matrix.records import CellResult, Finding, Summary
from gpu_matrix.matrix.report import text
from gpu_matrix.matrix.verdict.pairs import group
from gpu_matrix.replay import accepting

Outcome = Literal["pass", "fail", "skip"]


class Column(NamedTuple):
    """Plain Keras sorts first, then one worker's counts, then those of several workers."""

    wrapped: bool
    workers: int
    gpus: int

    @classmethod
    def of(cls, cell: CellResult) -> "Column":
        return cls(not cell.plain, cell.workers, cell.gpus)


@dataclass(frozen=True)
class Entry:
    """A result, with the messages of the checks that it failed."""

    cell: CellResult
    failures: list[str]

    @property
    def outcome(self) -> Outcome:
        if self.cell.status is Status.SKIPPED:
            return "skip"
        return "fail" if self.failures or self.cell.status is not Status.PASSED else "pass"

    @property
    def label(self) -> str:
        if self.cell.status is not Status.PASSED:
            return text.status(self.cell)
        if self.cell.match is False:
            return "mismatch"
        return "failed" if self.failures else "passed"


@dataclass
class Grid:
    """One workload's entries, by environment and column."""

    workload: str
    metric: str
    rows: dict[str, dict[Column, Entry]] = field(default_factory=dict)

    @property
    def columns(self) -> list[Column]:
        return sorted({column for row in self.rows.values() for column in row})

    @property
    def entries(self) -> list[Entry]:
        return [row[column] for row in self.rows.values() for column in sorted(row)]


def entries(summary: Summary) -> list[Entry]:
    """Every cell and baseline, each baseline just before the cells of its version."""
    failures = defaultdict(list)
    for check in summary.checks:
        if not check.passed:
            for cell_id in check.cells:
                failures[cell_id].append(check.message)
    rows = group((*summary.cells, *summary.baselines), lambda c: (c.workload, c.environment))
    return [Entry(cell, failures[cell.id]) for row in rows for cell in sorted(row, key=Column.of)]


def grids(summary: Summary) -> list[Grid]:
    by_workload: dict[str, Grid] = {}
    for entry in entries(summary):
        cell = entry.cell
        grid = by_workload.setdefault(cell.workload, Grid(cell.workload, cell.metric))
        grid.rows.setdefault(cell.environment, {})[Column.of(cell)] = entry
    return list(by_workload.values())


def findings(summary: Summary) -> list[Finding]:
    by_pair = {(c.finding.cell_a, c.finding.cell_b): c.finding for c in summary.checks if c.finding}
    return list(by_pair.values())


def remarks(summary: Summary) -> list[str]:
    """The notes that every report shows, whether the run passed or failed."""
    lines = list(summary.notes)
    if noisy := sum(map(text.is_noisy, summary.cells)):
        lines.append(f"The host was too noisy to tell the speed-up of {text.count(noisy, 'cell')}.")
    if rows := summary.run.rows_left_out:
        lines.append(f"The profile or --only left out: {', '.join(rows)}.")
    return lines


def entries_to_accept(summary: Summary) -> str:
    """The lines of a matrix file that would cover the failed checks, if any would."""
    wanted = {c.to_accept.model_dump_json(): c.to_accept for c in summary.checks if c.to_accept}
    return accepting.as_yaml(list(wanted.values())) if wanted else ""


def table(summary: Summary) -> tuple[list[str], list[tuple[Entry, list[str]]]]:
    """The headings and rows that the terminal and the Markdown summary share."""
    rows = entries(summary)
    name_workloads = len({entry.cell.workload for entry in rows}) > 1
    metrics = {cell.metric for cell in summary.cells}
    headings = ["version", "devices", "epoch time", text.speedup_heading(summary)]
    headings += [metrics.pop() if len(metrics) == 1 else "metric", "match", "status"]

    def values(entry: Entry) -> list[str]:
        cell = entry.cell
        return [
            f"{cell.environment} {cell.workload}" if name_workloads else cell.environment,
            text.devices(cell),
            text.seconds(cell.median_epoch_seconds),
            text.speedup(cell),
            text.metric(cell.metric_value, cell.metric),
            {True: "yes", False: "NO", None: text.BLANK}[cell.match],
            entry.label,
        ]

    return headings, [(entry, values(entry)) for entry in rows]
