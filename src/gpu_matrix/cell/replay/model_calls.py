"""Follows the calls of `fit`, `evaluate` and `predict`, and those that take one batch."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

from gpu_matrix.cell import frames, seeds
from gpu_matrix.cell.replay import batches
from gpu_matrix.cell.replay.budget import Pace, Updates
from gpu_matrix.cell.replay.callbacks import with_markers
from gpu_matrix.cell.replay.distributing import Distribution
from gpu_matrix.cell.replay.loops import Loop
from gpu_matrix.cell.replay.results import take_results
from gpu_matrix.cell.replay.sites import Activity
from gpu_matrix.cell.replay.steps import Setting
from gpu_matrix.cell.replay.watcher import Watcher
from multi_gpu import unwrap
from multi_gpu.compat import keras, keras_loops
from multi_gpu.model.parallel_model import ParallelModel

Original = Callable[..., Any]

_MOST_SPREADS = 8  # To measure one, the step must be traced again.
_METHODS = {
    "fit": Activity.TRAIN,
    "evaluate": Activity.TEST,
    "predict": Activity.PREDICT,
    "train_on_batch": Activity.TRAIN,
    "test_on_batch": Activity.TEST,
    "predict_on_batch": Activity.PREDICT,
}


class ModelCalls:
    def __init__(self, watcher: Watcher, distribution: Distribution) -> None:
        self._watcher, self._distribution = watcher, distribution
        self._loops: list[Loop] = []
        for method in _METHODS:
            signature = inspect.signature(getattr(keras.Model, method))
            watcher.hook(keras.Model, method, functools.partial(self._follow, method, signature))
        for activity in (Activity.TRAIN, Activity.TEST, Activity.PREDICT):
            watcher.hook(keras.Model, f"make_{activity}_function", self._make_function)
            for owner in (keras.Model, ParallelModel):
                self._watch_function(owner, f"{activity}_function")
        watcher.hook(*keras_loops.epoch_generator(), self._epoch)

    def _follow(
        self,
        method: str,
        signature: inspect.Signature,
        original: Original,
        model: keras.Model,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        watcher = self._watcher
        if not watcher.follows or watcher.position.callers:
            # What an input pipeline predicts shows in its batches.
            is_for_data = self._loops and _METHODS[method] is Activity.PREDICT
            if not (watcher.is_on_the_programs_thread or is_for_data):
                watcher.leave_out(f"{method}{{at}} runs in another thread or process")
            with watcher.muted():
                return original(model, *args, **kwargs)
        try:
            bound = signature.bind(model, *args, **kwargs)
        except TypeError:  # Keras gives the message that the user would get.
            return original(model, *args, **kwargs)
        handle = self._distribution.handle_for(model)
        is_validation = keras_loops.VALIDATION_FLAG in kwargs and self._loops
        if not is_validation and watcher.runs_alone(method):
            with watcher.muted():
                result = original(handle, *args, **kwargs)
            watcher.order.keep(method, unwrap(model), result)
            return result
        given = dict(bound.arguments)
        loop = self._validation(given) if is_validation else self._begin(method, handle, given)
        if method == "fit":
            bound.arguments["callbacks"] = with_markers(loop, given.get("callbacks"))
        self._loops.append(loop)
        try:
            result = original(handle, *bound.args[1:], **bound.kwargs)
        finally:
            self._loops.pop()
        if method != "fit":
            loop.end_pass()
        if not (method == "fit" or is_validation):
            watcher.close_eager_step()
            with watcher.aside():
                result = take_results(loop.setting, result, f"what {method} returns", method)
        if not is_validation:
            call = loop.setting.call
            for data in call.data.values() if call.count == 1 else ():
                data.conclude()
            watcher.side.keep_host_informed(call, at_once=call.count == 1)
        if (
            method == "fit"
            and loop.setting.batch is not None
            and loop.setting.call.number <= _MOST_SPREADS
        ):
            with watcher.muted(), seeds.preserved():
                self._distribution.tell_of_the_spread(handle, loop.setting.batch)
        return result

    def _begin(self, method: str, handle: keras.Model, given: dict[str, Any]) -> Loop:
        watcher, side = self._watcher, self._watcher.side
        call = watcher.begin(method, unwrap(handle))
        setting = Setting(side, watcher.state, call, _METHODS[method], unwrap(handle))
        epochs = given.get("epochs", 1) - given.get("initial_epoch", 0)
        pace = None
        if method == "fit":
            call.updates = Updates()
            pace = Pace(side.budget, epochs, call.updates)
        elif method == "evaluate":
            pace = Pace(side.budget, epochs, None)
        x, shuffles = given.get("x"), method == "fit" and bool(given.get("shuffle", True))
        randomness = batches.randomness_of(x, shuffles, watcher.keras_has_drawn)
        covers = batches.is_in_memory(x) and not given.get("steps_per_epoch")
        loop = Loop(watcher, method, setting, handle, pace, randomness, covers, epochs)
        if method.endswith("on_batch"):
            loop.expect_one_batch()
        return loop

    def _validation(self, given: dict[str, Any]) -> Loop:
        fit = self._loops[-1]
        if fit.validation is None:
            setting = replace(fit.setting, activity=Activity.TEST, is_counted=False)
            randomness = batches.randomness_of(given["x"], False, self._watcher.keras_has_drawn)
            fit.validation = Loop(
                self._watcher, "evaluate", setting, fit.handle, fit.pace, randomness, False
            )
        return fit.validation

    def _make_function(
        self, original: Original, model: keras.Model, *args: Any, **kwargs: Any
    ) -> Any:
        """Probes cannot sit in a loop, so `Loop` takes the steps of one execution one by one."""
        if not (self._watcher.follows and self._loops):
            return original(model, *args, **kwargs)
        with keras_loops.one_step_per_execution(model):
            return original(model, *args, **kwargs)

    def _watch_function(self, owner: type, name: str) -> None:
        """Only Keras's own loop is given our step function. Anyone else gets the model's."""
        plain = property(
            lambda model: vars(model).get(name),
            lambda model, value: vars(model).__setitem__(name, value),
            lambda model: vars(model).__setitem__(name, None),
        )
        own = vars(owner).get(name, plain)

        def get(model: keras.Model) -> Any:
            function, reader = own.fget(model), sys._getframe(1)
            loop = self._loops[-1] if self._loops and self._watcher.follows else None
            is_the_loop = (
                loop
                and reader.f_code.co_name in (loop.method, keras_loops.RUNNER_MAKER)
                and model is loop.handle
            )
            if loop and is_the_loop and frames.package_of(reader) == keras.__name__:
                return loop.in_place_of(function)
            return function

        watched = property(get, own.fset, own.fdel)
        self._watcher.patches.enter_context(mock.patch.object(owner, name, watched, create=True))

    def _epoch(self, original: Original, source: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        steps = original(source, *args, **kwargs)
        return (
            self._loops[-1].epoch(steps, source) if self._loops and self._watcher.follows else steps
        )
