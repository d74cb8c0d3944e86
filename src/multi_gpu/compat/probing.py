"""What a replay needs from layers, optimizers and AutoGraph, in the same terms on every Keras."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx

from multi_gpu.compat.models import KERAS_3, backing_variable, keras, recurrent_layers
from multi_gpu.compat.types import Layer, Optimizer, Weight

# The optimizer method that every update passes through.
APPLY_METHOD = "apply" if KERAS_3 else "apply_gradients"
LOGITS_ATTRIBUTE = "_keras_logits"

# Keras 2 wraps a bare op of a Functional model in a layer, where Keras 3 has none.
_OP_LAYERS = {"TFOpLambda", "SlicingOpLambda", "InstanceProperty", "InstanceMethod", "ClassMethod"}
_KERAS_PACKAGES = {"keras", "tf_keras"}
# These attributes only repeat variables that other attributes hold.
_TRACKING_LISTS = {"_variables", "_trainable_variables", "_self_tracked_trackables"}


def is_variable(value: object) -> bool:
    # isinstance would fail in Keras 3.3, where a layer's variables are not keras.Variable.
    return hasattr(type(value), "assign_add") and hasattr(type(value), "numpy")


def is_stock(layer: Layer) -> bool:
    """Whether Keras itself defines the layer's class."""
    return type(layer).__module__.partition(".")[0] in _KERAS_PACKAGES


def is_bookkeeping(layer: Layer) -> bool:
    """Whether only some releases of Keras have a layer for this."""
    passive = (keras.layers.InputLayer, keras.metrics.Metric)
    return isinstance(layer, passive) or type(layer).__name__ in _OP_LAYERS


def sublayers(layer: Layer) -> list[Any]:
    """The layers directly inside `layer`, without inputs, metrics and Keras 2's op layers."""
    if isinstance(layer, keras.Model):
        inside = layer.layers
    else:
        inside = layer._flatten_layers(include_self=False, recursive=False)
    return [child for child in inside if not is_bookkeeping(child)]


def initializer_argument(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The initializer among the arguments of `add_weight`, or None if it has the default."""
    position = 1 if KERAS_3 else 3
    given = args[position] if len(args) > position else kwargs.get("initializer")
    is_known = isinstance(given, str | dict) or callable(given)
    return keras.initializers.get(given) if is_known else None


def recurrent_states(layer: Layer) -> list[Any]:
    """The state variables of the stateful RNNs in `layer`, itself included."""
    states = [getattr(rnn, "states", None) for rnn in recurrent_layers(layer)]
    return [state for state in tf.nest.flatten(states) if is_variable(state)]


def tallies(layer: Layer) -> list[Weight]:
    """Weights that only Keras 2's `adapt` fills in, and that no call of the layer reads."""
    has_count = isinstance(layer, keras.layers.Normalization) and hasattr(layer, "count")
    return [layer.count] if has_count else []


def variable_path(variable: Weight) -> str:
    return getattr(variable, "path", None) or variable.name.removesuffix(":0")


def optimizer_state(optimizer: Optimizer, weights: list[Weight]) -> Iterator[tuple[str, Any, Any]]:
    """Each variable of an optimizer as (role, the one of `weights` that it serves, variable).

    The weight is None for a variable that serves them all, such as the step count.
    """
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if hasattr(optimizer, "_hyper"):  # Only Keras 2's legacy optimizers have this.
        for weight in weights:
            slots = optimizer._slots.get(backing_variable(weight)._unique_id, {})
            yield from ((role, weight, slot) for role, slot in slots.items())
        yield "iterations", None, optimizer.iterations
        return
    index = getattr(optimizer, "_trainable_variables_indices" if KERAS_3 else "_index_dict", {})
    served = {index.get(optimizer._var_key(weight)): weight for weight in weights} if index else {}
    seen = {id(weight) for weight in weights}
    for attribute, value in vars(optimizer).items():
        if attribute in _TRACKING_LISTS:
            continue
        members = list(value) if isinstance(value, list | tuple) else [value]
        one_each = isinstance(value, list | tuple) and len(members) == len(index)
        for position, variable in enumerate(members):
            if is_variable(variable) and id(variable) not in seen:
                seen.add(id(variable))
                yield attribute.strip("_"), served.get(position) if one_each else None, variable


def intercept_gradients(
    optimizer: Optimizer, original: Callable[..., Any], replace: Callable[[Any, Any], Any]
) -> Callable[..., Any]:
    """The optimizer's `original` method, with `replace(gradient, weight)` for each gradient.

    `replace` sees and gives gradients without any loss scaling.
    """

    def apply_gradients(grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = [(replace(gradient, weight), weight) for gradient, weight in grads_and_vars]
        return original(pairs, *args, **kwargs)

    def apply(grads: Any, trainable_variables: Any = None) -> Any:
        weights = list(trainable_variables or optimizer._trainable_variables)
        pairs = zip(grads, weights, strict=True)
        if hasattr(optimizer, "inner_optimizer") or optimizer.loss_scale_factor:
            scale = tf.convert_to_tensor(optimizer.scale_loss(tf.constant(1.0)))
            replaced = [_times(replace(_times(g, 1 / scale), w), scale) for g, w in pairs]
        else:
            replaced = [replace(gradient, weight) for gradient, weight in pairs]
        return original(replaced, weights)

    return transparent_to_autograph(apply if KERAS_3 else apply_gradients)


def _times(gradient: Any, factor: Any) -> Any:
    if gradient is None:
        return None
    factor = tf.cast(factor, gradient.dtype)
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(gradient.values * factor, gradient.indices, gradient.dense_shape)
    return gradient * factor


def transparent_to_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep AutoGraph from rewriting `function`, without turning it off for what that calls."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def as_keras_would_call(function: Callable[..., Any]) -> Callable[..., Any]:
    """Prepares a user's method to be traced into the current graph, with AutoGraph as in Keras."""
    if tf.executing_eagerly():
        return function
    autograph = tf.__internal__.autograph
    # A tf.function is unwrapped, as its own graph would hide its ops from the probes.
    if hasattr(function, "python_function"):
        enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
        return autograph.tf_convert(function.python_function, enabled, user_requested=True)
    if KERAS_3:
        return function
    return autograph.tf_convert(function, autograph.control_status_ctx(), convert_by_default=False)
