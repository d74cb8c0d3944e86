"""The two environments that a check compares."""

import os
import re
from collections.abc import Sequence
from contextlib import chdir, suppress
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from gpu_matrix.environments import project, pythons, resolving, sources, wheels
from gpu_matrix.environments.builds import family
from gpu_matrix.environments.commits import Tree
from gpu_matrix.environments.requirements import Line
from gpu_matrix.environments.resolving import Resolved
from gpu_matrix.environments.solving import ConflictError
from gpu_matrix.environments.wanted import Wanted, gather
from gpu_matrix.environments.wheels import LocationError
from gpu_matrix.errors import InputError

_MOST_NAMES = 3


@dataclass(frozen=True)
class Sides:
    old: Resolved
    new: Resolved
    notes: list[str]


@dataclass(frozen=True)
class Needs:
    """What a program needs besides the packages that the user names."""

    folder: Path = Path()  # Its project is looked for from here.
    project: bool = False  # whether that project must be installed
    packages: Sequence[str] = ()


@dataclass(frozen=True)
class _Have:
    wanted: Wanted
    resolved: Resolved
    notes: list[str]


def resolve_sides(
    old: Sequence[str],
    new: Sequence[str],
    *,
    python: str | None,
    cuda: bool,
    in_venv: bool,
    needs: Needs = Needs(),
    earlier: Tree | None = None,
) -> Sides:
    """Resolve the values of --old and --new, on the first Python that both can be installed on.

    With `earlier`, --old is read there for the old side, and in the working tree for the new.
    """
    usable = pythons.for_a_script(in_venv)
    installed = [version for version in map(sources.python_of, old) if version]
    preferred = [*(each for each in installed if each in usable), *usable]
    conflicts: list[ConflictError] = []
    for each in [python] if python else dict.fromkeys(preferred):
        try:
            now = _have(old, each, cuda, needs, None)
            before = _have(old, each, cuda, needs, earlier) if earlier else now
            sides = _lay_over(before, now, new)
        except ConflictError as error:
            conflicts.append(error)
            continue
        if not python and each != (usual := [*installed, *usable][0]):
            sides.notes.append(
                f"Both environments have Python {each}, as the requirements cannot be "
                f"installed on {usual}."
            )
        return sides
    raise conflicts[0]


def between(old: Resolved, new: Resolved, changes: Sequence[str]) -> Resolved:
    """The old environment with some requirements laid over it, from the new one's indexes."""
    lines = [*new.indexes.lines, *map(Line, changes)]
    own = [line for line in lines if line not in old.indexes.lines]
    own = [line for line in own if line.option != "--require-hashes"]
    return resolving.lay_over(old, gather([own], old.cuda, old.python, old.indexes))


def _have(given: Sequence[str], python: str, cuda: bool, needs: Needs, tree: Tree | None) -> _Have:
    here, start = (tree.at(p) if tree else p for p in (Path.cwd(), needs.folder.resolve()))
    notes, side = [], f"At {tree.name}, the" if tree else "The"
    if not given:
        if (found := project.find_packages(start) or project.find_packages(here)) is None:
            raise InputError(
                f"{side} project has no lock file, requirements.txt or pyproject.toml. Say what "
                "you have now with --old, such as --old .venv or --old keras==3.13.2."
            )
        notes.append(f"{side} project's packages are those of {os.path.relpath(found, here)}.")
        here, given = found.parent, [found.name]
    elif tree:
        given = [str(sources.interpreter_of(each) or tree.in_place_of(each)) for each in given]
    with chdir(here):
        read = [sources.read("--old", each, python) for each in given]
        lines = [[tree.line_at(line) if tree else line for line in each.lines] for each in read]
        every = [line for each in lines for line in each]
        _refuse_what_is_too_old(every, python)
        root = project.find_root(start) if needs.project or notes else None
        own = sources.project_lines(root, every) if root else []
        added = [Line(name, f"{name}, which the program needs,") for name in needs.packages]
        try:
            wanted = gather(list(filter(None, [own + added, *lines])), cuda, python)
        except LocationError as error:
            if error.line not in own:
                raise
            # Its users cannot have installed it either, so they run it from its folder.
            notes.append(f"{side} project cannot be built, so it was not installed.")
            wanted = gather(list(filter(None, [added, *lines])), cuda, python)
        resolved = resolving.resolve(wanted)
    if missing := [text for each in read for text in each.unavailable]:
        notes.append(f"Left out or replaced, as the index lacks them: {_listed(missing)}.")
    projects = (resolved.pins[name].requirement for name in resolved.projects)
    asked = [*wanted.lines, *(line for each in projects for line in wheels.dependencies(each))]
    for name in ("tensorflow", "keras"):
        if not any(family(each.name) == name and re.match("[^;]", each.rest) for each in asked):
            notes.append(
                f"--old gives no version of {name}, so {resolved.version(name)} was taken."
            )
    return _Have(wanted, resolved, notes)


def _lay_over(before: _Have, now: _Have, given: Sequence[str]) -> Sides:
    base, new = now.wanted, now.resolved
    notes, left_out = [*before.notes, *now.notes], before.wanted.left_out | base.left_out
    if given:
        lines = [sources.read("--new", each, base.python).lines for each in given]
        _refuse_what_is_too_old([line for each in lines for line in each], base.python)
        after = gather(lines, base.cuda, base.python, inherited=base.indexes)
        new, left_out = resolving.lay_over(now.resolved, after), left_out | after.left_out
        moved = [name for name, pair in now.resolved.changes_to(new).items() if all(pair)]
        if forced := [name for name in moved if name not in after.named]:
            notes.append(f"--new could only be installed by changing {', '.join(forced)} too.")
    if left_out:
        notes.insert(0, f"Left out, as this host cannot use them: {_listed(sorted(left_out))}.")
    return Sides(before.resolved, new, list(dict.fromkeys(notes)))


def _refuse_what_is_too_old(lines: Sequence[Line], python: str) -> None:
    """uv would only say that such a release has no wheel for this Python."""
    markers = pythons.marker_values(python)
    for name in ("tensorflow", "keras"):
        with suppress(ValueError):  # uv names a line that is no requirement.
            own = (line for line in lines if family(line.name) == name and not line.constrains)
            for last in [each for each in own if each.applies_to(markers)][-1:]:
                allowed = Requirement(last.text).specifier
                recent = allowed & f">={resolving.OLDEST}"
                if recent.is_unsatisfiable() and not allowed.is_unsatisfiable():
                    raise InputError(f"{last} is too old. {resolving.TOO_OLD}")


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
