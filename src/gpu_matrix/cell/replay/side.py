"""One of the two runs of a program: its events, its reports to the host, and its end."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from gpu_matrix.cell import frames
from gpu_matrix.cell.inventory import Inventory
from gpu_matrix.cell.replay.budget import Budget, Updates
from gpu_matrix.cell.replay.channel import END, Channel, Message
from gpu_matrix.cell.replay.layer_calls import LayerCall
from gpu_matrix.cell.replay.observations import Observations
from gpu_matrix.cell.replay.rows import RowComparison
from gpu_matrix.cell.replay.sites import Activity
from gpu_matrix.cell.reports import Reporter, own_failure
from gpu_matrix.protocol import (
    OWN_CODE,
    CallReport,
    Ending,
    Outcome,
    Progress,
    Report,
    Request,
    SavedFile,
)

_PROGRESS_SECONDS, _REPORT_SECONDS = 1, 5


@dataclass(frozen=True)
class Sample:
    """What a reproducer needs to know of a step in which something differed."""

    activity: Activity
    inventory: Inventory
    layer_calls: list[LayerCall]
    losses: list[tuple[Any, np.ndarray, np.ndarray]]  # each with its labels and predictions
    batch: Any  # It is None outside Keras's loops.


@dataclass(eq=False)
class Call:
    """What is known of one call of the program. Its repeats from the same line count with it."""

    number: int
    kind: str  # such as "fit", "save" or "own code"
    where: str | None
    count: int = 0
    steps: int = 0  # Validation steps are left out.
    planned_steps: int | None = 0  # It is None if the data does not tell its length.
    steps_by_activity: Counter[str] = field(default_factory=Counter)
    file: SavedFile | None = None
    updates: Updates = field(default_factory=Updates)
    observations: Observations = field(default_factory=Observations)
    data: dict[str, RowComparison] = field(default_factory=dict)  # by the name of the data
    samples: dict[Activity, Sample] = field(default_factory=dict)
    trains: bool = False
    has_changed: bool = False  # The follower has told of a difference that is not random.
    row_bytes: int = 0  # the activations and gradients of one row in the latest step

    @property
    def progress(self) -> Progress:
        return Progress(
            self.number, self.kind, self.where, self.count, self.steps, self.planned_steps
        )


class Side:
    def __init__(self, request: Request, folder: Path, channel: Channel, report: Reporter) -> None:
        self.request, self.leads = request, request.leads
        self.folder, self.channel, self.report = folder, channel, report
        self.budget = Budget(request.limits)
        self.calls: dict[Hashable, Call] = {}
        self.has_shortened = False
        self.before_a_call: Callable[[], None] = lambda: None
        self.after_the_end: Callable[[], None] = lambda: None
        self._other_has_ended = False
        self._progress_at = self._reported_at = 0.0

    def begin(self, kind: str, subject: Hashable = None) -> Call:
        """The event of a call. A loop of the program's own that uses up the budget ends here."""
        self.before_a_call()
        where = frames.where()
        call = self.call_at(kind, where, subject)
        if self.leads and self.budget.is_spent_at(f"{kind} {where}"):
            needs_updates = call.steps and not call.updates.are_enough
            if not needs_updates:
                self.end(Ending(Outcome.STOPPED, where))
        self.event("runs a step of its own" if kind == OWN_CODE else f"calls {kind}", where=where)
        call.count += 1
        return call

    def call_at(self, kind: str, where: str | None, subject: Hashable) -> Call:
        return self.calls.setdefault((kind, where, subject), Call(len(self.calls) + 1, kind, where))

    def event(self, kind: str, **facts: Any) -> Message:
        """Both sides get the leader's facts. `kind` completes the sentence "The side ..."."""
        if self.leads:
            if self.channel.has_message():  # The follower speaks unasked only when it has ended.
                self._meet(self.channel.receive(), kind)
            self.channel.send({"kind": kind, **facts})
            return facts
        return self._meet(self.channel.receive(), kind)

    def answer(self, **facts: Any) -> Message:
        """Both sides get the follower's facts."""
        if self.leads:
            return self._meet(self.channel.receive(), "answers")
        self.channel.send({"kind": "answers", **facts})
        return facts

    def _meet(self, theirs: Message, kind: str) -> Message:
        if theirs["kind"] == kind:
            return theirs
        self._other_has_ended = theirs["kind"] == END
        if self._other_has_ended and (self.leads or theirs["outcome"] != Outcome.ENDED):
            self.end(Ending(Outcome.CUT_OFF))
        at = f" at {theirs['where']}" if theirs.get("where") else ""
        self.part("ends" if self._other_has_ended else theirs["kind"] + at, kind)

    def part(self, leader_does: str, follower_does: str) -> NoReturn:
        self.end(Ending(Outcome.PARTED, frames.where(), follower_does, leader_does))

    def fail(self, error: Exception) -> NoReturn:
        """End on an error of our own, which must not reach the program and pass for its crash."""
        if isinstance(error, EOFError):  # The leader ended in the middle of an event.
            self._other_has_ended = True
            self.end(Ending(Outcome.CUT_OFF))
        self.end(own_failure(error))

    def keep_host_informed(self, call: Call, at_once: bool = False) -> None:
        """A new difference is reported at once, and all else now and then."""
        now = time.monotonic()
        if self.leads:
            return
        if now - self._progress_at > _PROGRESS_SECONDS:
            self._progress_at = now
            self.report(Report(progress=call.progress))
        if at_once or call.observations.has_news or now - self._reported_at > _REPORT_SECONDS:
            self._reported_at = now
            seen = call.observations.report(call.steps)
            whole = CallReport(
                **asdict(call.progress), comparison=seen, saved=call.file, trains=call.trains
            )
            self.report(Report(call=whole))

    def finish(self) -> NoReturn:
        """The program has run to its end."""
        if not self.leads:
            theirs = self.channel.receive()
            if theirs["kind"] != END:
                self._meet(theirs, "ends")
            self._other_has_ended = True
        self.end(Ending(Outcome.ENDED))

    def end(self, ending: Ending) -> NoReturn:
        """End the process where it stands, so that no handler of the program's can go on."""
        for call in () if self.leads else self.calls.values():
            for data in call.data.values():
                data.conclude()
            self.keep_host_informed(call, at_once=True)
        ending.has_shortened = self.has_shortened
        self.report(Report(ending=ending))
        self.channel.send({"kind": END, "outcome": ending.outcome})
        while not self._other_has_ended:
            self._other_has_ended = self.channel.receive()["kind"] == END
        # A new thread is outside any graph, tape or strategy that the program has entered.
        thread = threading.Thread(target=self.after_the_end)
        thread.start()
        thread.join()
        os._exit(0)
