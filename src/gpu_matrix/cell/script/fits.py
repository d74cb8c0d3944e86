"""Runs the script of a matrix's cell, with each of its calls of `fit` handed to the cell."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

from gpu_matrix.cell import devices, frames, seeds
from gpu_matrix.cell.script.running import run_script
from gpu_matrix.protocol import CellError, CellSpec, Outcome, ScriptSpec
from multi_gpu import unwrap
from multi_gpu.compat import keras, scripts

_ADVICE = "For tf-keras, give the row `keras: tf-keras`, and import Keras from `tensorflow`."


class _Abort(BaseException):
    """Carries an error of the cell's past the script's own handlers."""


def run_with_fits(
    spec: ScriptSpec, cell: CellSpec, on_fit: Callable[[keras.Model, dict[str, Any]], Any]
) -> list[str]:
    """`on_fit` gets the model and the other arguments of each `fit`, and gives its history.

    The result has remarks for the user.
    """
    original = keras.Model.fit
    notes: list[str] = []
    models = []

    @functools.wraps(original)
    def fit(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(model, *args, **kwargs)
        bound.apply_defaults()
        models.append(model)
        try:
            with mock.patch.object(keras.Model, "fit", original):
                return on_fit(unwrap(model), bound.arguments)
        except Exception as error:
            raise _Abort from error

    def refuse(package: str) -> None:
        raise _Abort from CellError(
            f"The script uses {package}, and its row has another Keras. {_ADVICE}"
        )

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(keras.Model, "fit", fit))
        devices.impose(cell.gpus, cell.workers == 1, notes.append, patches)
        scripts.watch_other_keras(refuse, patches)
        seeds.seed_python(cell.seed, patches)
        seeds.seed_keras(cell.seed, patches)
        try:
            ending = run_script(spec)
        except _Abort as abort:
            raise abort.__cause__ or abort from None
        finally:
            for module in frames.own_modules():  # Another run imports its own.
                if module.__name__ != "__main__":
                    sys.modules.pop(module.__name__, None)
    if scripts.asked_too_late_for_legacy():
        raise CellError(f"The script asks for tf-keras. {_ADVICE}")
    if ending.outcome is Outcome.CRASHED:
        crash = (
            f"The script stops{f' at {ending.where}' if ending.where else ''} with {ending.text}"
        )
        if spec.own_epochs or not models:
            raise CellError(crash)
        notes.append(f"{crash.rstrip('.')}. It may need as many epochs as it asks for.")
    if not models:
        raise CellError("The script ended without calling `fit` on a Keras model.")
    return list(dict.fromkeys(notes))
