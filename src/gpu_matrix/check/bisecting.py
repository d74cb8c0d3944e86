"""Finds, for each change, the package and the two adjacent releases between which it appears."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from packaging.version import InvalidVersion, Version

from gpu_matrix.check.comparing import Checker
from gpu_matrix.check.preparing import Side
from gpu_matrix.check.records import Boundary, Change, UpgradeCheck
from gpu_matrix.check.search import first_with
from gpu_matrix.environments import resolving, sides
from gpu_matrix.environments.resolving import Resolved
from gpu_matrix.errors import BuildError, InputError
from gpu_matrix.protocol import Outcome

# These come first, in this order, as a newer Keras mostly runs on an older TensorFlow.
_FRAMEWORKS = ("keras", "tensorflow", "tf-keras", "numpy")

Pins = tuple[str, ...]  # laid over the old environment


class Bisection:
    """The way from the old environment to the new changes one package after another."""

    def __init__(self, checker: Checker, old: Side, new: Side, check: UpgradeCheck) -> None:
        is_slower = any(change.kind == "slowdown" for change in check.changes)
        self._checker = replace(checker, times_steps=is_slower)
        self._check, self._tell = check, checker.tell
        self._old_side, self._new_side = old, new
        self._old, self._new = old.packages, new.packages
        changed = [name for name, (_, version) in check.packages.items() if version]
        first = [name for name in (*_FRAMEWORKS, *self._new.requested) if name in changed]
        self._packages = list(dict.fromkeys([*first, *changed]))
        self._resolved: dict[Pins, Resolved | None] = {(): self._old}
        self._checks: dict[Pins, UpgradeCheck | None] = {}

    def run(self) -> None:
        by_pair: dict[tuple[Pins, Pins], list[Change]] = {}
        for change in self._check.changes if self._packages else ():
            if self._check.settings and self._has(change, ()):
                self._check.notes.append(f"With the old packages too: {change.source}.")
            else:
                by_pair.setdefault(self._locate(change), []).append(change)
        self._check.environments_tried = len(self._checks)
        for pair, changes in by_pair.items():
            a, b = (self._resolved.get(pins) or self._new for pins in pair)
            if any(change.cause for change in changes):
                self._reproduce(a, b, changes)

    def _reproduce(self, before: Resolved, after: Resolved, changes: Sequence[Change]) -> None:
        with suppress(InputError):
            a, b = (replace(self._new_side, packages=each) for each in (before, after))
            found = (
                replace(self._checker, times_steps=False).compare(a, b, ("before", "after")).changes
            )
            for change in changes:
                same = (other.reproducer for other in found if _is_the_same(change, other))
                change.reproducer = next(same, None)

    def _locate(self, change: Change) -> tuple[Pins, Pins]:
        steps = [self._new.pins[name].requirement for name in self._packages]
        stages = [tuple(steps[:count]) for count in range(len(steps) + 1)]
        low, high = self._among_packages(change, stages)
        name, start = self._packages[low], stages[low]
        ends = [self._environment(stages[at]).version(name) for at in (low, high)]
        between = self._releases(name, *ends) if high == low + 1 else []
        row = [start, *((*start, f"{name}=={each}") for each in between), stages[high]]
        versions = [ends[0], *between, ends[1]]
        before, after = first_with(len(row), lambda at: self._has(change, row[at]))
        with_it = self._environment(row[before]).changes_to(self._environment(row[after]))
        change.boundary = Boundary(
            package=name,
            before=versions[before],
            after=versions[after],
            skipped=[str(each) for each in versions[before + 1 : after]],
            with_it={other: pair for other, pair in with_it.items() if other != name},
        )
        return row[before], row[after]

    def _among_packages(self, change: Change, stages: Sequence[Pins]) -> tuple[int, int]:
        """The first package is by far the likeliest, so it is tried before the search halves."""
        if len(stages) == 2 or (answer := self._has(change, stages[1])):
            return 0, 1
        rest = [0, *range(2, len(stages))] if answer is None else [*range(1, len(stages))]
        low, high = first_with(len(rest), lambda at: self._has(change, stages[rest[at]]))
        return rest[low], rest[high]

    def _releases(self, name: str, first: str | None, last: str | None) -> list[str]:
        """Those strictly between two versions, in the order of the way from one to the other."""
        try:
            start, end = Version(str(first)), Version(str(last))
        except InvalidVersion:  # The package was added.
            return []
        low, high = sorted((start, end))
        listed = resolving.releases(name, self._new.indexes, self._new.python)
        found = [each for each in listed if low < each < high]
        return [str(each) for each in sorted(found, reverse=start > end)]

    def _environment(self, pins: Pins) -> Resolved:
        return self._resolve(pins) or self._new

    def _resolve(self, pins: Pins) -> Resolved | None:
        if pins == tuple(self._new.pins[name].requirement for name in self._packages):
            self._resolved[pins] = self._new
        if pins not in self._resolved:
            self._resolved[pins] = None
            with suppress(InputError):
                self._resolved[pins] = sides.between(self._old, self._new, pins)
        return self._resolved[pins]

    def _has(self, change: Change, pins: Pins) -> bool | None:
        resolved = self._resolve(pins)
        if resolved is None or resolved.is_same_as(self._new):
            return None if resolved is None else True
        key = resolved.software.pins
        if key not in self._checks:
            name = pins[-1] if pins else "the old packages"
            self._tell(f"Trying {name}")
            self._checks[key] = self._try(resolved, re.sub(r"[^\w.]+", "-", name)[:60])
        trial = self._checks[key]
        return None if trial is None else shows(trial, change, self._check)

    def _try(self, resolved: Resolved, name: str) -> UpgradeCheck | None:
        def has_shown_all(found: UpgradeCheck, _: object) -> bool:
            return all(shows(found, change, self._check) for change in self._check.changes)

        try:
            side, names = replace(self._new_side, packages=resolved), ("old", name)
            return self._checker.compare(
                self._old_side, side, names, has_shown_all, lambda _: False
            )
        except (BuildError, InputError) as error:
            self._tell(f"Stepping over it: {error}")
            return None


def shows(trial: UpgradeCheck, change: Change, check: UpgradeCheck) -> bool | None:
    """Whether a trial has this change of `check`. None if it saw too little of the script to say.

    Calls nest and repeat, so none is known to be over before the script is. A trial therefore
    lacks a change only if it went as far as the old side can, or stopped as the new side does.
    """
    if any(_is_the_same(change, other) for other in trial.changes):
        return True
    if change.kind == "slowdown":
        return False if trial.timing else None
    for stop in (each for each in trial.changes if each.kind in ("crash", "course")):
        return False if any(_is_the_same(stop, other) for other in check.changes) else None
    if trial.ending in (Outcome.STOPPED, Outcome.CRASHED):  # The old side ended it.
        has_seen_as_much = not check.ended and len(trial.fits) >= len(check.fits)
    else:
        has_seen_as_much = trial.ended and set(trial.not_compared) <= set(check.not_compared)
    return False if has_seen_as_much else None


def _is_the_same(a: Change, b: Change) -> bool:
    if a.kind != b.kind:
        return False
    if a.cause and b.cause:
        # One layer may have changed twice, in its output and in its state.
        stages = {each.stage for each in (b.cause, *b.cause.also)}
        return a.cause.stage in stages and a.source == b.source
    errors = {each.text.partition(":")[0] for each in (a, b) if each.kind == "crash"}
    return a.source == b.source and len(errors) < 2
