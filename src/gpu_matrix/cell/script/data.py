"""Whatever a script hands `fit`, as arrays or as a dataset of batches."""

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from gpu_matrix.protocol import CellError
from multi_gpu.compat import keras, scripts
from multi_gpu.compat.types import Nest
from multi_gpu.fit_data import as_arrays, as_tensors, holds_batches, in_batches, rows_of, take_rows

# A generator can be read only once, so this many of its batches are kept for every reader.
KEPT_BATCHES = 32
_DEFAULT_BATCH_SIZE = 32
_PEEKED_BATCHES = 4


@dataclass(frozen=True)
class Source:
    data: tuple[Nest, ...] | tf.data.Dataset
    batch_size: int
    steps: int | None  # of an epoch, where the script gives them

    def one_epoch(self) -> tuple[Nest, ...] | tf.data.Dataset:
        if not isinstance(self.data, tf.data.Dataset):
            return take_rows(self.data, slice(self.steps and self.steps * self.batch_size))
        if self.steps is None and self.data.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise CellError("The script gives `fit` an endless dataset, and no number of steps.")
        return self.data.take(self.steps) if self.steps else self.data


def sources(given: dict[str, Any], seed: int) -> tuple[Source, Source | None]:
    """The training data in the arguments of `fit`, and the validation data if there is any."""
    train = tuple(given[name] for name in ("x", "y", "sample_weight"))
    validation = given["validation_data"]
    if validation is None and given["validation_split"]:
        train = tuple(map(as_arrays, train))
        at = math.floor(rows_of(train) * (1 - given["validation_split"]))
        train, validation = take_rows(train, slice(at)), take_rows(train, slice(at, None))
    size, steps = given["batch_size"], given["steps_per_epoch"]
    first = _source(train, size, steps, seed if given["shuffle"] else None)
    if validation is None:
        return first, None
    parts = tuple(validation) if isinstance(validation, tuple | list) else (validation,)
    size = given["validation_batch_size"] or first.batch_size
    return first, _source(parts, size, given["validation_steps"], None)


def _source(parts: tuple[Any, ...], size: int | None, steps: Any, seed: int | None) -> Source:
    steps = int(steps) if steps and steps > 0 else None
    x = parts[0]
    if isinstance(x, tf.data.Dataset):
        return Source(x, size or _DEFAULT_BATCH_SIZE, steps)
    if isinstance(x, keras.utils.Sequence):
        return Source(_from_batches(*_by_index(x, seed)), size or _DEFAULT_BATCH_SIZE, steps)
    if isinstance(x, Iterator):
        return Source(_from_batches(_kept(x, steps)), size or _DEFAULT_BATCH_SIZE, steps)
    if holds_batches(x):  # such as PyTorch's DataLoader
        return Source(_from_batches(lambda: iter(x)), size or _DEFAULT_BATCH_SIZE, steps)
    while parts[-1] is None:
        parts = parts[:-1]
    arrays = tuple(map(as_arrays, parts))
    size = size or (math.ceil(rows_of(arrays) / steps) if steps else _DEFAULT_BATCH_SIZE)
    if all(leaf is None or isinstance(leaf, np.ndarray) for leaf in tf.nest.flatten(arrays)):
        return Source(arrays, size, steps)
    return Source(in_batches(arrays, size), size, steps)


def _by_index(batches: Any, seed: int | None) -> tuple[Callable[[], Iterable[Any]], int | None]:
    count = scripts.batch_count(batches)
    finished_epochs = 0

    def epoch() -> Iterator[Any]:
        nonlocal finished_epochs
        order: Iterable[int] = itertools.count() if count is None else range(count)
        if count and seed is not None:
            order = np.random.RandomState([seed, finished_epochs]).permutation(count).tolist()
        getattr(batches, "on_epoch_begin", lambda: None)()
        for position, index in enumerate(order, start=1):
            batch = batches[index]
            if position == count:  # A reader that knows the count will not ask again.
                batch = tf.nest.map_structure(_copied, batch)
                finished_epochs += 1
                batches.on_epoch_end()
            yield batch

    return epoch, count


def _copied(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _kept(generator: Iterator[Any], steps: int | None) -> Callable[[], Iterable[Any]]:
    """Make a generator readable twice. Without `steps`, all that it yields is one epoch."""
    kept: list[Any] = []
    lock = threading.Lock()

    def batches() -> Iterator[Any]:
        for position in itertools.count():
            with lock:
                batch = kept[position] if position < len(kept) else next(generator, None)
                if batch is None:
                    return
                if position == len(kept) and (steps is None or position < KEPT_BATCHES):
                    kept.append(batch := tf.nest.map_structure(_copied, batch))
            yield batch

    return batches


def _from_batches(epoch: Callable[[], Iterable[Any]], count: int | None = None) -> tf.data.Dataset:
    def batches() -> Iterator[Nest]:
        for batch in epoch():
            parts = batch if isinstance(batch, tuple | list) else (batch,)
            yield tuple(map(as_tensors, parts))

    first = list(itertools.islice(batches(), _PEEKED_BATCHES))
    if not first:
        raise CellError("The script gives `fit` no data.")
    dataset = tf.data.Dataset.from_generator(
        batches, output_signature=tf.nest.map_structure(_common_spec, *first)
    )
    return dataset.apply(tf.data.experimental.assert_cardinality(count)) if count else dataset


def _common_spec(*leaves: Any) -> tf.TypeSpec:
    """A spec with any number of rows, and any size where the first batches differ."""
    first = tf.type_spec_from_value(leaves[0])
    axes = list(zip(*(leaf.shape for leaf in leaves), strict=True))
    shape = [sizes[0] if at and len(set(sizes)) == 1 else None for at, sizes in enumerate(axes)]
    return type(first)(shape, first.dtype)
