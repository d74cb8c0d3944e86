"""Spreads a side's models over its devices: by the program's strategy, or else by the wrapper."""

import functools
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import tensorflow as tf

import multi_gpu
from gpu_matrix.cell import devices, frames
from gpu_matrix.cell.replay import wrapper_edit
from gpu_matrix.cell.reports import Reporter
from gpu_matrix.cell.spread import measure_spread
from gpu_matrix.protocol import CellSpec, Report, Request
from multi_gpu.compat import collectives, keras, models
from multi_gpu.compat.types import Nest
from multi_gpu.devices import SIMULATE_VARIABLE

Original = Callable[..., Any]
Hook = Callable[[Any, str, Callable[..., Any]], None]
_STAND_IN_GPUS = 2  # for a strategy that would take all GPUs, on a host that has none


class Distribution:
    def __init__(self, request: Request, cell: CellSpec | None, report: Reporter) -> None:
        self._request, self._report = request, report
        self._count = cell.gpus if cell else request.devices
        self._shards = cell.shards if cell else None
        self._wraps = not cell.plain if cell else (request.devices or 0) > 1
        self._tells = cell is None and not request.is_timed and self._wraps
        self._has_strategy = self._is_in_the_wrapper = False
        self._handles: dict[keras.Model, keras.Model] = {}
        self._unsplit: dict[str, None] = {}

    def place_hooks(self, hook: Hook, patches: ExitStack, restart: Callable[..., None]) -> None:
        """`restart` starts the program again, with the variables that it is given."""
        mirrored = tf.distribute.MirroredStrategy
        if self._count is None:
            hook(mirrored, "__init__", functools.partial(self._stand_in, restart))
            return
        hook(mirrored, "scope", self._scope)
        count = max(self._count, 1)
        devices.impose(count, self._request.keeps_strategy, self._note, patches)
        if self._tells:
            hook(warnings, "warn", self._warn)

    def handle_for(self, model: keras.Model) -> keras.Model:
        """The model itself, or the wrapper that runs its calls."""
        is_wrapped = multi_gpu.unwrap(model) is not model or self._is_in_the_wrapper
        if self._has_strategy or is_wrapped or not self._wraps:
            return model
        if models.TENSORFLOW_SERIES < (2, 15):
            raise NotImplementedError("Without a strategy, several devices need TensorFlow 2.15.")
        if model not in self._handles:
            self._handles[model] = multi_gpu.to_multi_gpu(model, self._count or 1, self._shards)
        return self._handles[model]

    def call(self, original: Original, layer: Any, *args: Any, **kwargs: Any) -> Any:
        """A call of a layer by the program itself, which the wrapper takes over for a model."""
        is_direct = isinstance(layer, keras.Model) and not models.is_symbolic((args, kwargs))
        if not is_direct or (handle := self.handle_for(layer)) is layer:
            return original(layer, *args, **kwargs)
        self._is_in_the_wrapper = True
        try:
            result = handle(*args, **kwargs)
        finally:
            self._is_in_the_wrapper = False
        self._tell(f"The wrapper ran the calls of {layer.name} on {self._count} devices.")
        return result

    def tell_of_the_spread(self, handle: keras.Model, batch: Nest) -> None:
        """Call this after a `fit`, with its last batch."""
        if self._tells and multi_gpu.unwrap(handle) is not handle:
            spread = measure_spread(handle, batch, list(self._unsplit))
            used = "one of its" if spread.cause else "all"
            detail = spread.detail or f"{spread.divided_share:.0%} of its matrix work is divided."
            self._tell(
                f"The wrapper trained {handle.name} on {used} {self._count} devices. {detail}"
            )

    def _warn(self, original: Original, message: Any, *args: Any, **kwargs: Any) -> None:
        if multi_gpu.UnsplitWarning in (*args[:1], kwargs.get("category"), type(message)):
            self._unsplit[str(message)] = None
            self._tell(f"The wrapper warned: {message}")
        original(message, *args, **kwargs)

    def _scope(self, original: Original, strategy: Any) -> Any:
        self._has_strategy = True
        scope = original(strategy)
        return _Scope(scope, self._count or 1, self._report) if self._tells else scope

    def _stand_in(
        self,
        restart: Callable[..., None],
        original: Original,
        strategy: Any,
        devices: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """On a host without GPUs, logical CPU devices stand in for those of a strategy."""
        if not tf.config.list_physical_devices("GPU"):
            names = [str(getattr(each, "name", each)) for each in devices or ()]
            if not names or any("gpu" in name.lower() for name in names):
                cpu = tf.config.list_physical_devices("CPU")[0]
                present = len(tf.config.get_logical_device_configuration(cpu) or [cpu])
                count = len(names) or max(present, _STAND_IN_GPUS)
                if present < count and collectives.tensorflow_has_started():
                    restart({SIMULATE_VARIABLE: str(count)})
                if present < count:
                    multi_gpu.simulate_devices(count)
                devices = [f"CPU:{number}" for number in range(count)]
                # NCCL and the other ways to add up across devices need GPUs.
                args, kwargs = (), {}
            self._note(
                f"The strategy ran on {len(devices)} simulated devices, which are logical CPUs."
            )
        original(strategy, devices, *args, **kwargs)

    def _note(self, text: str) -> None:
        self._report(Report(note=text))

    @functools.cache  # noqa: B019 (a process has only one of these)
    def _tell(self, text: str) -> None:
        if self._tells:
            self._note(text)


class _Scope:
    """A strategy's scope. When the program leaves it, it reports the edit that would replace it."""

    def __init__(self, scope: Any, count: int, report: Reporter) -> None:
        self._scope, self._count, self._report = scope, count, report

    def __enter__(self) -> Any:
        frame = sys._getframe(1)
        self._line = frame.f_lineno
        self._before = {name: id(value) for name, value in frame.f_locals.items()}
        return self._scope.__enter__()

    def __exit__(self, *error: Any) -> Any:
        frame = sys._getframe(1)
        made = {name: v for name, v in frame.f_locals.items() if id(v) != self._before.get(name)}
        names = [name for name, value in made.items() if isinstance(value, keras.Model)]
        if frames.is_the_users(frame) and (
            edit := wrapper_edit.diff(frame, self._line, names, self._count)
        ):
            self._report(Report(edit=edit))
        return self._scope.__exit__(*error)
