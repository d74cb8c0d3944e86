"""Finds the cells whose results changed, or that slowed down, since an earlier run."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import isnan, log
from statistics import median, quantiles

from gpu_matrix.environments.status import Status
from gpu_matrix.matrix.records import CellResult, Criteria, Summary
from gpu_matrix.matrix.verdict.timing import slowdown, slowdown_by_the_clock
from gpu_matrix.slowdown import SIGNIFICANCE, Slowdown
from multi_gpu_rounding import METRIC_LAST_DIGITS

DEFAULT_THRESHOLD = 0.1
_SIGNIFICANCE_OF_EPOCHS = 0.05  # for results that have no turns
# From five epochs on, the fastest and slowest fifth are set aside, so one outlier decides nothing.
_TRIM = 0.2


@dataclass
class Change:
    """One cell in two runs. `problems` fail the comparison; `obstacles` kept it from being made."""

    id: str
    before: CellResult | None
    after: CellResult | None
    ratio: float | None = None  # of the times, after over before
    p_value: float | None = None  # of the slowdown, adjusted for the number of cells
    metric_compared: bool = False
    problems: list[str] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    slowdown: Slowdown | None = None  # where both cells took turns with the reference


def compare(
    before: Summary,
    after: Summary,
    threshold: float = DEFAULT_THRESHOLD,
    tolerance: float | None = None,
) -> list[Change]:
    """A slowdown must be past `threshold` (0.1 is 10%), and supported by the epochs' spread."""
    old = {cell.id: cell for cell in (*before.cells, *before.baselines)}
    new = {cell.id: cell for cell in (*after.cells, *after.baselines)}
    changes = [Change(cell_id, old.get(cell_id), new.get(cell_id)) for cell_id in new | old]
    for change in changes:
        _compare_cell(change, before, after, tolerance)
    _judge_times(changes, threshold)
    return changes


def workload_facts(cell: CellResult, profile: str) -> dict[str, object]:
    """What must be equal for two cells to have done the same work."""
    return {
        "workload": cell.workload,
        "profile": profile,
        "metric": cell.metric,
        "code or settings": cell.provenance.benchmark_sha256,
        "data": cell.provenance.data_sha256,
        "seed": cell.provenance.seed,
        "shards": cell.shards,
    }


def hardware_facts(cell: CellResult) -> dict[str, object]:
    """What must be equal for two cells' times to be comparable."""
    source = cell.provenance
    return {
        "GPU": "simulated" if cell.simulated else ", ".join(sorted(set(source.gpus))) or "real",
        "CPU": source.cpu,
        **({"CPU generation": source.cpu_generation} if source.cpu_generation else {}),
        "cores": source.cpu_count,
        "threads": ", ".join(f"{name} {n}" for name, n in sorted(source.threads.items())),
        "oneDNN": source.onednn,
        "TF32": source.tf32,
    }


def _differences(a: Mapping[str, object], b: Mapping[str, object]) -> str:
    def short(value: object) -> str:
        return f"{value!s:.12}" if len(str(value)) == 64 else str(value)  # a SHA-256

    differing = (fact for fact in a if fact in b and a[fact] != b[fact])
    return "; ".join(f"{fact}: {short(a[fact])} against {short(b[fact])}" for fact in differing)


def _compare_cell(change: Change, before: Summary, after: Summary, tolerance: float | None) -> None:
    old, new = change.before, change.after
    if new is None or new.status is Status.SKIPPED:
        change.notes.append("not run this time")
    elif old is None or not _measured(old):
        change.notes.append("no earlier result")
    elif not _measured(new):
        change.problems.append(f"it passed before, and now has no result ({new.status})")
    elif work := _differences(
        workload_facts(old, before.run.profile), workload_facts(new, after.run.profile)
    ):
        change.obstacles.append(f"the workloads differ, so they cannot be compared ({work})")
    else:
        hardware = _differences(hardware_facts(old), hardware_facts(new))
        if tolerance is None:
            same_bits_expected = not hardware and _software(old, before) == _software(new, after)
            tolerance = 0 if same_bits_expected else _tolerance(after.criteria.get(new.workload))
        _compare_metric(change, old, new, tolerance)
        if hardware:
            change.obstacles.append(
                f"the hardware differs, so times cannot be compared ({hardware})"
            )
        elif by_the_clock := slowdown_by_the_clock(old, new):
            _compare_turns(
                change, by_the_clock, slowdown(old, new, cpu=True) if new.simulated else None
            )
        else:
            _compare_times(change, old.epoch_seconds, new.epoch_seconds)


