"""The model that `to_multi_gpu` returns: a second handle on the same Keras model."""

from __future__ import annotations

import functools
import inspect
from dataclasses import dataclass
from typing import Any

from multi_gpu.callbacks.workers import callbacks_for_this_worker
from multi_gpu.cluster import is_chief
from multi_gpu.compat import keras, models, step_functions
from multi_gpu.handles import Handle, unwrap
from multi_gpu.model.forward import Forward
from multi_gpu.model.function_slots import Function, FunctionSlots
from multi_gpu.model.tracing import warn_unsplit
from multi_gpu.sharding import Sharding


@dataclass
class _Wrapping:
    model: keras.Model
    sharding: Sharding
    forward: Forward
    functions: FunctionSlots


def _step_function_property(kind: str) -> property:
    def get(self: ParallelModel) -> Function | None:
        return self._wrapping.functions.get(kind)

    def put(self: ParallelModel, function: Function | None) -> None:
        self._wrapping.functions.put(kind, function)

    return property(get, put)


def _make_function_method(kind: str) -> Any:
    def make(self: ParallelModel, *args: Any, **kwargs: Any) -> Any:
        made = getattr(super(ParallelModel, self), f"make_{kind}_function")(*args, **kwargs)
        return self._wrapping.functions.get(kind) if made is None else made

    make.__doc__ = f"The model's own `make_{kind}_function`, which here also returns the function."
    return make


def _chief_only_method(name: str) -> Any:
    def write(self: ParallelModel, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._wrapping.model, name)(*args, **kwargs) if is_chief() else None

    write.__doc__ = f"The plain model's `{name}`. Of several workers, only the chief writes."
    return write


def _loop_method(name: str) -> Any:
    @functools.wraps(getattr(keras.Model, name))
    def run(self: ParallelModel, *args: Any, **kwargs: Any) -> Any:
        plain = getattr(super(ParallelModel, self), name)
        if self.sharding.cluster is None:
            return plain(*args, **kwargs)
        # Keras's signature finds `callbacks` among positional arguments. Keyword arguments pass
        # through, as a subclass may take more of them.
        given = inspect.signature(getattr(keras.Model, name)).bind_partial(self, *args)
        arguments = given.arguments if "callbacks" in given.arguments else kwargs
        arguments["callbacks"] = callbacks_for_this_worker(arguments.get("callbacks"), self)
        return plain(*given.args[1:], **kwargs)

    return run


class ParallelModel(Handle):
    """The class of a wrapped model, which is mixed into the plain model's class.

    The two models share one `__dict__`, and with it layers, weights, optimizer, metrics and custom
    attributes. They differ only in how a step or a call is run.
    """

    __slots__ = ()
    _wrapping: _Wrapping

    train_function = _step_function_property("train")
    test_function = _step_function_property("test")
    predict_function = _step_function_property("predict")
    make_train_function = _make_function_method("train")
    make_test_function = _make_function_method("test")
    make_predict_function = _make_function_method("predict")
    fit, evaluate, predict = _loop_method("fit"), _loop_method("evaluate"), _loop_method("predict")
    save = _chief_only_method("save")
    save_weights = _chief_only_method("save_weights")
    export = _chief_only_method("export")

    @property
    def sharding(self) -> Sharding:
        return self._wrapping.sharding

    @property
    def last_batch_rows(self) -> int | None:
        """The size of the batch that the latest step took."""
        return self._wrapping.functions.last_batch_rows

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A Functional model that is being built must refer to the wrapped model.
        if models.is_symbolic((args, kwargs)):
            return super().__call__(*args, **kwargs)  # type: ignore[misc]
        self._wrapping.functions.note_use()
        return self._wrapping.forward(args, kwargs)

    def reset_states(self, *args: Any, **kwargs: Any) -> Any:
        """Zero the state of every stateful recurrent layer, unless the model has its own way."""
        if step_functions.has_own(self._wrapping.model, "reset_states"):
            return super().reset_states(*args, **kwargs)  # type: ignore[misc]
        for layer in models.recurrent_layers(self._wrapping.model):
            if hasattr(layer, "reset_states"):
                layer.reset_states(*args, **kwargs)
        return None

    # Keras serialises `__class__`, so naming the plain class makes it store the plain model.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._wrapping.model)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._wrapping.model.__reduce_ex__(protocol)

    # Keras uses the model as a key for some of its state, so the two models must be equal.
    def __eq__(self, other: object) -> bool:
        return unwrap(other) is self._wrapping.model

    def __hash__(self) -> int:
        return hash(self._wrapping.model)


def _generate_method(generate: Any) -> Any:
    @functools.wraps(generate)
    def run(self: ParallelModel, *args: Any, **kwargs: Any) -> Any:
        functions = self._wrapping.functions
        before, results = functions.uses, generate(self, *args, **kwargs)
        if functions.uses == before:
            warn_unsplit(self.sharding, "generate is not divided, so one device does the work.")
        return results

    return run


def _make_generate_function(self: ParallelModel) -> Any:
    plain = self._wrapping.model.make_generate_function()
    return self._wrapping.functions.generate_function_for(plain)


@functools.cache
def _parallel_class(model_class: type) -> type:
    generate = inspect.getattr_static(model_class, "generate", None)
    own = {"generate": _generate_method(generate)} if inspect.isfunction(generate) else {}
    if hasattr(model_class, "make_generate_function"):
        own["make_generate_function"] = _make_generate_function
    return type(model_class)(model_class.__name__, (ParallelModel, model_class), own)


def wrap(model: keras.Model, sharding: Sharding) -> keras.Model:
    model_class: type = type(model)
    parallel: Any = object.__new__(_parallel_class(model_class))
    object.__setattr__(parallel, "__dict__", vars(model))
    wrapping = _Wrapping(model, sharding, Forward(model, sharding), FunctionSlots(model, sharding))
    object.__setattr__(parallel, "_wrapping", wrapping)
    return parallel
