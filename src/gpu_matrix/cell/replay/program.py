"""Runs a program as one side of a replay.

A script may set variables before it imports TensorFlow, and they must count. So this module does
not import TensorFlow, and the hooks are put in place when the program has imported it.
"""

import gc
import os
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import wrapt

from gpu_matrix.cell import seeds
from gpu_matrix.cell.replay.channel import END, Channel
from gpu_matrix.cell.reports import Reporter, own_failure, peak_bytes
from gpu_matrix.cell.script.running import crash, run_script
from gpu_matrix.protocol import SPEC_VARIABLE, Ending, Outcome, Report, Request, Start, read_spec

if TYPE_CHECKING:
    from gpu_matrix.cell.replay.watcher import Watcher

_FRAMEWORKS = ("tensorflow", "keras", "tf_keras", "multi_gpu")
_USUAL_THRESHOLDS, _OBJECTS_PER_COLLECTION = gc.get_threshold(), 200_000


class Program:
    def __init__(self, request: Request, report: Reporter) -> None:
        self._request, self._report = request, report
        self._folder = Path.cwd()
        self._channel = Channel(self._folder, request.leads)
        self._cell = read_spec() if SPEC_VARIABLE in os.environ else None
        self._patches = ExitStack()
        self._watcher: Watcher | None = None
        self._is_starting, self._started = False, time.monotonic()

    def run(self) -> NoReturn:
        # Importing TensorFlow makes about a million objects that all stay. Searching them for
        # garbage again and again would take a fifth of a small program's time.
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        seeds.seed_python(self._cell.seed if self._cell else 0, self._patches)
        if self._cell:  # A cell's own settings come before anything that its program does.
            self._start_watching()
        for name in _FRAMEWORKS:
            wrapt.register_post_import_hook(lambda module: self._on_import(module.__name__), name)
        ending = run_script(self._request.script) if self._request.script else self._run_workload()
        if ending.outcome is Outcome.CRASHED:
            self._refuse_other_backends()
        if self._watcher is None:
            self._end_unwatched(ending)
        if ending.outcome is not Outcome.ENDED:
            self._watcher.side.end(ending)
        self._watcher.end()

    def _run_workload(self) -> Ending:
        from gpu_matrix.cell.training import run_for_replay

        assert self._cell and self._watcher
        try:
            run_for_replay(self._cell, self._watcher.muted)
        except Exception as error:
            return crash(error)
        return Ending(Outcome.ENDED)

    def _on_import(self, name: str) -> None:
        """The frameworks import each other, so only the outermost import counts."""
        others = (sys.modules.get(each) for each in _FRAMEWORKS if each != name)
        if not any(getattr(each.__spec__, "_initializing", False) for each in others if each):
            self._start_watching()

    def _start_watching(self) -> None:
        if self._is_starting:
            return
        self._is_starting = True
        self._refuse_other_backends()
        if not self._request.is_timed:  # No probe has slowed the program yet.
            self._report(Report(start=Start(time.monotonic() - self._started, peak_bytes())))
        try:
            self._place_hooks()
        except Exception as error:  # It must not pass for an error of the program's import.
            self._end_unwatched(own_failure(error))
        gc.freeze()
        gc.set_threshold(*_USUAL_THRESHOLDS)

    def _place_hooks(self) -> None:
        from gpu_matrix.cell.early_releases import add_later_names

        add_later_names()
        request, folder, report = self._request, self._folder, self._report
        if request.is_timed:
            from gpu_matrix.cell.replay.turns import TimingHooks

            TimingHooks(request, folder, report, self._patches)
        else:
            from gpu_matrix.cell.replay.watching import start_watching

            self._watcher = start_watching(
                request, self._cell, folder, self._channel, report, self._patches
            )

    def _refuse_other_backends(self) -> None:
        if (backend := os.environ.get("KERAS_BACKEND") or "tensorflow") != "tensorflow":
            text = f"It sets KERAS_BACKEND to {backend!r}. Only TensorFlow is supported."
            self._end_unwatched(Ending(Outcome.REFUSED, text=text))

    def _end_unwatched(self, ending: Ending) -> NoReturn:
        """The process stays until the host ends it, since a pipe that nobody holds is emptied."""
        self._report(Report(ending=ending))
        if not self._request.is_timed:
            self._channel.send({"kind": END, "outcome": ending.outcome})
        threading.Event().wait()
        raise AssertionError
