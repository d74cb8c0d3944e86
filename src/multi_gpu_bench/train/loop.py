"""`--train_mode=loop`: the model's training step in a plain loop, without Keras's `fit`."""

from collections.abc import Callable

import tensorflow as tf

from multi_gpu.compat import keras
from multi_gpu.compat.signatures import SkippedShapes


class PlainLoop:
    """Runs the same callbacks as `fit`, and lets ExactResume skip ahead as a `TrainingLoop`."""

    steps_per_execution = 1

    def __init__(
        self,
        model: keras.Model,
        batches: tf.data.Dataset,
        epochs: int,
        steps_per_epoch: int,
        callbacks: list[keras.callbacks.Callback],
    ) -> None:
        self.first_epoch = 0
        self.epochs = epochs
        self.steps_per_epoch = steps_per_epoch
        self.example = batches.element_spec
        self.callbacks = keras.callbacks.CallbackList(callbacks, model=model, loop=self)
        self._model = model
        self._iterator = iter(batches)
        self._first_step = 0
        self._skipped = SkippedShapes()

    def skip_epochs(self, epoch: int, replay: bool) -> None:
        """Nothing needs to be replayed, since the batches start at `epoch` by themselves."""
        self.first_epoch = epoch

    def skip_steps(self, count: int, then: Callable[[], None]) -> None:
        self._first_step = count
        for _ in range(count):
            self.example = next(self._iterator)
            self._skipped.note(self.example)
        then()

    def warm_up(self) -> None:
        self._model.make_train_function()
        self._skipped.train_on_each(self._model)

    def run(self) -> None:
        self._model.stop_training = False
        self.callbacks.on_train_begin()
        train_step = self._model.make_train_function()
        for epoch in range(self.first_epoch, self.epochs):
            if self._first_step == 0:  # An epoch that resumes keeps the checkpoint's metrics.
                self._model.reset_metrics()
            self.callbacks.on_epoch_begin(epoch)
            for step in range(self._first_step, self.steps_per_epoch):
                self.callbacks.on_train_batch_begin(step)
                logs = {name: float(value) for name, value in train_step(self._iterator).items()}
                self.callbacks.on_train_batch_end(step, logs)
                if self._model.stop_training:
                    break
            self.callbacks.on_epoch_end(epoch, logs)
            self._first_step = 0
            if self._model.stop_training:
                break
        self.callbacks.on_train_end()
