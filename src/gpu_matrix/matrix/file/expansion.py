"""Expands the axes, includes, excludes and profiles of a matrix file into its cells."""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import product
from math import prod
from pathlib import Path

from gpu_matrix.environments import programs, releases
from gpu_matrix.environments.releases import Environment
from gpu_matrix.matrix.cells import BUILTIN_WORKLOAD, DEFAULT_PROFILE, Cell, Profile, Workload
from gpu_matrix.matrix.file import schema
from gpu_matrix.matrix.file.document import Location
from gpu_matrix.matrix.file.filters import EntryError, Point, in_profile, without, workload_names
from gpu_matrix.matrix.file.schema import suggest
from gpu_matrix.matrix.file.settings import settings_for

MAX_CELLS = 10_000
MAX_RULES = 200
MAX_PROFILES = 20

_LOWER_IS_BETTER = re.compile(r"loss|error|entropy|perplexity|(^|_)(r?mse|mae|mape|msle)$")
_HIGHER_IS_BETTER = re.compile(r"acc|auc|precision|recall|io_?u|f1|r2|dice|score")


def expand(file: schema.MatrixFile, folder: Path) -> tuple[tuple[Cell, ...], dict[str, Profile]]:
    """Every cell of the file, in a fixed order, and its profiles."""
    _check_sizes(file)
    workloads = _workloads([_with_metric(file, entry) for entry in file.workloads], folder)
    names = list(workloads)
    shared, by_profile = _points(file, names)
    points = sorted(
        shared.union(*by_profile.values()),
        key=lambda p: (names.index(p.workload), p.environment.sort_key, p.workers, p.gpus),
    )
    shards = _shards(file, points)
    sections = {DEFAULT_PROFILE: schema.Profile(), "full": schema.Profile()} | file.profiles
    _check_profile_names("workloads", [entry.profiles for entry in file.workloads], sections)
    _check_profile_names("include", [entry.profiles or () for entry in file.include], sections)
    _check_floors(file)

    settings = {
        profile: {
            name: settings_for(workload, entry, profile, file, section)
            for (name, workload), entry in zip(workloads.items(), file.workloads, strict=True)
        }
        for profile, section in sections.items()
    }
    cells = {
        point: Cell(
            environment=point.environment,
            workload=workloads[point.workload],
            gpus=point.gpus,
            workers=point.workers,
            shards=shards,
            profile=DEFAULT_PROFILE,
            settings=settings[DEFAULT_PROFILE][point.workload],
        )
        for point in points
    }
    ids = {point: cell.id for point, cell in cells.items()}
    profiles = {}
    for name, section in sections.items():
        chosen = in_profile(name, section, shared) | by_profile.get(name, set())
        if not chosen:
            message = "the profile selects no cell. Widen or remove one of its keys."
            raise EntryError(("profiles", name), message)
        profiles[name] = Profile(frozenset(ids[point] for point in chosen), settings[name])
    return tuple(cells.values()), profiles


def _check_sizes(file: schema.MatrixFile) -> None:
    if len(file.profiles) > MAX_PROFILES:
        raise EntryError(("profiles",), f"more than the limit of {MAX_PROFILES} profiles.")
    excludes = len(file.exclude) + sum(len(profile.exclude) for profile in file.profiles.values())
    if excludes > MAX_RULES:
        raise EntryError(("exclude",), f"more than the limit of {MAX_RULES} exclude rules.")


def _check_floors(file: schema.MatrixFile) -> None:
    """Refuse an accuracy floor above 1, such as 99 for 99%, before any cell has trained."""
    sections: dict[Location, schema.Overrides] = {(): file}
    sections |= {("profiles", name): section for name, section in file.profiles.items()}
    for index, entry in enumerate(file.workloads):
        if entry.metric == "accuracy":
            sections["workloads", index] = entry
            sections |= {("workloads", index, "profiles", n): s for n, s in entry.profiles.items()}
    for location, section in sections.items():
        if section.floor is not None and section.floor > 1:
            message = f"floor: an accuracy is at most 1. Did you mean {section.floor:g}%?"
            raise EntryError((*location, "floor"), message)


def _check_profile_names(key: str, uses: Sequence[Iterable[str]], known: Collection[str]) -> None:
    for index, names in enumerate(uses):
        for name in names:
            if name not in known:
                message = f"unknown profile {name!r}. {suggest(name, known)}"
                raise EntryError((key, index, "profiles", name), message)


def _with_metric(file: schema.MatrixFile, entry: schema.WorkloadEntry) -> schema.WorkloadEntry:
    """Give a script the metric `loss`, which every script has, unless the file implies another.

    A floor or a tolerance that names no metric is about accuracy, as for other workloads.
    """
    sections = (file, *file.profiles.values(), entry, *entry.profiles.values())
    has_limits = any(s.floor is not None or s.tolerance.model_fields_set for s in sections)
    if not entry.script or has_limits or entry.model_fields_set & {"metric", "goal"}:
        return entry
    return entry.model_copy(update={"metric": "loss"})


