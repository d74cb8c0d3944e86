"""What Keras passes beside a call's arguments and results, and how `fit` drives a step."""

import contextvars
import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from multi_gpu.compat.models import KERAS_3, all_layers, keras, keras_module
from multi_gpu.compat.types import Batches

# Keras 3 traces steps without AutoGraph; Keras 2 layers rely on it.
STEPS_USE_AUTOGRAPH = not KERAS_3

_MASK, _LOGITS = "_keras_mask", "_keras_logits"
_EXPORTERS = (
    "tensorflow.lite.",
    "tensorflow.python.saved_model.",
    f"{keras.__name__}.src.export.",
    f"{keras.__name__}.src.saving.",
)


def attachments(tensor: tf.Tensor, *, in_graph: bool = False) -> dict[str, Any]:
    """The mask and logits that Keras has attached to a tensor, which its losses read."""
    found = {name: getattr(tensor, name, None) for name in (_MASK, _LOGITS)}
    # In a graph, Keras's losses also take the input of a softmax or sigmoid op as the logits.
    if in_graph and tf.is_symbolic_tensor(tensor) and tensor.op.type in ("Softmax", "Sigmoid"):
        found[_LOGITS] = tensor.op.inputs[0]
    return {name: value for name, value in found.items() if value is not None}


def set_attachments(tensor: tf.Tensor, found: dict[str, Any]) -> None:
    for name, value in found.items():
        setattr(tensor, name, value)


def take_added_losses(model: keras.Model) -> list[list[tf.Tensor]]:
    """Remove and return, for each layer, what the latest call gave to `add_loss`."""
    losses = []
    for layer in all_layers(model):
        losses.append(list(_added_losses(layer)))
        _added_losses(layer).clear()
        vars(layer).get("_loss_ids", set()).clear()
    return losses


def put_added_losses(model: keras.Model, losses: list[list[tf.Tensor]]) -> None:
    for layer, added in zip(all_layers(model), losses, strict=True):
        _added_losses(layer)[:] = added


def _added_losses(layer: keras.layers.Layer) -> list[tf.Tensor]:
    return layer._losses if KERAS_3 else layer._eager_losses


def thread_settings() -> dict[str, Any]:
    """Keras 3's global seed and settings, of which each thread has its own."""
    return vars(keras_module("backend.common.global_state").GLOBAL_STATE_TRACKER) if KERAS_3 else {}


def is_managed_call() -> bool:
    """Whether Keras is only inferring shapes, or has swapped the variables for other values."""
    return KERAS_3 and keras_module("backend.common.stateless_scope").in_stateless_scope()


def is_exporting() -> bool:
    """Whether the current trace is for a SavedModel or for TensorFlow Lite."""
    frame = None if tf.executing_eagerly() else inspect.currentframe()
    while frame is not None and not frame.f_globals.get("__name__", "").startswith(_EXPORTERS):
        frame = frame.f_back
    return frame is not None


def _enclosing_call() -> Any:
    if KERAS_3:
        return thread_settings().get("current_call_ctx")
    context = keras_module("engine.base_layer_utils").call_context()
    return context if context.in_call else None


def is_inside_a_layer() -> bool:
    return _enclosing_call() is not None


def inherited_training_flag() -> bool | None:
    """The `training` value that an enclosing layer's call hands down."""
    return getattr(_enclosing_call(), "training", None)


def run_outside_tapes(work: Callable[[], Any]) -> Any:
    """Runs `work` where the caller's gradient tapes cannot record it, though its own tapes can.

    Tapes belong to a thread, so `work` runs in another. Keras 3's global seed and settings belong
    to a thread too, so they are copied there and back.
    """
    ours = thread_settings()

    def run() -> Any:
        thread_settings().update(ours)
        try:
            return work()
        finally:
            ours.update(thread_settings())

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, run).result()


def steps_per_execution(model: keras.Model) -> int:
    """How many batches one call of a step function takes."""
    steps = model.steps_per_execution if KERAS_3 else model._steps_per_execution
    # Keras 2 keeps the number in a variable, which `int` refuses if a strategy has mirrored it.
    return int(steps.numpy() if isinstance(steps, tf.Variable) else steps or 1)


def batches_of_call(model: keras.Model, source: Batches) -> Iterator[Any]:
    """The batches for one call of a step function; None marks the end of the data."""
    for _ in range(steps_per_execution(model)):
        try:
            batch = next(source)
        except (StopIteration, tf.errors.OutOfRangeError):
            yield None
            return
        yield tf.nest.map_structure(
            lambda leaf: None if isinstance(leaf, tf.experimental.Optional) else leaf, batch
        )


def count_step(model: keras.Model, kind: str) -> None:
    """Keras 2 counts steps in variables, which its TensorBoard callback reads."""
    if not KERAS_3:
        getattr(model, f"_{kind}_counter").assign_add(1)


def wants_xla(model: keras.Model) -> bool:
    return bool(getattr(model, "jit_compile", False))


def join_predictions(*parts: Any) -> Any:
    """One output of the predictions for several batches."""
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(parts))
    return tf.concat(parts, axis=0)
