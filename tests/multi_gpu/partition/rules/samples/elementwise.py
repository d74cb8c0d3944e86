"""A sample for each op that has the element-wise rule, made from the op's own definition."""

import inspect

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from multi_gpu.partition.rules.arithmetic import BROADCASTING, ON_EQUAL_SHAPES

from ..kernels import kernels_of
from .parts import SQUARES, complex_from, indices

BROADCAST_SHAPES = ((3, 1, 6), (6, 6), (3, 6, 1))
# In order of preference. The floats are quarters from -2 to 2.5, so that every op's domain holds
# some, and some are equal or zero. No integer is zero, since dividing by that is an error.
OPERANDS = {
    tf.float32: lambda x: tf.round(20 * x - 10) / 4,
    tf.int32: lambda x: indices(x, 9) + 1,
    tf.complex64: complex_from,
    tf.bool: lambda x: x > 0.5,
}
REQUIRED_ATTRS = {"type": tf.float64, "list(float)": [-1.0, 0.0, 1.0]}
LIST_LENGTH = 3


def _takes(kernel, attr, dtype):
    limits = [limit.allowed_values.list.type for limit in kernel.constraint if limit.name == attr]
    return all(dtype.as_datatype_enum in limit for limit in limits)


def _dtype_of(definition, argument):
    if argument.type:
        return tf.as_dtype(argument.type)
    kernels = kernels_of(definition.name, "CPU")
    taken = (t for t in OPERANDS if any(_takes(k, argument.type_attr, t) for k in kernels))
    return next(taken, tf.float32)


def _function_of(definition):
    raw_op = getattr(tf.raw_ops, definition.name)
    arguments = definition.input_arg
    inferred = {name for each in arguments for name in (each.type_attr, each.number_attr)}
    attrs = {
        attr.name: REQUIRED_ATTRS[attr.type]
        for attr in definition.attr
        if attr.name not in inferred and not attr.HasField("default_value")
    }

    def function(*tensors):
        remaining, operands = iter(tensors), {}
        # Python's names for the inputs are not always those of the definition.
        for name, argument in zip(inspect.signature(raw_op).parameters, arguments, strict=False):
            convert = OPERANDS[_dtype_of(definition, argument)]
            group = [convert(next(remaining)) for _ in range(_tensor_count(argument))]
            operands[name] = group if argument.number_attr else group[0]
        # Many have no gradient, and the ops of the others' gradients have samples of their own.
        return tf.stop_gradient(raw_op(**operands, **attrs))

    return function


def _tensor_count(argument):
    return LIST_LENGTH if argument.number_attr else 1


def _broadcasts(function, shapes):
    with tf.Graph().as_default():
        try:
            result = function(*(tf.raw_ops.Placeholder(dtype=tf.float32, shape=s) for s in shapes))
        except ValueError:
            return False
    return result.shape == np.broadcast_shapes(*shapes)


def _sample_of(definition):
    function, count = _function_of(definition), sum(map(_tensor_count, definition.input_arg))
    shapes = BROADCAST_SHAPES[:count]
    return function, *(shapes if count > 1 and _broadcasts(function, shapes) else [SQUARES] * count)


SAMPLES = {
    op_type: _sample_of(definition)
    for op_type in (BROADCASTING + ON_EQUAL_SHAPES).split()
    if op_type != "EnsureShape" and (definition := op_def_registry.get(op_type))
}
