"""The tensors and ops of a whole-batch graph, with what is known of them before a step runs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.partition.ir.sizes import Open, Size, Unknown, typical, unknowns_in

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# The type of a node that gives the key and counter from which a raw `tf.random` op draws next.
RESERVATION = "Reservation"
_SAMPLERS = ("Multinomial", "TruncatedNormal", "TruncatedNormalV2", "Shuffle")
_INDEX_TYPES = (tf.int32, tf.int64, tf.bool)
_SMALL_SIZE = 64

# A shape whose sizes are ints, open sizes, or None where nothing is known.
KnownShape = tuple[Size | None, ...]


def static_part(sizes: Sequence[Size | None] | None) -> tf.TensorShape:
    """The shape as TensorFlow states it, with None for each open size."""
    return tf.TensorShape(sizes and [None if isinstance(size, Open) else size for size in sizes])


class Contents(NamedTuple):
    """What is known about a tensor list, in which a loop collects or looks up its items."""

    length: Size | None = None
    # The shapes of the elements that have been put in. None stands for any shape.
    shapes: frozenset[KnownShape | None] = frozenset([None])
    # The element shape that the list was made with. TensorFlow writes -1 for an open size.
    declared: list[int] | int | None = None

    def adding(self, dims: KnownShape | None) -> Contents:
        return self._replace(shapes=self.shapes | {dims})

    def either(self, other: Contents) -> Contents:
        """What is known about a list that is either this one or `other`."""
        length = self.length if self.length == other.length else None
        declared = self.declared if self.declared == other.declared else None
        return Contents(length, self.shapes | other.shapes, declared)

    @property
    def element(self) -> KnownShape | None:
        return next(iter(self.shapes)) if len(self.shapes) == 1 else None


@dataclass(eq=False)
class Value:
    """One tensor of the whole-batch graph."""

    source: tf.Tensor  # The traced tensor that the value was read from.
    shape: tf.TensorShape
    node: Node | None = None  # Inputs, and values made from `folded` or `sizes`, have no node.
    folded: np.ndarray | None = None  # The elements, if they were computed during reading.
    # For a list or optional that keeps a forward value for the gradient, this is that value.
    item: Value | None = None
    contents: Contents = field(default_factory=Contents)
    # Whether the value is computed from constants alone.
    is_known: bool = False
    # All branches of an op store values in the same optional. These are the optional as each
    # branch leaves it.
    by_branch: tuple[Value, ...] = ()
    # Whether this is a lookup table of which every device keeps a copy.
    is_kept_everywhere: bool = False
    # The sizes of the axes that `shape` leaves open, by axis.
    open_sizes: dict[int, Open] = field(default_factory=dict)
    # The elements of a small integer tensor that is computed from shapes. Each is a Size, or None
    # if it is not known. If the value has no node, all are known.
    sizes: np.ndarray | None = None

    @cached_property
    def dtype(self) -> tf.DType:
        return self.source.dtype

    @property
    def is_static(self) -> bool:
        return bool(self.shape.is_fully_defined())

    @cached_property
    def is_opaque(self) -> bool:
        """Whether it is a tensor list, optional or handle, which cannot be sliced or joined."""
        return self.dtype in (tf.variant, tf.resource)

    @cached_property
    def is_index(self) -> bool:
        return self.dtype in _INDEX_TYPES

    @property
    def dims(self) -> tuple[Size, ...]:
        """The size of each axis. An axis about which nothing is known gets a new `Unknown`."""
        dims = self.shape.as_list()
        for axis, size in enumerate(dims if None in dims else ()):
            if size is None:
                if axis not in self.open_sizes:
                    self.open_sizes[axis] = Open(1, (Unknown(self, axis),))
                dims[axis] = self.open_sizes[axis]
        return tuple(dims)

    @property
    def known_shape(self) -> KnownShape | None:
        """Like `dims`, but with None in place of a new `Unknown`."""
        if self.rank is None:
            return None
        return tuple(self.open_sizes.get(a) if s is None else s for a, s in enumerate(self.shape))

    @property
    def entries(self) -> np.ndarray | None:
        """The elements of a small integer tensor, each a Size or None."""
        if self.sizes is not None or not (self.dtype.is_integer and self.is_small):
            return self.sizes
        known = self.constant
        return np.full(self.shape, None) if known is None else np.asarray(known).astype(object)

    @property
    def is_literal(self) -> bool:
        """Whether no op computes it, so that each device can make it from `folded` or `sizes`."""
        return self.node is None and (self.sizes is not None or self.folded is not None)

    @property
    def measured_on(self) -> list[Value]:
        """The values whose shapes must be read to learn this one's `open_sizes` and `sizes`."""
        held = () if self.sizes is None else self.sizes.flat
        return [unknown.value for unknown in unknowns_in([*self.open_sizes.values(), *held])]

    @property
    def rank(self) -> int:
        return self.shape.rank

    @property
    def nbytes(self) -> int:
        """The bytes that it takes with typical open sizes, or 0 if they cannot be estimated."""
        known = self.rank is not None and self._element_bytes
        return typical(math.prod(self.dims)) * self._element_bytes if known else 0

    @cached_property
    def _element_bytes(self) -> int:
        return 0 if self.is_opaque or self.dtype == tf.string else self.dtype.size

    @property
    def is_small(self) -> bool:
        """Whether it holds no more numbers than a shape or a list of axes might."""
        is_numbers = self.dtype.is_numeric or self.dtype.is_bool
        return is_numbers and self.is_static and self.shape.num_elements() <= _SMALL_SIZE

    def in_branch(self, choice: Value, branch: int, count: int) -> Value:
        """This value as it is inside one of the `count` branches that `choice` selects from."""
        is_decided = len(self.by_branch) == count and self.node and self.node.inputs[0] is choice
        return self.by_branch[branch] if is_decided else self

    def narrow(self, shape: tf.TensorShape) -> None:
        """Adds what `shape` says. A clash is ignored, as it occurs only in code that never runs."""
        if self.shape.is_compatible_with(shape):
            self.shape = self.shape.merge_with(shape)

    def learn(self, known_shape: Sequence[Size | None] | None) -> None:
        """Like `narrow`, for a shape that may have open sizes."""
        if known_shape is not None and not self.is_static and self.rank in (None, len(known_shape)):
            self.narrow(static_part(known_shape))
            pairs = enumerate(zip(known_shape, self.shape, strict=False)) if self.rank else ()
            self.open_sizes |= {a: s for a, (s, n) in pairs if isinstance(s, Open) and n is None}

    def like(self, source: tf.Tensor | None = None, node: Node | None = None) -> Value:
        """A new value with the same shape and contents as this one."""
        source = self.source if source is None else source
        return Value(
            source,
            self.shape,
            node,
            item=self.item,
            contents=self.contents,
            open_sizes=dict(self.open_sizes),
        )

    def stand_in(self) -> tf.Tensor:
        """A placeholder with what is known of this value, in a graph that never runs."""
        return graphs.stand_in(self.source, self.shape)

    def widen(self, other: Value) -> None:
        """Forgets whatever is known about this value but is not also true of `other`."""
        self.shape = self.shape.most_specific_compatible_shape(other.shape)
        theirs = other.open_sizes if self.rank is not None else {}
        self.open_sizes = dict(self.open_sizes.items() & theirs.items())
        self.contents = self.contents.either(other.contents)

    @cached_property
    def constant(self) -> np.ndarray | None:
        if self.folded is not None or not self.is_known or self.node is None:
            return self.folded
        if self.node.type == "Const":
            return tf.make_ndarray(self.node.attr("value"))
        operands = [value.constant for value in self.node.inputs]
        results = graphs.evaluate(self.node.op, operands)
        return None if results is None else results[self.node.outputs.index(self)]


