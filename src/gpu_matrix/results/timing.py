"""How much slower one cell is than another, with the host's drift cancelled.

Each cell takes turns with a fixed reference. A step's time over the reference's time stays about
the same when the host speeds up or slows down.
"""

from collections.abc import Sequence
from math import exp, hypot, log, sqrt
from statistics import fmean, stdev
from typing import NamedTuple

from gpu_matrix.formats.records import CellResult, Turn

_BLOCKS = 8
# What the turns of one process cannot show, as a standard deviation of the logarithm: one process
# is a little faster than the next, and a load does not slow a step just as it does the reference.
_BETWEEN_PROCESSES = 0.02
_SHARE_OF_LOAD_LEFT = 0.2


class Slowdown(NamedTuple):
    """The logarithm of a ratio of times, and its standard error."""

    log_ratio: float
    error: float

    @property
    def ratio(self) -> float:
        return exp(self.log_ratio)

    def interval(self, errors: float = 2.0) -> tuple[float, float]:
        return exp(self.log_ratio - errors * self.error), exp(self.log_ratio + errors * self.error)


def slowdown(before: CellResult, after: CellResult, cpu: bool = False) -> Slowdown | None:
    """By the clock, or by processor time. None unless both cells have taken several turns."""
    if min(len(before.turns), len(after.turns)) < 2:
        return None
    (old, old_error), (new, new_error) = (_pace(cell.turns, cpu) for cell in (before, after))
    load = 0 if cpu else abs(log(_waiting(after.turns) / _waiting(before.turns)))
    return Slowdown(
        new - old, hypot(old_error, new_error, _BETWEEN_PROCESSES, _SHARE_OF_LOAD_LEFT * load)
    )


def speedup(plain: CellResult, cell: CellResult) -> tuple[float | None, tuple[float, float] | None]:
    """With its 95% interval. Results without turns have only their median epochs to go by."""
    if cell is not plain and (measured := slowdown(cell, plain)):
        return measured.ratio, measured.interval()
    reference, seconds = plain.median_epoch_seconds, cell.median_epoch_seconds
    return reference / seconds if reference and seconds else None, None


def _pace(turns: Sequence[Turn], cpu: bool) -> tuple[float, float]:
    """The logarithm of a step's time in runs of the reference, and its standard error."""
    from scipy import special  # Slow to import, and most commands do without it.

    count = min(_BLOCKS, len(turns))
    blocks = [
        turns[at * len(turns) // count : (at + 1) * len(turns) // count] for at in range(count)
    ]
    paces = [log(_step_time(block, cpu) / _reference_time(block, cpu)) for block in blocks]
    # With few blocks their deviation is itself uncertain, so the error is widened as a t-test's is.
    widening = special.stdtrit(count - 1, 0.975) / special.ndtri(0.975)
    return fmean(paces), float(stdev(paces) / sqrt(count) * widening)


def _step_time(turns: Sequence[Turn], cpu: bool) -> float:
    return sum(t.cpu_seconds if cpu else t.seconds for t in turns) / sum(t.steps for t in turns)


def _reference_time(turns: Sequence[Turn], cpu: bool) -> float:
    total = sum(t.reference_cpu_seconds if cpu else t.reference_seconds for t in turns)
    return total / sum(t.reference_runs for t in turns)


def _waiting(turns: Sequence[Turn]) -> float:
    """Grows as other work takes the cores away."""
    return _reference_time(turns, cpu=False) / _reference_time(turns, cpu=True)
