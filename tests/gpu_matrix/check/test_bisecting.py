import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version

from gpu_matrix.check import wording
from gpu_matrix.check.bisecting import Bisection
from gpu_matrix.check.comparing import Checker
from gpu_matrix.check.preparing import Side
from gpu_matrix.check.records import Change, CheckedCall, UpgradeCheck
from gpu_matrix.check.search import first_with
from gpu_matrix.environments import resolving, sides
from gpu_matrix.environments.pins import Pin
from gpu_matrix.errors import BuildError
from gpu_matrix.protocol import Outcome

pytestmark = pytest.mark.fast


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.integers(2, 200), st.data())
def test_the_search_ends_at_the_nearest_usable_neighbours_in_few_tries(count, data):
    first = data.draw(st.integers(1, count - 1))
    unusable = data.draw(st.sets(st.integers(1, count - 1), max_size=10)) - {count - 1}
    tried = []

    def has(at):
        tried.append(at)
        return None if at in unusable else at >= first

    usable = [at for at in range(count) if at not in unusable]
    expected = max(at for at in usable if at < first), min(at for at in usable if at >= first)
    assert first_with(count, has) == expected
    assert len(set(tried)) == len(tried) <= math.ceil(math.log2(count)) + 2 * len(unusable)


def resolved(**versions):
    return resolving.Resolved({n: Pin(n, str(v)) for n, v in versions.items()})


@pytest.fixture
def bisect(monkeypatch):
    """Both packages have the releases 1 to 40.

    `behaviour` gives an environment's changes, and among them may be the script's outcome.
    """

    def between(old, new, changes):
        return resolving.Resolved(old.pins | resolved(**dict(c.split("==") for c in changes)).pins)

    monkeypatch.setattr(resolving, "releases", lambda *_: [Version(str(n)) for n in range(1, 41)])
    monkeypatch.setattr(sides, "between", between)

    def run(old, new, behaviour):
        def compare(_, old, other, *__):
            old, other = old.packages, other.packages
            found = behaviour(**{name: int(other.version(name)) for name in other.pins})
            changes = [each for each in found if isinstance(each, Change)]
            crashes = [Outcome.CRASHED for change in changes if change.kind == "crash"]
            outcomes = [each for each in found if isinstance(each, Outcome)]
            return UpgradeCheck(
                **dict.fromkeys(("script", "old", "new"), ""),
                on_cpu=True,
                packages=old.changes_to(other),
                # The second call is a checkpoint inside the first, so it says nothing of its end.
                fits=[CheckedCall(number=number, where="") for number in (1, 2)],
                changes=changes,
                ending=[*crashes, *outcomes, Outcome.ENDED][0],
                not_compared=[each for each in found if type(each) is str],
            )

        monkeypatch.setattr(Checker, "compare", compare)
        old, new = Side(old, None), Side(new, None)
        check = compare(None, old, new)
        Bisection(Checker(None, "", None, None, 0), old, new, check).run()
        return check

    return run


def unloadable(text="cannot load"):
    return Change(kind="saved model", call=1, source=text, text="")


def crash(error):
    return Change(kind="crash", source="The script crashes", text=error)


def test_each_change_gets_its_own_package_and_releases(bisect):
    def behaviour(keras, numpy):
        return [unloadable("a")] * (keras >= 7) + [unloadable("b")] * (numpy >= 31)

    check = bisect(resolved(keras=1, numpy=1), resolved(keras=40, numpy=40), behaviour)
    assert "keras 6 -> 7" in (text := wording.as_text(check)) and "numpy 30 -> 31" in text
    assert check.environments_tried <= 1 + 2 * 6


def test_the_verdict_says_when_the_two_sides_are_the_same(bisect):
    check = bisect(resolved(keras=1), resolved(keras=1), lambda keras: [])
    assert "same in everything" in wording.verdict(check)


@pytest.mark.parametrize(
    "trouble", [crash("TypeError: no"), Outcome.FAILED, Outcome.STOPPED, "a step in a thread"]
)
def test_a_release_that_cannot_be_built_or_followed_is_stepped_over(bisect, trouble):
    def behaviour(keras):
        if keras == 19:
            raise BuildError("no wheel")
        return [trouble] if keras == 20 else [unloadable()] * (keras >= 20)

    (change,) = bisect(resolved(keras=1), resolved(keras=40), behaviour).changes
    found = change.boundary
    assert (found.before, found.after, found.skipped) == ("18", "21", ["19", "20"])


@pytest.mark.parametrize("end", [crash("TypeError: no"), Outcome.STOPPED])
def test_a_release_that_stops_where_the_new_one_does_is_not_stepped_over(bisect, end):
    def behaviour(keras):
        return [unloadable()] * (keras >= 20) + [end]

    found = bisect(resolved(keras=1), resolved(keras=40), behaviour).changes[0].boundary
    assert (found.before, found.after, found.skipped) == ("19", "20", [])


def test_a_crash_is_bisected_on_the_way_down_too_and_another_crash_does_not_count(bisect):
    def behaviour(keras):
        return [crash("KeyError: other")] if keras == 21 else [crash("TypeError: no")] * (keras < 9)

    (change,) = bisect(resolved(keras=40), resolved(keras=1), behaviour).changes
    assert (change.boundary.before, change.boundary.after) == ("9", "8")
