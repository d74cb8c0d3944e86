"""Runs one op of a traced graph on other operands, as well as this TensorFlow can."""

import functools

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto, VariantTensorDataProto
from tensorflow.core.framework.tensor_shape_pb2 import TensorShapeProto
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import kernels

from multi_gpu.compat.graphs import copy_op
from multi_gpu.compat.products import avoiding_faulty_kernel


def kernels_of(op_type, device_type):
    registered = kernels.get_registered_kernels_for_op(op_type).kernel
    return [kernel for kernel in registered if kernel.device_type in (device_type, "DEFAULT")]


@functools.cache
def device_for(op_type):
    """The CPU if it has a kernel for the op, or else a GPU that has one, or else None."""
    for device_type in ("CPU", "GPU"):
        if kernels_of(op_type, device_type) and tf.config.list_logical_devices(device_type):
            return f"{device_type}:0"
    return None


def run_kernel(op, operands, name=None):
    """An eager `graphs.copy_op`. Unlike `graphs.evaluate`, it takes lists and lets errors out."""
    names = [attr for attr in op.node_def.attr if not attr.startswith("_")]
    attrs = tuple(item for attr in names for item in (attr, _as_eager(op.get_attr(attr))))

    def run(given):
        return execute.execute(op.type, len(op.outputs), list(given), attrs, context.context())

    with tf.device(device_for(op.type)):
        return avoiding_faulty_kernel(op, operands, run)


def _as_eager(attr):
    if isinstance(attr, list):
        return list(map(_as_eager, attr))
    if isinstance(attr, TensorShapeProto):
        return None if attr.unknown_rank else tf.TensorShape(attr).as_list()
    return attr


def run_shape_function(op, operands):
    """Zeros in the shapes that the op's shape function gives, so only shapes can then differ."""
    arrays = [operand.numpy() for operand in operands]
    with tf.Graph().as_default():
        outputs = copy_op(op, list(map(tf.constant, arrays)), "inferred")
    return [
        tf.zeros(output.shape if output.shape.is_fully_defined() else [0], output.dtype)
        for output in outputs
    ]


def run_whole(op, operands):
    """The op's results, and the function that gave them, which its shards must use too.

    Without a GPU, cuDNN's four ops are checked only against their shape functions. That catches
    axes that do not correspond, but not rows that depend on each other. The same goes for
    channels-first images where the CPU's kernel refuses them, as most do without oneDNN.
    """
    if device_for(op.type):
        try:
            return run_kernel(op, operands), run_kernel
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            if not _refuses_channels_first(op, error):
                raise
    return run_shape_function(op, operands), run_shape_function


def _refuses_channels_first(op, error):
    attrs = op.node_def.attr
    is_channels_first = "data_format" in attrs and attrs["data_format"].s.startswith(b"NC")
    return is_channels_first and any(name in error.message for name in ("NHWC", "NDHWC"))


def opened(tensor):
    """A tensor as an array, and a list or an optional as a list of the items that are set."""
    if tensor.dtype != tf.variant:
        return np.asarray(tensor.numpy())
    content = TensorProto.FromString(tf.io.serialize_tensor(tensor).numpy()).tensor_content
    # The content starts with its length, as a varint.
    start = next(index for index, byte in enumerate(content, 1) if byte < 0x80)
    return list(map(_opened_item, VariantTensorDataProto.FromString(content[start:]).tensors))


def _opened_item(proto):
    if proto.dtype != tf.variant.as_datatype_enum:
        return tf.make_ndarray(proto)
    (variant,) = proto.variant_val
    return list(map(_opened_item, variant.tensors))