def _measured(cell: CellResult) -> bool:
    return cell.status is Status.PASSED and cell.metric_value is not None


def _software(cell: CellResult, summary: Summary) -> tuple[object, ...]:
    source = cell.provenance
    computing = ("tensorflow", "keras", "tf-keras", "tf_keras", "numpy")
    versions = [source.packages.get(package) for package in computing]
    return (*versions, summary.run.tool_version, source.cuda, source.cudnn, source.driver)


def _tolerance(criteria: Criteria | None) -> float:
    return criteria.version_tolerance if criteria else 0


def _compare_metric(change: Change, old: CellResult, new: CellResult, tolerance: float) -> None:
    assert old.metric_value is not None and new.metric_value is not None
    change.metric_compared = True
    gap = abs(new.metric_value - old.metric_value)
    moved = f"{new.metric} changed from {old.metric_value:.7g} to {new.metric_value:.7g}"
    if gap > tolerance * (1 + METRIC_LAST_DIGITS):
        limit = f", past the tolerance of {tolerance:g}" if tolerance else ""
        change.problems.append(moved + limit)
    elif gap:
        change.notes.append(f"{moved}, within the tolerance of {tolerance:g}")
    elif old.weights_sha256 != new.weights_sha256:
        change.notes.append(f"the weights changed, but not the {new.metric}")


def _compare_turns(change: Change, clock: Slowdown, processor: Slowdown | None) -> None:
    """Take the measure that shows the surer slowdown.

    Other programs hardly change processor time, but only wall time shows a step that waits.
    """
    measures = [clock]
    # More processor time is no slowdown if the clock shows that the step did not take longer.
    if processor and clock.interval()[1] >= processor.interval()[0]:
        measures.append(processor)
    change.slowdown = max(measures, key=lambda measure: measure.interval()[0])
    change.ratio = change.slowdown.ratio
    change.p_value = change.slowdown.chance_of_none


def _compare_times(change: Change, old: Sequence[float], new: Sequence[float]) -> None:
    if min(old, default=0) <= 0 or min(new, default=0) <= 0:
        change.notes.append("no timed epochs; the first is never timed, so run at least 3")
        return
    change.ratio = median(new) / median(old)
    if len(old) > 1 and len(new) > 1:
        change.p_value = _chance_of_no_slowdown(old, new)


def _chance_of_no_slowdown(old: Sequence[float], new: Sequence[float]) -> float:
    """Yuen's trimmed t-test on the logarithms. A rank test would need four epochs a side."""
    from scipy import stats  # It is slow to import, and most commands do not need it.

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # Equal times have no spread.
        test = stats.ttest_ind(
            [log(t) for t in new], [log(t) for t in old], trim=_TRIM, alternative="greater"
        )
    return 1.0 if isnan(test.pvalue) else float(test.pvalue)


def _judge_times(changes: Sequence[Change], threshold: float) -> None:
    from scipy import stats

    # Among many cells some look slower by chance; Benjamini and Hochberg's method allows for it.
    if tested := [change for change in changes if change.p_value is not None]:
        adjusted = stats.false_discovery_control([change.p_value for change in tested])
        for change, p_value in zip(tested, adjusted, strict=True):
            change.p_value = float(p_value)
    for change in changes:
        if change.ratio is None:
            continue
        if change.slowdown:
            low, high = change.slowdown.interval()
            if low <= 1 and high > (1 + threshold) ** 2:
                change.notes.append("the host was too noisy to tell whether it is slower")
        elif max(_spread(change.before), _spread(change.after)) > threshold:
            change.notes.append("its epochs vary by more than the threshold: was the machine busy?")
        if change.ratio <= 1 + threshold:
            continue
        slower = f"{change.ratio - 1:.0%} slower"
        if change.p_value is not None and change.p_value < (
            SIGNIFICANCE if change.slowdown else _SIGNIFICANCE_OF_EPOCHS
        ):
            change.problems.append(f"{slower} (p = {change.p_value:.2g})")
        else:
            change.notes.append(f"{slower}, but its epochs are too few or too uneven to be sure")


def _spread(cell: CellResult | None) -> float:
    """The interquartile range of its epoch times, as a share of their median."""
    if cell is None or len(cell.epoch_seconds) < 2:
        return 0
    low, middle, high = quantiles(cell.epoch_seconds, method="inclusive")
    return (high - low) / middle
