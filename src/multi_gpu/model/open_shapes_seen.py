"""Lets `placement` see the sizes that a divided graph leaves open, as it runs."""

import contextvars
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import tensorflow as tf

SCOPE = "shapes_seen"
Shapes = dict[str, list[int]]
_seen: contextvars.ContextVar[Shapes | None] = contextvars.ContextVar(SCOPE, default=None)


@contextmanager
def shapes_seen() -> Iterator[Shapes]:
    """By name, the shapes that open tensors had in the graphs that were traced and run here."""
    token = _seen.set(shapes := Shapes())
    try:
        yield shapes
    finally:
        _seen.reset(token)


def show_open_shapes(graph: tf.Graph) -> None:
    if (seen := _seen.get()) is None:
        return
    tensors = [t for op in graph.get_operations() for t in op.outputs if t.dtype.is_numeric]
    tensors = [tensor for tensor in tensors if not tensor.shape.is_fully_defined()]

    def note(*shapes: np.ndarray) -> None:
        seen.update(zip((t.name for t in tensors), map(np.ndarray.tolist, shapes), strict=True))

    if tensors:
        with graph.name_scope(f"{SCOPE}/"):
            tf.numpy_function(note, list(map(tf.shape, tensors)), [])
