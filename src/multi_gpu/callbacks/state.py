"""Reads and sets all that a training step depends on: variables, and the callbacks' memory."""

import collections
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from multi_gpu import compat
from multi_gpu.callbacks.checkpoint import CheckpointError, ResumeWarning
from multi_gpu.compat import keras
from multi_gpu.compat.fit_loop import unsaved_random_ops, written_variables
from multi_gpu.compat.types import (
    Callback,
    Nest,
)
from multi_gpu.handles import unwrap

_REMEMBERED = {
    keras.callbacks.EarlyStopping: ("best", "best_epoch", "best_weights", "stopped_epoch", "wait"),
    keras.callbacks.ModelCheckpoint: ("best",),
    keras.callbacks.ReduceLROnPlateau: ("best", "cooldown_counter", "wait"),
}


def read_variables(model: keras.Model) -> dict[str, np.ndarray]:
    return {name: np.asarray(variable) for name, variable in _variables(model).items()}


def prepare_variables(model: keras.Model, values: dict[str, np.ndarray], example: Nest) -> None:
    """Makes sure that the model has a variable for each value. `example` is a batch or its spec."""
    _create_variables(unwrap(model), example)
    if problems := list(_mismatches(_variables(model), values)):
        raise CheckpointError(
            f"The checkpoint is of another model, optimizer or metrics: {'; '.join(problems[:3])}"
            + (f"; and {len(problems) - 3} more." if len(problems) > 3 else ".")
        )


def write_variables(model: keras.Model, values: dict[str, np.ndarray]) -> None:
    for name, variable in _variables(model).items():
        # .npy keeps bfloat16's bits but not its name.
        variable.assign(values[name].view(variable.dtype.as_numpy_dtype))


def read_callbacks(callbacks: Iterable[Callback]) -> dict[str, dict[str, Any]]:
    return {
        name: callback.get_state()
        if hasattr(callback, "get_state")
        else {key: getattr(callback, key) for key in _remembered(callback)}
        for name, callback in _with_state(callbacks)
    }


def write_callbacks(callbacks: Iterable[Callback], states: dict[str, dict[str, Any]]) -> None:
    for name, callback in _with_state(callbacks):
        if name in states and hasattr(callback, "set_state"):
            callback.set_state(states[name])
        elif name in states:
            vars(callback).update(states[name])


def has_stopped_early(callbacks: Iterable[Callback], states: dict[str, dict[str, Any]]) -> bool:
    return any(
        isinstance(callback, keras.callbacks.EarlyStopping)
        and states.get(name, {}).get("stopped_epoch")
        for name, callback in _with_state(callbacks)
    )


def _with_state(callbacks: Iterable[Callback]) -> Iterator[tuple[str, Any]]:
    seen: collections.Counter[str] = collections.Counter()
    for callback in callbacks:
        if hasattr(callback, "get_state") or _remembered(callback):
            kind = type(callback).__name__
            yield f"{kind}/{seen[kind]}", callback
            seen[kind] += 1


def _remembered(callback: Callback) -> list[str]:
    keys = next((keys for kind, keys in _REMEMBERED.items() if isinstance(callback, kind)), ())
    return [key for key in keys if hasattr(callback, key)]


def _variables(model: keras.Model) -> dict[str, tf.Variable]:
    model = unwrap(model)
    return (
        compat.state_variables(model)
        | compat.optimizer_variables(model)
        | compat.metric_variables(model)
    )


def _create_variables(model: keras.Model, example: Nest) -> None:
    """Keras creates the variables of optimizers, metrics and some layers in the first step."""
    if not model.run_eagerly:
        step = tf.function(lambda batch: model.train_step(batch)).get_concrete_function(example)
        _warn_of_unsaved_state(model, step.graph)
    elif any(isinstance(leaf, tf.TypeSpec) for leaf in tf.nest.flatten(example)):
        compat.build_optimizer(model)
    else:
        before = _variables(model)
        values = [tf.identity(variable) for variable in before.values()]
        model.train_step(example)
        for variable, value in zip(before.values(), values, strict=True):
            variable.assign(value)


def _warn_of_unsaved_state(model: keras.Model, step: tf.Graph) -> None:
    saved = {id(variable.handle) for variable in _variables(model).values()}
    unsaved = [v.name for v in written_variables(step) if id(v.handle) not in saved]
    if unsaved := unsaved + unsaved_random_ops(step):
        warnings.warn(
            f"The training step has state that no checkpoint holds ({', '.join(unsaved[:5])}), so "
            "this run will not have the bits of an unbroken one. Keep state in variables from "
            "add_weight, and draw with Keras's random layers or a keras.random.SeedGenerator.",
            ResumeWarning,
            stacklevel=2,
        )


def _mismatches(variables: dict[str, tf.Variable], values: dict[str, np.ndarray]) -> Iterator[str]:
    for name in variables | values:
        if name not in values:
            yield f"it lacks {name} ({variables[name].name})"
        elif name not in variables:
            yield f"the model lacks its {name}"
        else:
            variable, value = variables[name], values[name]
            dtype = "bfloat16" if value.dtype.kind == "V" else value.dtype.name
            saved, needed = (
                f"{dtype}{list(value.shape)}",
                f"{variable.dtype.name}{list(variable.shape)}",
            )
            if saved != needed:
                yield f"its {name} is {saved}, and the model's {variable.name} is {needed}"
