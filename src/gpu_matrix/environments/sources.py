"""Reads a value of `--old` or `--new`, whatever its format, as lines of requirements.

Each format is read by its own tool: uv, Poetry, or `packaging` for the standard pylock.toml.
"""

import json
import os
import re
import tempfile
import tomllib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packaging import pylock, tags
from packaging.markers import default_environment

from gpu_matrix.environments import installers, project, pythons, requirements
from gpu_matrix.environments.builds import family
from gpu_matrix.environments.indexes import Indexes
from gpu_matrix.environments.requirements import Line
from gpu_matrix.environments.solving import ConflictError, Problem
from gpu_matrix.environments.wanted import OWN_PACKAGE
from gpu_matrix.errors import BuildError, InputError

_POETRY = ("--quiet", "--from=poetry>=2,<3", "--with=poetry-plugin-export", "poetry")


@dataclass(frozen=True)
class Source:
    lines: list[Line]
    unavailable: list[str] = field(default_factory=list)  # installed, but on no index


def read(flag: str, given: str, python: str) -> Source:
    """Raises a ConflictError if the source is not for this Python."""
    path = Path(given)
    if interpreter := interpreter_of(given):
        return _installed(interpreter, f"{flag} {given}", python)
    if not os.path.isfile(given):  # noqa: PTH113 (it may be long)
        return Source(requirements.read(flag, given))
    if path.name == "uv.lock":
        lines = _uv_lock(path, python)
    elif path.name == "poetry.lock":
        lines = _poetry_lock(path, python)
    elif pylock.is_valid_pylock_path(path):
        lines = _pylock(project.read_toml(path), path, python)
    elif path.name in (project.PYPROJECT, "setup.py"):
        lines = _dependencies(path)
    else:
        return Source(requirements.read(flag, given))
    return Source([*project_lines(path.resolve().parent, lines), *lines])


def project_lines(folder: Path, others: Sequence[Line]) -> list[Line]:
    """The line that installs a project, unless it cannot be installed or `others` have one."""
    wanted = (each for each in others if each.option in ("", "--editable"))
    named = (requirements.local_path(each.text.partition("[")[0]) for each in wanted)
    if project.table(folder, "project").get("name") == OWN_PACKAGE:
        return []
    if not project.is_installable(folder) or any(p and p.resolve() == folder for p in named):
        return []
    return [Line(folder.as_uri(), f"The project in {folder}", "--editable")]


def interpreter_of(given: str) -> Path | None:
    """The Python of an environment, given its folder or that Python itself."""
    path = Path(os.path.expanduser(given))  # noqa: PTH111
    is_python = re.fullmatch(r"python[\d.]*", path.name) and not os.path.isdir(path)  # noqa: PTH112
    found = path if is_python else path / "bin" / "python"
    return found.absolute() if os.access(found, os.X_OK) else None


def python_of(given: str) -> str | None:
    """The minor version of an environment's Python. It is None for any other source."""
    if interpreter := interpreter_of(given):
        with suppress(BuildError):
            said = installers.uv(["python", "find", "--show-version", interpreter])
            return ".".join(said.split(".")[:2])
    return None


def _installed(interpreter: Path, origin: str, python: str) -> Source:
    try:
        listed, frozen = (
            installers.uv(["pip", *command, "--quiet", "--python", interpreter])
            for command in (["list", "--format=json"], ["freeze"])
        )
    except BuildError as error:
        raise InputError(f"{origin} is no usable environment. {error}") from None
    located = requirements.parse(frozen, origin)
    # conda records the folder in which it built a package, and that is not on this machine.
    located = [line for line in located if _is_located(line)]
    names = {line.name for line in located}
    released = (each for each in json.loads(listed) if not each.get("editable_project_location"))
    lines = requirements.parse("\n".join(f"{e['name']}=={e['version']}" for e in released), origin)
    lines = [line for line in lines if line.name not in names]
    if not any(family(line.name) == "tensorflow" for line in (*lines, *located)):
        raise InputError(f"{origin} has no TensorFlow.")
    missing = _not_on_the_index(
        [line for line in lines if family(line.name) != "tensorflow"], python
    )
    lines = [line for line in lines if line not in missing]
    return Source([*located, *lines], [line.text for line in missing])


def _is_located(line: Line) -> bool:
    if not (line.option or line.rest.startswith("@")):
        return False
    path = requirements.local_path(line.rest.removeprefix("@").strip())
    return path is None or path.exists()


