"""Runs a program on two sides at once, and collects what they report."""

import os
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic_core import to_json

from gpu_matrix.environments.backends.base import Backend, Job
from gpu_matrix.environments.worker import Worker
from gpu_matrix.files import write_atomically
from gpu_matrix.protocol import (
    SUSPECTS_FILE,
    TO_FOLLOWER,
    TO_LEADER,
    CallReport,
    Ending,
    Outcome,
    Progress,
    Report,
    Reproduction,
    Request,
    Start,
    Suspect,
    TimedTurn,
)

LEADER, FOLLOWER = 0, 1


@dataclass
class Replay:
    """What the sides have reported so far. The lists of two have the leader first."""

    packages: list[dict[str, str]] = field(default_factory=lambda: [{}, {}])
    endings: list[Ending | None] = field(default_factory=lambda: [None, None])
    calls: dict[int, CallReport] = field(default_factory=dict)
    progress: Progress | None = None
    notes: dict[str, None] = field(default_factory=dict)
    not_compared: dict[str, None] = field(default_factory=dict)
    reproductions: list[Reproduction] = field(default_factory=list)
    has_searched: bool = False
    edits: dict[str, None] = field(default_factory=dict)
    starts: list[Start | None] = field(default_factory=lambda: [None, None])
    turns: list[list[TimedTurn]] = field(default_factory=lambda: [[], []])
    jobs: Sequence[Job] = ()  # as they were last started

    def add(self, side: int, report: Report) -> None:
        self.packages[side] = report.packages or self.packages[side]
        self.endings[side] = report.ending or self.endings[side]
        self.starts[side] = report.start or self.starts[side]
        self.progress = report.progress or self.progress
        self.has_searched |= report.has_searched
        if report.call:
            self.calls[report.call.number] = report.call
        if report.note:
            self.notes[report.note] = None
        if report.not_compared:
            self.not_compared[report.not_compared] = None
        if report.edit:
            self.edits[report.edit] = None
        if report.turn:
            self.turns[side].append(report.turn)
        if report.reproduction:
            self.reproductions.append(report.reproduction)

    @property
    def has_ended(self) -> bool:
        """Whether both sides ran the program to its end."""
        return all(ending and ending.outcome is Outcome.ENDED for ending in self.endings)

    @property
    def stopper(self) -> tuple[int, Ending] | None:
        """The side that kept the program from its end, with its ending. The leader goes first."""
        for side, ending in enumerate(self.endings):
            if ending and ending.outcome not in (Outcome.ENDED, Outcome.CUT_OFF):
                return side, ending
        return None


def replay(
    backend: Backend,
    jobs: Sequence[Job],
    requests: Sequence[Request],
    on_news: Callable[[Replay], bool] = lambda _: False,
    suspects: Callable[[Replay], list[Suspect]] = lambda _: [],
) -> Generator[None, None, Replay]:
    """Yields whenever it is waiting. The leader's job and request come first.

    The replay is given up as soon as `on_news` returns True. Once the program has ended, the sides
    search for a reproducer of each of `suspects`.
    """
    jobs = list(jobs)
    while True:
        found = Replay(jobs=jobs)
        with ExitStack() as processes:
            workers = start_sides(backend, jobs, requests, processes)
            while not _is_over(workers):
                yield
                if collect(workers, found) and on_news(found):
                    return found
            if wanted := all(found.endings) and suspects(found):
                yield from _search(workers, found, wanted, requests[FOLLOWER].limits.search_seconds)
        again = [
            replace(job, variables={**job.variables, **(ending.variables if ending else {})})
            for job, ending in zip(jobs, found.endings, strict=True)
        ]
        if again == jobs:
            return found
        jobs = again


def start_sides(
    backend: Backend, jobs: Sequence[Job], requests: Sequence[Request], processes: ExitStack
) -> list[Worker]:
    jobs[LEADER].work_dir.mkdir(parents=True, exist_ok=True)
    shared = tempfile.TemporaryDirectory(dir=jobs[LEADER].work_dir, ignore_cleanup_errors=True)
    folder = Path(processes.enter_context(shared))
    for name in (TO_FOLLOWER, TO_LEADER):
        os.mkfifo(folder / name)
        (folder / name).chmod(0o666)  # A container may have another user.
    return [
        Worker(
            backend,
            # The two sides may share a GPU, so neither may take all its memory.
            replace(
                job,
                work_dir=folder,
                variables={**job.variables, "TF_FORCE_GPU_ALLOW_GROWTH": "true"},
            ),
            replace(request, reports=f"{role}.reports", leads=role == "leader"),
            processes,
        )
        for job, request, role in zip(jobs, requests, ("leader", "follower"), strict=True)
    ]


def tell(workers: Sequence[Worker], file: str, message: object) -> None:
    """Write a file for which the sides are waiting."""
    write_atomically(workers[LEADER].folder / file, to_json(message), mode=0o644)


def collect(workers: Sequence[Worker], found: Replay) -> bool:
    """Add the new reports to `found`, and say whether there were any."""
    reports = [(side, report) for side, worker in enumerate(workers) for report in worker.news()]
    for side, report in reports:
        found.add(side, report)
    return bool(reports)


def _is_over(workers: Sequence[Worker]) -> bool:
    """A side that has ended waits for the other, unless nothing can come of that."""
    endings = [worker.ending for worker in workers]
    is_hopeless = any(
        each and each.outcome in (Outcome.RESTART, Outcome.REFUSED) for each in endings
    )
    return all(endings) or is_hopeless or any(worker.has_exited for worker in workers)


def _search(
    workers: Sequence[Worker], found: Replay, suspects: list[Suspect], seconds: float
) -> Generator[None, None, None]:
    tell(workers, SUSPECTS_FILE, suspects)
    # The sides stop between two candidates, so the last one may run past the limit.
    deadline = time.monotonic() + 2 * seconds
    while not (found.has_searched or any(each.has_exited for each in workers)):
        if time.monotonic() > deadline:
            return
        yield
        collect(workers, found)
