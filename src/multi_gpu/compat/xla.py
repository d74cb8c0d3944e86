"""The private TensorFlow names behind moving a graph's ops into compiled functions."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.python.framework import kernels

from multi_gpu.compat.types import NodeDef


def has_kernel(node: NodeDef) -> bool:
    """Whether XLA can compile an op of this type on tensors of these types."""
    return any(fits(kernel, node) for kernel in _kernels_of(node.op))


def fits(kernel: Any, node: NodeDef) -> bool:
    """Whether a registered kernel accepts the types of a node's tensors."""
    for constraint in kernel.constraint:
        value = node.attr[constraint.name]
        types = [value.type] if value.type else value.list.type
        if not set(types) <= set(constraint.allowed_values.list.type):
            return False
    return True


@functools.cache
def _kernels_of(op_type: str) -> list[Any]:
    _register_kernels()
    # TensorFlow's CPU build lists no kernels for a GPU. XLA has the same ones for both.
    registered = kernels.get_registered_kernels_for_op(op_type).kernel
    return [kernel for kernel in registered if kernel.device_type == "XLA_CPU_JIT"]


@functools.cache
def _register_kernels() -> None:
    """TensorFlow registers XLA's kernels when it first compiles something."""
    with tf.init_scope(), tf.device("CPU:0"):
        tf.function(tf.negative, jit_compile=True, autograph=False)(tf.constant(0.0))


def keep_uncompiled(op: tf.Operation) -> None:
    """Has `op` run uncompiled, even with --tf_xla_auto_jit."""
    op._set_attr("_XlaCompile", AttrValue(b=False))


def replace_control_inputs(op: tf.Operation, others: Iterable[tf.Operation]) -> None:
    op._remove_all_control_inputs()
    op._add_control_inputs(list(others))


def keep_only(graph: tf.Graph, ops: Sequence[tf.Operation]) -> None:
    """Leaves only these ops, in this order, in the function that `graph` is being traced for.

    A graph cannot lose an op. But TensorFlow orders the stateful ops and builds the function from
    what `get_operations` returns, so the others are hidden from that.
    """
    everything = graph.get_operations
    count = len(everything())
    graph.get_operations = lambda: [*ops, *everything()[count:]]
