"""What it takes to run somebody's training script in a process that has imported Keras already."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any
from unittest import mock

import wrapt

from multi_gpu.compat.models import keras


def could_be_legacy() -> bool:
    """Whether TF_USE_LEGACY_KERAS would have given this process another `tf.keras`."""
    return keras.__name__ != "tf_keras"


def asked_too_late_for_legacy() -> bool:
    """Whether TF_USE_LEGACY_KERAS was set after this process had chosen another Keras."""
    return os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True") and could_be_legacy()


def watch_other_keras(on_use: Callable[[str], None], patches: ExitStack) -> None:
    """Tell of a layer's call in the one of `keras` and `tf_keras` that is not `tf.keras`."""
    package = "keras" if keras.__name__ == "tf_keras" else "tf_keras"

    def watch(module: Any) -> None:
        layer = module.layers.Layer
        if layer is not keras.layers.Layer:
            patches.enter_context(
                mock.patch.object(layer, "__call__", lambda *_, **__: on_use(package))
            )

    wrapt.register_post_import_hook(watch, package)


def batch_count(batches: keras.utils.Sequence) -> int | None:
    """None for an endless PyDataset."""
    with suppress(AttributeError, NotImplementedError):
        return batches.num_batches
    return len(batches) if hasattr(batches, "__len__") else None


def has_mask(tensor: Any) -> bool:
    return getattr(tensor, "_keras_mask", None) is not None


def compiled_metrics(model: keras.Model) -> list[keras.metrics.Metric]:
    """Keras 3 keeps them inside one metric of its own."""
    groups = (group for each in model.metrics for group in getattr(each, "_flat_metrics", [each]))
    return [metric for group in groups if group for metric in getattr(group, "metrics", [group])]
