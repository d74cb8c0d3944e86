"""Runs one cell's benchmark, and reads what it leaves behind."""

import json
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpu_matrix.environments.backends.base import Outcome, run_jobs
from gpu_matrix.environments.backends.gpus import Gpu
from gpu_matrix.environments.status import Status
from gpu_matrix.files import write_atomically
from gpu_matrix.matrix.cells import Cell
from gpu_matrix.matrix.records import CellResult
from gpu_matrix.matrix.run.host import MatrixHost
from gpu_matrix.matrix.run.pytest_jobs import pytest_arguments, read_junit
from gpu_matrix.matrix.run.run_folder import BENCHMARK_LOG
from gpu_matrix.protocol import INITIAL_WEIGHTS_FILE, PROGRESS_FILE

BENCHMARK_JSON = "benchmark.json"
_BENCHMARK_XML = "benchmark.xml"
_MEMORY_ERRORS = ("ResourceExhaustedError", "MemoryError")


class CellRun:
    def __init__(self, host: MatrixHost, cell: Cell, show: Callable[[str], None]) -> None:
        self._host = host
        self._cell = cell
        self._show = show
        self._folder = host.out / cell.id
        # Worker 0 is the chief, and its files are the cell's.
        others = (self._folder / f"worker-{index}" for index in range(1, cell.workers))
        self._work_dirs = [self._folder, *others]

    def run(self, blank: CellResult) -> CellResult:
        """Train the cell, and return `blank` filled in with its status and measurements."""
        host, cell = self._host, self._cell
        facts: dict[str, Any] = {}
        with host.lease(cell.devices, lambda: self._show("waiting for a free GPU")) as gpus:
            started = time.monotonic()
            outcome = self._benchmark(gpus)
            if outcome.status is Status.PASSED:
                outcome, facts = self._read_measurements()
        if outcome.status is Status.TIMEOUT:
            limit = cell.settings.timeout_seconds
            outcome = Outcome(Status.TIMEOUT, f"it was stopped at its time limit of {limit:g} s")
        facts["provenance"] = {
            **facts.get("provenance", {}),
            "image_id": host.prepare(host.software(cell)),
            "benchmark_sha256": host.benchmark_sha256(cell),
            "driver": gpus[0].driver if gpus else None,
        }
        facts |= {"status": outcome.status, "reason": outcome.reason}
        facts["seconds"] = time.monotonic() - started
        return CellResult.model_validate(blank.model_dump() | facts)

    def _benchmark(self, gpus: Sequence[Gpu]) -> Outcome:
        host, cell = self._host, self._cell
        arguments = pytest_arguments(host, "benchmarks/test_training.py", _BENCHMARK_XML)
        arguments += ["--capture=no", f"--benchmark-json={BENCHMARK_JSON}"]
        shares = (gpus[first : first + cell.gpus] for first in range(0, cell.devices, cell.gpus))
        jobs = [
            host.job(cell, arguments, folder, folder / BENCHMARK_LOG, share)
            for folder, share in zip(self._work_dirs, shares, strict=True)
        ]
        if cell.workers > 1:
            cluster = {"worker": host.backend.addresses(cell.workers, cell.workload.network)}
            for index, job in enumerate(jobs):
                config = {"cluster": cluster, "task": {"type": "worker", "index": index}}
                variables = {**job.variables, "TF_CONFIG": json.dumps(config)}
                jobs[index] = replace(job, variables=variables)
        self._show("starting")
        try:
            outcome = run_jobs(host.backend, jobs, self._show_epoch)
        finally:
            self._tidy()
        if outcome.status is Status.PASSED:
            self._keep_initial_weights()
        return _refine(outcome, self._work_dirs[outcome.worker] / _BENCHMARK_XML, cell.workers)

    def _show_epoch(self) -> None:
        with suppress(OSError):
            if text := (self._folder / PROGRESS_FILE).read_text(errors="replace"):
                self._show(text)

    def _tidy(self) -> None:
        script = self._host.staged(self._cell).script
        for folder in self._work_dirs:
            (folder / PROGRESS_FILE).unlink(missing_ok=True)
            if script and (results := folder / _BENCHMARK_XML).exists():
                write_atomically(results, script.sandbox.hide(results.read_text("utf-8")))
            # pytest-benchmark opens its file at the start, and cannot read it back if left empty.
            report = folder / BENCHMARK_JSON
            if report.exists() and report.stat().st_size == 0:
                report.unlink()

    def _keep_initial_weights(self) -> None:
        written = self._folder / INITIAL_WEIGHTS_FILE
        if written.exists():
            # The file is copied, because it may belong to a container's user and not to ours.
            stored = self._host.initial_weights(self._cell)
            write_atomically(stored, written.read_bytes(), mode=0o644)
            written.unlink()

    def _read_measurements(self) -> tuple[Outcome, dict[str, Any]]:
        try:
            reports = [json.loads((d / BENCHMARK_JSON).read_bytes()) for d in self._work_dirs]
            workers = [report["benchmarks"][0]["extra_info"] for report in reports]
            hashes = {facts["weights_sha256"] for facts in workers}
        except (OSError, ValueError, LookupError):
            return Outcome(Status.CRASHED, "it ended without writing its measurements"), {}
        if len(hashes) > 1:
            return Outcome(Status.FAILED, "its workers ended with different weights"), workers[0]
        return Outcome(Status.PASSED), workers[0]


def _refine(outcome: Outcome, report: Path, workers: int) -> Outcome:
    """Replace the exit code of a failed cell with the reason in pytest's report, if any."""
    _, messages = read_junit(report)
    if outcome.status is not Status.CRASHED or not messages:
        return outcome
    prefix = f"worker {outcome.worker}: " if workers > 1 else ""
    exhausted = messages[0].partition(":")[0].endswith(_MEMORY_ERRORS)
    reason = re.sub(r"^(\w+\.)+(?=\w+: )", "", messages[0]).removeprefix("CellError: ")
    return Outcome(Status.OUT_OF_MEMORY if exhausted else Status.FAILED, prefix + reason[:500])
