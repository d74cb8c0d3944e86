"""Copies layer outputs and gradients inside the model's real step.

Each copy is an assignment to a variable, which needs no help from the wrapper. So what is checked
is the very path that `fit` takes. Restoring a Snapshot removes the recording code again.
"""

import inspect
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from multi_gpu.compat import backing_variable, keras
from multi_gpu.compat.execution import enclosing_graphs, is_control_flow
from multi_gpu.compat.graphs import eager_variable
from multi_gpu.compat.introspection import layer_paths, untraced_copy
from multi_gpu.compat.probing import APPLY_METHOD, intercept_gradients
from multi_gpu.compat.types import Gradient, Nest, Weight
from multi_gpu.diagnostics.snapshot import TracedFunction
from multi_gpu.handles import unwrap

_SUMMARY_SIZE = 4093  # The size is a prime, so that swapped rows land on other entries.


class Quantity(NamedTuple):
    stage: str
    layer: str | None
    """None for what belongs to the model as a whole."""
    detail: str
    occurrence: int = 0
    """A step can call a layer several times, and a layer can have several outputs."""


class Recorder:
    def __init__(self, model: keras.Model, parts: list[Any]) -> None:
        self.activity = ""
        """What the model is doing, for the names of the copies."""
        self._slots: dict[tuple[Quantity, str], tuple[tf.Variable, tf.Variable]] = {}
        self._occurrences: Counter[tuple[tf.Graph, Quantity]] = Counter()
        layers = layer_paths(model)
        self.owners = _owners(model, layers)
        """The layer and name of each variable, by the id of its backing variable."""
        for part in parts:
            _retrace_privately(part)
            if hasattr(type(part), "apply_gradients") and not isinstance(part, keras.layers.Layer):
                apply = getattr(part, APPLY_METHOD)
                vars(part)[APPLY_METHOD] = intercept_gradients(part, apply, self.record_gradient)
        for path, layer in layers.items():
            # A wrapped model is skipped, as it shares its attributes with the plain one.
            if not isinstance(layer, keras.Model) or unwrap(layer) is layer:
                self._record_layer(path, layer)

    def _record_layer(self, path: str, layer: keras.layers.Layer) -> None:
        call = layer.call

        def recording_call(*args: Any, **kwargs: Any) -> Any:
            outputs = call(*args, **kwargs)
            self.record_outputs(path, outputs)
            return outputs

        # Keras reads the signature to decide whether to pass `training` and `mask`.
        vars(recording_call)["__signature__"] = inspect.signature(call)
        vars(layer)["call"] = recording_call

    @tf.autograph.experimental.do_not_convert
    def record_outputs(self, layer: str | None, outputs: Nest) -> None:
        for output in tf.nest.flatten(outputs, expand_composites=True):
            if isinstance(output, tf.Tensor):
                self._record(Quantity("outputs", layer, f"output in {self.activity}"), output)

    @tf.autograph.experimental.do_not_convert
    def record_gradient(self, gradient: Gradient, weight: Weight) -> Gradient:
        if gradient is not None:
            layer, name = self.owners.get(id(backing_variable(weight)), (None, weight.name))
            self._record(Quantity("gradients", layer, name), tf.convert_to_tensor(gradient))
        return gradient

    def _record(self, quantity: Quantity, tensor: tf.Tensor) -> None:
        # An assignment in a loop would change how the loop is split. Its result is seen later on.
        in_control_flow = any(map(is_control_flow, enclosing_graphs()))
        if in_control_flow or tensor.dtype in (tf.resource, tf.variant, tf.string):
            return
        # A step can be traced more than once, so each graph counts from zero.
        counted = (tf.compat.v1.get_default_graph(), quantity)
        quantity = quantity._replace(occurrence=self._occurrences[counted])
        self._occurrences[counted] += 1
        if not tensor.shape.is_fully_defined():
            tensor = _summarized(tensor)
        key = (quantity, f"{tensor.dtype} {tensor.shape}")
        if key not in self._slots:
            zeros = np.zeros(tensor.shape, tensor.dtype.as_numpy_dtype)
            self._slots[key] = eager_variable(zeros), eager_variable(0.0)
        value, filled = self._slots[key]
        value.assign(tf.stop_gradient(tensor), read_value=False)
        filled.assign(1.0, read_value=False)

    def read(self) -> dict[Quantity, np.ndarray]:
        """The copies, in the order in which the model computes them."""
        return {
            quantity: value.numpy()
            for (quantity, _), (value, filled) in self._slots.items()
            if filled.numpy()  # A graph that only inferred shapes never ran.
        }


def _summarized(tensor: tf.Tensor) -> tf.Tensor:
    """A summary of fixed size, for a tensor whose own size is only known when the step runs."""
    flat = tf.reshape(tf.cast(tensor, tf.int32) if tensor.dtype == tf.bool else tensor, [-1])
    return tf.math.unsorted_segment_sum(
        flat, tf.range(tf.size(flat)) % _SUMMARY_SIZE, _SUMMARY_SIZE
    )


def _owners(
    model: keras.Model, layers: dict[str, keras.layers.Layer]
) -> dict[int, tuple[str | None, str]]:
    owners: dict[int, tuple[str | None, str]] = {}
    # Parents come first, so a variable ends up with the innermost layer that holds it.
    for path, layer in [(None, model), *layers.items()]:
        states = tf.nest.flatten(getattr(layer, "states", None))
        for index, variable in enumerate([*layer.variables, *states]):
            if hasattr(variable, "assign"):
                name = variable.name.split("/")[-1].split(":")[0]
                owners[id(backing_variable(variable))] = (path, f"{name} (variable {index})")
    return owners


def _retrace_privately(part: Any) -> None:
    """Gives a part untraced copies of its tf.functions.

    An old trace would record nothing, and a new one in the original would keep recording
    afterwards.
    """
    candidates = [vars(owner) for owner in (*type(part).__mro__, part)]
    for name in {name for each in candidates for name, value in each.items() if _is_traced(value)}:
        function = getattr(part, name)
        if _is_traced(function):
            vars(part)[name] = untraced_copy(function)


def _is_traced(value: Any) -> bool:
    return isinstance(value, TracedFunction)