@dataclass(eq=False)
class Node:
    """One op. A loop, branch or compiled call has its functions in `blocks`.

    A block uses the values of the program around it directly, not through parameters.
    """

    op: tf.Operation
    name: str
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    blocks: list[Program] = field(default_factory=list)
    # The indices of the inputs that a loop changes, or of the outputs that a call computes.
    carried: list[int] = field(default_factory=list)
    # Whether its outputs' shapes come from a second trace. It then runs whole, and checks them.
    is_checked: bool = False

    @cached_property
    def type(self) -> str:
        return self.op.type

    def attr(self, name: str) -> Any:
        return self.op.get_attr(name)

    def with_branch_outputs(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """One tensor for each of `outputs`, which has the `by_branch` values after the op's own."""
        pairs = zip(self.outputs, tensors, strict=False)
        return [*tensors, *(tensor for value, tensor in pairs for _ in value.by_branch)]

    def at_carried(self, items: Sequence[Any], otherwise: Any = None) -> list[Any]:
        """One entry for each of `outputs`, given the `items` of the carried ones."""
        by_index = dict(zip(self.carried, items, strict=True))
        return [by_index.get(index, otherwise) for index in range(len(self.outputs))]

    def walk(self) -> Iterator[Node]:
        """The ops that do this node's work: itself, or those in its blocks."""
        if not self.blocks:
            yield self
        for block in self.blocks:
            for node in block.nodes:
                yield from node.walk()

    @property
    def measured_on(self) -> list[Value]:
        """The values that must have been computed for this node's sizes to be known."""
        ends = (value for block in self.blocks for value in (*block.inputs, *block.outputs))
        values = (*self.inputs, *self.outputs, *ends)
        inner = (v for block in self.blocks for node in block.nodes for v in node.measured_on)
        return list(dict.fromkeys([*(v for value in values for v in value.measured_on), *inner]))

    @cached_property
    def is_stateful(self) -> bool:
        # cuDNN's ops are marked stateful because of their built-in dropout, which Keras does not
        # use.
        return any(
            graphs.is_stateful(node.op) and not node.type.startswith("CudnnRNN")
            for node in self.walk()
        )

    @cached_property
    def draws(self) -> bool:
        return any("Random" in node.type or node.type.endswith(_SAMPLERS) for node in self.walk())

    @property
    def has_effects(self) -> bool:
        """Whether it must run even if nothing uses its outputs."""
        only_gives = self.type in ("ReadVariableOp", RESERVATION) or (
            self.draws and not self.blocks
        )
        # Constants may have been folded from a checked shape, so the check must always run.
        return self.is_checked or (self.is_stateful and not only_gives)


@dataclass(eq=False)
class Program:
    """A graph as a flat list of nodes, in which each comes after those that it depends on."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    # The names of the uses of `tf.custom_gradient`, whose gradient functions the nodes do not keep.
    custom_gradients: list[str] = field(default_factory=list)
