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
from multi_gpu.compat.op_types import BRANCHES as BRANCHES
from multi_gpu.compat.op_types import LOOPS as LOOPS
from multi_gpu.partition.ir.sizes import Open, Size, Unknown, typical, unknowns_in

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# The type of a node that gives the key and counter from which a raw `tf.random` op draws next.
RESERVATION = "Reservation"
_SAMPLERS = ("Multinomial", "TruncatedNormal", "TruncatedNormalV2", "Shuffle")
_INDEX_TYPES = (tf.int32, tf.int64, tf.bool)
_SMALL_SIZE = 64

# A shape, with None where nothing is known of a size.
Outline = tuple[Size | None, ...]


def static_part(sizes: Sequence[Size | None] | None) -> tf.TensorShape:
    return tf.TensorShape(sizes and [None if isinstance(size, Open) else size for size in sizes])


class Contents(NamedTuple):
    """What is known of a tensor list."""

    length: Size | None = None
    # The shapes of the elements that have been put in. None stands for any shape.
    shapes: frozenset[Outline | None] = frozenset([None])
    # The element shape that the list was made with, as TensorFlow writes it: -1 where it is open.
    declared: list[int] | int | None = None

    def adding(self, dims: Outline | None) -> Contents:
        return self._replace(shapes=self.shapes | {dims})

    def either(self, other: Contents) -> Contents:
        length = self.length if self.length == other.length else None
        declared = self.declared if self.declared == other.declared else None
        return Contents(length, self.shapes | other.shapes, declared)

    @property
    def element_shape(self) -> tf.TensorShape:
        return static_part(self.element)

    @property
    def element(self) -> Outline | None:
        return next(iter(self.shapes)) if len(self.shapes) == 1 else None


@dataclass(eq=False)
class Value:
    """One tensor."""

    source: tf.Tensor
    shape: tf.TensorShape
    node: Node | None = None
    folded: np.ndarray | None = None
    # For the lists and optionals in which gradients keep intermediates: what was put in.
    item: Value | None = None
    contents: Contents = field(default_factory=Contents)
    # Whether it follows from constants alone.
    is_known: bool = False
    # Both branches of an `If` keep intermediates in the same optionals: what each leaves in this.
    by_branch: tuple[Value, ...] = ()
    # For a table: whether every device is to keep a copy and look its own rows up.
    is_kept_everywhere: bool = False
    # What is known of the axes that `shape` leaves open.
    open_sizes: dict[int, Open] = field(default_factory=dict)
    # For a few integers that follow from shapes: each as a Size, or None. Without a node, all do.
    sizes: np.ndarray | None = None

    @cached_property
    def dtype(self) -> tf.DType:
        return self.source.dtype

    @property
    def is_static(self) -> bool:
        return bool(self.shape.is_fully_defined())

    @cached_property
    def is_opaque(self) -> bool:
        """Tensor lists, optionals and handles, which cannot be sliced or joined."""
        return self.dtype in (tf.variant, tf.resource)

    @cached_property
    def is_index(self) -> bool:
        return self.dtype in _INDEX_TYPES

    @property
    def dims(self) -> tuple[Size, ...]:
        """A size of which nothing is known becomes an unknown of its own."""
        dims = self.shape.as_list()
        for axis, size in enumerate(dims if None in dims else ()):
            if size is None:
                if axis not in self.open_sizes:
                    self.open_sizes[axis] = Open(1, (Unknown(self, axis),))
                dims[axis] = self.open_sizes[axis]
        return tuple(dims)

    @property
    def outline(self) -> Outline | None:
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
        """Whether it is made from `folded` or `sizes`, wherever it is needed."""
        return self.node is None and (self.sizes is not None or self.folded is not None)

    @property
    def measured_on(self) -> list[Value]:
        """The values whose shapes give this one's open sizes, and the sizes that it holds."""
        held = () if self.sizes is None else self.sizes.flat
        return [unknown.value for unknown in unknowns_in([*self.open_sizes.values(), *held])]

    @property
    def rank(self) -> int:
        return self.shape.rank

    @property
    def nbytes(self) -> int:
        """The size in memory for typical open sizes, or 0 where not even that is known."""
        known = self.rank is not None and self._element_bytes
        return typical(math.prod(self.dims)) * self._element_bytes if known else 0

    @cached_property
    def _element_bytes(self) -> int:
        return 0 if self.is_opaque or self.dtype == tf.string else self.dtype.size

    @property
    def is_small(self) -> bool:
        """Whether it is numbers, and no more of them than a shape or a list of axes takes."""
        is_numbers = self.dtype.is_numeric or self.dtype.is_bool
        return is_numbers and self.is_static and self.shape.num_elements() <= _SMALL_SIZE

    def in_branch(self, condition: Value, branch: int) -> Value:
        """This value as a branch sees it, which knows the way that `condition` went."""
        is_decided = self.by_branch and self.node and self.node.inputs[0] is condition
        return self.by_branch[branch] if is_decided else self

    def narrow(self, shape: tf.TensorShape) -> None:
        """Add what `shape` says. Shapes clash only in a branch or loop that is never entered."""
        if self.shape.is_compatible_with(shape):
            self.shape = self.shape.merge_with(shape)

    def learn(self, outline: Sequence[Size | None] | None) -> None:
        if outline is not None and not self.is_static and self.rank in (None, len(outline)):
            self.narrow(static_part(outline))
            pairs = enumerate(zip(outline, self.shape, strict=False)) if self.rank else ()
            self.open_sizes |= {a: s for a, (s, n) in pairs if isinstance(s, Open) and n is None}

    def like(self, source: tf.Tensor | None = None, node: Node | None = None) -> Value:
        """Another value, of which all that holds of this one's shape and contents holds."""
        source = self.source if source is None else source
        return Value(
            source,
            self.shape,
            node,
            item=self.item,
            contents=self.contents,
            open_sizes=dict(self.open_sizes),
        )

    def widen(self, other: Value) -> None:
        """Keep only what holds of `other` too."""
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
    """One op. A loop, branch or compiled call also has `blocks`, which share its values."""

    op: tf.Operation
    name: str
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    blocks: list[Program] = field(default_factory=list)
    # The inputs that a loop changes, or the outputs that a compiled call's block gives.
    carried: list[int] = field(default_factory=list)
    # Its outputs' shapes were taken on trust, so it runs whole and they are checked.
    is_checked: bool = False

    @cached_property
    def type(self) -> str:
        return self.op.type

    def attr(self, name: str) -> Any:
        return self.op.get_attr(name)

    def with_views(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """The op's tensors, lined up with `outputs`, which end with those of `by_branch`."""
        pairs = zip(self.outputs, tensors, strict=False)
        return [*tensors, *(tensor for value, tensor in pairs for _ in value.by_branch)]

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
        # cuDNN's ops are marked stateful for a dropout of their own, which Keras does not use.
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
        # What was folded from a shape rests on its check, even if nothing needs the tensor.
        return self.is_checked or (self.is_stateful and not only_gives)


@dataclass(eq=False)
class Program:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    # Where `tf.custom_gradient` was used. The nodes keep its values, but not its gradient.
    custom_gradients: list[str] = field(default_factory=list)