def _workloads(entries: Sequence[schema.WorkloadEntry], folder: Path) -> dict[str, Workload]:
    workloads: dict[str, Workload] = {}
    for index, entry in enumerate(entries):
        location = ("workloads", index)
        workload = _workload(entry, folder, location)
        name = workload.name.lower()
        if name in map(str.lower, workloads):
            raise EntryError(location, f"two workloads are named {name!r}. Give each a `name`.")
        if not workload.builtin and re.fullmatch(rf"{BUILTIN_WORKLOAD}|w\d+(-.*)?", name):
            raise EntryError(location, f"the name {name!r} is reserved. Give another `name`.")
        workloads[workload.name] = workload
    return workloads


def _workload(entry: schema.WorkloadEntry, folder: Path, location: Location) -> Workload:
    requirements = tuple(entry.requirements)
    file = _path(folder, entry.file, location) if entry.file else None
    script: Path | str | None = entry.script
    if entry.script and not programs.is_no_file(entry.script, folder):
        script = _path(folder, entry.script, location)
    requirements += programs.packages_for(str(script))
    if not (file or script or entry.module):
        return Workload(requirements=requirements)
    source = file or script or str(entry.module)
    stem = source.stem if isinstance(source, Path) else re.split("[. ]", source)[-1]
    return Workload(
        name=entry.name or re.sub(r"[^A-Za-z0-9_]+", "-", stem)[:40].strip("-_") or "model",
        file=file,
        module=entry.module,
        folder=folder.resolve(),
        function=entry.function,
        metric=entry.metric,
        goal=entry.goal or ("min" if _lower_is_better(entry, location) else "max"),
        requirements=requirements,
        data={name: _path(folder, path, location) for name, path in entry.data.items()},
        script=script,
        arguments=tuple(entry.args),
        network=entry.network,
    )


def _lower_is_better(entry: schema.WorkloadEntry, location: Location) -> bool:
    lower = _LOWER_IS_BETTER.search(entry.metric.lower()) is not None
    higher = _HIGHER_IS_BETTER.search(entry.metric.lower()) is not None
    has_floor = any(section.floor is not None for section in (entry, *entry.profiles.values()))
    if has_floor and lower == higher:
        raise EntryError(
            (*location, "metric"),
            f"is a higher or a lower {entry.metric!r} better? Add `goal: max` or `goal: min`.",
        )
    return lower


def _path(folder: Path, text: str, location: Location) -> Path:
    try:
        return (folder / Path(text.replace("\\", "/")).expanduser()).resolve()
    except (OSError, RuntimeError, ValueError):
        raise EntryError(location, f"{text!r} is not a usable path.") from None


def _points(
    file: schema.MatrixFile, workloads: list[str]
) -> tuple[set[Point], dict[str, set[Point]]]:
    """The cells that any profile may select, and those included for named profiles."""
    total = 0

    def cross(include: schema.Include, location: Location) -> set[Point]:
        nonlocal total
        names = workload_names(include.workload, workloads, location)
        rows = _rows(include, file, location)
        axes = (names, rows, include.workers or file.workers, include.gpus or file.gpus)
        distinct = [set(axis) for axis in axes]
        total += prod(len(axis) for axis in distinct)
        if total > MAX_CELLS:
            message = f"{total:,} cells are more than the limit of {MAX_CELLS:,}."
            raise EntryError(location or ("gpus",), message)
        return {Point._make(values) for values in product(*distinct)}

    # An include without keys stands for every combination of the file's own axes.
    shared = without(file.exclude, cross(schema.Include(), ()), ("exclude",))
    by_profile: dict[str, set[Point]] = {}
    for index, include in enumerate(file.include):
        location = ("include", index)
        if not include.model_fields_set:
            raise EntryError(location, "an include names no cell, such as {gpus: 8}.")
        extra = cross(include, location)
        for profile in include.profiles or ():
            by_profile.setdefault(profile, set()).update(extra)
        if not include.profiles:
            shared |= extra
    if not shared:
        raise EntryError(("exclude",), "every cell is excluded. Narrow or remove a rule.")
    return shared, by_profile


def _rows(include: schema.Include, file: schema.MatrixFile, location: Location) -> set[Environment]:
    """The include's Keras and Python override the row's, which override the file's Python."""
    rows = set()
    for row in include.tensorflow or file.tensorflow:
        key, keras = "keras", include.keras or row.keras
        try:
            releases.resolve(row.version, keras)
            key = "python"
            for python in include.python or (row.python or file.python,):
                rows.add(releases.resolve(row.version, keras, python))
        except ValueError as error:
            raise EntryError((*location, key), str(error)) from None
    return rows


def _shards(file: schema.MatrixFile, points: list[Point]) -> int:
    """The whole file has one shard count, so a cell's bits do not depend on the selection."""
    most = max(point.gpus * point.workers for point in points)
    if file.shards is not None and file.shards < most:
        raise EntryError(
            ("shards",),
            f"{file.shards} shards cannot fill the {most} devices of the largest cell. "
            f"Write `shards: {most}`, or leave it out.",
        )
    return file.shards or most
