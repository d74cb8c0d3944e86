"""Fits a script's callbacks to several workers: only the chief writes, and all stay in step."""

import copy
import warnings
from typing import Any

import tensorflow as tf

from multi_gpu.callbacks.resume import ExactResume
from multi_gpu.cluster import Cluster, DriftWarning, current_cluster
from multi_gpu.compat import backing_variable, keras, optimizer_variables
from multi_gpu.compat.types import Callback, Logs

_WRITERS = (keras.callbacks.CSVLogger, keras.callbacks.ModelCheckpoint, keras.callbacks.TensorBoard)


def callbacks_for_this_worker(callbacks: Any, model: keras.Model | None = None) -> Any:
    """What this worker passes to Keras in place of `callbacks`, in a loop of `model`."""
    cluster = current_cluster()
    is_container = isinstance(callbacks, keras.callbacks.CallbackList)
    given = _members(callbacks.callbacks if is_container else callbacks)
    if cluster is None or any(isinstance(callback, _KeepEqual) for callback in given):
        # These are already adapted, as when `fit` passes its own on to `evaluate`.
        return callbacks
    kept = [c for c in given if cluster.is_chief or not isinstance(c, _WRITERS)]
    own = [_KeepEqual(cluster), *map(_shared, kept)]
    if not is_container:
        return own
    # A CallbackList inspects its members when it is made, so a copy is initialized again.
    container, served = copy.copy(callbacks), getattr(callbacks, "model", None) or model
    params = getattr(callbacks, "params", None) or {}
    keras.callbacks.CallbackList.__init__(container, own, model=served, **params)
    return container


def _members(callbacks: Any) -> list[Callback]:
    return [
        member
        for each in (tf.nest.flatten(callbacks) if callbacks else [])
        for member in (
            _members(each.callbacks) if type(each) is keras.callbacks.CallbackList else [each]
        )
    ]


def _shared(callback: Callback) -> Any:
    """Replaces BackupAndRestore, which would restore only the worker that has the files."""
    if not isinstance(callback, keras.callbacks.BackupAndRestore):
        return callback
    return ExactResume(
        callback.backup_dir,
        every_steps=None if callback.save_freq == "epoch" else callback.save_freq or None,
        delete_when_done=callback.delete_checkpoint,
    )


class _KeepEqual(keras.callbacks.Callback):
    """Gives all workers the chief's variables after each epoch.

    Each worker computes the update itself, and other hardware or thread counts may round it
    differently.
    """

    def __init__(self, cluster: Cluster) -> None:
        super().__init__()
        self._cluster = cluster

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        weights = map(backing_variable, self.model.weights)
        variables = [*weights, *optimizer_variables(self.model).values()]
        if differing := self._cluster.copy_from_chief(variables):
            warnings.warn(
                f"{differing} variable(s) differed between the workers at the end of an epoch, and "
                "now have the chief's values. The workers differ in hardware, thread counts or "
                "callbacks, so this run will not have the bits of one on another worker count.",
                DriftWarning,
                stacklevel=2,
            )
