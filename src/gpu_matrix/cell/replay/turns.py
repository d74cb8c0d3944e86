"""Runs a program without probes, and times its steps in turns with the other side's."""

import functools
import inspect
import subprocess
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import tensorflow as tf

from gpu_matrix.cell import frames, seeds
from gpu_matrix.cell.fit_arguments import callbacks_in
from gpu_matrix.cell.replay.distributing import Distribution
from gpu_matrix.cell.reports import Reporter, peak_bytes, wait_for_the_host
from gpu_matrix.protocol import (
    TIMED_FILE,
    TO_FOLLOWER,
    TO_LEADER,
    Report,
    Request,
    Timed,
    TimedTurn,
)
from multi_gpu.compat import execution, keras, keras_loops, models, probing
from multi_gpu.compat.types import Logs

Original = Callable[..., Any]

_TURN_SECONDS = 0.04
_MOST_FIRST_TRACES = 4  # for new variables, a short batch and the like
_ENDLESS_EPOCHS = 10**6  # The host ends the run when it has enough turns.
# A side that waits is stopped as a whole. Otherwise its input pipeline would work ahead for free,
# and take cores from the other side. A process cannot wake itself, so this shell does both.
_PAUSER = """exec 3<>"$1" 4<>"$2"
while read steps; do
  kill -STOP $PPID; [ "$steps" = none ] || echo "$steps" >&3
  read steps <&4; kill -CONT $PPID; echo "$steps"
done"""


class Turns:
    """The leader takes some steps, and then the follower takes as many."""

    def __init__(self, leads: bool, most_steps: int, folder: Path, report: Reporter) -> None:
        self.count = 0  # of all steps
        self.has_traced = False  # since the last step
        self._leads, self._report, self._most = leads, report, most_steps
        pipes = [folder / TO_FOLLOWER, folder / TO_LEADER][:: 1 if leads else -1]
        self._pauser = subprocess.Popen(
            ["/bin/sh", "-c", _PAUSER, "sh", *pipes],
            **dict.fromkeys(("stdin", "stdout"), subprocess.PIPE),  # type: ignore[call-overload]
            text=True,
        )
        self._wanted, self._seconds, self._since = 1, 0.0, time.monotonic()
        self._steps = self._timed_steps = self._traces_in_a_row = 0

    def skip_to_now(self) -> None:
        """What has happened since the last step, such as validation, is no part of the next."""
        if self.count:
            self._since, self.has_traced = time.monotonic(), False

    def add(self, steps: int) -> None:
        is_first, self.count, self._steps = not self.count, self.count + steps, self._steps + steps
        if self._steps >= self._wanted:
            tf.test.experimental.sync_devices()
        # Tracing is a cost of the step only if it never ends.
        self._traces_in_a_row = self._traces_in_a_row + 1 if self.has_traced else 0
        if is_first or not 0 < self._traces_in_a_row <= _MOST_FIRST_TRACES:
            self._timed_steps += steps
            self._seconds += time.monotonic() - self._since
        if self._steps >= self._wanted:
            self._hand_over(is_first)
        self.skip_to_now()

    def _hand_over(self, is_first: bool) -> None:
        gpus = [each.name for each in tf.config.list_logical_devices("GPU")]
        on_gpus = max((tf.config.experimental.get_memory_info(g)["peak"] for g in gpus), default=0)
        self._report(
            Report(turn=TimedTurn(self._timed_steps, self._seconds, peak_bytes(), on_gpus))
        )
        print(
            "none" if is_first and self._leads else self._steps, file=self._pauser.stdin, flush=True
        )
        self._wanted = int(self._pauser.stdout.readline())
        if self._leads and self._timed_steps:
            fitting = round(_TURN_SECONDS * self._timed_steps / self._seconds)
            self._wanted = min(max(fitting, 1), self._most)
        self._steps, self._timed_steps, self._seconds = 0, 0, 0.0


class _Steps(keras.callbacks.Callback):
    """Counts the steps of one of Keras's loops. Without `turns`, it ends `fit` after one."""

    def __init__(self, turns: Turns | None, method: str) -> None:
        super().__init__()
        self._supports_tf_logs = True
        self._turns, self._done = turns, -1
        activity = {"fit": "train", "evaluate": "test"}.get(method, method)
        setattr(self, f"on_{activity}_batch_end", self._end_batch)
        setattr(self, "on_epoch_begin" if method == "fit" else f"on_{activity}_begin", self._begin)

    def _begin(self, *_: Any, **__: Any) -> None:
        if not self._done:  # The last epoch had no steps, so the data is used up.
            self.model.stop_training = True
        self._done = 0
        if self._turns:
            self._turns.skip_to_now()

    def _end_batch(self, batch: int, logs: Logs | None = None) -> None:
        if self._turns:
            self._turns.add(max(batch + 1 - self._done, 1))
        else:
            self.model.stop_training = True
        self._done = batch + 1


