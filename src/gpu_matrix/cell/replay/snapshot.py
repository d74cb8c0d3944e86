"""The values of some variables at one moment, by which a step can be undone and run again."""

from collections.abc import Collection, Iterable

import numpy as np
import tensorflow as tf

from multi_gpu.compat import execution


class Snapshot:
    """Taking one copies nothing. A variable copies its buffer only when it next changes."""

    def __init__(self, handles: Iterable[tf.Tensor] = ()) -> None:
        self._held: dict[int, tuple[tf.Tensor, tf.Tensor]] = {}
        self.watch(handles)

    def __contains__(self, handle: tf.Tensor) -> bool:
        return id(handle) in self._held

    @property
    def handles(self) -> list[tf.Tensor]:
        return [handle for handle, _ in self._held.values()]

    def watch(self, handles: Iterable[tf.Tensor]) -> None:
        """Add the present value of each variable that is not in the snapshot yet."""
        for handle in handles:
            if handle not in self and (dtype := execution.held_dtype(handle)) and dtype.is_numeric:
                self.hold(handle, execution.read(handle, dtype))

    def hold(self, handle: tf.Tensor, value: tf.Tensor) -> None:
        self._held[id(handle)] = handle, value

    def value(self, variable: tf.Variable) -> np.ndarray:
        """A variable in which each replica keeps a value of its own has one row for each."""
        self.watch(handles := execution.handles_of(variable))
        if not _has_rows(variable, handles):
            return execution.view(self._held[id(handles[0])][1])
        return np.stack([execution.view(self._held[id(handle)][1]) for handle in handles])

    def put(self, variable: tf.Variable, value: np.ndarray) -> None:
        """Change the variable, and the snapshot with it."""
        for handle, tensor in assign(variable, value):
            self.hold(handle, tensor)

    def restore(
        self, reseed: np.random.Generator | None = None, seeds: Collection[int] = ()
    ) -> None:
        """With `reseed`, the next step draws other random numbers than it did before.

        Keras keeps a seed as two integers and TensorFlow as two or three. `seeds` has the ids of
        any other handles that hold one.
        """
        for identity, (handle, value) in self._held.items():
            is_seed = value.dtype.is_integer and tuple(value.shape) in ((2,), (3,))
            if reseed and (is_seed or identity in seeds):
                value = tf.constant(reseed.integers(2**30, size=value.shape), value.dtype)
            execution.write(handle, value)


def assign(variable: tf.Variable, value: np.ndarray) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Set a variable on all its replicas, and return each handle with its new value."""
    handles = execution.handles_of(variable)
    rows = np.asarray(value, variable.dtype.as_numpy_dtype).reshape(-1, *variable.shape or (1,))
    written = []
    for at, handle in enumerate(handles):
        with tf.device(handle.device):
            tensor = tf.constant(rows[at % len(rows)].reshape(variable.shape))
        execution.write(handle, tensor)
        written.append((handle, tensor))
    return written


def for_the_replicas(variable: tf.Variable, theirs: np.ndarray, ours: np.ndarray) -> np.ndarray:
    """If the leader has rows for another number of replicas, each of ours gets their mean."""
    rank = variable.shape.rank
    has_rows = variable.synchronization == tf.VariableSynchronization.ON_READ
    if (
        not has_rows
        or theirs.size == ours.size
        or theirs.shape[theirs.ndim - rank :] != tuple(variable.shape)
    ):
        return theirs
    mean = theirs.reshape(-1, *variable.shape).mean(axis=0).astype(ours.dtype)
    return np.broadcast_to(mean, ours.shape).copy()


def _has_rows(variable: tf.Variable, handles: list[tf.Tensor]) -> bool:
    return len(handles) > 1 and variable.synchronization == tf.VariableSynchronization.ON_READ
