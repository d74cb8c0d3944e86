"""Reads the arguments of `fit` as Keras does."""

from typing import Any

import tensorflow as tf

from multi_gpu.compat.types import Callback


def callbacks_in(given: Any) -> list[Callback]:
    """`callbacks` may be None, one callback, nested lists of them, or a `CallbackList`."""
    return [each for each in tf.nest.flatten(getattr(given, "callbacks", given)) if each]
