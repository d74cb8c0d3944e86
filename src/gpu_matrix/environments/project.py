"""Finds the project around a program, and reads its pyproject.toml."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpu_matrix.decoding import decode
from gpu_matrix.errors import InputError

PYPROJECT = "pyproject.toml"
MOST_BYTES = 32 * 2**20
_SHARED_FOLDERS = {"/home", "/media", "/mnt", "/opt", "/srv", "/tmp", "/var", "/var/tmp"}
_PROJECT_FILES = (PYPROJECT, "setup.py")
# The most exact record of a project's packages comes first.
_RECORDS = ("uv.lock", "poetry.lock", "pylock.toml", "requirements.txt", *_PROJECT_FILES)


def is_shared(path: Path) -> bool:
    """Such a folder holds far more than one project."""
    return Path.home().resolve().is_relative_to(path) or str(path) in _SHARED_FOLDERS


def folders_around(start: Path) -> Iterator[Path]:
    """`start`, and the folders above it up to the root of its repository."""
    for folder in (start, *start.parents):
        if folder != start and is_shared(folder):
            return
        yield folder
        if (folder / ".git").exists():
            return


def find_root(start: Path) -> Path | None:
    """The nearest folder with a pyproject.toml or a setup.py."""
    around = folders_around(start)
    return next(
        (each for each in around if (each / PYPROJECT).is_file() or _has_a_setup(each)), None
    )


def find_packages(start: Path) -> Path | None:
    """The nearest file that says which packages the project has."""
    for file in (folder / name for folder in folders_around(start) for name in _RECORDS):
        if file.is_file() and (
            file.name not in _PROJECT_FILES or _describes_a_project(file.parent)
        ):
            return file
    return None


def read_text(file: Path) -> str:
    try:
        if file.stat().st_size > MOST_BYTES:
            raise InputError(f"{file} is larger than the limit of {MOST_BYTES // 2**20} MiB.")
        return decode(file.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None


def read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(file))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{file} is damaged: {error}.") from None


def table(folder: Path, name: str) -> dict[str, Any]:
    """A table of the folder's pyproject.toml, such as "tool.uv". It is empty if there is none."""
    found = read_toml(folder / PYPROJECT) if (folder / PYPROJECT).is_file() else {}
    for key in name.split("."):
        if not isinstance(found := found.get(key, {}), dict):
            raise InputError(f"{folder / PYPROJECT} is damaged: `{key}` must be a table.")
    return found


def is_installable(folder: Path) -> bool:
    """As for uv, a project that names no way to build it is only a list of dependencies."""
    flags = (
        table(folder, "tool.uv").get("package"),
        table(folder, "tool.poetry").get("package-mode"),
    )
    is_dynamic = "dependencies" in table(folder, "project").get("dynamic", ())
    can_be_built = table(folder, "build-system") or _has_a_setup(folder) or is_dynamic
    return False not in flags and bool(can_be_built or True in flags)


def _describes_a_project(folder: Path) -> bool:
    tables = (table(folder, name) for name in ("project", "tool.poetry", "build-system"))
    return any(tables) or _has_a_setup(folder)


def _has_a_setup(folder: Path) -> bool:
    """A build runs setup.py outside the sandbox, so no other script of that name may count."""
    file = folder / "setup.py"
    return file.is_file() and bool(
        re.search(r"(import|from) +(setuptools|distutils)", read_text(file))
    )
