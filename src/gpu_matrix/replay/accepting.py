"""Matches differences against those that the user has accepted, and suggests entries."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Literal

from gpu_matrix.stored import Record

ASK_FOR_A_REASON = "say here why this is acceptable"

_MOST_PLACES = 24
_NAMED_PLACE = re.compile(r"(.*\b(?:of|at)) \S+|^\S+/\S+")
_SIZE_MARGIN = 3  # Another seed or processor changes a difference by less than this factor.


class Acceptance(Record):
    """An entry of `accept`. A field that it leaves out matches anything."""

    check: Literal["computation", "spread"] = "computation"
    workload: str | None = None
    between: list[str] = []
    cause: str | None = None
    at: list[str] = []
    up_to: float | None = None
    reason: str


def entry_for(exact: Acceptance) -> Acceptance:
    """The entry to suggest for the failure that `exact` describes, with some room to spare."""
    places = exact.at
    if len(places) > _MOST_PLACES:  # Layer names become *, so that the entry stays short.
        places = list(dict.fromkeys(_NAMED_PLACE.sub(_with_wildcard, place) for place in places))
    up_to = float(f"{_SIZE_MARGIN * exact.up_to:.2g}") if exact.up_to else None
    return exact.model_copy(update={"at": places, "up_to": up_to})


def covering(exact: Acceptance, entries: Iterable[Acceptance]) -> Acceptance | None:
    """The first entry that covers all of the difference that `exact` describes."""
    return next((entry for entry in entries if _covers(entry, exact)), None)


def as_yaml(entries: Sequence[Acceptance]) -> str:
    """Lines for the matrix file. JSON's strings and lists are YAML too."""
    lines = ["accept:"]
    for entry in entries:
        for at, (key, value) in enumerate(entry.model_dump(exclude_defaults=True).items()):
            lines.append(f"  {' ' if at else '-'} {key}: {json.dumps(value, ensure_ascii=False)}")
    return "\n".join(lines)


def as_toml(entry: Acceptance) -> str:
    """Lines for pyproject.toml. JSON's strings and lists are TOML too."""
    fields = entry.model_dump(exclude_defaults=True).items()
    lines = (f"{key.replace('_', '-')} = {json.dumps(v, ensure_ascii=False)}" for key, v in fields)
    return "\n".join(["[[tool.gpu-matrix.accept]]", *lines])


def describe(entry: Acceptance) -> str:
    parts = [entry.cause or entry.check]
    if entry.workload:
        parts.append(f"in {entry.workload}")
    if entry.between:
        parts.append(f"between {' and '.join(entry.between)}")
    return " ".join(parts)


def is_about(entry: Acceptance, workload: str | None, between: Sequence[str]) -> bool:
    same_rows = not entry.between or _lowered(entry.between) == _lowered(between)
    return same_rows and (entry.workload or workload or "").lower() == (workload or "").lower()


def _covers(entry: Acceptance, exact: Acceptance) -> bool:
    patterns = [re.compile(".*".join(map(re.escape, each.split("*")))) for each in entry.at]
    return (
        entry.check == exact.check
        and is_about(entry, exact.workload, exact.between)
        and entry.cause in (None, exact.cause)
        and (not patterns or all(any(p.fullmatch(at) for p in patterns) for at in exact.at))
        and (entry.up_to is None or (exact.up_to or 0) <= entry.up_to)
    )


def _with_wildcard(found: re.Match[str]) -> str:
    return f"{found[1]} *" if found[1] else f"*/{found[0].rpartition('/')[2]}"


def _lowered(names: Iterable[str]) -> set[str]:
    return {name.lower() for name in names}
