"""Infers the shapes and constants that TensorFlow loses in functions, loops and gradients."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.partition.ir.sizes import Size, unknowns_in
from multi_gpu.partition.ir.values import Contents, Node, Value
from multi_gpu.partition.read.folding import is_small_constant
from multi_gpu.partition.rules import learn_sizes


def infer(node: Node, scratch: tf.Graph) -> None:
    """Works out what can be known about an op's outputs. `scratch` is a graph that never runs."""
    pure = not (node.is_stateful or node.draws or any(v.is_opaque for v in node.outputs))
    if pure and all(value.is_known for value in node.inputs) and node.type != "Placeholder":
        for value in node.outputs:
            value.is_known = True
    _follow_items(node)
    _follow_contents(node)
    # Our rules go first, because they are faster than TensorFlow's and can name open sizes.
    for attempt in (learn_sizes, lambda node: _infer_shapes(node, scratch), learn_sizes):
        if any(value.known_shape is None or None in value.known_shape for value in node.outputs):
            attempt(node)


def forget_foreign_sizes(value: Value, is_in_scope: Callable[[Value], bool]) -> None:
    """Drops the sizes that were measured in a loop or branch, as they mean nothing outside it."""

    def kept(size: Size | None) -> Size | None:
        return size if all(is_in_scope(each.value) for each in unknowns_in([size])) else None

    value.open_sizes = {axis: size for axis, size in value.open_sizes.items() if kept(size)}
    if value.sizes is not None:
        value.sizes = np.array(np.frompyfunc(kept, 1, 1)(value.sizes), object)
    if value.is_opaque:
        shapes = frozenset(dims and tuple(map(kept, dims)) for dims in value.contents.shapes)
        value.contents = value.contents._replace(length=kept(value.contents.length), shapes=shapes)


def either_item(one: Value | None, other: Value | None) -> Value | None:
    """What is known about the item in an optional that either of two branches may have filled."""
    if one is None or other is None:
        return one or other
    comparable = is_small_constant(one) and is_small_constant(other) and one.dtype == other.dtype
    if comparable and np.array_equal(np.asarray(one.constant), np.asarray(other.constant)):
        return one
    either = one.like()
    either.widen(other)
    either.item = either_item(one.item, other.item)
    if one.sizes is not None and np.array_equal(one.sizes, np.asarray(other.sizes)):
        either.sizes = one.sizes
    return either


def item_after_loop(start: Value, before: Value, after: Value) -> Value | None:
    """What is known about every item of a list that goes from `before` to `after` in a loop."""
    is_pushed = is_only_change("PushBack", before, after)
    item = after.node.inputs[1] if after.node and is_pushed else after.item
    return either_item(start.item, item) if item and (start.item or is_empty(start)) else None


def is_only_change(change: str, before: Value, after: Value) -> bool:
    """Whether `after` is the list `before` after a single op of this kind, such as "PushBack"."""
    node = after.node
    return node is not None and node.type == f"TensorList{change}" and node.inputs[0] is before


def is_empty(value: Value) -> bool:
    return value.node is not None and value.node.type in ("EmptyTensorList", "OptionalNone")


def _follow_items(node: Node) -> None:
    """Passes what is known about a stored value on to the op that takes it out again."""
    if node.type == "OptionalFromValue" and node.inputs:
        node.outputs[0].item = node.inputs[-1]
    elif node.type in ("TensorListPopBack", "OptionalGetValue"):
        if (stored := node.inputs[0].item) is not None:
            # The remaining items have the same shape, but come from other iterations.
            node.outputs[0].item = replace(stored, node=None, is_known=False, folded=None)
            taken = node.outputs[-1]
            taken.learn(stored.known_shape)
            taken.item, taken.contents, taken.sizes = stored.item, stored.contents, stored.sizes
            if stored.is_index and is_small_constant(stored):
                taken.folded, taken.is_known = stored.constant, True
    elif node.type in ("ZerosLike", "AddN") and (like := node.inputs[0].item) is not None:
        node.outputs[0].item = Value(like.source, like.shape, open_sizes=dict(like.open_sizes))


def _follow_contents(node: Node) -> None:
    """Passes a list's length and element shape from the ops that write it to those that read it."""
    if not (node.inputs and node.outputs):
        return
    first, result = node.inputs[0], node.outputs[0]
    if node.type == "TensorListReserve":
        result.contents = Contents(_length(node.inputs[1]), frozenset(), _plain(first))
    elif node.type == "EmptyTensorList":
        result.contents = Contents(declared=_plain(first))
    elif node.type in ("TensorListPushBack", "TensorListPopBack"):
        result.contents = Contents(declared=first.contents.declared)
    elif node.type == "TensorListFromTensor" and first.rank:
        result.contents = Contents(
            first.dims[0], frozenset([first.dims[1:]]), _plain(node.inputs[1])
        )
    elif node.type == "TensorListSetItem":
        item = node.inputs[2]
        result.contents = first.contents.adding(item.known_shape)
        if node.attr("resize_if_index_out_of_bounds"):
            result.contents = result.contents._replace(length=None)
    elif node.type in ("ZerosLike", "AddN") and result.is_opaque:
        result.contents = first.contents
        for other in node.inputs[1:]:
            result.contents = result.contents.either(other.contents)
    elif node.type == "TensorListGetItem" and not result.is_static:
        result.learn(first.contents.element)
    elif node.type == "TensorListStack" and not result.is_static:
        element = first.contents.element
        if element is not None or result.rank:
            result.learn(
                [first.contents.length, *(result.shape[1:] if element is None else element)]
            )


def _length(value: Value) -> Size | None:
    return None if value.entries is None else value.entries.item()


def _plain(value: Value) -> Any:
    return None if value.constant is None else value.constant.tolist()


def _infer_shapes(node: Node, scratch: tf.Graph) -> None:
    with scratch.as_default():
        operands = [
            tf.constant(v.constant, v.dtype) if is_small_constant(v) else v.stand_in()
            for v in node.inputs
        ]
        try:
            inferred = graphs.copy_op(node.op, operands, "inferred")
        except ValueError:  # Clashing shapes are harmless in a branch that is never taken.
            return
    for value, tensor in zip(node.outputs, inferred, strict=True):
        value.narrow(tensor.shape)
        if not value.is_static and value.is_known and value.constant is not None:
            value.shape = tf.TensorShape(value.constant.shape)
