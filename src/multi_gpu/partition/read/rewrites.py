"""Replaces some ops with equivalent ones as they are read."""

import string
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from multi_gpu.partition.ir.values import Value

Call = tuple[tf.Operation, list[Value]]
Rewrite = Callable[[tf.Operation, list[Value], tf.Graph], Call]


def with_kept_axes(op: tf.Operation, inputs: list[Value], scratch: tf.Graph) -> Call:
    """Makes the sum in a broadcast's gradient keep its axes, so that its rank is known.

    With open sizes, only the running step knows which axes that sum removes.
    """
    source = inputs[1].node if op.type == "Sum" and not op.get_attr("keep_dims") else None
    if source is None or source.type != "BroadcastGradientArgs" or not _is_only_reshaped(op):
        return op, inputs
    with scratch.as_default():
        terms, axes = map(Value.stand_in, inputs)
        return tf.raw_ops.Sum(input=terms, axis=axes, keep_dims=True).op, inputs


def as_einsum(op: tf.Operation, inputs: list[Value], scratch: tf.Graph) -> Call:
    """Reads a batch's product with one matrix, or that matrix's gradient, as an einsum.

    Keras turns an einsum into a batched product if it knows all sizes, and the two round
    differently.
    """
    product = inputs[0].node if op.type == "Sum" and _is_only_reshaped(op) else None
    flags = product.op if product else op
    if flags.type != "BatchMatMulV2" or not op.outputs[0].dtype.is_floating:
        return op, inputs
    left, right = product.inputs if product else inputs
    leading = string.ascii_uppercase[: (left.rank or 2) - 2]
    if not leading or bool(product) != flags.get_attr("adj_x"):
        return op, inputs
    if product is None and right.rank == 2:
        kernel = "oi" if flags.get_attr("adj_y") else "io"
        equation, operands = f"{leading}ti,{kernel}->{leading}to", [left, right]
    elif (
        product
        and not flags.get_attr("adj_y")
        and right.rank
        and left.dims[:-2] == right.dims[:-2]
        and np.array_equal(np.asarray(inputs[1].constant), range(len(leading)))
    ):
        equation, operands = f"{leading}to,{leading}ti->io", [right, left]
    else:
        return op, inputs
    with scratch.as_default():
        factors = [value.stand_in() for value in operands]
        return tf.raw_ops.Einsum(inputs=factors, equation=equation).op, operands


def _is_only_reshaped(op: tf.Operation) -> bool:
    return all(user.type == "Reshape" for user in op.outputs[0].consumers())
