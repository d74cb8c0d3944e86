"""The model that `to_multi_gpu` returns: a second handle on the same Keras model."""

from __future__ import annotations

import functools
import inspect
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from multi_gpu.callbacks.workers import callbacks_for_this_worker
from multi_gpu.cluster import is_chief
from multi_gpu.compat import keras, models
from multi_gpu.compat.types import (
    Nest,
)
from multi_gpu.handles import Handle, unwrap
from multi_gpu.model.forward import Forward
from multi_gpu.model.steps import StepFunction, share_chief_state
from multi_gpu.model.tracing import batch_rows
from multi_gpu.sharding import Sharding


@dataclass
class _Wrapping:
    model: keras.Model
    sharding: Sharding
    forward: Forward
    functions: dict[str, StepFunction] = field(default_factory=dict)
    last_batch_rows: int | None = None

    def note_batch(self, batch: Nest) -> None:
        self.last_batch_rows = batch_rows(batch)

    def current_function(self, kind: str) -> StepFunction | None:
        function = self.functions.get(kind)
        fresh = function is not None and function.replaces is getattr(
            self.model, f"{kind}_function"
        )
        return function if fresh else None

    def make_function(self, kind: str, force: bool) -> StepFunction:
        if self.sharding.variables_on_host and self.current_function(kind) is None:
            models.move_model(self.model, self.sharding.host)  # the plain model may have made more
        getattr(self.model, f"make_{kind}_function")(force=force)
        if self.current_function(kind) is None:
            share_chief_state(self.model, self.sharding)
            self.functions[kind] = StepFunction(self.model, kind, self.sharding, self.note_batch)
        return self.functions[kind]


def _step_function(kind: str) -> property:
    def get(self: ParallelModel) -> StepFunction | None:
        return self._wrapping.current_function(kind)

    def put(self: ParallelModel, function: Any) -> None:
        if not isinstance(function, StepFunction):
            setattr(self._wrapping.model, f"{kind}_function", function)

    return property(get, put)


def _writer(name: str) -> Any:
    def write(self: ParallelModel, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._wrapping.model, name)(*args, **kwargs) if is_chief() else None

    write.__doc__ = f"The plain model's `{name}`. Of several workers, only the chief writes."
    return write


def _loop(name: str) -> Any:
    @functools.wraps(getattr(keras.Model, name))
    def run(self: ParallelModel, *args: Any, **kwargs: Any) -> Any:
        plain = getattr(super(ParallelModel, self), name)
        # Keras's own names are bound; a subclass may take others, which pass through.
        given = inspect.signature(getattr(keras.Model, name)).bind_partial(self, *args)
        for arguments in (given.arguments, kwargs):
            if isinstance(arguments.get("x"), tf.data.Dataset):  # Keras prefetches only arrays
                arguments["x"] = arguments["x"].prefetch(1)
        if self.sharding.cluster is not None:
            arguments = given.arguments if "callbacks" in given.arguments else kwargs
            arguments["callbacks"] = callbacks_for_this_worker(arguments.get("callbacks"))
        return plain(*given.args[1:], **kwargs)

    return run


class ParallelModel(Handle):
    """Mixed into the model's own class.

    The handle and the model share one `__dict__`, and with it layers, weights, optimizer, metrics
    and custom attributes. They differ only in how a step or a call is run.
    """

    __slots__ = ()
    _wrapping: _Wrapping

    train_function = _step_function("train")
    test_function = _step_function("test")
    predict_function = _step_function("predict")
    fit, evaluate, predict = _loop("fit"), _loop("evaluate"), _loop("predict")
    save, save_weights, export = _writer("save"), _writer("save_weights"), _writer("export")

    @property
    def sharding(self) -> Sharding:
        return self._wrapping.sharding

    @property
    def last_batch_rows(self) -> int | None:
        """The size of the batch that the latest step took."""
        return self._wrapping.last_batch_rows

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if models.is_symbolic((args, kwargs)):  # the new graph's node must name this handle
            return super().__call__(*args, **kwargs)  # type: ignore[misc]
        return self._wrapping.forward(args, kwargs)

    def make_train_function(self, force: bool = False) -> StepFunction:
        return self._wrapping.make_function("train", force)

    def make_test_function(self, force: bool = False) -> StepFunction:
        return self._wrapping.make_function("test", force)

    def make_predict_function(self, force: bool = False) -> StepFunction:
        return self._wrapping.make_function("predict", force)

    def reset_states(self) -> None:
        """Zero the state of every stateful recurrent layer."""
        for layer in models.recurrent_layers(self._wrapping.model):
            if hasattr(layer, "reset_states"):
                layer.reset_states()

    # Keras serialises `__class__`, so that whatever stores this model stores the plain one.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._wrapping.model)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._wrapping.model.__reduce_ex__(protocol)

    # Keras keys some of a model's state by layer, the model itself included.
    def __eq__(self, other: object) -> bool:
        return unwrap(other) is self._wrapping.model

    def __hash__(self) -> int:
        return hash(self._wrapping.model)


@functools.cache
def _parallel_class(model_class: type) -> type:
    return type(model_class)(model_class.__name__, (ParallelModel, model_class), {})


def wrap(model: keras.Model, sharding: Sharding) -> keras.Model:
    model_class: type = type(model)
    parallel: Any = object.__new__(_parallel_class(model_class))
    object.__setattr__(parallel, "__dict__", vars(model))
    object.__setattr__(parallel, "_wrapping", _Wrapping(model, sharding, Forward(model, sharding)))
    return parallel
