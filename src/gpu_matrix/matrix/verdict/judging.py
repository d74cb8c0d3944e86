"""Gives the verdict on a run's results. It reads no file and starts no process."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence

from gpu_matrix.environments.status import Status
from gpu_matrix.matrix.records import CellResult, Check, CheckKind, Criteria, RunInfo, Summary
from gpu_matrix.matrix.verdict.computation import (
    ReplayResults,
    computation_checks,
    computes_the_same,
    notes_on,
    spread_check,
)
from gpu_matrix.matrix.verdict.noise import within_noise
from gpu_matrix.matrix.verdict.pairs import Pair, group, is_measured, pairs_of, value_of
from gpu_matrix.matrix.verdict.timing import speedup
from multi_gpu_rounding import FLOAT32_SLACK

_COMPARISONS = ("identical", "plain", "versions", "computation")


def judge(
    run: RunInfo,
    results: Iterable[CellResult],
    criteria: Mapping[str, Criteria],
    replayed: ReplayResults | None = None,
) -> Summary:
    """Judge a run's cells and plain-Keras baselines, and fill in their speed-up and match.

    `criteria` is by workload. A cell that was expected and never ran must be among `results`,
    with the status `missing`. Without `replayed`, only metrics and hashes are compared.
    """
    results = [result.model_copy() for result in results]
    pairs = pairs_of(results) if replayed else []
    checks = [_ran(result) for result in results if result.status is not Status.SKIPPED]
    notes = ["Not compared: the computation, since these cells were not replayed."]
    if replayed:
        checks += (check for pair in pairs for check in computation_checks(pair, replayed))
        checks += (check for result in results for check in spread_check(result, replayed.accept))
        checks += map(within_noise, pairs_judged_by_noise(pairs, criteria, replayed))
        notes = notes_on(results, pairs, checks, replayed)
    for workload in group(filter(is_measured, results), lambda result: result.workload):
        own = criteria[workload[0].workload]
        checks += _judge_workload(workload, own, own.measured if replayed else ())
    checks += _compared(results, checks)
    _set_match_and_speedup(results, checks)
    failures = [check.message for check in checks if not check.passed]
    return Summary(
        verdict="fail" if failures else "pass",
        reasons=failures or _reasons_for_a_pass(results, checks),
        notes=notes,
        run=run,
        criteria=dict(criteria),
        checks=checks,
        cells=[result for result in results if not result.plain],
        baselines=[result for result in results if result.plain],
    )


def pairs_judged_by_noise(
    pairs: Iterable[Pair], criteria: Mapping[str, Criteria], replayed: ReplayResults
) -> list[Pair]:
    """The pairs that compute the same and have no written tolerance.

    A pair that computes differently is judged on that difference, and not on its metric.
    """
    return [
        pair
        for pair in pairs
        if pair.kind in criteria[pair.a.workload].measured
        and computes_the_same(pair, replayed.findings)
    ]


def _ran(result: CellResult) -> Check:
    if result.status is not Status.PASSED:
        status = result.status.replace("_", " ")
        passed, outcome = False, f"{status}: {result.reason}" if result.reason else status
    elif result.tests and result.tests.failed:
        passed, outcome = False, f"{result.tests.failed} of its tests failed"
    elif not is_measured(result):
        passed, outcome = False, f"it gave no finite {result.metric} or no weight hash"
    else:
        passed, outcome = True, "ran to the end"
    return Check(kind="ran", passed=passed, message=f"{result.id}: {outcome}", cells=[result.id])


def _judge_workload(
    results: Sequence[CellResult], criteria: Criteria, by_noise: Container[str]
) -> Iterator[Check]:
    if criteria.floor is not None:
        yield from (_floor(result, criteria, criteria.floor) for result in results)
    representatives = []
    for environment in group(results, lambda result: result.environment):
        cells = [result for result in environment if not result.plain]
        plain = next((result for result in environment if result.plain), None)
        if not cells:
            continue
        # The cells that agree with most others are the reference, so that the outlier fails.
        usual = max(group(cells, lambda cell: (cell.weights_sha256, cell.metric_value)), key=len)[0]
        # A strategy promises no equal bits, so each of its device counts is replayed instead.
        others = (c for c in cells if c is not usual and not (c.own_strategy or usual.own_strategy))
        yield from (_identical(usual, cell) for cell in others)
        if plain and "plain" not in by_noise:
            yield from (_within("plain", plain, cell, criteria.plain_tolerance) for cell in cells)
        representatives.append(usual)
    # The cells of one version are identical or have failed already, so one stands for them all.
    for index, later in enumerate(() if "versions" in by_noise else representatives):
        for earlier in representatives[:index]:
            yield _within("versions", earlier, later, criteria.version_tolerance)


def _floor(result: CellResult, criteria: Criteria, floor: float) -> Check:
    margin = value_of(result) - floor if criteria.higher_is_better else floor - value_of(result)
    passed = margin >= -FLOAT32_SLACK * abs(floor)
    side = "above" if passed == criteria.higher_is_better else "below"
    bound = "floor" if criteria.higher_is_better else "ceiling"
    message = (
        f"{result.id}: {result.metric} {value_of(result):.6g} is {side} the {bound} of {floor:g}"
    )
    return Check(kind="floor", passed=passed, message=message, cells=[result.id])


def _identical(a: CellResult, b: CellResult) -> Check:
    differences = []
    if a.weights_sha256 != b.weights_sha256:
        differences.append(f"weights ({a.weights_sha256!s:.12} and {b.weights_sha256!s:.12})")
    if a.metric_value != b.metric_value:
        differences.append(f"{a.metric} ({a.metric_value!r} and {b.metric_value!r})")
    message = f"{a.id} and {b.id} "
    if differences:
        message += f"differ in {' and '.join(differences)}{_unequal_start(a, b)}"
    else:
        message += f"have identical weights and {a.metric}"
    return Check(kind="identical", passed=not differences, message=message, cells=[a.id, b.id])


def _within(kind: CheckKind, a: CellResult, b: CellResult, tolerance: float) -> Check:
    gap = abs(value_of(a) - value_of(b))
    passed = gap <= tolerance + FLOAT32_SLACK * max(abs(value_of(a)), abs(value_of(b)))
    message = (
        f"{a.id} and {b.id}: {a.metric} {value_of(a):.6g} and {value_of(b):.6g} are {gap:.3g} "
        f"apart, {'within' if passed else 'past'} the tolerance of {tolerance:g}"
    )
    if not passed:
        message += _unequal_start(a, b)
    return Check(kind=kind, passed=passed, message=message, cells=[a.id, b.id])


def _unequal_start(a: CellResult, b: CellResult) -> str:
    """Name what already differed before training, since that is the likely cause."""
    facts: dict[str, Callable[[CellResult], object]] = {
        "initial weights": lambda result: result.provenance.initial_weights_sha256,
        "data": lambda result: result.provenance.data_sha256,
        "shard counts": lambda result: a.shards if a.plain or b.plain else result.shards,
        "processors": lambda result: (
            result.provenance.has_cpu_of(a.provenance),
            set(result.provenance.gpus),
        ),
        "thread settings": lambda result: (result.provenance.threads, result.provenance.onednn),
    }
    unequal = [name for name, fact in facts.items() if fact(a) != fact(b)]
    return f"; they had different {' and '.join(unequal)}" if unequal else ""


def _compared(results: Sequence[CellResult], checks: Sequence[Check]) -> Iterator[Check]:
    compared = _compared_ids(checks)
    if not compared:
        message = "Nothing was compared: no two cells of one workload gave a result"
        yield Check(kind="compared", passed=False, message=message)
        return
    baselines = {(result.workload, result.environment) for result in results if result.plain}
    for result in results:
        if is_measured(result) and (result.workload, result.environment) not in baselines:
            message = f"{result.id}: there is no plain Keras run to compare it with"
            yield Check(kind="compared", passed=False, message=message, cells=[result.id])


def _compared_ids(checks: Iterable[Check]) -> set[str]:
    return {cell for check in checks if check.kind in _COMPARISONS for cell in check.cells}


def _set_match_and_speedup(results: Sequence[CellResult], checks: Sequence[Check]) -> None:
    compared = _compared_ids(checks)
    plain_ids = {result.id for result in results if result.plain}
    mismatched: set[str] = set()
    for check in checks:
        if check.kind in _COMPARISONS and not check.passed:
            # The first cell is the reference and is not blamed, except between versions.
            blames_both = check.kind == "versions" or plain_ids >= set(check.cells)
            mismatched.update(check.cells if blames_both else check.cells[1:])
    plains = {(result.workload, result.environment): result for result in results if result.plain}
    for result in results:
        result.match = result.id not in mismatched if result.id in compared else None
        plain = plains.get((result.workload, result.environment))
        result.speedup, result.speedup_interval = speedup(plain, result) if plain else (None, None)
        result.efficiency = result.speedup / result.devices if result.speedup else None


def _reasons_for_a_pass(results: Sequence[CellResult], checks: Sequence[Check]) -> list[str]:
    claims = {
        "ran": "Every cell ran to the end, and no test failed",
        "computation": "Each version computes the same as the one before it, and the wrapper the "
        "same as plain Keras",
        "spread": "Every cell on several devices used them",
        "identical": "Within each version, weights and metric are identical on every device count",
        "floor": "Every cell is on the right side of the floor",
        "plain": "Every cell is within tolerance or measured noise of plain Keras",
        "versions": "The versions are within tolerance or measured noise of each other",
    }
    replays = [check for check in checks if check.kind == "computation"]
    if all(not r.plain or r.id not in {check.cells[1] for check in replays} for r in results):
        claims["computation"] = "The wrapper computes what plain Keras does, in the one version"
    if any(result.own_strategy for result in results):
        claims["computation"] = "Each version and device count computes what plain Keras does"
    for kind in ("computation", "spread"):
        own = [check for check in checks if check.kind == kind]
        if any(check.accepted or (check.finding and check.finding.not_compared) for check in own):
            claims[kind] += ", except as noted"
    asked = {check.kind for check in checks}
    skipped = [result for result in results if result.status is Status.SKIPPED]
    return [claim for kind, claim in claims.items() if kind in asked] + [
        f"{result.id} was skipped: {result.reason}" for result in skipped
    ]
