"""One batch from any of the data that `fit` takes."""

from collections.abc import Iterator
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from multi_gpu.compat import keras
from multi_gpu.compat.types import Nest

MOST_ROWS_BY_DEFAULT = 128


class Batch(NamedTuple):
    x: Nest
    y: Nest
    sample_weight: Nest

    @property
    def rows(self) -> int:
        return int(tf.nest.flatten(self.x)[0].shape[0])


def first_batch(model: keras.Model, data: Batch, batch_size: int | None) -> Batch:
    """The first rows of the data, as tensors."""
    if isinstance(data.x, tf.data.Dataset | keras.utils.Sequence | Iterator):
        if data.y is not None or data.sample_weight is not None:
            raise ValueError("A dataset brings its own targets and weights: pass neither.")
        batch = data.x[0] if isinstance(data.x, keras.utils.Sequence) else next(iter(data.x), None)
        if batch is None:
            raise ValueError("The dataset is empty.")
        if not isinstance(data.x, tf.data.Dataset):
            batch = tf.nest.map_structure(_as_tensor, _lists_to_tuples(batch))
        return Batch(*keras.utils.unpack_x_y_sample_weight(batch))
    data = Batch(*map(_lists_to_tuples, data))
    leaves = tf.nest.flatten(data)
    arrays = tuple(_as_fit_reads(leaf) for leaf in leaves if leaf is not None)
    lengths = {array.shape[0] for array in arrays}
    if data.x is None or len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            "x, y and sample_weight must have the same number of rows, and at least one; "
            f"they have {sorted(lengths)}."
        )
    rows = batch_size or _fixed_batch_size(model) or MOST_ROWS_BY_DEFAULT
    tensors = iter(next(iter(tf.data.Dataset.from_tensor_slices(arrays).batch(rows))))
    return tf.nest.pack_sequence_as(data, [None if v is None else next(tensors) for v in leaves])


def as_the_step_gets(model: keras.Model, batch: Batch) -> Nest:
    """The `fit` of a keras-hub task first preprocesses each batch, which may be raw text."""
    return getattr(model, "preprocess_samples", keras.utils.pack_x_y_sample_weight)(*batch)


def _lists_to_tuples(structure: Nest) -> Nest:
    """A dataset would stack the members of a list."""
    if isinstance(structure, dict):
        return {key: _lists_to_tuples(value) for key, value in structure.items()}
    if type(structure) is list and structure and isinstance(structure[0], str | Number):
        return np.asarray(structure)  # rows, such as raw texts, and not several inputs
    if type(structure) in (list, tuple):
        return tuple(map(_lists_to_tuples, structure))
    return structure


def _as_fit_reads(leaf: Any) -> Any:
    if not getattr(leaf, "shape", None):
        raise TypeError(
            "Pass arrays or tensors with rows, lists and dicts of them, a tf.data.Dataset, a "
            f"PyDataset or a generator, not {type(leaf).__name__}."
        )
    if tf.is_tensor(leaf):
        return leaf
    array = np.asarray(leaf)
    return array.astype(keras.backend.floatx()) if array.dtype.kind == "f" else array


def _as_tensor(leaf: Any) -> Any:
    return leaf if leaf is None or tf.is_tensor(leaf) else tf.constant(_as_fit_reads(leaf))


def _fixed_batch_size(model: keras.Model) -> int | None:
    inputs = getattr(model, "inputs", None)
    return inputs[0].shape[0] if inputs else None
