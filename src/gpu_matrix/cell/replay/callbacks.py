"""Shows what each callback of a `fit` does, through callbacks of ours that stand between them."""

import copy
from collections.abc import Sequence
from typing import Any

from gpu_matrix.cell.fit_arguments import callbacks_in
from gpu_matrix.cell.replay.courses import MadeUpCourses
from gpu_matrix.cell.replay.loops import Loop
from gpu_matrix.cell.replay.results import take_results
from gpu_matrix.cell.replay.sites import Site, Stage
from gpu_matrix.cell.replay.state import Touched
from gpu_matrix.protocol import Gap
from multi_gpu.compat import keras, models, probing
from multi_gpu.compat.types import Callback, Logs

_BATCH_METHODS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_STOCK_THAT_ACT_ON_BATCHES = ("LambdaCallback", "TerminateOnNaN")


def with_markers(loop: Loop, given: Any) -> Any:
    """The `callbacks` of `fit`, with a marker before, between and after the program's own."""
    listed = callbacks_in(given)
    marked: list[Callback] = [_First(loop, listed)]
    for callback in listed:
        marked += [callback, _Marker(loop, _name(callback))]
    on_batches = " or ".join(dict.fromkeys(map(_name, filter(_acts_on_batches, listed))))
    loop.setting.between_steps = on_batches or "fit"
    if isinstance(given, keras.callbacks.CallbackList):
        given = copy.copy(given)
        given.callbacks = [*marked, _Last(loop, "fit")]
        return given
    return [*marked, _LastOnBatches(loop, on_batches) if on_batches else _Last(loop, "fit")]


def _name(callback: Callback) -> str:
    return f"callback {type(callback).__name__}"


def _acts_on_batches(callback: Callback) -> bool:
    """Keras's own go by name, since the methods that they define change with the release."""
    kind = type(callback)
    if probing.is_stock(callback):
        return kind.__name__ in _STOCK_THAT_ACT_ON_BATCHES
    own = [vars(base) for base in kind.__mro__ if not base.__module__.startswith(keras.__name__)]
    return any(name in members for members in own for name in _BATCH_METHODS)


class _Marker(keras.callbacks.Callback):
    """Whatever has changed since the marker before it is the work of `maker`."""

    def __init__(self, loop: Loop, maker: str) -> None:
        super().__init__()
        self._loop, self._maker = loop, maker
        self._supports_tf_logs = True

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._run(self._agree)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._run(self._agree)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._run(self._agree_on_stopping)
        if self._loop.handle.stop_training:
            self._loop.stopped_by = self._loop.stopped_by or self._maker
        self._run(self._agree)

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._run(self._agree)

    def _run(self, *parts: Any) -> None:
        watcher = self._loop.watcher
        watcher.guarded(watcher.close_eager_step)()
        with watcher.aside():
            for part in parts:
                watcher.guarded(part)()

    def _agree(self) -> None:
        # Keras 2 restores the best weights as it stops, and Keras 3 only when `fit` ends.
        if not self._loop.stopped_by:
            self._agree_on_variables(self._maker)

    def _agree_on_variables(self, maker: str) -> None:
        setting = self._loop.setting
        touched = Touched([setting.model], models.direct_optimizers(setting.model))
        setting.state.agree(setting.call, touched, maker)

    def _agree_on_stopping(self) -> None:
        setting, model = self._loop.setting, self._loop.handle
        ours = bool(model.stop_training)
        theirs = setting.side.event("decides whether to stop", stops=ours)["stops"]
        if theirs != ours:
            site = Site(f"stop by {self._maker}", Stage.FIT, "number of epochs", [self._maker])
            detail = f"stops the training after step {setting.call.steps}"
            setting.call.observations.note(site, Gap(0, None, 0, detail, "a" if theirs else "b"))
            model.stop_training = theirs


class _First(_Marker):
    def __init__(self, loop: Loop, callbacks: Sequence[Callback]) -> None:
        super().__init__(loop, "fit")
        # The copies are made now, with whatever state an earlier `fit` has left in the callbacks.
        is_first = loop.setting.call.count == 1
        self._courses = MadeUpCourses(loop, callbacks) if is_first else None

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._maker = "the program"
        self._run(self._agree)
        self._maker = "fit"

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        """Nothing has run since the last marker."""

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        def take_logs() -> None:
            if isinstance(logs, dict):
                logs.update(take_results(self._loop.setting, logs, "the logs of an epoch", "fit"))
            if self._courses:
                self._courses.play(list(logs or ()))
                self._courses = None

        self._run(self._loop.end_pass, take_logs)


class _Last(_Marker):
    """It drops the epochs that the budget has no room for."""

    def on_train_begin(self, logs: Logs | None = None) -> None:
        pass

    def on_train_end(self, logs: Logs | None = None) -> None:
        if maker := self._loop.stopped_by:
            self._run(lambda: self._agree_on_variables(maker))

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        pass

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._run(self._drop)

    def _drop(self) -> None:
        loop, side = self._loop, self._loop.setting.side
        drops = side.leads and loop.pace is not None and loop.pace.drops_the_rest
        if side.event("ends an epoch", drops=drops)["drops"]:
            loop.handle.stop_training = side.has_shortened = True


class _LastOnBatches(_Last):
    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._run(self._agree_on_stopping)
