"""Formats that other tools read: JUnit XML, CSV and github-action-benchmark's JSON."""

import csv
import io
import json
from statistics import stdev

import junitparser

from gpu_matrix.environments.status import Status
from gpu_matrix.markup import junit_document, junit_result
from gpu_matrix.matrix.records import Summary
from gpu_matrix.matrix.report import layout, text

_FORMULA_STARTS = ("=", "+", "-", "@")


def junit(summary: Summary) -> str:
    """A test case for each cell and baseline, and one for the verdict."""
    suite = junitparser.TestSuite("gpu-matrix")
    suite.timestamp = summary.run.started.strftime("%Y-%m-%dT%H:%M:%S")
    suite.add_property("profile", summary.run.profile)
    suite.add_property("backend", summary.run.backend)
    suite.add_property("simulated", str(text.is_simulated(summary)).lower())
    suite.add_property("commit", summary.run.commit or "")

    verdict = junitparser.TestCase("verdict", "gpu-matrix", 0)
    if summary.verdict == "fail":
        verdict.result = [
            junit_result(junitparser.Failure, summary.reasons or ["the verdict is fail"])
        ]
    suite.add_testcases([verdict, *map(_test_case, layout.entries(summary))])
    return junit_document(suite)


def _test_case(entry: layout.Entry) -> junitparser.TestCase:
    cell = entry.cell
    group = f"gpu-matrix.{'simulated' if cell.simulated else 'gpu'}.{cell.workload}"
    case = junitparser.TestCase(cell.id, group, cell.seconds or 0)
    messages = entry.failures or [cell.reason or text.status(cell)]
    if entry.outcome == "skip":
        case.result = [junit_result(junitparser.Skipped, messages)]
    elif entry.outcome == "fail":
        ran = cell.status in (Status.PASSED, Status.FAILED)
        failed_tests = cell.tests.failures if cell.tests else []
        kind = junitparser.Failure if ran else junitparser.Error
        case.result = [junit_result(kind, [*messages, *failed_tests])]
    case.system_out = f"Reproduce with: {cell.reproduce}"
    return case


def csv_table(summary: Summary) -> str:
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(_CSV_COLUMNS)
    for entry in layout.entries(summary):
        cell = entry.cell
        values = cell.model_dump(include=set(_CSV_COLUMNS), mode="json") | {
            "outcome": entry.outcome,
            "median_epoch_seconds": cell.median_epoch_seconds,
            "min_epoch_seconds": min(cell.epoch_seconds, default=None),
            "max_epoch_seconds": max(cell.epoch_seconds, default=None),
            "speedup_low": cell.speedup_interval and cell.speedup_interval[0],
            "speedup_high": cell.speedup_interval and cell.speedup_interval[1],
            "timed_epochs": len(cell.epoch_seconds),
            "run": summary.run.id,
            "profile": summary.run.profile,
            "commit": summary.run.commit,
        }
        writer.writerow(_spreadsheet_value(values[column]) for column in _CSV_COLUMNS)
    return output.getvalue()


_CSV_COLUMNS = (
    *("id", "workload", "tensorflow", "keras", "gpus", "workers", "shards", "plain", "backend"),
    *("simulated", "status", "outcome", "match", "metric", "accuracy", "weights_sha256"),
    *("first_epoch_seconds", "median_epoch_seconds", "min_epoch_seconds", "max_epoch_seconds"),
    *("timed_epochs", "speedup", "efficiency", "peak_memory_bytes", "reason"),
    *("run", "profile", "commit", "speedup_low", "speedup_high"),
)


def _spreadsheet_value(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    line = " ".join(value.split())
    # A spreadsheet runs a field that starts like a formula, unless an apostrophe comes first.
    return f"'{line}" if line.startswith(_FORMULA_STARTS) else line


def github_benchmark(summary: Summary) -> str:
    """Input for the `customSmallerIsBetter` tool of github-action-benchmark.

    A cell that failed or has no time is left out, as the action would read its null as zero.
    """
    points = []
    for entry in layout.entries(summary):
        cell = entry.cell
        if cell.status is not Status.PASSED or not cell.epoch_seconds:
            continue
        conditions = summary.run.profile + (", simulated" if cell.simulated else "")
        point = {
            "name": f"{cell.id} epoch ({conditions})",
            "value": cell.median_epoch_seconds,
            "unit": "s",
            "extra": f"{cell.metric} {text.metric(cell.metric_value, cell.metric)}, "
            f"median of {text.count(len(cell.epoch_seconds), 'epoch')}",
        }
        if len(cell.epoch_seconds) > 1:
            point["range"] = f"± {stdev(cell.epoch_seconds):.3g}"
        points.append(point)
    return json.dumps(points, indent=2) + "\n"
