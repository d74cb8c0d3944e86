"""Estimates how much slower one cell is than another, on a host whose speed drifts.

Between its training steps, a cell runs two fixed pieces of reference work: one on all cores, and a
serial one on a single core. When the host slows down, the steps and the references slow down
together. So a step's time is divided by the references' times, weighted by how serial the step is,
and those ratios are compared between cells.
"""

from collections.abc import Sequence
from math import fsum, hypot, log
from typing import Literal

from gpu_matrix.matrix.records import CellResult, Turn
from gpu_matrix.slowdown import BETWEEN_PROCESSES, Slowdown, estimate

# These are the prefixes of a Turn's fields. The training steps' fields have none.
_Work = Literal["", "serial_", "reference_"]
_QUIET_CORES = 1.5  # what the parallel reference keeps busy if nothing else wants them
# A load does not slow a step exactly as it slows a reference. This share of the references' drift
# counts as error, and a larger one between two numbers of devices.
_DRIFT_LEFT, _DRIFT_LEFT_BETWEEN_DEVICES = 0.05, 0.2
_ERROR_FOR_FREED_CORES = 0.15


def slowdown(
    before: CellResult, after: CellResult, cpu: bool = False, drift_share: float = _DRIFT_LEFT
) -> Slowdown | None:
    """Compare wall time, or with `cpu` processor time. Each cell needs at least two turns."""
    if min(len(before.turns), len(after.turns)) < 2:
        return None
    serial = _serial_share(before, after)
    (old, old_error), (new, new_error) = (
        _log_step_time(c.turns, cpu, serial) for c in (before, after)
    )
    seconds = "cpu_seconds" if cpu else "seconds"
    drift_left = serial * _DRIFT_LEFT * _drift(before, after, f"serial_{seconds}")
    drift_left += (1 - serial) * drift_share * _drift(before, after, f"reference_{seconds}")
    return Slowdown(new - old, hypot(old_error, new_error, BETWEEN_PROCESSES, drift_left))


def slowdown_by_the_clock(before: CellResult, after: CellResult) -> Slowdown | None:
    """On a crowded host, a step with many threads gets more of the cores than the reference does.

    A later run on a freer host then looks slower than it is, so its error is widened.
    """
    if (measured := slowdown(before, after)) is None:
        return None
    freed = max(log(_cores(after.turns, "reference_") / _cores(before.turns, "reference_")), 0)
    doubt = _ERROR_FOR_FREED_CORES * freed * (1 - _serial_share(before, after))
    return measured._replace(error=hypot(measured.error, doubt))


def speedup(plain: CellResult, cell: CellResult) -> tuple[float | None, tuple[float, float] | None]:
    """The speed-up and its 95% interval. Without turns, it is the ratio of the median epochs."""
    if cell is not plain and (
        measured := slowdown(cell, plain, False, _DRIFT_LEFT_BETWEEN_DEVICES)
    ):
        # A busy host also takes away the idle cores that more devices would have used.
        cores = _cores(cell.turns, "reference_") / _cores(plain.turns, "reference_")
        least = _DRIFT_LEFT_BETWEEN_DEVICES * abs(log(cores))
        return measured.ratio, measured._replace(error=max(measured.error, least)).interval()
    reference, seconds = plain.median_epoch_seconds, cell.median_epoch_seconds
    return reference / seconds if reference and seconds else None, None


def _log_step_time(turns: Sequence[Turn], cpu: bool, serial_share: float) -> tuple[float, float]:
    """The logarithm of a step's time over the references' time, and its standard error."""
    seconds = "cpu_seconds" if cpu else "seconds"
    return estimate(
        turns,
        lambda block: (
            log(_ratio(block, seconds, "steps"))
            - serial_share * log(_ratio(block, f"serial_{seconds}", "reference_runs"))
            - (1 - serial_share) * log(_ratio(block, f"reference_{seconds}", "reference_runs"))
        ),
    )


def _serial_share(*cells: CellResult) -> float:
    """The share of a step's time in which it uses at most one core.

    Only a quiet host shows that. On a busy one, both references slow down alike anyway.
    """
    quieter = max(cells, key=lambda cell: _cores(cell.turns, "reference_"))
    step, one, every = (_cores(quieter.turns, work) for work in ("", "serial_", "reference_"))
    if not quieter.simulated or every <= _QUIET_CORES * one:
        return 0
    return min(max((every - step) / (every - one), 0), 1)


def _drift(before: CellResult, after: CellResult, field: str) -> float:
    """How much a reference's time has changed, as a logarithm."""
    old, new = (_ratio(cell.turns, field, "reference_runs") for cell in (before, after))
    return abs(log(new / old))


def _cores(turns: Sequence[Turn], work: _Work) -> float:
    """How many cores the work kept busy. The number falls when other programs take some."""
    return _ratio(turns, f"{work}cpu_seconds", f"{work}seconds")


def _ratio(turns: Sequence[Turn], field: str, per: str) -> float:
    return fsum(getattr(turn, field) for turn in turns) / fsum(getattr(turn, per) for turn in turns)
