"""One cell's training run, and what is recorded about it."""

import math
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpu_matrix.cell import devices, health
from gpu_matrix.cell.determinism import naming_refused_ops
from gpu_matrix.cell.reports import peak_bytes
from gpu_matrix.cell.setup import describe_machine, set_up
from gpu_matrix.cell.spread import measure_spread
from gpu_matrix.cell.timing import ENOUGH_TURNS, Timer
from gpu_matrix.cell.workloads import Workload, each_workload, hash_arrays, load_workload
from gpu_matrix.protocol import INITIAL_WEIGHTS_FILE, CellError, CellSpec, report_progress
from multi_gpu import UnsplitWarning, to_multi_gpu, weights_sha256
from multi_gpu.compat import backing_variable, keras, state_variables
from multi_gpu.compat.types import Callback
from multi_gpu_rounding import training_nudge

_MOST_EXTRA_SECONDS = 20


class _Trainee:
    """A fresh copy of the workload, with the handle that the cell trains it through."""

    def __init__(self, spec: CellSpec, workload: Workload) -> None:
        self.workload = workload
        plain = workload.model
        self.is_wrapped = not (spec.plain or devices.has_strategy(plain))
        self.model = (
            to_multi_gpu(plain, spec.gpus, shards=spec.shards) if self.is_wrapped else plain
        )
        self.batches, self._shuffle_for = workload.shuffled()
        self.epochs = range(
            workload.first_epoch, workload.first_epoch + (workload.epochs or spec.epochs)
        )

    @naming_refused_ops()
    def fit(self, callbacks: list[Callback], verbose: int = 2) -> Any:
        """One `fit`, as a user's callbacks expect."""
        options = dict(self.workload.fit_options)
        if "validation_data" in options:
            options["validation_data"] = self.workload.dataset(options["validation_data"])
        # At an epoch's end, as Keras may start to read before it begins the next.
        shuffle = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, _: self._shuffle_for(epoch + 1)
        )
        self._shuffle_for(self.epochs.start)
        options["callbacks"] = [*options.get("callbacks", ()), *callbacks, shuffle]
        return self.model.fit(
            self.batches,
            initial_epoch=self.epochs.start,
            epochs=self.epochs.stop,
            shuffle=False,
            verbose=verbose,
            **options,
        )

    @naming_refused_ops()
    def evaluate(self) -> dict[str, Any]:
        batches = self.workload.dataset(self.workload.test)
        return self.model.evaluate(batches, return_dict=True, verbose=2)


