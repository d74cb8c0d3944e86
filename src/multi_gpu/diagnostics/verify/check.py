"""`verify`: run plain, run wrapped, and tell a fault from rounding."""

import functools
import warnings
from collections.abc import Callable, Iterable

import numpy as np

from multi_gpu.compat import keras
from multi_gpu.compat.types import Nest
from multi_gpu.devices import is_simulated, positive_count
from multi_gpu.diagnostics.verify.comparing import (
    largest_differences,
    precision_of,
    relative_differences,
)
from multi_gpu.diagnostics.verify.observing import Observation, Observer
from multi_gpu.diagnostics.verify.recorder import Quantity
from multi_gpu.diagnostics.verify.report import STAGES, CountResult, VerificationReport
from multi_gpu.errors import UnsplitWarning
from multi_gpu.fit_data import Batch, first_batch
from multi_gpu.handles import unwrap
from multi_gpu.model.wrapper import to_multi_gpu
from multi_gpu_rounding import VERIFY_NUDGE_MARGIN

Wrap = Callable[[keras.Model], keras.Model]

_NUDGED_TRIALS = (1, 2)
_NOTED_ALLOWANCE = 0.1


def verify(
    model: keras.Model,
    x: Nest,
    y: Nest = None,
    n_gpus: int | Iterable[int] = (1, 2, 4),
    *,
    sample_weight: Nest = None,
    batch_size: int | None = None,
    shards: int | None = None,
) -> VerificationReport:
    """Predict and train on one batch, plain and wrapped, and report the differences.

    The model is left as it was. One that cannot train (it is not compiled, or needs a `y` that is
    not given) is run under a GradientTape with a stand-in loss.

    Args:
        model: A built model, plain or wrapped.
        x: As in `fit`. A dataset, a `PyDataset` or a generator gives its first batch.
        y: The targets.
        n_gpus: The device counts to check.
        sample_weight: As in `fit`.
        batch_size: How many of the first rows to use. By default the model's fixed batch size,
            or else at most 128.
        shards: As in `to_multi_gpu`.
    """
    counts = list(n_gpus) if isinstance(n_gpus, Iterable) else [n_gpus]
    if not counts:
        raise ValueError("n_gpus is empty, so there is nothing to compare.")
    wraps = {n: functools.partial(to_multi_gpu, n_gpus=n, shards=shards) for n in counts}
    for wrap in wraps.values():
        wrap(model)  # A bad argument is the caller's error, not a finding.
    model = unwrap(model)
    if batch_size is not None:
        batch_size = positive_count(batch_size, "batch_size")
    batch = first_batch(model, Batch(x, y, sample_weight), batch_size)

    comparison = _Comparison(Observer(model, batch))
    results = tuple(comparison.check(count, wrap) for count, wrap in wraps.items())
    notes = tuple(dict.fromkeys(comparison.notes))
    return VerificationReport(model.name, batch.rows, is_simulated(), results, notes)


class _Comparison:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.notes: list[str] = []
        if not observer.trains:
            self.notes.append("the model has no loss to train on, so a stand-in loss was used.")
        self.plain = observer.observe(unwrap)
        self.precision = precision_of(self.plain)
        losses = [v for q, v in self.plain.items() if q.stage == "loss" and "loss" in q.detail]
        if not all(np.isfinite(value).all() for value in losses):
            raise ValueError(
                "The plain model's loss is not finite on this batch, so there is nothing to "
                "compare. Check the data, or use another batch."
            )

    def check(self, count: int, wrap: Wrap) -> CountResult:
        try:
            wrapped = self._observe_wrapped(wrap)
        except Exception as error:  # The plain model ran, so any error is a finding.
            problem = f"only the wrapped model fails: {type(error).__name__}: {error}"
            return CountResult(count, problem=problem)
        largest = largest_differences(self.plain, wrapped)
        faults = self._beyond_rounding(wrapped, wrap)
        if not faults:
            return CountResult(count, largest)
        first = _earliest(list(faults))
        where = "the model itself" if first.layer is None else f"layer {first.layer!r}"
        problem = (
            f"the first difference is in the {first.stage} of {where}: {first.detail}, "
            f"by {faults[first]:.1e} of its size."
        )
        return CountResult(count, largest, first.layer, problem)

    def _observe_wrapped(self, wrap: Wrap) -> Observation:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UnsplitWarning)
            observation = self.observer.observe(wrap)
        self.notes += [str(w.message) for w in caught if issubclass(w.category, UnsplitWarning)]
        return observation

    def _beyond_rounding(self, wrapped: Observation, wrap: Wrap) -> dict[Quantity, float]:
        """The differences that rounding cannot explain. The cheapest of three tests comes first."""
        differences = relative_differences(self.plain, wrapped, self.precision)
        faults = {q: size for q, size in differences.items() if size > self.precision.floor}
        faults = {q: size for q, size in faults.items() if size > self._allowed(q)}
        if not faults:
            return {}
        # Rounding can flip a ReLU or an argmax by chance. Such a difference does not come back with
        # slightly different weights, but a fault does.
        trial = _NUDGED_TRIALS[0]
        with warnings.catch_warnings(action="ignore", category=UnsplitWarning):
            again = self.observer.observe(wrap, self.precision.nudge, trial)
        repeated = relative_differences(self._nudged[trial], again, self.precision)
        return {q: size for q, size in faults.items() if repeated.get(q, 0) > self._allowed(q)}

    def _allowed(self, quantity: Quantity) -> float:
        return self.precision.floor + VERIFY_NUDGE_MARGIN * self._noise.get(quantity, 0.0)

    @functools.cached_property
    def _nudged(self) -> dict[int, Observation]:
        nudge = self.precision.nudge
        return {trial: self.observer.observe(unwrap, nudge, trial) for trial in _NUDGED_TRIALS}

    @functools.cached_property
    def _noise(self) -> dict[Quantity, float]:
        """How far each quantity moves when the weights are nudged, which is far in a deep model."""
        noise: dict[Quantity, float] = {}
        for nudged in self._nudged.values():
            for quantity, size in relative_differences(self.plain, nudged, self.precision).items():
                noise[quantity] = max(noise.get(quantity, 0.0), size)
        for stage in ("outputs", "gradients"):
            sizes = [size for quantity, size in noise.items() if quantity.stage == stage]
            if (allowed := VERIFY_NUDGE_MARGIN * max(sizes, default=0.0)) > _NOTED_ALLOWANCE:
                self.notes.append(
                    f"this model amplifies rounding, so some {stage} were allowed to differ by "
                    f"{allowed:.1e} of their size. More rows or float64 give a sharper check."
                )
        return noise


def _earliest(faults: list[Quantity]) -> Quantity:
    stage = min((quantity.stage for quantity in faults), key=STAGES.index)
    in_stage = [quantity for quantity in faults if quantity.stage == stage]
    # Gradients are listed from the first layer on, but flow from the last.
    return in_stage[-1] if stage == "gradients" else in_stage[0]
