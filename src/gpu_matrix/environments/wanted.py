"""What one side asks for, once later arguments have replaced what earlier ones name."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpu_matrix.environments import builds, pythons, wheels
from gpu_matrix.environments.builds import family
from gpu_matrix.environments.indexes import Indexes
from gpu_matrix.environments.releases import DEFAULT_PYTHON
from gpu_matrix.environments.requirements import Line
from gpu_matrix.environments.solving import Problem
from gpu_matrix.errors import InputError

OWN_PACKAGE = "keras-multi-gpu"  # Cells get the copy that is running instead.


@dataclass(frozen=True)
class Wanted:
    """Packages go by their usual names here, such as keras for keras-nightly."""

    lines: Sequence[Line]  # The requirements and the constraints.
    python: str
    cuda: bool
    indexes: Indexes  # They include those of the side that this one is laid over.
    own_indexes: Indexes
    named: Mapping[str, Line]  # The requirements whose markers apply.
    newest: Mapping[str, str]  # The version that each of those would get on its own.
    projects: Mapping[str, Path]  # The folders of local packages.
    editable: set[str]
    left_out: set[str]  # This host cannot use these.


def gather(
    sources: Sequence[Sequence[Line]],
    cuda: bool = False,
    python: str = DEFAULT_PYTHON,
    inherited: Indexes | None = None,
) -> Wanted:
    """Each source holds the lines of one file or argument."""
    options = [line for source in sources for line in source if _is_an_option(line)]
    own = Indexes(tuple(options))
    indexes = inherited.followed_by(own) if inherited else own
    lines: list[Line] = []
    named: dict[str, Line] = {}
    newest: dict[str, str] = {}
    projects: dict[str, Path] = {}
    editable: set[str] = set()
    left_out: set[str] = set()

    def is_needed(line: Line) -> bool:
        if builds.is_unusable(line.name, cuda):
            left_out.add(line.name)
        is_replaced = family(line.name) in named and not line.constrains
        return not (is_replaced or line.name in (*left_out, OWN_PACKAGE))

    def add(typed: Line, usable: list[Line]) -> None:
        is_a_location = wheels.names_a_location(typed)
        found = wheels.fetch(typed, python, indexes) if is_a_location else (typed, None)
        if found is None or not is_needed(found[0]):  # A path's name is known only now.
            return
        usable.append(line := builds.for_this_host(found[0], indexes))
        if found[1] and not line.constrains:
            projects[family(line.name)] = found[1]
            editable.update([family(line.name)] if typed.option else [])

    for source in reversed(sources):
        _check_hashes(source)
        usable: list[Line] = []
        for typed in (each for each in source if not _is_an_option(each) and is_needed(each)):
            add(typed, usable)
        for line in usable:  # It grows, so that the dependencies of dependencies count too.
            for needed in filter(is_needed, _locations_needed_by(line, python)):
                if not any(each.name == needed.name and "@" in each.rest for each in usable):
                    add(needed, usable)
        alone = Problem(usable, indexes, python, flags=["--no-deps"]).solve()
        named |= _by_usual_name([line for line in usable if line.name in alone])
        newest |= {name: each["version"] for name, each in alone.items() if "version" in each}
        lines[:0] = usable
    return Wanted(lines, python, cuda, indexes, own, named, newest, projects, editable, left_out)


def _locations_needed_by(line: Line, python: str) -> Iterator[Line]:
    """The paths and URLs that a cached wheel depends on. uv would build a folder in place."""
    if line.constrains or not line.rest.startswith("@"):
        return
    markers = [pythons.marker_values(python) | {"extra": each} for each in ("", *line.extras)]
    for needed in filter(wheels.names_a_location, wheels.dependencies(line.text)):
        if any(map(needed.applies_to, markers)):
            origin = f"{needed.name}, which {line.name} depends on,"
            yield Line(needed.text.partition(";")[0].strip(), origin)


def _is_an_option(line: Line) -> bool:
    return line.option not in ("", "--editable")


def _check_hashes(source: Sequence[Line]) -> None:
    if any(line.option == "--require-hashes" for line in source):
        for line in source:
            if not (line.hashes or line.constrains or _is_an_option(line) or "#sha" in line.text):
                raise InputError(f"{line} has no hash, which --require-hashes demands.")


def _by_usual_name(lines: Sequence[Line]) -> dict[str, Line]:
    named: dict[str, Line] = {}
    for line in (each for each in lines if not each.constrains):
        other = named.setdefault(family(line.name), line)
        if other.name != line.name:
            raise InputError(f"{other} and {line} install the same modules. Keep one of them.")
        if line.extras - other.extras:
            named[family(line.name)] = other.asking_for(
                other.name, other.extras | line.extras, other.rest
            )
    return named
