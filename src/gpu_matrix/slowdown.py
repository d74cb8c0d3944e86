"""How much slower some steps are than others, from times that were taken in turns.

Each turn gives the logarithm of a step's time over that of the work which ran right beside it. That
work is the other side in a check, and a fixed reference in a matrix.
"""

from collections.abc import Sequence
from math import exp, sqrt
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple

SIGNIFICANCE = 0.01
# One process is a little faster than the next. This is the standard deviation of the log time.
BETWEEN_PROCESSES = 0.02
_BLOCKS = 8
_TRIM = 0.25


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


def estimate(log_ratios: Sequence[float]) -> Slowdown:
    """It needs two turns or more, in order. Neighbours share their noise, so they form blocks."""
    from scipy import special, stats  # Slow to import, and most commands do without them.

    turns, count = len(log_ratios), min(_BLOCKS, len(log_ratios))
    blocks = (log_ratios[at * turns // count : (at + 1) * turns // count] for at in range(count))
    # A turn in which a function was traced, or another program took a core, is set aside.
    means = [float(stats.trim_mean(block, _TRIM)) for block in blocks]
    # With few blocks their deviation is itself uncertain, so the error is widened as a t-test's is.
    widening = special.stdtrit(count - 1, 0.975) / special.ndtri(0.975)
    return Slowdown(fmean(means), float(stdev(means) / sqrt(count) * widening))
