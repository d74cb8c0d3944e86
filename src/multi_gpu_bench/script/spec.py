"""What the host says about a script, and the files that it may read. Needs no TensorFlow."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

# The folders in which the host has made every write a private one, joined as in PATH.
SHIELD_VARIABLE = "GPU_MATRIX_SHIELDED"

_TOOL_FOLDERS = {".git", ".hg", ".nox", ".tox", "node_modules", "__pycache__"}


class ScriptError(Exception):
    """The script cannot be used, for a reason that the message gives the user."""


@dataclass(frozen=True)
class ScriptSpec:
    """Every path is absolute, and as the user's own shell sees it."""

    path: str
    folder: str  # where it starts
    home: str
    arguments: list[str] = field(default_factory=list)
    places: dict[str, str] = field(default_factory=dict)  # what it may read, and where that lies
    left_out: list[str] = field(default_factory=list)  # inside the places
    import_paths: list[str] = field(default_factory=list)
    in_container: bool = False  # the paths of the places are then free to be written to
    own_epochs: bool = True  # or else a cell trains for as many as the matrix says


def contents(folder: Path, left_out: Collection[Path]) -> Iterator[os.DirEntry[str]]:
    """All that is in a folder, each folder before its own, without environments and caches."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        return
    for entry in entries:
        if not entry.is_dir(follow_symlinks=False):
            yield entry
            continue
        path = Path(entry)
        is_environment = any(os.path.lexists(path / mark) for mark in ("pyvenv.cfg", "conda-meta"))
        if not (is_environment or entry.name in _TOOL_FOLDERS or path in left_out):
            yield entry
            yield from contents(path, left_out)
