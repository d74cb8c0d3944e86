"""A backend whose jobs are no processes, but lists of made-up reports."""

import json
from contextlib import contextmanager
from dataclasses import asdict

from gpu_matrix.environments import host
from gpu_matrix.environments.backends import base
from gpu_matrix.protocol import (
    CallReport,
    Comparison,
    Ending,
    Gap,
    Outcome,
    Report,
    Request,
    SiteReport,
    TimedTurn,
)


def use_backend(monkeypatch, backend):
    monkeypatch.setattr(host, "choose_backend", lambda *_: (backend, ""))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


class MadeUpBackend:
    """Each look at a job takes the next item of `leader` or `follower`.

    A report is written, a function is called with the job, and an `Exit` ends the job.
    """

    name = "venv"

    def __init__(self, monkeypatch):
        self.leader, self.follower = [ends()], [call(), ends()]
        self.started, self.started_for_timing = [], []
        self.step_seconds = {}  # For each side that is timed, the seconds of one step in each turn.
        use_backend(monkeypatch, self)
        monkeypatch.setattr(base, "_POLL_SECONDS", 0)

    @contextmanager
    def start(self, jobs):
        [job] = jobs
        request = Request.from_json((job.work_dir / job.arguments[-1]).read_text())
        (self.started_for_timing if request.is_timed else self.started).append((job, request))
        # A real side answers the host's suspects, however few reproducers it finds.
        items = [*(self.leader if request.leads else self.follower)]
        items += [] if request.leads else [None] * len(self.leader) + [Report(has_searched=True)]
        if request.is_timed:
            turns = self.step_seconds.get("old" if request.leads else "new", ())
            items = [*(Report(turn=TimedTurn(1, each, 10**9)) for each in turns), ends()]

        def poll():
            if not items or isinstance(items[0], base.Exit):
                return items[0] if items else None
            item = items.pop(0)
            if report := item(job) if callable(item) else item:
                with (job.work_dir / request.reports).open("a") as file:
                    print(json.dumps(asdict(report)), file=file)
            return None

        job.log.touch()
        yield [poll]

    def prepare(self, software, log):
        return "venv:made-up"

    def locate(self, mount):
        return str(mount.source)

    def close(self):
        pass


def differs(maker, random=False):
    gap = Gap(step=1, difference=0.5, scale=1)
    return SiteReport(maker, "layer output", f"output of {maker}", [maker], [], random, None, gap)


def call(*sites, number=1, kind="fit", line=9, count=1, steps=8, of=8, saved=None):
    comparison = Comparison(last_step=steps, redraws=5, sites=list(sites))
    where = f"train.py:{line}"
    return Report(call=CallReport(number, kind, where, count, steps, of, comparison, saved))


def ends(outcome=Outcome.ENDED, line=None, text="", **more):
    return Report(ending=Ending(outcome, line and f"train.py:{line}", text, **more))
