"""The signatures with which plain Keras traces a step.

Keras often leaves the batch size open, and a layer may compute something else for `None` than for
a number. So the wrapper has to trace the very graph that plain Keras would run.
"""

from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from multi_gpu.compat.calls import steps_per_execution
from multi_gpu.compat.models import KERAS_SERIES, keras
from multi_gpu.compat.types import Batches, Nest, NestSpec

_MOST_SHAPES = 8  # After this many shapes, Keras has set every size that varies to None.


def _steps_take_batches(model: keras.Model) -> bool:
    """From 3.16, a step's graph is given each batch. Otherwise it reads the iterator itself."""
    return KERAS_SERIES >= (3, 16) and steps_per_execution(model) == 1


@dataclass(frozen=True)
class Signature:
    """What one of plain Keras's graphs knows of its batches."""

    spec: NestSpec = field(compare=False)
    key: Any


class PlainSignatures:
    """Predicts the signatures of a plain step function, which sets sizes that vary to None."""

    def __init__(self, model: keras.Model, kind: str) -> None:
        self._model = model
        # Early Keras 3 has no graph to reuse in `test_on_batch`.
        self._reuses_graphs = (
            kind != "test" or hasattr(model, "_make_function") or bool(model.jit_compile)
        )
        self._function = tf.function(lambda batches: None, reduce_retracing=True, autograph=False)

    def of(self, source: Batches, batches: list[Any]) -> list[Signature | None]:
        """The signature of each batch of one call, or None if its own shapes are used."""
        from_dataset = isinstance(source, tf.data.Iterator)
        if self._model.run_eagerly or not (from_dataset or self._reuses_graphs):
            return [None] * len(batches)
        in_graph = from_dataset and not _steps_take_batches(self._model)
        if in_graph:
            batches = [_specs_like(batch, source.element_spec) for batch in batches]
        graph = self._function.get_concrete_function(batches)
        specs = tf.nest.map_structure(_unnamed, graph.structured_input_signature[0][0])
        return [Signature(spec, (in_graph, _hashable(spec))) for spec in specs]


class SkippedShapes:
    """One batch of each shape that a resumed run has skipped, in their order.

    Recent Keras builds one graph for the first shape that it meets, and one with sizes of None for
    the others. The two may round differently, so the run has to meet the shapes in the old order.
    """

    def __init__(self) -> None:
        self._first_of_each: dict[str, Any] = {}

    def note(self, batch: Nest) -> None:
        if len(self._first_of_each) < _MOST_SHAPES:
            shapes = [getattr(leaf, "shape", None) for leaf in tf.nest.flatten(batch)]
            self._first_of_each.setdefault(str(shapes), batch)

    def train_on_each(self, model: keras.Model) -> None:
        for batch in self._first_of_each.values() if _steps_take_batches(model) else ():
            model.train_function(iter(tf.data.Dataset.from_tensors(batch)))


def _specs_like(batch: Nest, element_spec: NestSpec) -> Any:
    pairs = zip(tf.nest.flatten(batch), tf.nest.flatten(element_spec), strict=True)
    return tf.nest.pack_sequence_as(batch, [None if leaf is None else spec for leaf, spec in pairs])


def _unnamed(spec: NestSpec) -> Any:
    return tf.TensorSpec(spec.shape, spec.dtype) if isinstance(spec, tf.TensorSpec) else spec


def _hashable(spec: NestSpec) -> Any:
    return repr(tf.nest.map_structure(lambda _: None, spec)), tuple(tf.nest.flatten(spec))
