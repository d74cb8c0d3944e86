"""Gathers what the verdict needs beside the cells' results: replays, and the metric's noise."""

import tempfile
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpu_matrix import assets
from gpu_matrix.environments.backends.base import Lane
from gpu_matrix.environments.worker import Worker
from gpu_matrix.errors import (
    DiskFullError,
    EngineLostError,
    HostError,
    ReplayFailedError,
    ResultsError,
)
from gpu_matrix.matrix.cells import Cell
from gpu_matrix.matrix.records import RESULT_FILE, CellResult, Finding, load_result
from gpu_matrix.matrix.replays.pair import finding_of, folder_for, job_for, replay_cells
from gpu_matrix.matrix.run.expected import criteria_of
from gpu_matrix.matrix.run.host import MatrixHost
from gpu_matrix.matrix.run.run_folder import EXPLANATIONS
from gpu_matrix.matrix.verdict.computation import UNEXPLAINED, ReplayResults
from gpu_matrix.matrix.verdict.judging import pairs_judged_by_noise
from gpu_matrix.matrix.verdict.noise import reruns_wanted
from gpu_matrix.matrix.verdict.pairs import Pair, group, pairs_of
from gpu_matrix.protocol import Outcome, Request
from gpu_matrix.replay.explanation import load_explanation
from gpu_matrix.stored import save

_STEPS = 20
# Batches are cut to fit, so a replay takes about the same time whatever the batch size.
_STEP_BYTES = 8 * 2**20


class Gatherer:
    """Adds findings to `replayed`, and reruns to `results`."""

    def __init__(
        self,
        host: MatrixHost,
        cells: Sequence[Cell],
        results: Mapping[str, CellResult],
        replayed: ReplayResults,
        show: Callable[[str], None],
    ) -> None:
        self._host = host
        self._cells = {cell.id: cell for cell in cells}
        self._results = results
        self._replayed = replayed
        self._show = show

    def lanes(self) -> list[Lane]:
        ordered = (self._results[cell_id] for cell_id in self._cells)
        return [self._lane(each) for each in group(ordered, lambda result: result.workload)]

    def _lane(self, results: Sequence[CellResult]) -> Lane:
        pairs = pairs_of(results)
        for pair in (pair for pair in pairs if pair.ids not in self._replayed.findings):
            self._replayed.findings[pair.ids] = yield from self._replay(pair)
        criteria = criteria_of(self._cells.values())
        for pair in pairs_judged_by_noise(pairs, criteria, self._replayed):
            yield from self._measure_noise(pair)

    def _replay(self, pair: Pair) -> Generator[None, Any, Finding]:
        """Reuse the explanation that an earlier run has kept, if the cells have not changed."""
        a, b = (self._cells[cell_id] for cell_id in pair.ids)
        host, folder = self._host, folder_for(self._host, a, b)
        fingerprint = assets.digest((result.fingerprint, result.weights_sha256) for result in pair)
        with suppress(ResultsError):
            if (kept := load_explanation(folder)).fingerprint == fingerprint:
                return finding_of(kept, folder, host.out)
        self._show(f"Replaying {a.id} against {b.id}")
        try:
            explanation = yield from replay_cells(host, a, b, _STEPS, _STEP_BYTES, fingerprint)
        except (EngineLostError, DiskFullError):
            raise
        except (HostError, ReplayFailedError) as error:
            headline = str(error).replace(f"{host.out}/", "")
            return Finding(cell_a=a.id, cell_b=b.id, kind=UNEXPLAINED, headline=headline)
        return finding_of(explanation, folder, host.out)

    def _measure_noise(self, pair: Pair) -> Lane:
        while wanted := reruns_wanted(pair):
            for result, count in zip(pair, wanted, strict=True):
                for trial in range(len(result.reruns) + 1, count + 1):
                    self._show(f"{result.id}: measuring the noise in its {result.metric}")
                    if not (values := (yield from self._rerun(self._cells[result.id], trial))):
                        return
                    self._add_reruns(result, values)

    def _rerun(self, cell: Cell, trial: int) -> Generator[None, Any, list[float | None]]:
        """The metric of a perturbed run, or nothing if it did not finish."""
        host, value = self._host, None
        with ExitStack() as stack:
            log = host.out / EXPLANATIONS / f"{cell.id}.log"
            job = job_for(host, cell, log, stack.enter_context(host.lease(cell.gpus)))
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=host.scratch)))
            request = Request("rerun.reports", trial=trial)
            worker = Worker(host.backend, replace(job, work_dir=folder), request, stack)
            while worker.ending is None:
                yield
                for report in worker.news():
                    value = value if report.ending else report.metric_value
        return [value] if worker.ending.outcome is Outcome.ENDED else []

    def _add_reruns(self, result: CellResult, values: list[float | None]) -> None:
        """Its tests may have ended meanwhile, and left a newer copy of the result."""
        result.reruns = self._results[result.id].reruns = [*result.reruns, *values]
        path = self._host.out / result.id / RESULT_FILE
        with suppress(ResultsError):
            save(load_result(path).model_copy(update={"reruns": result.reruns}), path)
