"""Lets `verify` look inside a step, and undo the step afterwards."""

import contextlib
import random
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops import stateful_random_ops

from multi_gpu.compat.calls import thread_settings
from multi_gpu.compat.models import KERAS_3, keras


def layer_paths(model: keras.Model) -> dict[str, keras.layers.Layer]:
    """Every layer below the model, each once, by a path such as `encoder/dense_1`."""
    paths: dict[str, keras.layers.Layer] = {}
    seen = {id(model)}

    def visit(parent: keras.layers.Layer, prefix: str) -> None:
        for layer in parent._flatten_layers(include_self=False, recursive=False):
            if id(layer) in seen or isinstance(layer, keras.metrics.Metric):
                continue
            seen.add(id(layer))
            path = prefix + layer.name
            if path in paths:
                path += f"#{len(paths)}"
            paths[path] = layer
            visit(layer, path + "/")

    visit(model, "")
    return paths


def is_compiled(model: keras.Model) -> bool:
    return bool(model.compiled if KERAS_3 else model._is_compiled)


def is_keras_class(cls: type) -> bool:
    """Whether the class is, or derives from, one of Keras's own."""
    return any(base.__module__.startswith(("keras.", "tf_keras.")) for base in cls.__mro__)


def is_trackable(value: Any) -> bool:
    """Whether TensorFlow looks for variables in this object, as it does in a tf.Module."""
    return issubclass(type(value), tf.__internal__.tracking.Trackable)


def unproxied(value: Any) -> Any:
    """The dict or tuple behind the proxy that TensorFlow swaps in for a tracked one."""
    is_proxy = type(value).__name__ in ("_DictWrapper", "_TupleWrapper")
    return value.__wrapped__ if is_proxy else value


def refill(kind: Any, container: Any, contents: Iterable[Any]) -> None:
    """Replaces a container's contents through its built-in type, so that Keras tracks no change."""
    base: Any = OrderedDict if isinstance(container, OrderedDict) else kind
    base.clear(container)
    if kind is dict:
        for key, value in contents:
            base.__setitem__(container, key, value)
    else:
        (base.update if kind is set else base.extend)(container, contents)


def global_random_state() -> list[Any]:
    """The objects that hold the state of random draws without a seed."""
    return [stateful_random_ops.global_generator, thread_settings()]


@contextlib.contextmanager
def tensorflow_seed(seed: int, *, eager: bool) -> Iterator[None]:
    """Seed the ops that are made inside.

    `tf.random.set_seed` would also restart the stream of every function that is already traced.
    """
    current = context.context()
    before = current._seed, getattr(current, "_rng", None), stateful_random_ops.global_generator
    current._seed, current._rng = seed, random.Random(seed)
    if eager:  # Eager ops share their kernels, which hold the position in the stream.
        current.clear_kernel_cache()
    if stateful_random_ops.global_generator is None:
        tf.random.set_global_generator(tf.random.Generator.from_seed(seed))
    try:
        yield
    finally:
        current._seed, current._rng, stateful_random_ops.global_generator = before


def untraced_copy(function: Any) -> Any:
    """A tf.function with the same code and settings, and none of the traces."""
    return function._clone(function.python_function)
