"""Putting a model back exactly as it was.

A first training step does more than change values: it builds the optimizer and the metrics,
caches traced functions and, in Keras 2, advances seeds that are plain integers. So the snapshot
holds the attributes of every object that makes up the model, as well as every variable.
"""

import random
from types import FunctionType
from typing import Any

import numpy as np
import tensorflow as tf

from multi_gpu.compat import backing_variable, keras
from multi_gpu.compat.introspection import global_random_state, is_keras_class, is_trackable
from multi_gpu.model.python_state import PythonState, in_cell

TracedFunction = tf.types.experimental.GenericFunction


class Snapshot(PythonState):
    """Follows every object of Keras or TensorFlow that the model holds, and copies variables."""

    def __init__(self, model: keras.Model) -> None:
        self.parts: list[Any] = []
        """The model's layers, optimizers, metrics and modules, however deep it holds them."""
        self._values: list[tuple[tf.Variable, tf.Tensor]] = []
        self._python_random, self._numpy_random = random.getstate(), np.random.get_state()
        super().__init__(model, *global_random_state())

    def _visit(self, item: Any) -> list[Any]:
        if isinstance(item, tf.Variable):
            variable = backing_variable(item)
            self._values.append((variable, tf.identity(variable)))
            return []
        if isinstance(item, type | TracedFunction):
            return []
        if isinstance(item, FunctionType):
            return _state_used_by(item)
        held = self._contents(item)
        if hasattr(item, "__dict__") and _is_part(item):
            self.parts.append(item)
            held.append(vars(item))
        return held

    def restore(self) -> None:
        super().restore()
        for variable, value in self._values:
            variable.assign(value)
        random.setstate(self._python_random)
        np.random.set_state(self._numpy_random)


def _is_part(value: Any) -> bool:
    return is_trackable(value) or is_keras_class(type(value))


def _state_used_by(function: FunctionType) -> list[Any]:
    """The variables and generators that a function, such as a Lambda's, encloses or names."""
    enclosed = [value for cell in function.__closure__ or () for value in in_cell(cell)]
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    functions = [value for value in enclosed if isinstance(value, FunctionType)]
    return [*functions, *filter(_is_part, enclosed + named)]
