"""Turns what the two sides have reported into the findings of a check."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpu_matrix.check.records import Change, CheckedCall, UpgradeCheck
from gpu_matrix.errors import InputError
from gpu_matrix.protocol import CallReport, Ending, Outcome
from gpu_matrix.replay import accepting, wording
from gpu_matrix.replay.accepting import Acceptance
from gpu_matrix.replay.diagnosis import diagnose
from gpu_matrix.replay.explanation import Cause, Kind
from gpu_matrix.replay.sides import Replay

OLD, NEW = "the old environment", "the new environment"
_SAVED_FILE = {"fails": "does not load", "differs": "loads, but predicts other values"}


def judge(check: UpgradeCheck, found: Replay, logs: Sequence[Path], is_final: bool) -> UpgradeCheck:
    """Fill in a blank `check`. If `is_final`, a script that cannot be checked is an InputError."""
    check.notes += found.notes
    check.not_compared += found.not_compared
    known: set[tuple[str | None, ...]] = set()
    for number in sorted(found.calls):
        call = found.calls[number]
        check.fits.append(checked := _checked(call))
        assert checked.explanation
        causes = [each for each in checked.explanation.causes if each.kind is Kind.COMPUTATION]
        for cause in (each for each in causes if known.isdisjoint(_traits(each, call))):
            text = " ".join(wording.cause_lines(cause)[1:])
            change = Change(kind="computation", call=number, source=cause.source, text=text)
            check.changes.append(change.model_copy(update={"cause": cause}))
        known.update(trait for cause in causes for trait in _traits(cause, call))
        if (saved := call.saved) and (verb := _SAVED_FILE.get(saved.outcome)):
            source = f"The file {saved.file} that {OLD} writes {verb}"
            if (call.where, saved.outcome) not in known:
                check.changes.append(
                    Change(kind="saved model", call=number, source=source, text=saved.detail)
                )
            known.add((call.where, saved.outcome))
    if "devices" in check.settings and any(change.cause for change in check.changes):
        check.edit = next(iter(found.edits), None)
    if is_final or all(found.endings):
        _judge_the_end(check, found, logs)
    else:
        check.not_compared.append("the rest of the script, as the check did not finish")
    if is_final and not check.changes:
        _refuse_what_cannot_be_checked(check.script, found, logs[0])
    return check


def accept(check: UpgradeCheck, entries: Sequence[Acceptance]) -> None:
    """Mark the findings that the user has reviewed, and suggest an entry for each other one."""
    for change in check.changes:
        exact = Acceptance(cause=change.source, reason=accepting.ASK_FOR_A_REASON)
        if change.cause:
            found = wording.difference(change.cause)
            exact.at, exact.up_to = found.places, found.size
        elif change.kind == "slowdown" and check.timing:
            exact.up_to = check.timing.ratio - 1
        change.accepted = accepting.covering(exact, entries)
        change.to_accept = None if change.accepted else accepting.entry_for(exact)


def _checked(call: CallReport) -> CheckedCall:
    return CheckedCall(
        number=call.number,
        kind=call.kind,
        where=call.where or "",
        count=call.count,
        steps=call.steps,
        planned_steps=call.planned_steps,
        explanation=diagnose(OLD, NEW, [call.comparison], {}, {}),
        saved=call.saved,
    )


def _traits(cause: Cause, call: CallReport) -> Iterator[tuple[str | None, ...]]:
    """A later call that shows the same cause again is no new finding."""
    for stage in {place.stage for place in (cause, *cause.also)}:
        yield cause.source, stage
        yield without_numbers(cause.source), stage, call.where


def without_numbers(source: str) -> str:
    """A model that is built anew each time gets other numbers in its layers' names."""
    return re.sub(r"_\d+\b", "", source)


def _judge_the_end(check: UpgradeCheck, found: Replay, logs: Sequence[Path]) -> None:
    old, new = found.endings
    if found.has_ended:
        check.ending = Outcome.ENDED
        return
    why = ""
    if found.stopper:
        side, ending = found.stopper
        check.ending = ending.outcome
        why = _why_it_stopped(ending, (OLD, NEW)[side], logs[side])
    if new and new.outcome is Outcome.CRASHED and not _crashes_too(old, new):
        source = f"The script crashes{_at(new)} in {NEW}"
        check.changes.append(Change(kind="crash", source=source, text=new.text))
        check.notes.append(f"The script's output in {NEW} is in {logs[1]}.")
    elif new and (course := _other_course(new, old)):
        check.ending = Outcome.PARTED
        source = f"The script takes another course{_at(new)}"
        check.changes.append(Change(kind="course", source=source, text=course))
    check.not_compared.append(f"the rest of the script{why}")


def _crashes_too(old: Ending | None, new: Ending) -> bool:
    """If the old side stops for want of training, only a crash at the same line is no change."""
    if old is None or old.outcome is not Outcome.CRASHED:
        return False
    return old.where == new.where or not old.has_shortened


def _other_course(new: Ending, old: Ending | None) -> str | None:
    if new.outcome is Outcome.PARTED:
        return f"In {OLD} it {new.other}, and in the new one it {new.text}."
    if new.outcome is Outcome.ENDED and old and old.outcome is Outcome.CUT_OFF:
        return f"It ends in {NEW} before it has used Keras, and goes on in the old one."
    return None


def _why_it_stopped(ending: Ending, name: str, log: Path) -> str:
    """It is empty where a finding says why."""
    if ending.outcome is Outcome.STOPPED:
        return (
            f". Its loop{_at(ending)} cannot be shortened, and was stopped when the budget was "
            "spent. Give the script arguments that make it shorter, or raise --budget"
        )
    if ending.outcome is Outcome.FAILED:
        advice = " Raise --timeout." if "stopped after" in ending.text else ""
        why = ending.text.rstrip(".")
        return f". The replay stopped{_at(ending)} in {name}: {why}.{advice} See {log}"
    if ending.outcome is Outcome.CRASHED and name == OLD:
        advice = " It may need the training that was left out, so raise --budget."
        advice = advice if ending.has_shortened else ""
        return f". In {OLD} {_stops(ending).rstrip('.')}.{advice} See {log}"
    return ""


def _refuse_what_cannot_be_checked(script: str, found: Replay, log: Path) -> None:
    old, see = found.endings[0], f"Its output is in {log}."
    for ending in (each for each in found.endings if each and each.outcome is Outcome.REFUSED):
        raise InputError(f"{script} cannot be checked. {ending.text}")
    if old and old.outcome is Outcome.CRASHED and not old.has_shortened:
        raise InputError(f"{script} does not run in {OLD}: {_stops(old)}\n{_advice(old)}{see}")
    if found.has_ended and not (found.calls or found.not_compared):
        raise InputError(
            f"{script} ended without calling a Keras model, so there is nothing to check. "
            f"If it needs arguments to train, give them after `--`. {see}"
        )


def _at(ending: Ending) -> str:
    return f" at {ending.where}" if ending.where else ""


def _stops(ending: Ending) -> str:
    return f"it stops{_at(ending)} with {ending.text}"


def _advice(crash: Ending) -> str:
    if crash.text.startswith("ModuleNotFoundError"):
        return "If that is a package, add it to your requirements, or with another --old. "
    if crash.text.startswith(("FileNotFoundError", "NotFoundError")):
        return "Start gpu-matrix in the folder where you would start the script. "
    return ""
