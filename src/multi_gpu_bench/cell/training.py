"""One cell's training run, an epoch at a time, and what is recorded about it."""

import math
import resource
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from multi_gpu import to_multi_gpu, weights_sha256
from multi_gpu_bench.cell.setup import describe_machine, set_up
from multi_gpu_bench.cell.spec import INITIAL_WEIGHTS_FILE, CellError, CellSpec, report_progress
from multi_gpu_bench.cell.workloads import load_workload


class Training:
    def __init__(self, spec: CellSpec) -> None:
        set_up(spec)
        self._spec = spec
        self._workload = load_workload(spec)
        model = self._workload.model
        if spec.initial_weights is None:
            self._workload.save_weights(Path(INITIAL_WEIGHTS_FILE))
        self._provenance = {
            "data_sha256": self._workload.data_sha256(),
            "initial_weights_sha256": self._workload.weights_sha256,
            "seed": spec.seed,
        }
        self._model = model if spec.plain else to_multi_gpu(model, spec.gpus, shards=spec.shards)
        self._history: dict[str, list[float | None]] = defaultdict(list)
        self._seconds: list[float] = []
        self._batches: Any = None

    def prepare_epoch(self) -> None:
        """The part of an epoch that is not timed."""
        epoch = len(self._seconds)
        report_progress(f"epoch {epoch + 1}/{self._spec.epochs}")
        self._batches = self._workload.dataset(self._workload.epoch(epoch))

    def train_epoch(self) -> None:
        epoch, start = len(self._seconds), time.perf_counter()
        fitted = self._model.fit(
            self._batches, initial_epoch=epoch, epochs=epoch + 1, shuffle=False, verbose=2
        )
        self._seconds.append(time.perf_counter() - start)
        for name, values in fitted.history.items():
            self._history[name].append(_finite(values[-1]))

    def finish(self) -> dict[str, Any]:
        """Evaluate on the test data. The keys are fields of the host's `CellResult`."""
        report_progress("evaluating")
        batches = self._workload.dataset(self._workload.test)
        scores = self._model.evaluate(batches, return_dict=True, verbose=2)
        metric = self._spec.workload.metric
        if metric not in scores:
            raise CellError(f"The model has no metric {metric!r}. It has: {', '.join(scores)}.")
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return {
            "simulated": self._spec.simulated,
            "first_epoch_seconds": self._seconds[0],
            "epoch_seconds": self._seconds[1:],
            "history": dict(self._history),
            "metric": metric,
            "accuracy": _finite(scores[metric]),
            "weights_sha256": weights_sha256(self._workload.model),
            "peak_memory_bytes": peak if sys.platform == "darwin" else peak * 1024,
            "provenance": {**self._provenance, **describe_machine()},
        }


def _finite(value: Any) -> float | None:
    """JSON has no NaN, and a metric with a value for each class is no single figure."""
    try:
        return float(value) if math.isfinite(value) else None
    except (TypeError, ValueError):
        return None
