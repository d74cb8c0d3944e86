"""Runs the cells of a notebook through IPython, in the process of a side."""

import ast
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from IPython.core.compilerop import CachingCompiler
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from gpu_matrix.cell import frames
from gpu_matrix.protocol import NotebookCell

_INSTALLERS = ("pip", "pip3", "uv", "conda", "mamba", "micromamba", "poetry", "apt", "apt-get")


class _Compiler(CachingCompiler):
    """Gives all code the name and the line numbers of its cell, also inside `%%time`."""

    name, cell = "", ""

    def get_code_name(self, *_: Any) -> str:
        return self.name

    def cache(self, transformed_code: str, *args: Any, **kwargs: Any) -> str:
        """AutoGraph finds a function's source by its line number."""
        padding = "\n" * self._lines_before(transformed_code)
        return super().cache(padding + transformed_code, *args, **kwargs)

    def ast_parse(self, source: str, filename: str = "<unknown>", symbol: str = "exec") -> Any:
        tree = super().ast_parse(source, filename, symbol)
        return ast.increment_lineno(tree, self._lines_before(source))

    def __call__(self, source: Any, filename: str, symbol: str, **options: Any) -> Any:
        return super().__call__(source, self.name, symbol, **options)

    def _lines_before(self, source: str) -> int:
        """IPython leaves out blank lines and a cell magic, and rewrites any other magic."""
        lines, first = self.cell.split("\n"), source.strip().partition("\n")[0]
        blank = next((at for at, line in enumerate(lines) if line.strip()), 0)
        is_a_body = lines[blank].startswith("%%") and "run_cell_magic" not in first
        return next((at for at, line in enumerate(lines) if first in line), blank + is_a_body)


class _Shell(InteractiveShell):
    def enable_gui(self, gui: str | None = None) -> None:
        """`%matplotlib` asks for an event loop, and there is no screen."""


def run_cells(notebook: Path, cells: Sequence[NotebookCell], module: ModuleType) -> None:
    """Raises the error of the first cell that fails."""
    folder = Path(tempfile.mkdtemp())
    _disable_installers(folder)
    _Shell.clear_instance()
    shell = _Shell.instance(
        user_module=module,
        compiler_class=_Compiler,
        ipython_dir=str(folder),
        config=Config({"HistoryManager": {"enabled": False}}),
    )
    for name in _INSTALLERS:
        shell.register_magic_function(lambda line: None, "line", name)
    for cell in cells:
        shell.compile.name, shell.compile.cell = (
            frames.cell_name(notebook, cell.number),
            cell.source,
        )
        result = shell.run_cell(cell.source)
        error = result.error_before_exec or result.error_in_exec
        if error and not (cell.may_fail and isinstance(error, Exception)):
            raise error


def _disable_installers(folder: Path) -> None:
    """A side's packages are what is compared, so however a cell starts pip, that does nothing."""
    for name in _INSTALLERS:
        (folder / name).symlink_to(shutil.which("true") or "/bin/true")
        (folder / f"{name}.py").touch()
    for variable, first in (
        ("PATH", [folder, Path(sys.executable).parent]),
        ("PYTHONPATH", [folder]),
    ):
        os.environ[variable] = os.pathsep.join([*map(str, first), os.environ.get(variable, "")])
