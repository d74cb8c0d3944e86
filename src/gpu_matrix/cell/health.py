"""Did the training do anything, and did it stay finite?"""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from gpu_matrix.cell.workloads import hash_arrays
from multi_gpu.compat import backing_variable, keras, probing
from multi_gpu.compat.types import Logs, Weight


class FiniteWatch(keras.callbacks.Callback):
    """Stops `fit` when the loss or a weight is no longer finite, and says where in `problem`.

    Looking after every step is too slow for a timed run, which looks after each epoch.
    """

    def __init__(self, model: keras.Model, every_step: bool) -> None:
        super().__init__()
        self.problem: str | None = None
        self._every_step = every_step
        self._epoch = self._steps_before = self._step = 0
        # A constant mask may hold infinities on purpose.
        self._weights = [w for w in model.weights if w.trainable or _is_finite(w)]

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch, self._steps_before = epoch, self._step

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._step = self._steps_before + batch + 1
        if self._every_step:
            self._look(logs, f"from step {self._step} (epoch {self._epoch + 1}, batch {batch + 1})")

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._look(logs, f"after step {self._step} (the end of epoch {epoch + 1})")

    def _look(self, logs: Logs | None, when: str) -> None:
        if self.problem:
            return
        names = [f"the {name}" for name in losses_not_finite(logs or {})]
        names += [f"weight {probing.variable_path(w)}" for w in self._weights if not _is_finite(w)]
        if names:
            self.problem = f"{names[0]} is not finite {when}"
            self.model.stop_training = True


def losses_not_finite(logs: Mapping[str, object]) -> list[str]:
    return [
        name
        for name, value in logs.items()
        if name.rpartition("_")[2] == "loss" and not np.isfinite(np.asarray(value)).all()
    ]


def weights_that_should_move(model: keras.Model) -> list[Weight]:
    """Moving averages are left out, since they would move without any training."""
    return list(model.trainable_weights or model.weights)


def fingerprint(weights: list[Weight]) -> str:
    return hash_arrays(backing_variable(weight).numpy() for weight in weights)


def _is_finite(weight: Weight) -> bool:
    variable = backing_variable(weight)
    return not variable.dtype.is_floating or bool(tf.reduce_all(tf.math.is_finite(variable)))
