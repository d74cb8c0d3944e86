"""What TensorFlow needs to differentiate ops that were copied out of their trace."""

import inspect
from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops
from tensorflow.python.ops import cond_v2, handle_data_util, while_v2

from multi_gpu.compat.op_types import BRANCHES, LOOPS, is_if

# The custom gradients in these modules, such as SiLU's, equal the true derivative. They only save
# memory or precision.
_TRUE_DERIVATIVES = ("tensorflow.python.ops.math_ops", "tensorflow.python.ops.nn_impl")


def has_custom_gradient(op: tf.Operation) -> bool:
    """Whether `op` marks a `tf.custom_gradient` that may differ from the true derivative."""
    if not _overrides_gradient(op):
        return False
    try:
        function = ops.gradient_registry.lookup(op.get_attr("_gradient_op_type"))
        for name in ("tape_grad_fn", "grad_fn"):
            function = inspect.getclosurevars(function).nonlocals[name]
    except LookupError:  # A loaded SavedModel has no Python function to inspect.
        return True
    return getattr(function, "__module__", None) not in _TRUE_DERIVATIVES


def _overrides_gradient(op: tf.Operation) -> bool:
    return op.type == "IdentityN" and "_gradient_op_type" in op.node_def.attr


def keep_differentiable(op: tf.Operation) -> None:
    """Gives a copied loop or branch the gradient of the original, at any depth.

    To differentiate a copy, TensorFlow reads its bodies back from their definitions. A loop's body
    then lacks the shapes of its variables, and SiLU's gradient still refers to tensors of the
    original. Reading is slow, so both are repaired only when a gradient is asked for.
    """
    if op.type in LOOPS:
        pass_on_variables(op.inputs, op.outputs)
    if op.type in (*LOOPS, *BRANCHES):
        op._gradient_function = _first_gradient
    elif _overrides_gradient(op) and not has_custom_gradient(op):
        op._clear_attr("_gradient_op_type")


def _first_gradient(op: tf.Operation, *gradients: Any) -> Any:
    op._gradient_function = None
    for attribute, body in _read_bodies(op).items():
        # The name must be unique, as the gradient rewrites each shard's copy differently.
        body.name += f"_{ops.uid()}"
        setattr(op, attribute, body)
        for inner in body.get_operations():
            keep_differentiable(inner)
    return ops.get_gradient_function(op)(op, *gradients)


def _read_bodies(op: tf.Operation) -> dict[str, tf.Graph]:
    """The bodies of `op`, by the attribute under which TensorFlow's gradient looks for each."""
    if is_if(op):
        return dict(zip(("_true_graph", "_false_graph"), cond_v2.get_func_graphs(op), strict=True))
    if op.type in BRANCHES:
        return {f"_branch_graph_{i}": body for i, body in enumerate(cond_v2.get_func_graphs(op))}
    bodies = {
        f"_{role}_graph": while_v2._get_graph(op, role, f"_{role}_graph")
        for role in ("cond", "body")
    }
    for body in bodies.values():
        pass_on_variables(op.inputs, body.inputs)
    return bodies


def pass_on_variables(known: Iterable[tf.Tensor], same: Iterable[tf.Tensor]) -> None:
    """Copies the shape and type of each variable in `known` to the matching handle in `same`."""
    for source, target in zip(known, same, strict=True):
        if source.dtype == tf.resource:
            handle_data_util.copy_handle_data(source, target)
