"""A callback with which a killed `fit` resumes, and ends on the bits of an uninterrupted one."""

import json
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from multi_gpu.callbacks import description, state
from multi_gpu.callbacks.checkpoint import (
    Checkpoint,
    CheckpointError,
    Position,
    ResumeWarning,
    decode,
    encode,
)
from multi_gpu.callbacks.folder import CheckpointFolder
from multi_gpu.cluster import current_cluster, is_chief
from multi_gpu.compat import keras, models
from multi_gpu.compat.collectives import global_seed
from multi_gpu.compat.fit_loop import keep_random_state_in_variables, running_fit
from multi_gpu.compat.types import Logs, Nest
from multi_gpu.devices import positive_count
from multi_gpu.handles import unwrap


class TrainingLoop(Protocol):
    """What ExactResume needs of `fit`. Another loop passes itself as the parameter `loop`."""

    callbacks: keras.callbacks.CallbackList
    first_epoch: int
    epochs: int
    steps_per_epoch: int | None
    steps_per_execution: int
    example: Nest

    def skip_epochs(self, epoch: int, replay: bool) -> None: ...

    def skip_steps(self, count: int, then: Callable[[], None]) -> None: ...

    def warm_up(self) -> None: ...


class ExactResume(keras.callbacks.Callback):
    """Writes checkpoints during `fit`, and resumes from the latest when the script runs again.

    A checkpoint holds weights, optimizers, seeds, recurrent state, metrics, the state of other
    callbacks and the position in the data. With several workers only the chief uses the folder.

    Args:
        directory: The folder for this `fit` call's checkpoints.
        every_steps: Also write one after this many steps. Each epoch ends with one anyway.
        keep: How many checkpoints to keep. With one, a damaged file has no stand-in.
        settings: JSON values that must be the same on resume, such as the name of the data set.
        replay_finished_epochs: Read and discard the data of the epochs that are done, which
            brings any seeded pipeline to where it was. Turn it off if every epoch is the same,
            or if the data starts at `saved_position().epoch` by itself.
        delete_when_done: Delete the checkpoints when `fit` ends without an error.
        allow_changes: Resume though the layers, loss, optimizers or learning rates are not those
            of the checkpoint. The weights must still fit.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        every_steps: int | None = None,
        keep: int = 3,
        settings: Mapping[str, Any] | None = None,
        replay_finished_epochs: bool = True,
        delete_when_done: bool = False,
        allow_changes: bool = False,
    ) -> None:
        super().__init__()
        if "://" in os.fspath(directory):
            raise ValueError(f"directory must be on a mounted file system, not {directory!r}.")
        self._folder = CheckpointFolder(Path(directory), positive_count(keep, "keep"))
        self._every = None if every_steps is None else positive_count(every_steps, "every_steps")
        self._settings = json.loads(json.dumps(dict(settings or {})))
        self._replay = replay_finished_epochs
        self._delete_when_done = delete_when_done
        self._allow_changes = allow_changes
        self._description: description.Description = {}
        self._position = Position(0, 0, 0)
        self._stopped_mid_epoch = False
        self._unconfirmed: tuple[Position, bytes] | None = None
        self._loop: TrainingLoop

    def saved_position(self) -> Position:
        """Where `fit` would resume. With several workers, all must call it."""
        checkpoint = self._load()
        return checkpoint.position if checkpoint else Position(0, 0, 0)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._loop = (getattr(self, "params", None) or {}).get("loop") or running_fit()
        container = self._loop.callbacks
        if container.callbacks[-1] is not self:
            # A checkpoint must hold what the other callbacks do, so this one moves behind them.
            # Keras is still going through the old list, and will call this again at its end.
            others = [callback for callback in container.callbacks if callback is not self]
            container.callbacks.append(self)
            container.callbacks = [*others, self]
            return
        keep_random_state_in_variables(self.model)
        self._position = Position(self._loop.first_epoch, 0, 0)
        self._stopped_mid_epoch, self._unconfirmed = False, None
        checkpoint = self._load()
        # The run is described here, before a callback can change a learning rate or other value.
        step = state.trace_step(unwrap(self.model), self._loop.example)
        self._description = description.describe(unwrap(self.model), step)
        if checkpoint:
            self._resume(checkpoint, step)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        epoch, done, step = self._position
        total = self._loop.steps_per_epoch
        taken = self._loop.steps_per_execution
        taken = taken if total is None else min(taken, total - done)
        self._position = Position(epoch, done + taken, step + taken)
        if self._unconfirmed is not None:
            self._write(*self._unconfirmed)
        if done + taken == total:
            return
        self._stopped_mid_epoch = self.model.stop_training
        is_due = self._every is not None and (step + taken) // self._every > step // self._every
        if not is_chief():
            return
        if self._stopped_mid_epoch or (is_due and total is not None):
            self._write(*self._capture())
        elif is_due:
            # Keras cannot resume an epoch that has no step left, so this checkpoint is written only
            # once another step has run.
            self._unconfirmed = self._capture()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if not self._stopped_mid_epoch:
            self._position = Position(epoch + 1, 0, self._position.step)
            if is_chief():
                self._write(*self._capture())

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self._delete_when_done and is_chief():
            self._folder.clear()
        self._folder.close()
        del self._loop  # The loop would keep the training data in memory.

    def _load(self) -> Checkpoint | None:
        content = None
        if is_chief():
            self._folder.open()
            content = self._folder.read_latest()
        if cluster := current_cluster():
            content = cluster.bytes_from_chief("the checkpoint", content or b"")
        return decode(content) if content else None

    def _resume(self, checkpoint: Checkpoint, step: tf.Graph | None) -> None:
        self._check_same_run(checkpoint)
        changes = self._changes(checkpoint)
        loop, position = self._loop, checkpoint.position
        callbacks = loop.callbacks.callbacks
        is_over = position.epoch >= loop.epochs or state.has_stopped_early(
            callbacks, checkpoint.callbacks
        )
        action = "Training had finished" if is_over else "Resuming"
        _say(f"{action} at step {position.step}, from {self._folder.path}.")
        if changes:
            _say(f"Changed: {state.summary(list(changes.values()))}.")

        def restore() -> None:
            values = self._values(checkpoint, changes, step)
            if not is_over:
                loop.warm_up()
            state.write_variables(unwrap(self.model), values)
            state.write_callbacks(callbacks, checkpoint.callbacks)

        self._position = position
        if is_over:
            loop.skip_epochs(loop.epochs, self._replay and position.epoch >= loop.epochs)
        else:
            loop.skip_epochs(position.epoch, self._replay)
        if position.step_in_epoch and not is_over:
            # The start of an epoch resets the metrics and may set the learning rate, so the state
            # is restored after it.
            loop.skip_steps(position.step_in_epoch, then=restore)
        else:
            restore()

    def _changes(self, checkpoint: Checkpoint) -> dict[str, str]:
        """How this run differs from the checkpoint's. Raises unless changes are allowed."""
        now = self._description
        changes = {
            key: change
            for key, change in description.changes(checkpoint.description, now).items()
            # A second `fit` of the same model finds the rates as the first has left them.
            if (key, now[key]) not in checkpoint.optimizers_now.items()
        }
        if changes and not self._allow_changes:
            raise CheckpointError(
                f"The checkpoints in {self._folder.path} are of another model, loss or optimizer: "
                f"{state.summary(list(changes.values()))}. If you mean to go on from them, pass "
                "allow_changes=True."
            )
        return changes

    def _values(
        self, checkpoint: Checkpoint, changes: dict[str, str], step: tf.Graph | None
    ) -> dict[str, np.ndarray]:
        """A value for every variable: the checkpoint's, or else the one that it has now."""
        model, values = unwrap(self.model), checkpoint.variables
        held = (
            models.optimizers(model) if checkpoint.description else models.direct_optimizers(model)
        )
        kinds = {"the number of optimizers", *(f"optimizer {i}" for i in range(len(held)))}
        if changes and step is None and model.built:
            models.build_optimizer(model)
        if changes and (kinds & changes.keys() or not state.optimizers_fit(model, values)):
            held = []
            _say("The optimizers are others, so they start afresh.")
            values = {k: v for k, v in values.items() if not k.startswith(state.OPTIMIZERS)}
        state.prepare_variables(model, values, self._loop.example, step, held)
        new_rates = [
            id(models.learning_rate_variable(optimizer))
            for index, optimizer in enumerate(held)
            if description.learning_rate_of(index) in changes
        ]
        kept = [k for k, v in models.optimizer_variables(model).items() if id(v) in new_rates]
        return state.read_variables(model) | {k: v for k, v in values.items() if k not in kept}

    def _check_same_run(self, checkpoint: Checkpoint) -> None:
        saved, now = checkpoint.settings, self._all_settings()
        changes = [
            f"{key} was {saved.get(key)} and is {now.get(key)}"
            for key in saved | now
            if saved.get(key) != now.get(key)
        ]
        if self._loop.first_epoch > checkpoint.position.epoch:
            changes.append(
                f"they end in epoch {checkpoint.position.epoch}, "
                f"and initial_epoch is {self._loop.first_epoch}"
            )
        if changes:
            raise CheckpointError(
                f"The checkpoints in {self._folder.path} are of another run: {'; '.join(changes)}. "
                "Use the same settings, or another folder."
            )
        if checkpoint.seed is None or checkpoint.seed != global_seed():
            warnings.warn(
                "The two runs do not share a global seed, so shuffled data may now come in another "
                "order. Call keras.utils.set_random_seed at the start of the script.",
                ResumeWarning,
                stacklevel=2,
            )

    def _all_settings(self) -> dict[str, Any]:
        steps = self._loop.steps_per_epoch
        return self._settings | {
            "steps_per_epoch": None if steps is None else int(steps),
            "steps_per_execution": self._loop.steps_per_execution,
        }

    def _capture(self) -> tuple[Position, bytes]:
        checkpoint = Checkpoint(
            self._position,
            self._all_settings(),
            global_seed(),
            state.read_variables(unwrap(self.model)),
            state.read_callbacks(self._loop.callbacks.callbacks),
            self._description,
            description.describe_optimizers(unwrap(self.model)),
        )
        return self._position, encode(checkpoint)

    def _write(self, position: Position, content: bytes) -> None:
        self._unconfirmed = None
        self._folder.write(position, content)


def _say(text: str) -> None:
    if is_chief():
        print(text, file=sys.stderr)
