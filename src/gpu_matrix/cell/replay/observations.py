"""What the follower has seen at each site of one call. The host draws the conclusions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpu_matrix.cell.replay import rounding
from gpu_matrix.cell.replay.sites import Site, Stage
from gpu_matrix.protocol import Comparison, Gap, LoneVariable, Moment, SiteReport, Unpaired
from multi_gpu_rounding import FLOAT32_EPSILON

REDRAWS = 5


@dataclass(eq=False)
class Pair:
    """The values of both sides at one site in one step."""

    site: Site
    step: int
    theirs: np.ndarray
    ours: np.ndarray
    epsilon: float = FLOAT32_EPSILON
    before: np.ndarray | None = None  # a variable's value at the start of the step

    @property
    def fits(self) -> bool:
        return np.squeeze(self.ours).shape == np.squeeze(self.theirs).shape

    @cached_property
    def floor(self) -> np.ndarray | float:
        """The difference that is rounding whatever the site computes."""
        if self.before is not None:
            return rounding.floor_of_change(self.before, self.theirs, self.epsilon)
        is_sum = self.site.of_weight or self.site.stage is Stage.RESULT
        return rounding.floor(self.theirs, self.epsilon, long_sum=is_sum)

    def is_near(self, a: np.ndarray, b: np.ndarray, response: np.ndarray | float = 0.0) -> bool:
        """Whether two values for this site are no further apart than rounding puts them."""
        gap = rounding.gap(a.reshape(self.theirs.shape), b)
        return rounding.is_within(gap, self.floor, response)

    def measure(self) -> Gap:
        # A weight's difference is measured against its update.
        is_update = self.site.stage is Stage.UPDATE and self.before is not None
        scale = rounding.magnitude(self.theirs - self.before if is_update else self.theirs)
        if not self.fits:
            return Gap(
                self.step, None, 0, f"the shapes are {self.theirs.shape} and {self.ours.shape}"
            )
        largest = float(rounding.gap(self.theirs, self.ours).max(initial=0))
        if np.isfinite(largest):
            return Gap(self.step, largest, scale)
        return Gap(self.step, None, scale, "only one of the two is finite")


class Observations:
    def __init__(self) -> None:
        self.has_news = False  # Something has begun to differ since the last report.
        self.rows: int | None = None
        self.lone_variables: dict[str, dict[LoneVariable, None]] = {"a": {}, "b": {}}
        self.sensitive: set[str] = set()  # the keys of sites where nudges showed large rounding
        self.unpaired: dict[Unpaired, None] = {}
        self.remarks: dict[str, None] = {}
        self.paired: object = None  # the last inventory whose unpaired parts were noted
        self._seen: dict[str, tuple[Site, SiteReport]] = {}
        self._misshapen: set[str] = set()

    def at(self, site: Site) -> SiteReport:
        if site.key not in self._seen:
            report = SiteReport(site.key, site.stage, site.label, site.makers, site.others)
            self._seen[site.key] = site, report
        return self._seen[site.key][1]

    def keep_order(self, sites: Sequence[Site]) -> None:
        """A site that is new in this step goes before the one that follows it in the work."""
        if all(site.key in self._seen for site in sites):
            return
        keys, position = list(self._seen), len(self._seen)
        for site in reversed(sites):
            if site.key in self._seen:
                position = keys.index(site.key)
            else:
                self.at(site)
                keys.insert(position, site.key)
        self._seen = {key: self._seen[key] for key in keys}

    def settle(self, pair: Pair) -> bool:
        """Note what a plain comparison shows. It is False if the site needs a closer look."""
        if self.is_known_to_differ(pair.site):
            return True
        if not pair.fits:
            self._misshapen.add(pair.site.key)
            self.at(pair.site).random = False
            self.differs(pair)
            return True
        if np.array_equal(pair.theirs, pair.ours.reshape(pair.theirs.shape)):
            return True
        if not pair.is_near(pair.theirs, pair.ours):
            return False
        self.rounds(pair)
        return True

    def compare(self, pair: Pair) -> None:
        """For a value that cannot be computed again, the plain comparison is final."""
        if not self.settle(pair):
            self.differs(pair)

    def rounds(self, pair: Pair) -> None:
        report = self.at(pair.site)
        if report.first_rounding is None and (gap := pair.measure()).difference:
            report.first_rounding = gap

    def differs(self, pair: Pair) -> None:
        self.note(pair.site, self.at(pair.site).first_difference or pair.measure())

    def note(self, site: Site, gap: Gap) -> None:
        report = self.at(site)
        if report.first_difference is None:
            report.first_difference, self.has_news = gap, True

    def explain(self, site: Site, detail: str, only_in: str | None = None) -> None:
        """Say why a site differs, which is then more than another random stream."""
        report = self.at(site)
        if report.first_difference is not None and report.first_difference.detail != detail:
            report.first_difference = replace(
                report.first_difference, detail=detail, only_in=only_in
            )
            report.random, self.has_news = False, True

    def mark_random(self, site: Site, moments: Sequence[Moment] = ()) -> None:
        if not self.is_known_to_differ(site):
            self.at(site).random = True
            self.at(site).moments = list(moments)

    def is_known_to_differ(self, site: Site) -> bool:
        report = self.at(site)
        return report.first_difference is not None and not report.random

    def differs_without_a_reason(self, site: Site) -> bool:
        gap = self.at(site).first_difference
        return gap is not None and gap.detail is None and not self.at(site).random

    def differs_in(self, *stages: Stage) -> bool:
        """Whether a site of these stages has differed, if only by its random numbers."""
        return any(
            site.stage in stages and seen.first_difference for site, seen in self._seen.values()
        )

    @property
    def has_change(self) -> bool:
        return any(self.is_known_to_differ(site) for site, _ in self._seen.values())

    @property
    def has_other_shapes(self) -> bool:
        return bool(self._misshapen)

    def owner_of(self, label: str) -> Any:
        return next(site.owner for site, _ in self._seen.values() if site.label == label)

    def report(self, steps: int) -> Comparison:
        self.has_news = False
        origins = self._misfed()
        sites = [
            replace(seen, others=seen.others + [origins[m] for m in seen.makers if m in origins])
            for _, seen in self._seen.values()
        ]
        return Comparison(
            rows=self.rows,
            last_step=steps,
            redraws=REDRAWS,
            sites=sites,
            only_in_a=list(self.lone_variables["a"]),
            only_in_b=list(self.lone_variables["b"]),
            unpaired=list(self.unpaired),
            not_compared=list(self.remarks),
        )

    def _misfed(self) -> dict[str, str]:
        """A value of another shape cannot be taken over, so its readers are not to blame.

        The result maps each such layer to the one that first changed the shape.
        """
        origins: dict[str, str] = {}
        for site, _ in self._seen.values() if self._misshapen else ():
            for read in (read for read in site.inputs if read.key in self._misshapen):
                maker = " or ".join(read.makers)
                origins.setdefault(site.makers[-1], origins.get(maker, maker))
        return origins
