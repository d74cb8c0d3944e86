"""Runs a program as its user would start it. This module does not import TensorFlow."""

import importlib.util
import pkgutil
import runpy
import sys
import traceback
from importlib import metadata
from pathlib import Path
from types import ModuleType

from gpu_matrix.cell import frames
from gpu_matrix.cell.reports import described
from gpu_matrix.protocol import Ending, Outcome, ScriptSpec
from gpu_matrix.sandbox import inside


def run_script(spec: ScriptSpec) -> Ending:
    """The process stays among the script's files and modules afterwards."""
    script = inside.enter(spec)
    frames.name_files_from(Path.cwd() if spec.module or spec.command else script.parent)
    module = sys.modules["__main__"] = ModuleType("__main__")
    try:
        if spec.cells is not None:
            from gpu_matrix.cell.script.notebook import run_cells

            run_cells(script, spec.cells, module)
        elif spec.command:
            installed = metadata.entry_points(group="console_scripts", name=spec.entry)
            if ":" not in (entry := next((each.value for each in installed), spec.entry)):
                return Ending(Outcome.REFUSED, text="The project has no such command.")
            sys.exit(pkgutil.resolve_name(entry)())
        elif spec.module:
            if not (spec.path or _is_installed(spec.module)):
                return Ending(Outcome.REFUSED, text="There is no such module.")
            runpy.run_module(spec.module, run_name="__main__", alter_sys=True)
        else:
            module.__file__ = str(script)
            exec(compile(script.read_bytes(), script, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        if not isinstance(error, SystemExit) or error.code not in (0, None):
            return crash(error)
    return Ending(Outcome.ENDED)


def _is_installed(module: str) -> bool:
    parent = module.rpartition(".")[0]
    return (not parent or _is_installed(parent)) and bool(importlib.util.find_spec(module))


def crash(error: BaseException) -> Ending:
    traceback.print_exception(error)
    steps = list(traceback.walk_tb(error.__traceback__))[::-1]
    text = described(error)
    if isinstance(error, SystemExit):
        text = text.replace("SystemExit: ", "exit code " if isinstance(error.code, int) else "", 1)
        # argparse prints its complaint, and exits with a bare number.
        if frames.package_of(steps[0][0]) == "argparse" and (
            said := steps[0][0].f_locals.get("message")
        ):
            text += f": {' '.join(str(said).split())}"
    if refused := inside.refusals(text):
        text = f"{text.rstrip('.')}. {refused}"
    return Ending(Outcome.CRASHED, frames.where(steps), text)
