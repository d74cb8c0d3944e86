"""Replaces ops whose results follow from shapes and constants with those results.

A traced graph computes its shapes as it runs. On a shard, `tf.shape(x)[0]` would then give the
shard's number of rows. Once folded, it gives the whole batch's, as it does on one device.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from multi_gpu.partition.ir.sizes import Open, Size
from multi_gpu.partition.ir.values import Node, Value
from multi_gpu.partition.read.size_arithmetic import computed_sizes

_SHAPE_FACTS: dict[str, Callable[[list[Size]], Any]] = {
    "Shape": list,
    "ShapeN": list,
    "Size": math.prod,
    "Rank": len,
}


def fold_query(op: tf.Operation, inputs: list[Value]) -> list[Value] | None:
    """The results of an op that only asks about shapes, or of an assertion that must hold."""
    if op.type in _SHAPE_FACTS and all(value.rank is not None for value in inputs):
        facts = [_SHAPE_FACTS[op.type](list(value.dims)) for value in inputs]
        return [folded(tensor, fact) for tensor, fact in zip(op.outputs, facts, strict=True)]
    if op.type == "ZerosLike" and inputs[0].is_small:
        return [folded(op.outputs[0], np.zeros(inputs[0].shape))]
    if op.type == "TensorListLength" and inputs[0].contents.length is not None:
        return [folded(op.outputs[0], inputs[0].contents.length)]
    if op.type == "TensorListElementShape" and inputs[0].contents.declared is not None:
        return [folded(op.outputs[0], inputs[0].contents.declared)]
    if op.type == "Assert" and known_scalar(inputs[0]):
        return []
    return None


def fold_node(node: Node) -> list[Value] | None:
    """Values that can replace a node's outputs: constants, sizes, or an unchanged input."""
    values = [*node.inputs, *node.outputs]
    if node.inputs and node.outputs and all(map(is_small_constant, values)):
        return [folded(value.source, value.constant) for value in node.outputs]
    if node.outputs and (computed := computed_sizes(node)) is not None:
        arrays = [np.array(each, object) for each in computed]
        if not any(size is None for array in arrays for size in array.flat):
            return [folded(v.source, array) for v, array in zip(node.outputs, arrays, strict=True)]
        for value, array in zip(node.outputs, arrays, strict=True):
            value.sizes = array if value.dtype.is_integer else None
    if node.type in ("Reshape", "Sum", "BroadcastTo"):
        source, result = node.inputs[0], node.outputs[0]
        if source.rank is not None and source.dims == result.known_shape:
            return [source]
    # Grappler breaks a loop with a transpose that changes nothing, and other devices then hang.
    order = node.inputs[1].constant if node.type == "Transpose" else None
    if order is not None and np.array_equal(order, range(order.size)):
        return node.inputs[:1]
    return None


def folded(tensor: tf.Tensor, constant: Any) -> Value:
    array = np.asarray(constant)
    if array.dtype == object and any(isinstance(size, Open) for size in array.flat):
        return Value(tensor, tf.TensorShape(array.shape), sizes=array)
    array = np.array(constant, tensor.dtype.as_numpy_dtype)
    return Value(tensor, tf.TensorShape(array.shape), folded=array, is_known=True)


def is_small_constant(value: Value) -> bool:
    return value.is_known and value.is_small and value.constant is not None


def known_scalar(value: Value) -> Any:
    """A condition or index as a Python value, or None if only the running step knows it."""
    known = is_small_constant(value) and value.rank == 0
    return np.asarray(value.constant).item() if known else None
