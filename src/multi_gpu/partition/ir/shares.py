"""Where an axis is cut among the shards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from multi_gpu.partition.ir.sizes import Open, Size, Unknown, formula, quotient
from multi_gpu.partition.ir.values import Value
from multi_gpu.sharding import Shard


@dataclass(frozen=True)
class Units:
    """An axis holds some unit a whole number of times, and is cut where that unit is.

    The units of choice are the batch's leading sizes: its rows, or its nodes, edges and graphs.
    """

    leading: tuple[Size, ...]
    shards: int = 1

    def of(self, size: Size) -> Size:
        if size in self.leading:
            return size
        if not isinstance(size, Open):
            return next((u for u in self.leading if isinstance(u, int) and size % u == 0), size)
        unknown = [Open(1, (factor,)) for factor in size.factors]
        candidates = [*filter(selection_of, unknown), *self.leading, *unknown]
        return next((unit for unit in candidates if quotient(size, unit)), size)

    def is_even(self, size: Size) -> bool:
        """Whether its cuts follow from its value alone, as do those of any size that equals it."""
        return self.of(size) == size and selection_of(size) is None

    def cut(self, size: Size, index: int) -> Size:
        """Where shard `index` starts."""
        unit = self.of(size)
        if index in (0, self.shards):
            return size if index else 0
        if (places := selection_of(unit)) is not None:
            assert places.node is not None
            start = formula("selected", unit, self.cut(places.node.inputs[0].dims[0], index))
        else:
            start = unit // self.shards * index + formula("min", unit % self.shards, index)
        return size // unit * start


def selection_of(size: Size) -> Value | None:
    """The places that a mask selects, if this is their number. A shard has those in its rows."""
    match size:
        case Open(1, (Unknown(value, 0),)) if value.node and value.node.type == "Where":
            return value if value.node.inputs[0].rank else None
    return None


@dataclass(frozen=True)
class Share(Shard):
    """A shard, with its part of an axis of any size."""

    units: Units = Units((1,))
    # Gives a vector of sizes as a tensor in the graph that is being emitted.
    measure: Callable[[Sequence[Size]], tf.Tensor] = field(default=tf.constant, compare=False)

    def offset_in(self, size: Size) -> Size:  # type: ignore[override]
        return self.units.cut(size, self.index) if size else 0

    def share_of(self, size: Size) -> Size:  # type: ignore[override]
        if not size:
            return 0
        unit = self.units.of(size)
        return size // unit * (self.units.cut(unit, self.index + 1) - self.offset_in(unit))

    def number(self, size: Size, dtype: tf.DType = tf.int32) -> tf.Tensor | int:
        return tf.cast(self.measure([size])[0], dtype) if isinstance(size, Open) else size
