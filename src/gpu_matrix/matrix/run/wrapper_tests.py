"""The wrapper's tests, which run once for each environment and device count."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from gpu_matrix.environments.backends.base import Lane, Outcome
from gpu_matrix.environments.status import Status
from gpu_matrix.matrix.cells import Cell
from gpu_matrix.matrix.records import SuiteCounts
from gpu_matrix.matrix.run.pytest_jobs import pytest_arguments, read_junit
from gpu_matrix.matrix.run.state import Run

_REPORT, _LOG = "tests.xml", "tests.log"
_SELECTIONS = {"fast": "fast", "all": "not slow and not docker"}
_FEWEST_DEVICES = 4


def wrapper_tests(run: Run) -> list[Lane]:
    alike: dict[object, list[Cell]] = defaultdict(list)
    for cell in run.untested():
        key = (run.host.software(cell), cell.gpus, cell.settings.tests, cell.settings.onednn)
        alike[key].append(cell)
    return [_test(run, cells) for cells in alike.values()]


def _test(run: Run, cells: Sequence[Cell]) -> Lane:
    host, cell = run.host, cells[0]
    folder = host.out / cell.id
    run.display.doing(f"{cell.id}: testing the wrapper")
    arguments = pytest_arguments(host, "tests/multi_gpu", _REPORT)
    arguments += ["-m", _SELECTIONS[cell.settings.tests]]
    variables = {"MULTI_GPU_TEST_DEVICES": str(cell.gpus)}
    if host.simulated:  # Some tests compare the cell's device count with others.
        variables["MULTI_GPU_SIMULATE"] = str(max(cell.gpus, _FEWEST_DEVICES))
    host.prepare(host.software(cell))
    with host.lease(cell.gpus) as gpus:
        job = host.job(cell, arguments, folder, folder / _LOG, gpus)
        outcome = yield replace(job, variables={**job.variables, **variables})
    shutil.rmtree(folder / ".hypothesis", ignore_errors=True)
    counts, _ = read_junit(folder / _REPORT)
    status, reason, _ = _judge(outcome, counts)
    for each in cells:
        for file in (folder / name for name in (_LOG, _REPORT) if each is not cell):
            if file.exists():
                shutil.copy(file, host.out / each.id)
        update = {"status": status, "reason": reason, "tests": counts}
        run.record(each, run.results[each.id].model_copy(update=update))


def _judge(outcome: Outcome, counts: SuiteCounts | None) -> Outcome:
    if counts and counts.failed:
        reason = f"{counts.failed} of {counts.total} tests failed, first {counts.failures[0]}"
        return Outcome(Status.FAILED, reason)
    none_ran = counts.total == counts.skipped if counts else outcome.status is Status.PASSED
    return Outcome(Status.FAILED, "none of the wrapper's tests ran") if none_ran else outcome
