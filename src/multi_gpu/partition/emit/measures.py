"""Tensors that hold open sizes while a step runs."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

import tensorflow as tf

from multi_gpu.partition.ir.shares import selection_of
from multi_gpu.partition.ir.sizes import Formula, Open, Size, Unknown
from multi_gpu.partition.ir.values import Value

_OPERATIONS: dict[str, Callable[[tf.Tensor, tf.Tensor], tf.Tensor]] = {
    "add": tf.add,
    "floordiv": tf.math.floordiv,
    "mod": tf.math.floormod,
    "max": tf.maximum,
    "min": tf.minimum,
    "broadcast": lambda one, other: tf.where(tf.equal(one, 1), other, one),
}


class Measures:
    """For one shard, or for the whole ops. It works each size out once in a graph.

    `holder` gives a tensor of a value that has all of an axis, or with None, all of the value.
    """

    def __init__(self, holder: Callable[[Value, int | None], tf.Tensor]) -> None:
        self._holder = holder
        self._made: dict[Hashable, tf.Tensor] = {}

    def vector(self, sizes: Sequence[Size]) -> tf.Tensor:
        if any(isinstance(size, Open) for size in sizes):
            return self._once(tuple(sizes), lambda: tf.stack(list(map(self._scalar, sizes))))
        return self._once(tuple(sizes), lambda: tf.constant(sizes, tf.int32))

    def _once(self, key: Hashable, make: Callable[[], tf.Tensor]) -> tf.Tensor:
        key = tf.compat.v1.get_default_graph(), key
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _scalar(self, size: Size) -> tf.Tensor:
        if not isinstance(size, Open):
            return self._once(size, lambda: tf.constant(size, tf.int32))
        terms = [self._once(f, functools.partial(self._factor, f)) for f in size.factors]
        terms += [self._scalar(size.coefficient)] * (size.coefficient != 1)
        return self._once(size, lambda: functools.reduce(tf.multiply, terms))

    def _factor(self, factor: Unknown | Formula) -> tf.Tensor:
        if isinstance(factor, Unknown):
            with _beside(tensor := self._holder(factor.value, factor.axis)):
                return tf.unstack(tf.shape(tensor), factor.value.rank)[factor.axis]
        if factor.operation != "selected":
            return functools.reduce(
                _OPERATIONS[factor.operation], map(self._scalar, factor.operands)
            )
        count, row = factor.operands
        places = selection_of(count)
        assert places is not None
        with _beside(tensor := self._holder(places, None)):
            is_before = tensor[:, 0] < tf.cast(self._scalar(row), tensor.dtype)
            return tf.cast(tf.math.count_nonzero(is_before), tf.int32)


@contextlib.contextmanager
def _beside(tensor: tf.Tensor) -> Iterator[None]:
    """Measure a tensor where it is, so that it is neither sent nor taken into a loop for that."""
    graph = current = tf.compat.v1.get_default_graph()
    while graph is not None and graph is not tensor.graph:
        graph = getattr(graph, "outer_graph", None)
    with (graph or current).as_default(), tf.device(tensor.device or None):
        yield
