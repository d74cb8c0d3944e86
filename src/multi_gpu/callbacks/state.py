"""Reads and sets all that a training step depends on: the variables and the callbacks' state.

Each function takes the plain model, not its wrapper.
"""

import collections
import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from multi_gpu.callbacks.checkpoint import CheckpointError, ResumeWarning
from multi_gpu.cluster.cluster import type_and_shape
from multi_gpu.compat import keras, models
from multi_gpu.compat.fit_loop import unsaved_random_ops, written_variables
from multi_gpu.compat.types import Callback, Nest, Optimizer

OPTIMIZERS = "optimizer/"
_SAVED_ATTRIBUTES = {
    keras.callbacks.EarlyStopping: ("best", "best_epoch", "best_weights", "stopped_epoch", "wait"),
    keras.callbacks.ModelCheckpoint: ("best",),
    keras.callbacks.ReduceLROnPlateau: ("best", "cooldown_counter", "wait"),
}


def read_variables(model: keras.Model) -> dict[str, np.ndarray]:
    return {name: np.asarray(variable) for name, variable in _variables(model).items()}


def trace_step(model: keras.Model, example: Nest) -> tf.Graph | None:
    """The graph of the plain training step, if it has one. `example` is a batch or its spec.

    This also creates the variables that Keras leaves until the first step.
    """
    if model.run_eagerly:
        return None
    step = tf.function(lambda batch: model.train_step(batch))
    # A model with its own `train_function` may have no working `train_step`. Any other failure here
    # will show again in `fit`.
    with contextlib.suppress(Exception):
        return step.get_concrete_function(example).graph
    return None


def prepare_variables(
    model: keras.Model,
    values: dict[str, np.ndarray],
    example: Nest,
    step: tf.Graph | None,
    held: Sequence[Optimizer],
) -> None:
    """Makes sure that the model has a variable for each value, and a value for each variable.

    `step` is what `trace_step` gave. Of the optimizers, only those in `held` need values.
    """
    if (step := step or trace_step(model, example)) is None:
        _create_variables(model, example)
    variables = _variables(model, held)
    if step is not None:
        # An empty `held` means that the user has asked for optimizers that start afresh.
        _warn_of_unsaved_state(variables if held else _variables(model), step)
    if problems := list(_mismatches(variables, values)):
        raise CheckpointError(
            f"The checkpoint is of another model, optimizer or metrics: {summary(problems)}."
        )


def optimizers_fit(model: keras.Model, values: dict[str, np.ndarray]) -> bool:
    saved = {name: value for name, value in values.items() if name.startswith(OPTIMIZERS)}
    return not any(_mismatches(models.optimizer_variables(model), saved))


def summary(problems: list[str]) -> str:
    return "; ".join(problems[:3]) + (f"; and {len(problems) - 3} more" if problems[3:] else "")


def write_variables(model: keras.Model, values: dict[str, np.ndarray]) -> None:
    """Assigns the values. A variable that has none stays as it is."""
    for name, variable in _variables(model).items():
        if name in values:
            # .npy keeps bfloat16's bits but not its name.
            variable.assign(values[name].view(variable.dtype.as_numpy_dtype))


def read_callbacks(callbacks: Iterable[Callback]) -> dict[str, dict[str, Any]]:
    return {
        name: callback.get_state()
        if hasattr(callback, "get_state")
        else {key: getattr(callback, key) for key in _saved_attributes(callback)}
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
        if hasattr(callback, "get_state") or _saved_attributes(callback):
            kind = type(callback).__name__
            yield f"{kind}/{seen[kind]}", callback
            seen[kind] += 1


def _saved_attributes(callback: Callback) -> list[str]:
    keys = next(
        (keys for kind, keys in _SAVED_ATTRIBUTES.items() if isinstance(callback, kind)), ()
    )
    return [key for key in keys if hasattr(callback, key)]


def _variables(
    model: keras.Model, held: Sequence[Optimizer] | None = None
) -> dict[str, tf.Variable]:
    return (
        models.state_variables(model)
        | models.variables_of_optimizers(models.optimizers(model) if held is None else held)
        | models.metric_variables(model)
    )


def _create_variables(model: keras.Model, example: Nest) -> None:
    """Without a graph, only a real step creates the variables of optimizers and metrics."""
    if any(isinstance(leaf, tf.TypeSpec) for leaf in tf.nest.flatten(example)):
        models.build_optimizer(model)
    else:
        before = _variables(model)
        values = [tf.identity(variable) for variable in before.values()]
        model.train_step(example)
        for variable, value in zip(before.values(), values, strict=True):
            variable.assign(value)


def _warn_of_unsaved_state(variables: dict[str, tf.Variable], step: tf.Graph) -> None:
    saved = {id(variable.handle) for variable in variables.values()}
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
            saved, needed = f"{dtype}{list(value.shape)}", type_and_shape(variable)
            if saved != needed:
                yield f"its {name} is {saved}, and the model's {variable.name} is {needed}"
