"""Finding the initializer behind each weight, which Keras does not keep, and drawing from it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias
from unittest import mock

import numpy as np
import tensorflow as tf

from multi_gpu.compat.models import keras
from multi_gpu.compat.types import Layer, Weight

Initializer: TypeAlias = Callable[..., Any]


@contextmanager
def noting_initializers() -> Iterator[list[tuple[Weight, Initializer]]]:
    """Collect the weights that layers add in the block, each with its initializer."""
    found: list[tuple[Weight, Initializer]] = []
    original = keras.layers.Layer.add_weight
    signature = inspect.signature(original)

    def add_weight(layer: Layer, *args: Any, **kwargs: Any) -> Weight:
        weight = original(layer, *args, **kwargs)
        given = signature.bind(layer, *args, **kwargs).arguments.get("initializer")
        if isinstance(given, str | dict) or callable(given):
            found.append((weight, keras.initializers.get(given)))
        return weight

    with mock.patch.object(keras.layers.Layer, "add_weight", add_weight):
        yield found


def draw(initializer: Initializer, variable: tf.Variable, seed: int) -> np.ndarray:
    """New values for `variable`. An instance repeats its draw, so a copy gets the seed."""
    source: Any = initializer
    with suppress(Exception):  # a function, or a class that its config cannot rebuild
        config = source.get_config()
        if "seed" in config:
            source = type(source).from_config(config | {"seed": seed})
    return np.asarray(source(tuple(variable.shape), dtype=variable.dtype.name))
