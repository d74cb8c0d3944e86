"""Keras's data adapters, which turn the arguments of `fit` into a dataset of batches."""

from typing import Any

import tensorflow as tf

from multi_gpu.compat.models import KERAS_3, keras_module
from multi_gpu.compat.types import Nest


def adapted_dataset(x: Nest, **arguments: Any) -> tf.data.Dataset:
    """The batches that `fit(x, shuffle=False, **arguments)` hands to `train_step`."""
    if KERAS_3:
        epochs = keras_module("trainers.epoch_iterator")
        return epochs.EpochIterator(x, shuffle=False, **arguments).data_adapter.get_tf_dataset()
    adapters = keras_module("engine.data_adapter")
    return adapters.DataHandler(x, shuffle=False, distribute=False, **arguments)._dataset
