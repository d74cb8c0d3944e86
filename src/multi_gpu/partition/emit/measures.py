"""Emits the ops that compute open sizes while a step runs."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

import tensorflow as tf

from multi_gpu.partition.ir.shares import selection_of
from multi_gpu.partition.ir.sizes import OPERATIONS, Formula, Open, Size, Unknown
from multi_gpu.partition.ir.values import Value

_OPERATIONS: dict[str, Callable[[tf.Tensor, tf.Tensor], tf.Tensor]] = {
    **OPERATIONS,
    "max": tf.maximum,
    "min": tf.minimum,
    "broadcast": lambda one, other: tf.where(tf.equal(one, 1), other, one),
}


class Measures:
    """Computes sizes for one shard, or for the whole ops, and each only once in a graph.

    `find_tensor(value, axis)` returns a tensor that has all of that axis, or with None, the whole
    value.
    """

    def __init__(self, find_tensor: Callable[[Value, int | None], tf.Tensor]) -> None:
        self._find_tensor = find_tensor
        self._made: dict[Hashable, tf.Tensor] = {}

    def vector(self, sizes: Sequence[Size]) -> tf.Tensor:
        if any(isinstance(size, Open) for size in sizes):
            return self._cached(tuple(sizes), lambda: tf.stack(list(map(self._scalar, sizes))))
        return self._cached(tuple(sizes), lambda: tf.constant(sizes, tf.int32))

    def _cached(self, key: Hashable, make: Callable[[], tf.Tensor]) -> tf.Tensor:
        key = tf.compat.v1.get_default_graph(), key
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _scalar(self, size: Size) -> tf.Tensor:
        if not isinstance(size, Open):
            return self._cached(size, lambda: tf.constant(size, tf.int32))
        terms = [self._cached(f, functools.partial(self._factor, f)) for f in size.factors]
        if size.coefficient != 1:
            terms.append(self._scalar(size.coefficient))
        return self._cached(size, lambda: functools.reduce(tf.multiply, terms))

    def _factor(self, factor: Unknown | Formula) -> tf.Tensor:
        if isinstance(factor, Unknown):
            with _placed_with(tensor := self._find_tensor(factor.value, factor.axis)):
                return tf.unstack(tf.shape(tensor), factor.value.rank)[factor.axis]
        if factor.operation != "selected":
            return functools.reduce(
                _OPERATIONS[factor.operation], map(self._scalar, factor.operands)
            )
        count, row = factor.operands
        places = selection_of(count)
        assert places is not None
        with _placed_with(tensor := self._find_tensor(places, None)):
            is_before = tensor[:, 0] < tf.cast(self._scalar(row), tensor.dtype)
            return tf.cast(tf.math.count_nonzero(is_before), tf.int32)


@contextlib.contextmanager
def _placed_with(tensor: tf.Tensor) -> Iterator[None]:
    """Puts new ops in the tensor's graph and on its device, so that measuring it moves no data."""
    graph = current = tf.compat.v1.get_default_graph()
    while graph is not None and graph is not tensor.graph:
        graph = getattr(graph, "outer_graph", None)
    with (graph or current).as_default(), tf.device(tensor.device or None):
        yield
