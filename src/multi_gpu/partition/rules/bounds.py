"""What the graph proves of the elements of an integer tensor."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from multi_gpu.partition.ir.shares import selection_of
from multi_gpu.partition.ir.sizes import Size
from multi_gpu.partition.ir.values import Node, Value

# Beyond this a sum may wrap round, or a cast may cut it short.
_LIMIT = 2**31 - 1
_MOST_OPS_BACK = 12


class Bounds(NamedTuple):
    """The least and the greatest possible values, which broadcast to the tensor's shape."""

    low: np.ndarray | float = -np.inf
    high: np.ndarray | float = np.inf


def as_stored(value: Value) -> Value:
    """The forward value that the gradient of a loop or branch takes from where it was kept."""
    node = value.node
    if node is None or node.type not in ("TensorListPopBack", "OptionalGetValue"):
        return value
    kept = node.inputs[0]
    # A loop's own state gives one item a turn, so all its lists give those of the same turn.
    in_step = node.type == "OptionalGetValue" or kept.node is None
    return kept.item if kept.item and in_step and value is node.outputs[-1] else value


def bounds_of(value: Value, given: Mapping[Value, Bounds], depth: int = _MOST_OPS_BACK) -> Bounds:
    """The bounds of `value`, supposing that those in `given` hold."""
    if (value := as_stored(value)) in given:
        return given[value]
    if value.dtype not in (tf.int32, tf.int64) or not value.is_static:
        return Bounds()
    if value.constant is not None:
        return Bounds(*[value.constant.astype(float)] * 2)
    node = value.node
    if node is None or not depth or not all(operand.is_static for operand in node.inputs):
        return Bounds()
    if (count := _choices(node, value)) is not None:
        return Bounds(0, count - 1)
    if node.type not in _FOLLOWED:
        return Bounds()
    return _follow(node, [bounds_of(operand, given, depth - 1) for operand in node.inputs])


def _choices(node: Node, value: Value) -> int | None:
    """How many places there are, if `value` holds places along an axis."""
    if node.type == "TopKV2" and value is node.outputs[1]:
        return node.inputs[0].shape[-1]
    if node.type in ("ArgMax", "ArgMin") and (axis := node.inputs[1].constant) is not None:
        return node.inputs[0].shape[int(axis)]
    return None


_RESHAPES = ("Reshape", "ExpandDims", "Squeeze")
_FOLLOWED = (*_RESHAPES, "Cast", "AddV2", "Maximum", "Minimum", "FloorMod")


def _follow(node: Node, operands: list[Bounds]) -> Bounds:
    first, last = operands[0], operands[-1]
    if node.type in _RESHAPES:
        before, after = node.inputs[0].shape, node.outputs[0].shape
        return Bounds(*(np.broadcast_to(bound, before).reshape(after) for bound in first))
    if node.type == "FloorMod":
        return Bounds(0, last.high - 1) if np.all(last.low > 0) else Bounds()
    if node.type in ("Maximum", "Minimum"):
        return Bounds(*map(np.maximum if node.type == "Maximum" else np.minimum, first, last))
    result = first if node.type == "Cast" else Bounds(*map(np.add, first, last))
    return result if all(np.all(np.abs(bound) <= _LIMIT) for bound in result) else Bounds()


def selects_rows(indices: Value, rows: Size, has_coordinates: bool) -> int:
    """How many numbers give a place, if each index is that of a mask's place in one of `rows`.

    It is 0 otherwise. With `has_coordinates`, the last axis has a place's row and what follows.
    """
    places = selection_of(indices.dims[0]) if indices.rank == 1 + has_coordinates else None
    if places is None or places.node is None or places.node.inputs[0].dims[0] != rows:
        return 0
    depth = indices.shape[1] if has_coordinates else 1
    while (node := indices.node) and indices is not places:
        source = node.inputs[0] if node.inputs else indices
        if node.type == "StridedSlice" and source.rank == 2:
            start, stride = (np.asarray(node.inputs[at].constant).tolist() for at in (1, 3))
            keeps = (start, stride) == ([0, 0], [1, 1]) and not node.attr("new_axis_mask")
            keeps &= node.attr("shrink_axis_mask") in (0, 2)
        elif node.type == "Unpack":
            keeps = source.rank == 2 and indices is node.outputs[0] and node.attr("axis") in (1, -1)
        else:
            keeps = node.type in _RESHAPES or (node.type == "Cast" and indices.dtype.size >= 4)
        if not (keeps and source.rank and source.is_index and source.dims[0] == indices.dims[0]):
            return 0
        indices = source
    return (depth or 0) * (indices is places)
