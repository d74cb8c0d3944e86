"""TensorBoard summaries of the whole batch and of each device, unbroken by a resume."""

import collections
import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from multi_gpu.callbacks.checkpoint import ResumeWarning
from multi_gpu.cluster import is_chief
from multi_gpu.compat import keras
from multi_gpu.compat.calls import steps_per_execution
from multi_gpu.compat.types import Logs
from multi_gpu.devices import positive_count

_MOST_CLASSES = 1000


class DeviceTensorBoard(keras.callbacks.Callback):
    """Writes the metrics of the whole batch, and the rows that each device had of it.

    Every point is at the number of steps trained so far. A metric with a value for each class
    gets a curve for each. Steps that `log_dir` already has are not written again, so the curves
    of a resumed run go on where they ended. With several workers only the chief writes.

    Args:
        log_dir: The folder for this run's event files.
        every_steps: Steps between points. The last step of an epoch always gets one.
    """

    def __init__(self, log_dir: str | os.PathLike[str], every_steps: int = 1) -> None:
        super().__init__()
        self._log_dir = Path(log_dir)
        self._every = positive_count(every_steps, "every_steps")
        self._step = 0
        self._steps_left_in_epoch = np.inf
        self._last_written: dict[str, int] = {}
        self._unwritten: dict[str, float] = {}
        self._writer: Any = None

    def get_state(self) -> dict[str, Any]:
        return {"step": self._step}

    def set_state(self, state: dict[str, Any]) -> None:
        self._step = state["step"]

    def on_train_begin(self, logs: Logs | None = None) -> None:
        iterations = getattr(self.model.optimizer, "iterations", 0)
        # On resume, ExactResume replaces this by the saved count.
        self._step = int(np.asarray(iterations))
        self._last_written = _last_steps(self._log_dir) if is_chief() else {}
        self._writer = tf.summary.create_file_writer(str(self._log_dir)) if is_chief() else None

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._steps_left_in_epoch = (self.params.get("steps") or np.inf) - batch

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if self._step == 0 and self._last_written:
            warnings.warn(
                f"{self._log_dir} already has curves up to step {max(self._last_written.values())}"
                ", and this run starts at step 0. They are kept, and only later steps are added. "
                "Give each run a folder of its own.",
                ResumeWarning,
                stacklevel=2,
            )
        previous = self._step
        self._step += int(min(steps_per_execution(self.model), self._steps_left_in_epoch))
        self._unwritten = dict(_scalars("step", logs or {})) | _device_figures(self.model)
        if self._step // self._every > previous // self._every:
            self._write(self._unwritten)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._write(self._unwritten | dict(_scalars("epoch", logs or {})))

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self._writer is not None:
            self._writer.close()

    def _write(self, figures: dict[str, float]) -> None:
        if self._writer is None:
            return
        with self._writer.as_default():
            for tag, value in figures.items():
                if self._step > self._last_written.get(tag, -1):
                    tf.summary.scalar(tag, value, step=self._step)
                    self._last_written[tag] = self._step
        # The points must reach the disk before the next checkpoint, or a kill would leave a gap.
        self._writer.flush()


def _scalars(prefix: str, logs: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in logs.items():
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            continue
        if array.ndim == 0:
            yield f"{prefix}/{name}", float(array)
        elif array.ndim == 1 and array.size <= _MOST_CLASSES:
            yield from ((f"{prefix}/{name}/{i}", float(item)) for i, item in enumerate(array))


def _device_figures(model: keras.Model) -> dict[str, float]:
    """The rows that each device had of the last batch. Idle devices are left out."""
    total = getattr(model, "last_batch_rows", None)
    if not total:
        return {}
    rows: collections.Counter[str] = collections.Counter()
    for shard in model.sharding.split(total):
        device = tf.DeviceSpec.from_string(shard.device)
        worker = f"worker{shard.worker}/" if model.sharding.workers > 1 else ""
        rows[f"rows/{worker}{device.device_type}:{device.device_index}"] += shard.rows
    return {
        "batch/rows": total,
        "batch/devices": len(rows),
        "batch/rows_per_device": total / len(rows),
        **rows,
    }


def _last_steps(log_dir: Path) -> dict[str, int]:
    """The last step of each curve in a folder."""
    steps: dict[str, int] = {}
    for path in log_dir.glob("*tfevents*"):
        # A killed writer may leave half a record, which TensorBoard ignores too.
        with contextlib.suppress(tf.errors.DataLossError):
            for record in tf.data.TFRecordDataset(str(path)).as_numpy_iterator():
                event = tf.compat.v1.Event.FromString(record)
                for value in event.summary.value:
                    steps[value.tag] = max(event.step, steps.get(value.tag, -1))
    return steps
