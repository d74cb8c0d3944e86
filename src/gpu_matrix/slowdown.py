"""How much slower some steps are than others, from times that were taken in turns.

Each block of turns gives the logarithm of a step's time over that of the work right beside it. That
work is the other side in a check, and a fixed reference in a matrix.
"""

from collections.abc import Callable, Sequence
from math import exp, sqrt
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple, TypeVar

SIGNIFICANCE = 0.025  # The 95% interval then lies above 1.
# One process is a little faster than the next. This is the standard deviation of the log time.
BETWEEN_PROCESSES = 0.02
_BLOCKS = 8
_T = TypeVar("_T")


class Slowdown(NamedTuple):
    """The logarithm of a ratio of times, and its standard error."""

    log_ratio: float
    error: float

    @property
    def ratio(self) -> float:
        return exp(self.log_ratio)

    @property
    def chance_of_none(self) -> float:
        """The p-value of a one-sided test."""
        return NormalDist().cdf(-self.log_ratio / self.error)

    def interval(self, errors: float = 2.0) -> tuple[float, float]:
        return exp(self.log_ratio - errors * self.error), exp(self.log_ratio + errors * self.error)


def estimate(turns: Sequence[_T], log_ratio: Callable[[Sequence[_T]], float]) -> Slowdown:
    """It needs two turns or more, in order. Neighbours share their noise, so they form blocks."""
    from scipy import special  # Slow to import, and most commands do without it.

    total, count = len(turns), min(_BLOCKS, len(turns))
    means = [
        log_ratio(turns[at * total // count : (at + 1) * total // count]) for at in range(count)
    ]
    # With few blocks their deviation is itself uncertain, so the error is widened as a t-test's is.
    widening = special.stdtrit(count - 1, 0.975) / special.ndtri(0.975)
    return Slowdown(fmean(means), float(stdev(means) / sqrt(count) * widening))
