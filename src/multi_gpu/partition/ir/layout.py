"""How a tensor of the whole-batch graph is held by the shards."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum

import tensorflow as tf

from multi_gpu.partition.ir.shares import Share
from multi_gpu.partition.ir.sizes import Size
from multi_gpu.partition.ir.values import Node, Program, Value

# Below this, a transfer's latency counts for more than its bytes.
LARGE_BYTES = 16 * 1024


class Held(Enum):
    WHOLE = "in one piece"
    COPIES = "every shard has computed all of it"
    OWN_ROWS = "every worker's host has an equal part of the rows"
    ITEMS = "every shard has a list with an item for each of its rows"
    PRIVATE = "every shard has scratch data that means nothing to the others"


@dataclass(frozen=True)
class Rows:
    """Each shard holds its share of `axis`. For a tensor list, that is an axis of the elements."""

    axis: int


@dataclass(frozen=True)
class Partial:
    """Each shard holds a term; the tensor is their `reduction`, divided by `divisor`."""

    reduction: str = "Sum"
    divisor: Size | None = None


@dataclass(frozen=True)
class Sizes:
    """An operand that states sizes. A shard gets `sizes`, with its share at `axis`."""

    sizes: tuple[Size, ...]
    axis: int

    def of(self, shard: Share) -> list[Size]:
        return [
            shard.share_of(size) if axis == self.axis else size
            for axis, size in enumerate(self.sizes)
        ]


Layout = Held | Rows | Partial
# None stands for an operand that the split's own `emit` does without.
Need = Layout | Sizes | None
Emit = Callable[[Node, list[tf.Tensor], Share], list[tf.Tensor]]

WHOLE, COPIES, ITEMS, PRIVATE = Held.WHOLE, Held.COPIES, Held.ITEMS, Held.PRIVATE
SUM = Partial()


@dataclass(eq=False)
class Split:
    """One way to run an op on each shard: what it needs of each input, and what it gives."""

    inputs: list[Need]
    outputs: list[Layout]
    emit: Emit | None = None  # by default, the op itself
    operands: list[Value] | None = None  # by default, the op's inputs
    blocks: tuple["Plan", ...] = ()
    # Whether it is right for a batch of so many rows, given that they divide the split axes.
    holds_for: Callable[[int], bool] = lambda rows: True
    # Whether the op itself requires the split axes to have one size, known to be the same or not.
    has_one_size: bool = False
    # Whether it is right to cut the split axes at other places, as a selection and its source are.
    cuts_differ: bool = False
    # Whether its blocks run once over all devices, so that the shards can meet inside them.
    spans: bool = False

    def needs(self, node: Node) -> list[tuple[Value, Need]]:
        operands = node.inputs if self.operands is None else self.operands
        return list(zip(operands, self.inputs, strict=True))


@dataclass(eq=False)
class Plan:
    program: Program
    layouts: dict[Value, Layout]
    results: list[Layout] = field(default_factory=list)
    # The ways in which each node runs; None is whole.
    runs: dict[Node, list[Split | None]] = field(default_factory=dict)
    # What a block needs of the values around it.
    captures: list[tuple[Value, Layout]] = field(default_factory=list)
    # Whole nodes that come after all work on rows, as the optimizer's do.
    tail: set[Node] = field(default_factory=set)
    # Heavy nodes that work on rows and yet run whole.
    unsplit: list[Node] = field(default_factory=list)

    def layout(self, value: Value) -> Layout:
        return self.layouts.get(value, WHOLE)
