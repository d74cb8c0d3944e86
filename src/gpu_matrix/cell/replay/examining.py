"""Finds out whether a value that is far off is random, sensitive to rounding, or plainly different.

The follower runs the step again from the leader's values. A value is random if it changes with
the seeds. It is rounding if it moves as much when the step's inputs change in their last digits.
"""

from collections.abc import Collection, Sequence
from typing import Protocol

import numpy as np

from gpu_matrix.cell.replay import rounding
from gpu_matrix.cell.replay.observations import REDRAWS, Observations, Pair
from gpu_matrix.cell.replay.sites import Site, Stage, Values
from gpu_matrix.protocol import Draw

# A random site is ranked among redraws in this many steps, and only taken over after that.
MOST_RANKED_STEPS = 20
# This many redraws are enough for a layer that acts on one batch in five.
_LAST_REDRAWS = 40
_NUDGE_ROUNDS = 4
# A gradient this much nearer to the leader's than any redraw is has the leader's random numbers.
_SAME_DRAW = 0.01


class Repeatable(Protocol):
    @property
    def draws(self) -> bool:
        """Whether the step may use random numbers."""

    def nudges(self, about: Collection[Site] = ()) -> Values:
        """New small changes to the weights and to the values that the probes put in.

        With `about`, large weights that have nothing to do with those sites are left alone.
        """

    def run_again(
        self, keys: Collection[str], reseed: bool = False, nudges: Values | None = None
    ) -> Values: ...


def examine(
    step: Repeatable, suspects: Sequence[Pair], pairs: Sequence[Pair], observations: Observations
) -> list[Pair]:
    """`pairs` has the step's sites in the order of their work. `suspects` are far off.

    The result has the sites that draw in every run here. The leader may not draw there at all.
    """
    seen, far_off = observations.at, {id(pair) for pair in suspects}
    to_rank = [
        pair
        for pair in pairs
        if pair.fits
        and len(seen(pair.site).draws) < MOST_RANKED_STEPS
        # A site that was far off by rounding before is most likely so again.
        and (
            seen(pair.site).random
            or (id(pair) in far_off and pair.site.key not in observations.sensitive)
        )
    ]
    always_new = _redraw(step, to_rank, far_off, observations) if to_rank and step.draws else []
    steady = [pair for pair in suspects if not seen(pair.site).random]
    different = beyond_rounding(step, steady, observations)
    if different and step.draws:
        _find_rare_draws(step, different, observations)
    for pair in different:
        observations.differs(pair)
    return always_new


def _redraw(
    step: Repeatable, pairs: Sequence[Pair], far_off: Collection[int], observations: Observations
) -> list[Pair]:
    keys = [pair.site.key for pair in pairs]
    runs = [step.run_again(keys, reseed=True) for _ in range(REDRAWS)]
    always_new, is_first = [], True
    for pair in pairs:
        site, theirs = pair.site, pair.theirs
        drawn = [values[site.key] for values in runs]
        if any(each.size != theirs.size for each in drawn):
            observations.mark_random(site)
            continue
        if any(not pair.is_near(drawn[0], other) for other in drawn[1:]):
            observations.mark_random(site)
        if not observations.at(site).random:
            continue
        ours_away = rounding.distance(theirs, pair.ours)
        redraws_away = min(rounding.distance(theirs, other) for other in drawn)
        nearest = ours_away < redraws_away and not any(pair.is_near(theirs, each) for each in drawn)
        # Elsewhere the leader's inputs may already depend on the leader's draw, as a gradient does
        # on its dropout mask. The leader's value is then no draw like the others.
        is_fair = site.self_contained or (is_first and site.stage is Stage.LAYER)
        ranks = rounding.ranks(theirs, drawn, pair.epsilon) if is_fair else {}
        observations.at(site).draws.append(Draw(bool(nearest), ranks))
        is_first = False
        if id(pair) not in far_off:
            continue
        # Nudges cannot be used here, since TensorFlow's own random ops never repeat.
        if site.stage is Stage.GRADIENT and ours_away < _SAME_DRAW * redraws_away:
            observations.rounds(pair)
            continue
        is_new = observations.at(site).first_difference is None
        observations.differs(pair)
        if is_new and site.stage is Stage.LAYER and len({d.tobytes() for d in drawn}) == REDRAWS:
            always_new.append(pair)
    return always_new


def beyond_rounding(
    step: Repeatable, pairs: Sequence[Pair], observations: Observations
) -> list[Pair]:
    """The result has the pairs that rounding does not explain."""
    left = {pair.site.key: pair for pair in pairs}
    base = step.run_again(left) if left else {}
    responses: dict[str, np.ndarray | float] = dict.fromkeys(left, 0.0)
    for number in range(_NUDGE_ROUNDS):
        if not left:
            break
        # The first round mostly settles it, and a change to every weight takes much memory.
        nudges = step.nudges(() if number else [pair.site for pair in left.values()])
        for _ in range(2):  # It goes both ways, so that an input next to a kink crosses it once.
            for key, value in step.run_again(left, nudges=nudges).items():
                if value.size == base[key].size:
                    moved = rounding.gap(base[key].reshape(left[key].theirs.shape), value)
                    responses[key] = np.maximum(responses[key], moved)
            for nudge in nudges.values():
                np.negative(nudge, out=nudge)
        for key, pair in list(left.items()):
            if pair.is_near(pair.theirs, pair.ours, responses[key]):
                observations.rounds(left.pop(key))
                observations.sensitive.add(key)
    return list(left.values())


def _find_rare_draws(step: Repeatable, pairs: Sequence[Pair], observations: Observations) -> None:
    """An optimizer is given the leader's gradients, so only a layer's values can be rare draws."""
    left = {pair.site.key: pair for pair in pairs if pair.before is None}
    base = step.run_again(left) if left else {}
    for _ in range(_LAST_REDRAWS):
        for key, value in step.run_again(left, reseed=True).items() if left else ():
            if value.size != base[key].size or not left[key].is_near(base[key], value):
                observations.mark_random(left.pop(key).site)