def _not_on_the_index(lines: Sequence[Line], python: str) -> list[Line]:
    if Problem(lines, Indexes(), python, flags=["--no-deps"]).attempt() is not None:
        return []
    halves = (lines[: len(lines) // 2], lines[len(lines) // 2 :]) if lines[1:] else ()
    return [line for half in halves for line in _not_on_the_index(half, python)] or list(lines)


def _dependencies(file: Path) -> list[Line]:
    folder = file.resolve().parent
    for tool, key in (("uv", "sources"), ("poetry", "source")):
        if project.table(folder, f"tool.{tool}").get(key):
            raise InputError(f"{file} has sources that only {tool} reads. Run `{tool} lock` first.")
    # A project that can be built brings its dependencies itself, wherever it lists them.
    if project.is_installable(folder):
        return []
    listed = project.table(folder, "project").get("dependencies")
    if not isinstance(listed, list):
        raise InputError(f"{file} has no list of `dependencies` under [project]. Lock it first.")
    return requirements.parse("\n".join(map(str, listed)), str(file))


def _uv_lock(file: Path, python: str) -> list[Line]:
    def exported(*options: str) -> list[Line]:
        command = ["export", "--quiet", "--frozen", "--format=pylock.toml", *options]
        try:
            text = installers.uv([*command, "--project", file.resolve().parent])
        except BuildError as error:
            raise InputError(f"{file} cannot be read. {error}") from None
        return _pylock(tomllib.loads(text), file, python)

    project.read_toml(file)
    lines, optional = exported(), []
    with suppress(InputError):  # Extras may exclude each other.
        optional = exported("--all-extras", "--all-groups")
    # If TensorFlow is in an extra, or another --old adds a package, the lock still has its version.
    names = {"", *(line.name for line in lines)}
    pinned = (line for line in optional if line.name not in names and line.rest.startswith("=="))
    return [*lines, *(replace(line, constrains=True) for line in pinned)]


def _poetry_lock(file: Path, python: str) -> list[Line]:
    project.read_toml(file)
    folder = file.resolve().parent
    with tempfile.TemporaryDirectory() as scratch:
        # Poetry refuses a byte order mark, so it gets decoded copies among links to the rest.
        copy = Path(scratch).resolve() / folder.relative_to("/")
        copy.mkdir(parents=True)
        for each in folder.iterdir():
            if each.name in (file.name, project.PYPROJECT):
                (copy / each.name).write_text(project.read_text(each), "utf-8")
            else:
                (copy / each.name).symlink_to(each)
        output = Path(scratch, "requirements.txt")
        try:
            command = [*_POETRY, f"--project={copy}", "export", f"--output={output}"]
            installers.uv(["tool", "run", *command], variables={"POETRY_CACHE_DIR": scratch})
        except BuildError as error:
            reason = str(error).replace(str(copy), str(folder))
            raise InputError(f"{file} cannot be read. {reason}") from None
        text = output.read_text("utf-8").replace(str(Path(scratch).resolve()), "")
    lines = requirements.parse(text, str(file))
    if not any(line.applies_to(pythons.marker_values(python)) for line in lines if line.name):
        raise ConflictError(f"{file} has no packages for Python {python}. {pythons.ADVICE}")
    return lines


def _pylock(document: dict[str, Any], file: Path, python: str) -> list[Line]:
    version = tuple(map(int, python.split(".")))
    values: Any = {**default_environment(), **pythons.marker_values(python)}
    fitting = [*tags.cpython_tags(version), *tags.compatible_tags(version, f"cp3{version[1]}")]
    try:
        chosen = list(pylock.Pylock.from_dict(document).select(environment=values, tags=fitting))
    except pylock.PylockValidationError as error:
        raise InputError(f"{file} is damaged: {error}.") from None
    except pylock.PylockSelectError as error:
        message = f"{file} cannot be installed on Python {python}: {error}. {pythons.ADVICE}"
        raise ConflictError(message) from None
    by_index: dict[str | None, list[Line]] = defaultdict(list)
    for package, artifact in chosen:
        by_index[package.index] += [_line_of(package, artifact, file)]
    lines = [line for each in by_index.values() for line in each]
    # The host's own index comes first, since it may be a mirror. The hashes hold either way.
    for index, own in by_index.items():
        if index and Problem(own, Indexes(), python, flags=["--no-deps"]).attempt() is None:
            lines.append(Line(index, f"{file} ({index})", "--extra-index-url"))
    return lines


def _line_of(package: pylock.Package, artifact: Any, file: Path) -> Line:
    place = (
        getattr(artifact, "url", None) or (file.resolve().parent / artifact.path).resolve().as_uri()
    )
    if isinstance(artifact, pylock.PackageVcs):
        place = f"{artifact.type}+{place}@{artifact.commit_id}"
    if inside := getattr(artifact, "subdirectory", None):
        place += f"#subdirectory={inside}"
    if getattr(artifact, "editable", False):
        return Line(place, f"{file} ({package.name})", "--editable")
    is_release = package.version and not (package.is_direct or place.startswith("file:"))
    text = f"{package.name}=={package.version}" if is_release else f"{package.name} @ {place}"
    files = [*(package.wheels or ()), package.sdist, package.archive]
    hashes = (f"sha256:{e.hashes['sha256']}" for e in files if e and "sha256" in e.hashes)
    return Line(text, f"{file} ({text})", hashes=tuple(hashes))
