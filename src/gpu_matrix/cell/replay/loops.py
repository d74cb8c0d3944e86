"""Follows one pass of Keras through some data: an epoch of `fit`, an `evaluate` or a `predict`."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from gpu_matrix.cell.replay import batches
from gpu_matrix.cell.replay.budget import Action, Pace
from gpu_matrix.cell.replay.observations import Pair
from gpu_matrix.cell.replay.rows import Randomness, RowComparison
from gpu_matrix.cell.replay.sites import INPUT_DATA, Activity, Site, Stage
from gpu_matrix.cell.replay.steps import Setting
from gpu_matrix.cell.replay.watcher import Watcher
from gpu_matrix.protocol import Gap
from multi_gpu import unwrap
from multi_gpu.compat import calls, keras, keras_loops
from multi_gpu.compat.types import Nest, NestSpec

StepFunction = Callable[[Any], Any]


@dataclass
class _Pass:
    length: int | None = None  # in batches, where the data tells it
    position: int = 0
    full_rows: int = 0
    has_run_short: bool = False
    is_cut: bool = False


@dataclass(eq=False)
class Loop:
    """Takes each batch out of Keras's iterator, and hands the leader's to the step function."""

    watcher: Watcher
    method: str  # Keras's, such as "fit"
    setting: Setting
    handle: keras.Model  # the model, or its wrapper
    pace: Pace | None  # Without one, every batch runs.
    randomness: Randomness
    covers_the_data: bool  # A pass that is not cut reads every row once.
    epochs: int = 1
    validation: "Loop | None" = None
    stopped_by: str | None = None  # the callback that has ended `fit` early
    _pass: _Pass = field(default_factory=_Pass)
    _has_begun: bool = False
    _last: int | None = None  # the batch after which the data of one side ends
    _result: Any = None

    @property
    def _data_name(self) -> str:
        return "batch" if self.setting.is_counted else "validation batch"

    def epoch(self, steps: Iterator[Any], source: Any) -> Iterator[Any]:
        """Keras's own generator of an epoch's steps, which here can end early."""
        self._pass = own = _Pass(keras_loops.epoch_length(source))
        for step in steps:
            yield step
            if own.is_cut:
                keras_loops.end_epoch_early(source)
                return

    def expect_one_batch(self) -> None:
        self._pass = _Pass(length=1)

    def end_pass(self) -> None:
        call, own = self.setting.call, self._pass
        if data := call.data.get(self._data_name):
            data.end_pass(self.covers_the_data and own.position == own.length)
        if call.planned_steps is None and self.setting.is_counted and not own.is_cut:
            call.planned_steps = own.position * self.epochs

    def in_place_of(self, function: StepFunction) -> StepFunction:
        watcher = self.watcher

        def step_function(source: Any) -> Any:
            results = []
            spec = getattr(source, "element_spec", None)
            for batch in source if isinstance(source, list) else self._next_batches(source):
                results.append(self._step(function, batch, spec, isinstance(source, list)))
                if self._pass.is_cut:
                    break
            if self.setting.activity is not Activity.PREDICT or len(results) == 1:
                return results[-1]
            return tf.nest.map_structure(calls.join_predictions, *results)

        return watcher.guarded(step_function)

    def _next_batches(self, source: Any) -> list[Nest]:
        """With `steps_per_execution` there are several, and each is a step of its own."""
        found: list[Nest] = []
        read = self.watcher.of_the_program(next)
        for _ in range(calls.steps_per_execution(self.handle)):
            try:
                with self.watcher.muted():
                    found.append(read(source))
            except (StopIteration, tf.errors.OutOfRangeError):
                if not found:
                    raise
                break
        return found

    def _step(self, function: StepFunction, batch: Nest, spec: NestSpec, as_list: bool) -> Any:
        watcher, own, setting = self.watcher, self._pass, self.setting
        watcher.close_eager_step()  # A callback may have left one open.
        if not own.position:
            self._begin_pass()
        own.position += 1
        with watcher.aside():
            action, rows, batch = self._agree_on_batch(batch, spec)
        own.is_cut = action == Action.END or own.position == self._last
        if action != Action.RUN:
            watcher.side.has_shortened = True
            return self._result
        if rows:
            batch, spec = batches.first_rows(batch, spec, rows)
            setting.call.observations.rows = rows
        setting.batch = batch
        watcher.last_inputs[unwrap(self.handle)] = keras.utils.unpack_x_y_sample_weight(batch)[0]
        source = keras_loops.OneBatch(batch, spec) if spec else (each for each in [batch])
        outer, watcher.stepping = watcher.stepping, setting
        try:
            with self.pace.step() if self.pace else nullcontext():
                with keras_loops.one_step_per_execution(self.handle):
                    self._result = watcher.of_the_program(function)([batch] if as_list else source)
                watcher.close_eager_step(self._result)
        finally:
            watcher.stepping = outer
        return self._result

    def _begin_pass(self) -> None:
        call, own, side = self.setting.call, self._pass, self.watcher.side
        if self.pace:
            self.pace.begin_pass(is_validation=not self.setting.is_counted)
        if self._has_begun:
            return
        self._has_begun = True
        if self.setting.is_counted and call.planned_steps is not None:
            call.planned_steps = own.length and call.planned_steps + own.length * self.epochs
        if self.method.endswith("on_batch"):
            return
        # Later epochs are left out, as Keras 3 miscounts the length that it learns in the first.
        a = side.event(f"begins to read each {self._data_name}", length=own.length)["length"]
        b = side.answer(length=own.length)["length"]
        self._last = min(a, b) if a and b and a != b else None
        if self._last:
            label = "length of an epoch" if self.setting.is_counted else "length of the validation"
            site = Site(label, Stage.FIT, label, [INPUT_DATA])
            call.observations.note(site, Gap(0, None, 0, f"it has {a} batches, and then {b}"))

    def _agree_on_batch(self, batch: Nest, spec: NestSpec) -> tuple[str, int | None, Nest]:
        side, call, name = self.watcher.side, self.setting.call, self._data_name
        ours = batches.joined(batch)
        plan = self._plan(batch, ours) if side.leads else {}
        plan = side.event(f"reads a {name}", **plan)
        if side.leads:
            side.channel.send_arrays((str(at), array) for at, array in enumerate(ours))
            return plan["action"], plan["rows"], batch
        theirs = [array for _, array in side.channel.receive_arrays()]
        if len(theirs) != len(ours) and side.request.other_devices:
            raise NotImplementedError("Ragged and sparse batches cannot be divided among replicas.")
        fits = len(theirs) == len(ours)
        taken = batches.with_arrays(batch, batches.divided(batch, theirs), spec) if fits else None
        if taken is None:
            side.part(
                *(
                    f"reads a {name} of the shapes {[a.shape for a in each]}"
                    for each in (theirs, ours)
                )
            )
        pairs = zip(theirs, ours, strict=True)
        data = call.data.setdefault(name, RowComparison(call.observations, self.randomness))
        number = max(call.steps + self.setting.is_counted, self._pass.position)
        labels = (f"tensor {at} of the {name}" for at in range(len(ours)))
        sites = (Site(label, Stage.BATCH, label, [INPUT_DATA]) for label in labels)
        data.add([Pair(site, number, a, b) for site, (a, b) in zip(sites, pairs, strict=False)])
        return plan["action"], plan["rows"], taken

    def _plan(self, batch: Nest, whole: list[Any]) -> dict[str, Any]:
        if self.pace is None:
            return {"action": Action.RUN, "rows": None}
        own = self._pass
        rows = len(whole[0]) if whole and whole[0].ndim else 0
        own.full_rows = own.full_rows or rows
        is_short = rows < own.full_rows and not own.has_run_short
        own.has_run_short |= is_short
        cut = None
        if most_bytes := self.watcher.side.request.limits.step_bytes:
            cut = batches.rows_that_fit(self.handle, batch, self.setting.call.row_bytes, most_bytes)
        # A batch that is shorter than the others stays shorter.
        cut = cut // 2 if cut and rows < own.full_rows else cut
        return {
            "action": self.pace.next_action(is_short, self.setting.call.has_changed),
            "rows": cut,
        }