class TimingHooks:
    def __init__(
        self, request: Request, folder: Path, report: Reporter, patches: ExitStack
    ) -> None:
        """It returns only when the comparison is over."""
        self._timed, self._patches = Timed(**wait_for_the_host(folder / TIMED_FILE)), patches
        self._turns = Turns(request.leads, self._timed.most_steps_per_turn, folder, report)
        self._thread, self._position = threading.get_ident(), 0
        self._is_inside = self._has_updated = False
        self._updating: weakref.WeakSet[Any] = weakref.WeakSet()
        self._distribution = Distribution(request, None, report)
        self._distribution.place_hooks(self._hook, patches, lambda _: None)
        seeds.seed_keras(0, patches)
        self._hook(execution.FuncGraph, "__init__", self._trace)
        for method in ("fit", "evaluate", "predict"):
            signature = inspect.signature(getattr(keras.Model, method))
            self._hook(keras.Model, method, functools.partial(self._loop, method, signature))
        if self._timed.method is None:
            for method in ("train_on_batch", "test_on_batch", "predict_on_batch"):
                self._hook(keras.Model, method, self._on_batch)
            self._hook(keras.layers.Layer, "__call__", self._call_layer)
            self._hook(execution.Function, "__call__", self._step)
            for kind in keras_loops.optimizers_that_apply():
                self._hook(kind, probing.APPLY_METHOD, self._apply)

    def _hook(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        hooked = functools.wraps(original)(lambda *a, **k: replacement(original, *a, **k))
        self._patches.enter_context(
            mock.patch.object(owner, name, probing.transparent_to_autograph(hooked))
        )

    @property
    def _is_outermost(self) -> bool:
        return (
            not self._is_inside and threading.get_ident() == self._thread and tf.executing_eagerly()
        )

    def _loop(
        self,
        method: str,
        signature: inspect.Signature,
        original: Original,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not self._is_outermost:
            return original(*args, **kwargs)
        is_timed = (method, self._position) == (self._timed.method, self._timed.position)
        self._position += method == self._timed.method
        bound = signature.bind(self._distribution.handle_for(args[0]), *args[1:], **kwargs)
        given = bound.arguments
        own = callbacks_in(given.get("callbacks"))
        if is_timed or method == "fit":
            given["callbacks"] = [*own, _Steps(self._turns if is_timed else None, method)]
        if method == "fit":
            given["validation_steps"] = 1
        if method == "fit" and is_timed:
            given["epochs"] = _ENDLESS_EPOCHS
            if not own:  # This call never returns, so only a callback could use a validation.
                given["validation_freq"] = _ENDLESS_EPOCHS
        self._is_inside, before = True, -1
        try:
            # A short call is repeated until the host has enough turns, or its data is used up.
            while before < self._turns.count:
                before = self._turns.count
                result = original(*bound.args, **bound.kwargs)
        finally:
            self._is_inside = False
        return result

    def _trace(self, original: Original, *args: Any, **kwargs: Any) -> None:
        self._turns.has_traced = True
        original(*args, **kwargs)

    def _on_batch(self, original: Original, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        def run(*given: Any) -> Any:
            self._has_updated |= original.__name__ == "train_on_batch"
            return original(*given, **kwargs)

        return self._step(run, self._distribution.handle_for(model), *args)

    def _call_layer(self, original: Original, layer: Any, *args: Any, **kwargs: Any) -> Any:
        if (self._is_inside and tf.executing_eagerly()) or frames.is_called_by_keras():
            return original(layer, *args, **kwargs)
        call = functools.partial(self._distribution.call, original)
        is_a_step = isinstance(layer, keras.Model) and not models.is_symbolic((args, kwargs))
        return (
            self._step(call, layer, *args, **kwargs) if is_a_step else call(layer, *args, **kwargs)
        )

    def _apply(self, original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        def run(*given: Any) -> Any:
            self._has_updated = True
            return original(*given, **kwargs)

        return self._step(run, optimizer, *args)

    @probing.transparent_to_autograph
    def _step(self, original: Original, subject: Any, *args: Any, **kwargs: Any) -> Any:
        """In a program that trains, only a call that applies an optimizer ends a step."""
        if not self._is_outermost:
            return original(subject, *args, **kwargs)
        self._is_inside, self._has_updated = True, False
        try:
            result = original(subject, *args, **kwargs)
        finally:
            self._is_inside = False
        if self._has_updated and isinstance(subject, execution.Function):
            self._updating.add(subject)  # Its Python runs only when it is traced.
        if self._has_updated or subject in self._updating or not self._timed.trains:
            self._turns.add(1)
        return result
