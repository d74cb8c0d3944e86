"""Asks what the gradient tapes watch, and records custom ops on them."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import forwardprop_util, imperative_grad, record
from tensorflow.python.framework import ops
from tensorflow.python.ops import default_gradient, gradients_util, resource_variable_ops

from multi_gpu.compat import graphs
from multi_gpu.compat.types import Gradient

GradientFunction = Callable[..., Any]

key_of: Callable[[tf.Tensor], int] = ops.tensor_id
"""The number by which tapes know a tensor. Unlike its `id`, it is never reused."""
gradient_function: Callable[[tf.Operation], GradientFunction | None] = ops.get_gradient_function
"""None if the op passes on no gradient, and a LookupError if nobody has defined one."""


def note_use(variables: Sequence[tf.Variable]) -> None:
    """Let tapes and enclosing functions know of these variables, as reading them would."""
    for variable in variables:
        resource_variable_ops.variable_accessed(variable)


def is_watched(tensor: tf.Tensor) -> bool:
    return bool(record.should_record_backprop([tensor]))


def second_derivatives_possible(tensors: list[tf.Tensor]) -> bool:
    """Whether nested tapes, or a persistent one, watch any of these."""
    kind = gradients_util.PossibleTapeGradientTypes(tensors)
    return bool(kind == gradients_util.POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER)


def has_tangents(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether a `tf.autodiff.ForwardAccumulator` follows any of these."""
    return bool(forwardprop_util.pack_tangents(list(tensors))[1])


def current_sources() -> set[int]:
    """Within a tape's backward pass, the keys of the tensors whose gradients were asked for."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not imperative_grad.imperative_grad.__code__:
        frame = frame.f_back
    sources = frame.f_locals["sources"] if frame else ()
    return {key_of(source) for source in sources if isinstance(source, tf.Tensor)}


def link(
    outputs: Sequence[tf.Tensor],
    inputs: Sequence[tf.Tensor],
    backward: Callable[..., list[Gradient]],
) -> list[tf.Tensor]:
    """Copies of `outputs` whose gradients `backward` turns into those of `inputs`.

    An input may be a variable's handle. `backward` gets zeros for an output that has no gradient.
    """
    if tf.executing_eagerly():
        return link_on_tapes(outputs, inputs, backward)
    # A graph needs a real op, since it may be differentiated after it has been traced.
    values = [
        tf.raw_ops.ReadVariableOp(resource=tensor, dtype=default_gradient.get_zeros_dtype(tensor))
        if tensor.dtype == tf.resource
        else tensor
        for tensor in inputs
    ]
    return list(tf.custom_gradient(lambda *_: (list(outputs), backward))(*values))


def link_on_tapes(
    outputs: Sequence[tf.Tensor],
    inputs: Sequence[tf.Tensor],
    backward: Callable[..., list[Gradient]],
) -> list[tf.Tensor]:
    """Like `link`, for the tapes that are recording now."""
    with graphs.unrecorded():
        copies = list(map(tf.identity, outputs))
    record.record_operation("MultiGpuCall", copies, list(inputs), backward)
    return copies


def set_gradient_function(op: tf.Operation, function: GradientFunction) -> None:
    op._gradient_function = function


def total(gradients: list[Gradient]) -> Gradient:
    """The sum of a tensor's gradients, sparse if a tape's would be."""
    if all(isinstance(gradient, tf.Tensor) for gradient in gradients):
        return tf.add_n(gradients) if gradients else None
    return gradients_util.backprop_util.AggregateIndexedSlicesGradients(gradients)
