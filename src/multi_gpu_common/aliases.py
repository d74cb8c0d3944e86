"""Keeps released import paths working. Each of the three packages calls `install` on import."""

import importlib
import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import CodeType, ModuleType

from multi_gpu_common.released_paths import MOVED_MODULES, MOVED_NAMES

_FORMER_OWNERS = {path.rpartition(".")[0] for path in (*MOVED_MODULES, *MOVED_NAMES)}


def install(package: str) -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    _add_moved_names(sys.modules[package])


def _add_moved_names(module: ModuleType) -> None:
    vars(module)["__getattr__"] = partial(_moved_name, module.__name__)


def _moved_name(owner: str, name: str) -> object:
    path = f"{owner}.{name}"
    if path in MOVED_MODULES:
        return importlib.import_module(path)
    if path in MOVED_NAMES:
        module, _, new_name = MOVED_NAMES[path].rpartition(".")
        return getattr(importlib.import_module(module), new_name)
    former = (old for old, new in MOVED_MODULES.items() if new == owner)
    if child := next((f"{old}.{name}" for old in former if f"{old}.{name}" in MOVED_MODULES), None):
        return importlib.import_module(child)
    raise AttributeError(f"module {owner!r} has no attribute {name!r}")


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in MOVED_MODULES:
            return ModuleSpec(name, _Alias(MOVED_MODULES[name]))
        is_owner = name in _FORMER_OWNERS or name in MOVED_MODULES.values()
        spec = PathFinder.find_spec(name, path) if is_owner and path else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _WithMovedNames(name, spec.loader.path)
            return spec
        return None


class _Alias(Loader):
    """Gives the present module itself, so that both paths share every class and variable."""

    def __init__(self, present: str) -> None:
        self._present = present

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._present)

    def get_code(self, name: str) -> CodeType | None:
        """For `python -m`."""
        spec = find_spec(self._present)
        assert spec and isinstance(spec.loader, SourceFileLoader)
        return spec.loader.get_code(self._present)


class _WithMovedNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_moved_names(module)
