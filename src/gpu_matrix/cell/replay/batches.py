"""A batch of one of Keras's loops: its tensors for comparison, and the leader's in its place."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from gpu_matrix.cell.replay import replicas
from gpu_matrix.cell.replay.rows import Randomness
from multi_gpu.compat import execution, keras, models, probing
from multi_gpu.compat.types import Nest, NestSpec

_FEWEST_ROWS = 8


def arrays_of(batch: Nest) -> list[np.ndarray]:
    """Each dense tensor of a batch. A ragged, sparse or distributed one has several."""
    return [
        execution.view(leaf) if isinstance(leaf, tf.Tensor) else _as_array(leaf)
        for leaf in tf.nest.flatten(batch, expand_composites=True)
        if _holds_values(leaf)
    ]


def joined(batch: Nest) -> list[np.ndarray]:
    """The same, with the replicas' parts of each dense tensor put together again."""
    return [np.concatenate(parts) if parts[1:] else parts[0] for parts in _parts_of(batch)]


def divided(batch: Nest, whole: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Arrays like those that `joined` gives, as the replicas of `batch` would have them."""
    pairs = zip(whole, _parts_of(batch), strict=True)
    return [
        p for each, own in pairs for p in (replicas.split_like(each, own) if own[1:] else [each])
    ]


def _parts_of(batch: Nest) -> Iterator[list[np.ndarray]]:
    for leaf in tf.nest.flatten(batch):
        parts = arrays_of(leaf)
        is_dense = len(parts) == len(execution.replica_parts(leaf))
        is_rows = is_dense and len({part.shape[1:] for part in parts if part.ndim}) == 1
        yield from [parts] if is_rows else ([part] for part in parts)


def with_arrays(batch: Nest, arrays: Sequence[np.ndarray], spec: NestSpec) -> Nest | None:
    """The batch with `arrays` in place of its own. It is None if their shapes do not fit."""
    supply = iter(arrays)

    def swap(leaf: Any) -> Any:
        if not _holds_values(leaf):
            return leaf
        (own,), array = arrays_of(leaf), next(supply)
        if np.squeeze(array).shape == np.squeeze(own).shape:
            array = array.reshape(own.shape)
        if np.array_equal(array, own):
            return leaf
        if not isinstance(leaf, tf.Tensor):
            return array.astype(own.dtype)
        with tf.device(leaf.device):
            return tf.constant(array.astype(leaf.dtype.as_numpy_dtype), leaf.dtype)

    with suppress(ValueError):
        swapped = tf.nest.map_structure(swap, batch, expand_composites=True)
        pairs = zip(tf.nest.flatten(spec), tf.nest.flatten(swapped), strict=True) if spec else ()
        if all(s.shape.is_compatible_with(t.shape) for s, t in pairs if isinstance(t, tf.Tensor)):
            return swapped
    return None


def randomness_of(data: Any, shuffles: bool, keras_has_drawn: bool) -> Randomness:
    """Python code that makes batches may do anything, and each Keras reads ahead differently."""
    if isinstance(data, tf.data.Dataset):
        parts = list(execution.pipeline_parts(data))
        names = " ".join(word for stage, kinds in parts for word in (stage, *kinds))
        draws = any(word in names for word in ("Random", "PyFunc", "Multinomial"))
        return Randomness("Shuffle" in names, draws or keras_has_drawn)
    if is_in_memory(data):
        return Randomness(shuffles, keras_has_drawn)
    return Randomness(shuffles=True, draws=True)


def is_in_memory(data: Any) -> bool:
    return all(hasattr(leaf, "shape") or np.isscalar(leaf) for leaf in tf.nest.flatten(data))


def rows_that_fit(model: keras.Model, batch: Nest, row_bytes: int, most_bytes: int) -> int | None:
    """To how many rows a batch must be cut. It is None if it need not be, or cannot."""
    leaves = [leaf for leaf in tf.nest.flatten(batch) if leaf is not None]
    inputs = tf.nest.flatten(getattr(model, "inputs", None) or ())
    if probing.recurrent_states(model) or any(each.shape[0] is not None for each in inputs):
        return None
    if not all(
        isinstance(leaf, tf.Tensor | tf.RaggedTensor) and leaf.shape.rank for leaf in leaves
    ):
        return None
    rows = max(most_bytes // max(row_bytes or _stated_row_bytes(model), 1), _FEWEST_ROWS)
    return rows if rows < (leaves[0].shape[0] or 0) else None


def first_rows(batch: Nest, spec: NestSpec, rows: int) -> tuple[Nest, NestSpec]:
    def with_any_rows(each: Any) -> Any:
        is_sized = isinstance(each, tf.TensorSpec | tf.RaggedTensorSpec)
        return each._unbatch()._batch(None) if is_sized else each

    cut = tf.nest.map_structure(lambda leaf: None if leaf is None else leaf[:rows], batch)
    return cut, spec and tf.nest.map_structure(with_any_rows, spec)


def _stated_row_bytes(model: keras.Model) -> int:
    """The layers' outputs and their gradients for one row, as far as the model states them."""
    entries = 0
    for layer in models.all_layers(model):
        with suppress(AttributeError, ValueError, TypeError):
            outputs = tf.nest.flatten(layer.output)
            entries += sum(math.prod(size or 1 for size in each.shape[1:]) for each in outputs)
    return 2 * 4 * entries


def _holds_values(leaf: Any) -> bool:
    return leaf is not None and not (isinstance(leaf, tf.Tensor) and leaf.dtype == tf.variant)


def _as_array(leaf: Any) -> np.ndarray:
    array = np.asarray(leaf.toarray() if hasattr(leaf, "toarray") else leaf)
    return array.astype(object) if array.dtype.kind in "US" else array
