"""Reads the call stack, to tell the program's own code from that of Keras and other libraries."""

import functools
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType, ModuleType

_KERAS = ("keras", "tf_keras")
_OUR_CODE = [Path(__file__).parents[2] / name for name in ("gpu_matrix", "multi_gpu")]
_LIBRARIES = tuple(f"{each}/" for each in (sys.prefix, f"{sys.base_prefix}/lib", *_OUR_CODE))
# Keras passes a call through these on its way to a layer, whoever made the call.
_PASSING_ON = {"__call__", "error_handler"}
_IN_A_CELL = " cell "
_home = _start = Path.cwd()


def stack() -> Iterator[FrameType]:
    """The frames of this thread, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def is_called_by_keras(frames: Iterable[FrameType] | None = None) -> bool:
    """Keras's own calls differ from release to release, so they must not become events."""
    for frame in frames or stack():
        package = package_of(frame)
        if package in _KERAS and frame.f_code.co_name not in _PASSING_ON:
            return True
        if package not in (*_KERAS, "tensorflow", "gpu_matrix", "contextlib"):
            break
    return False


def is_the_users(frame: FrameType) -> bool:
    return _own_name(frame.f_code.co_filename) is not None


def path_of(frame: FrameType) -> str:
    """The file of one of the user's frames, from the folder in which the program started."""
    return os.path.relpath(frame.f_code.co_filename, _start)


def is_inside(class_name: str) -> bool:
    """Whether a method of this class of Keras's is running."""
    own = (frame for frame in stack() if package_of(frame) in _KERAS)
    return any(frame.f_code.co_qualname.startswith(f"{class_name}.") for frame in own)


def where(frames: Iterable[tuple[FrameType, int]] | None = None) -> str | None:
    """The innermost of the user's own lines, such as train.py:12. `frames` are innermost first."""
    for frame, line in frames or ((frame, frame.f_lineno) for frame in stack()):
        if name := _own_name(frame.f_code.co_filename):
            return (
                f"{name}, line {line}"
                if f".ipynb{_IN_A_CELL}" in name.lower()
                else f"{name}:{line}"
            )
    return None


def cell_name(notebook: Path, number: int) -> str:
    """What stands for a file's name in the code of a notebook's cell."""
    return f"{notebook}{_IN_A_CELL}{number}"


def name_files_from(folder: Path) -> None:
    """`where` gives paths from this folder, wherever the program goes afterwards."""
    global _home, _start
    _home, _start = folder, Path.cwd()
    _own_name.cache_clear()


def own_modules() -> list[ModuleType]:
    """The script, and those of the user's modules that it has imported."""
    loaded = (module for module in list(sys.modules.values()) if type(module) is ModuleType)
    own = (module for module in loaded if _own_name(str(vars(module).get("__file__") or "")))
    return [*own, sys.modules["__main__"]]


@functools.cache
def _own_name(file: str) -> str | None:
    # Compiled extensions name their sources by relative paths.
    if (
        not Path(file).is_absolute()
        or file.startswith(_LIBRARIES)
        or "__autograph_generated" in file
    ):
        return None
    return os.path.relpath(file, _home)
