"""Judges the time of a step, from the turns that both sides take in the program's second run."""

import time
from collections.abc import Sequence
from math import exp, hypot, inf, log, sqrt
from statistics import median

from scipy.stats import trim_mean

from gpu_matrix.check.records import Change, Timing, UpgradeCheck
from gpu_matrix.check.timed_run import TimedRun
from gpu_matrix.environments.backends.base import wait_for
from gpu_matrix.protocol import CallReport, Timed, TimedTurn
from gpu_matrix.replay.sides import Replay
from gpu_matrix.slowdown import BETWEEN_PROCESSES, SIGNIFICANCE, Slowdown, estimate

SLOWER_STEP = "The step is slower"
# Timing may add a fifth to a check. Half of that is left for its processes to start and to end.
_SHARE_OF_THE_CHECK = 0.1
_MOST_SECONDS, _MOST_SECONDS_FOR_A_LIMIT = 10, 30
_FEWEST_TURNS, _WANTED_TURNS, _TURNS_FOR_A_LIMIT = 3, 8, 32
_TRIM = 0.25
_LOOPS = ("fit", "evaluate", "predict")


def add_timing(
    check: UpgradeCheck, run: TimedRun, watched: Replay, check_seconds: float, limit: float | None
) -> None:
    """`watched` is the run that was compared. With a `limit`, a slower step becomes a finding."""
    stepping = [call for call in watched.calls.values() if call.steps]
    found, call = Replay(), max(stepping, key=_weight, default=None)
    if call:
        # A side that never reaches its steps is given up when the compared run would have ended.
        seconds = 2 * check_seconds + 2 * _MOST_SECONDS_FOR_A_LIMIT
        is_enough = _Enough(check_seconds, limit)
        found = wait_for(run.run(watched, _timed(call, stepping), is_enough, seconds))
    if call is None or (slowdown := _slowdown(found)) is None:
        why = "the program takes too few steps"
        if stopper := found.stopper:
            why = f"the program's second run failed ({stopper[1].text.rstrip('.')})"
        elif call and not any(found.endings):
            why = "the program's second run took too long"
        if limit:
            check.not_compared.append(f"the time of a step, as {why}")
        elif call:
            check.notes.append(f"No step was timed, as {why}.")
        return
    check.timing = _record(call, found, slowdown)
    if limit and slowdown.ratio > limit:
        low, high = slowdown.interval()
        text = f"It takes {slowdown.ratio:.2f} times as long ({low:.2f} to {high:.2f})"
        if slowdown.chance_of_none < SIGNIFICANCE:
            text += f", and --max-slowdown is {limit:g}."
            check.changes.append(Change(kind="slowdown", source=SLOWER_STEP, text=text))
        else:
            check.not_compared.append(f"the time of a step, as this machine is too noisy. {text}")


class _Enough:
    """The timing gets a share of the check's time, and more while a limit is in doubt."""

    def __init__(self, check_seconds: float, limit: float | None) -> None:
        self._end, self._limit = time.monotonic() + _SHARE_OF_THE_CHECK * check_seconds, limit
        self._first_turn = inf

    def __call__(self, found: Replay) -> bool:
        turns, now = len(_pairs(found)), time.monotonic()
        if turns:
            self._first_turn = min(self._first_turn, now)
        seconds = now - self._first_turn
        is_due = seconds > _MOST_SECONDS or (now > self._end and turns >= _WANTED_TURNS)
        if not is_due or (slowdown := _slowdown(found)) is None:
            return False
        if self._limit is None or seconds > _MOST_SECONDS_FOR_A_LIMIT:
            return True
        low, high = slowdown.interval(errors=3)
        return turns >= _TURNS_FOR_A_LIMIT and not low < self._limit < high


def _weight(call: CallReport) -> tuple[bool, float]:
    return call.trains, inf if call.planned_steps is None else call.planned_steps


def _timed(call: CallReport, calls: Sequence[CallReport]) -> Timed:
    if call.kind not in _LOOPS:  # Such a loop cannot be repeated, so its steps must last.
        return Timed(
            call.trains,
            most_steps_per_turn=max(call.steps // (_TURNS_FOR_A_LIMIT + _FEWEST_TURNS), 1),
        )
    earlier = (each.count for each in calls if each.kind == call.kind and each.number < call.number)
    return Timed(call.trains, call.kind, sum(earlier))


def _pairs(found: Replay) -> list[tuple[TimedTurn, TimedTurn]]:
    """The first turn leads up to the first step."""
    pairs = list(zip(found.turns[0], found.turns[1], strict=False))[1:]
    return [(old, new) for old, new in pairs if old.steps and new.steps]


def _per_step(turn: TimedTurn) -> float:
    return turn.seconds / turn.steps


def _slowdown(found: Replay) -> Slowdown | None:
    if len(pairs := _pairs(found)) < _FEWEST_TURNS:
        return None
    # A turn in which another program took a core is set aside.
    ratios = [log(_per_step(new) / _per_step(old)) for old, new in pairs]
    mean, error = estimate(ratios, lambda block: float(trim_mean(block, _TRIM)))
    return Slowdown(mean, hypot(error, BETWEEN_PROCESSES))


def _record(call: CallReport, found: Replay, slowdown: Slowdown) -> Timing:
    pairs, (old, new) = _pairs(found), found.turns
    before = [start.seconds if start else 0 for start in found.starts]
    middle = exp(median(log(_per_step(a) * _per_step(b)) / 2 for a, b in pairs))
    return Timing(
        kind=call.kind,
        where=call.where or "",
        turns=len(pairs),
        ratio=slowdown.ratio,
        interval=slowdown.interval(),
        step_seconds=(middle / sqrt(slowdown.ratio), middle * sqrt(slowdown.ratio)),
        first_step_seconds=(before[0] + old[0].seconds, before[1] + new[0].seconds),
        peak_bytes=(old[-1].peak_bytes, new[-1].peak_bytes),
        gpu_peak_bytes=(old[-1].gpu_peak_bytes, new[-1].gpu_peak_bytes),
    )
