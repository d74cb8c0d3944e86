"""Which cells an exclude rule or a profile picks."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from packaging.version import Version

from gpu_matrix.environments import releases
from gpu_matrix.environments.releases import Environment
from gpu_matrix.matrix.cells import DEFAULT_PROFILE
from gpu_matrix.matrix.file import schema
from gpu_matrix.matrix.file.document import Location
from gpu_matrix.matrix.file.schema import suggest


class EntryError(Exception):
    """An entry that is well formed, but makes no sense beside the rest of the file."""

    def __init__(self, location: Location, message: str) -> None:
        super().__init__(message)
        self.location = location


class Point(NamedTuple):
    """A cell's place on the axes of the matrix."""

    workload: str
    environment: Environment
    workers: int
    gpus: int


def without(rules: Sequence[schema.Filter], points: set[Point], location: Location) -> set[Point]:
    remaining = set(points)
    for index, rule in enumerate(rules):
        if all(value is None for _, value in rule):
            raise EntryError((*location, index), "an exclude names no cell, such as {gpus: 4}.")
        remaining -= _matching(rule, points, (*location, index))
    return remaining


def in_profile(name: str, section: schema.Profile, points: set[Point]) -> set[Point]:
    location = ("profiles", name)
    if name == DEFAULT_PROFILE and not (section.tensorflow or section.keras or section.python):
        section = section.model_copy(update={"tensorflow": ["oldest", "newest"]})
    kept = without(section.exclude, points, (*location, "exclude"))
    return _matching(section, points, location) & kept


def _matching(rule: schema.Filter, points: set[Point], location: Location) -> set[Point]:
    """The points that `rule` matches. A value that no cell has is refused as a typo."""
    rows = _sorted_rows({point.environment for point in points})
    # TensorFlow comes last, because `newest` means the newest of the rows that remain.
    for key in ("keras", "python", "tensorflow"):
        if words := getattr(rule, key):
            rows = _rows_matching(key, words, rows, location)
    wanted_rows = set(rows)
    found = {point for point in points if point.environment in wanted_rows}
    for axis in ("gpus", "workers"):
        if counts := set(getattr(rule, axis) or ()):
            known = {getattr(point, axis) for point in points}
            for count in counts - known:
                hint = f"Choose from: {', '.join(map(str, sorted(known)[:30]))}."
                raise EntryError((*location, axis), f"no cell has {axis}: {count}. {hint}")
            found = {point for point in found if getattr(point, axis) in counts}
    names = set(workload_names(rule.workload, {point.workload for point in points}, location))
    return {point for point in found if point.workload in names}


def _rows_matching(
    key: str, words: list[str], rows: list[Environment], location: Location
) -> list[Environment]:
    find = {"keras": _rows_with_keras, "python": _rows_with_python, "tensorflow": _rows_named}[key]
    found: set[Environment] = set()
    for index, word in enumerate(words):
        try:
            matches = find(word.strip().lower(), rows)
        except ValueError:
            matches = []
        if not matches:
            field = "series" if key == "tensorflow" else key
            known = dict.fromkeys(getattr(row, field) or "default" for row in rows)
            message = f"no cell has {key}: {word}. {suggest(word + '0', known)}"
            raise EntryError((*location, key, index), message)
        found.update(matches)
    return _sorted_rows(found)


def _rows_named(word: str, rows: list[Environment]) -> list[Environment]:
    """`word` is all, oldest, newest, a version, or an id such as tf2.22-tfkeras."""
    if word == "all":
        return rows
    if word in ("oldest", "newest", "latest"):
        return [rows[0 if word == "oldest" else -1]]
    if by_id := [row for row in rows if row.id == word]:
        return by_id
    wanted = releases.parse_version(word, "TensorFlow").release
    return [row for row in rows if Version(row.tensorflow).release[: len(wanted)] == wanted]


def _rows_with_keras(word: str, rows: list[Environment]) -> list[Environment]:
    """`word` is default, tf-keras, or a version."""
    if word == "default":
        return [row for row in rows if row.has_default_keras]
    if releases.names_tf_keras(word):
        return [row for row in rows if row.legacy_keras]
    wanted = (int(word),) if word.isdecimal() else releases.parse_version(word, "Keras").release
    return [row for row in rows if Version(row.keras).release[: len(wanted)] == wanted]


def _rows_with_python(word: str, rows: list[Environment]) -> list[Environment]:
    """`word` is a version, or default for the rows that name none."""
    wanted = None if word == "default" else releases.parse_python(word)
    return [row for row in rows if row.python == wanted]


def workload_names(words: list[str] | None, known: Iterable[str], location: Location) -> list[str]:
    """The workloads that `words` name in any letter case, or without words, all."""
    names = {name.lower(): name for name in known}
    for word in words or ():
        if word.lower() not in names:
            message = f"unknown workload {word!r}. {suggest(word, sorted(names.values()))}"
            raise EntryError((*location, "workload"), message)
    return [names[word.lower()] for word in words or names]


def _sorted_rows(rows: Iterable[Environment]) -> list[Environment]:
    return sorted(rows, key=lambda row: row.sort_key)
