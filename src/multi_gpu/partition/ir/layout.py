"""Layouts say how the shards hold a tensor, splits how they run an op, and a plan has both."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum

import tensorflow as tf

from multi_gpu.partition.ir.shares import Share
from multi_gpu.partition.ir.sizes import Size
from multi_gpu.partition.ir.values import Node, Program, Value

# For a tensor smaller than this, the latency of a transfer costs more than its bytes.
LARGE_BYTES = 16 * 1024


class Held(Enum):
    """The layouts that have no parameters. `Rows` and `Partial` are the others."""

    WHOLE = "one device has all of it"
    COPIES = "every shard has computed all of it"
    ITEMS = "every shard has a list with an item for each of its rows"
    PRIVATE = "every shard has scratch data that means nothing to the others"


@dataclass(frozen=True)
class Rows:
    """Each shard holds its share of `axis`. For a tensor list, that is an axis of the elements."""

    axis: int


@dataclass(frozen=True)
class Partial:
    """Each shard holds one term. The tensor is the terms' `reduction`, divided by `divisor`."""

    reduction: str = "Sum"
    divisor: Size | None = None


@dataclass(frozen=True)
class Sizes:
    """An operand that gives a shape, as a Reshape's second one does.

    Each shard gets `sizes`, with the size at `axis` replaced by the shard's share of it.
    """

    sizes: tuple[Size, ...]
    axis: int

    def of(self, shard: Share) -> list[Size]:
        return [
            shard.share_of(size) if axis == self.axis else size
            for axis, size in enumerate(self.sizes)
        ]


Layout = Held | Rows | Partial
# A need is the form in which a split takes an operand. None means that it does without.
Need = Layout | Sizes | None
Emit = Callable[[Node, list[tf.Tensor], Share], list[tf.Tensor]]

WHOLE, COPIES, ITEMS, PRIVATE = Held.WHOLE, Held.COPIES, Held.ITEMS, Held.PRIVATE
SUM = Partial()


@dataclass(eq=False)
class Split:
    """One way to run an op on every shard: how it takes each input, and gives each output."""

    inputs: list[Need]
    outputs: list[Layout]
    emit: Emit | None = None  # This adds one shard's ops, if a copy of the op will not do.
    operands: list[Value] | None = None  # What the split takes, if not the op's inputs.
    blocks: tuple["Plan", ...] = ()  # The plans for the blocks of a loop, branch or call.
    # Whether the split is valid for this many rows, given that the split axes are multiples of it.
    holds_for: Callable[[int], bool] = lambda rows: True
    # Whether the op fails unless its split axes are equally long, which then needs no proof.
    has_one_size: bool = False
    # Whether the split axes may be cut at different places, as a selection and its source are.
    cuts_differ: bool = False
    # Whether the blocks run once across all devices, so that shards can exchange data inside them.
    spans: bool = False

    def needs(self, node: Node) -> list[tuple[Value, Need]]:
        operands = node.inputs if self.operands is None else self.operands
        return list(zip(operands, self.inputs, strict=True))

    def tensors_taken(self, node: Node) -> list[tuple[Value, Layout]]:
        """The operands that the split takes as tensors, each with its layout."""
        return [(value, need) for value, need in self.needs(node) if isinstance(need, Layout)]


@dataclass(eq=False)
class Plan:
    """The layout of each value of a program, and how each of its nodes runs."""

    program: Program
    layouts: dict[Value, Layout]
    results: list[Layout] = field(default_factory=list)  # The layouts of the program's outputs.
    # A node runs once for each entry: on the shards by a split, or whole for None.
    runs: dict[Node, list[Split | None]] = field(default_factory=dict)
    # For a block, the values that it takes from outside, and the layouts in which it takes them.
    captures: list[tuple[Value, Layout]] = field(default_factory=list)
    # The whole nodes that no shard depends on, such as the optimizer's.
    after_shards: set[Node] = field(default_factory=set)
    # The products and convolutions that work on the batch's rows, but run whole.
    unsplit: list[Node] = field(default_factory=list)

    def layout(self, value: Value) -> Layout:
        return self.layouts.get(value, WHOLE)