class Training:
    """A script trains through all its calls of `fit`. The last gives the times and the metric."""

    def __init__(self, spec: CellSpec) -> None:
        set_up(spec)
        self._spec = spec
        self._folder = Path.cwd()  # A script takes the process to its own.
        self._history: dict[str, list[float | None]] = defaultdict(list)
        self._provenance: dict[str, Any] = {}
        self._digests: list[str] = []
        self._unsplit: list[str] = []
        self._not_finite: str | None = None
        self._has_moved = self._has_strategy = False
        self._notes = each_workload(spec, self._fit)

    @property
    def epoch_seconds(self) -> list[float]:
        return self._timer.epoch_seconds

    def prepare_epoch(self) -> None:
        """The part of an epoch that is not timed."""
        epoch = f"epoch {len(self.epoch_seconds) + 1}/{len(self._trainee.epochs)}"
        report_progress(
            f"fit {len(self._digests) + 1}, {epoch}" if self._digests else epoch, self._folder
        )

    def _fit(self, workload: Workload) -> Any:
        self._provenance = self._provenance or self._describe_start(workload)
        self._trainee, self._timer = _Trainee(self._spec, workload), Timer(self._spec.workers > 1)
        self._has_strategy |= devices.has_strategy(workload.model)
        trained = health.weights_that_should_move(workload.model)
        start = health.fingerprint(trained)
        watch = health.FiniteWatch(workload.model, every_step=False)
        prepare = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: self.prepare_epoch())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UnsplitWarning)
            fitted = self._trainee.fit([prepare, self._timer, watch])
        for each in {str(each.message): each for each in caught}.values():
            warnings.showwarning(each.message, each.category, each.filename, each.lineno)
        self._unsplit = [str(w.message) for w in caught if issubclass(w.category, UnsplitWarning)]
        for name, values in fitted.history.items():
            self._history[name] += map(_finite, values)
        self._not_finite = self._not_finite or watch.problem
        self._has_moved |= health.fingerprint(trained) != start
        report_progress("evaluating", self._folder)
        self._scores = self._trainee.evaluate()
        self._digests.append(weights_sha256(workload.model))
        return fitted

    def _describe_start(self, workload: Workload) -> dict[str, Any]:
        if self._spec.initial_weights is None:
            workload.save_weights(self._folder / INITIAL_WEIGHTS_FILE)
        return {
            "data_sha256": workload.data_sha256(),
            "initial_weights_sha256": workload.weights_sha256,
            "drawn_weights_sha256": workload.drawn_sha256,
            "seed": self._spec.seed,
        }

    def finish(self) -> dict[str, Any]:
        """The keys are fields of the host's `CellResult`.

        `problem`, if it is not None, says why the training counts for nothing.
        """
        spec, trainee, digests = self._spec, self._trainee, self._digests
        facts = {
            "simulated": spec.simulated,
            "first_epoch_seconds": self.epoch_seconds[0],
            "epoch_seconds": self.epoch_seconds[1:],
            "history": dict(self._history),
            "metric": spec.workload.metric,
            "accuracy": _metric_of(self._scores, spec),
            "weights_sha256": hash_arrays(digests) if digests[1:] else digests[0],
            "peak_memory_bytes": peak_bytes(),
            "provenance": {**self._provenance, **describe_machine()},
            "notes": self._notes,
            "own_strategy": self._has_strategy,
            "problem": self._problem(),
        }
        if not facts["problem"]:
            facts["turns"] = self._enough_turns()
            if spec.gpus * spec.workers > 1 and trainee.is_wrapped:
                batch = next(iter(trainee.batches))
                facts["spread"] = measure_spread(trainee.model, batch, self._unsplit)._asdict()
        return facts

    def _problem(self) -> str | None:
        if self._not_finite:
            return self._first_step_not_finite() or self._not_finite
        if not self._has_moved:
            return "its weights never moved: is the learning rate zero, or every layer frozen?"
        metric, scores = self._spec.workload.metric, self._scores
        broken = [metric] if _finite(scores[metric]) is None else health.losses_not_finite(scores)
        return f"the test {broken[0]} is not a finite number" if broken else None

    def _first_step_not_finite(self) -> str | None:
        """Training is deterministic, so a second run can look after every step."""
        report_progress("finding the first step that is not finite", self._folder)
        problems = []

        def fit(workload: Workload) -> Any:
            watch = health.FiniteWatch(workload.model, every_step=True)
            fitted = _Trainee(self._spec, workload).fit([watch])
            problems.append(watch.problem)
            return fitted

        each_workload(self._spec, fit)
        return next(filter(None, problems), None)

    def _enough_turns(self) -> list[dict[str, float]]:
        """A short run goes on for its timing alone, once its weights have been hashed."""
        deadline = time.monotonic() + _MOST_EXTRA_SECONDS * (self._spec.workers == 1)
        self._timer.only_for_turns = True
        while len(self._timer.turns) < ENOUGH_TURNS and time.monotonic() < deadline:
            report_progress("timing", self._folder)
            self._trainee.fit([self._timer], verbose=0)
        return self._timer.turns


def run_for_replay(spec: CellSpec, unwatched: Callable[[], AbstractContextManager[None]]) -> None:
    """The program that a function's workload stands for. The replay itself wraps its model."""
    spec = replace(spec, plain=True, initial_weights=None)
    with unwatched():
        trainee = _Trainee(spec, load_workload(spec))
    trainee.fit([])
    trainee.evaluate()
    with suppress(NotImplementedError):  # A model may have a `train_step` and no `call`.
        trainee.model.predict(trainee.workload.dataset(trainee.workload.test).take(1), verbose=0)


def train_perturbed(spec: CellSpec, trial: int) -> float | None:
    """The metric with weights off by a rounding error, other random draws and another row order."""
    seed = int(np.random.SeedSequence([spec.seed, trial]).generate_state(1)[0] >> 1)
    random, scores = np.random.default_rng(seed), []

    def fit(workload: Workload) -> Any:
        workload.seed = seed
        _perturb(workload.model, seed, random)
        trainee = _Trainee(spec, workload)
        fitted = trainee.fit([])
        scores.append(trainee.evaluate())
        return fitted

    each_workload(spec, fit)
    return _metric_of(scores[-1], spec)


def _perturb(model: keras.Model, seed: int, random: np.random.Generator) -> None:
    keras.utils.set_random_seed(seed)
    size = training_nudge({*(layer.compute_dtype for layer in model.layers), "float32"})
    for variable in map(backing_variable, model.trainable_weights):
        value = variable.numpy()
        variable.assign((value * random.normal(1, size, value.shape)).astype(value.dtype))
    for name, variable in state_variables(model).items():
        if name.startswith("seeds/"):
            variable.assign(
                random.integers(2**30, size=variable.shape).astype(variable.numpy().dtype)
            )


def _metric_of(scores: dict[str, Any], spec: CellSpec) -> float | None:
    if (metric := spec.workload.metric) not in scores:
        raise CellError(f"The model has no metric {metric!r}. It has: {', '.join(scores)}.")
    return _finite(scores[metric])


def _finite(value: Any) -> float | None:
    """JSON has no NaN, and a metric with a value for each class is no single figure."""
    try:
        return float(value) if math.isfinite(value) else None
    except (TypeError, ValueError):
        return None
