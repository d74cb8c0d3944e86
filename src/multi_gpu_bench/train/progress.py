"""Measures throughput, prints the table of steps, and stops at the last one."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from multi_gpu.compat import keras
from multi_gpu_bench.train.report import say

HEADER = "Step\tImg/sec\ttotal_loss\taccuracy(%)"


@dataclass
class Tally:
    images: int = 0
    seconds: float = 0.0

    @property
    def rate(self) -> float | None:
        return self.images / self.seconds if self.images else None


class Progress(keras.callbacks.Callback):
    """Counts each image of the global batch once.

    The first step of each batch size builds a graph. It is warm-up: neither its images nor its
    time count.
    """

    def __init__(
        self, rows_in_step: Callable[[int], int], last_step: int, display_every: int
    ) -> None:
        super().__init__()
        self.step = 0
        self.loss: float | None = None
        self.accuracy: float | None = None
        self._total = Tally()
        self._recent = Tally()
        self._rows_in_step = rows_in_step
        self._last_step = last_step
        self._display_every = display_every
        self._previous_end = 0.0
        self._warm_sizes: set[int] = set()

    def get_state(self) -> dict[str, Any]:
        return {"step": self.step, "loss": self.loss, "accuracy": self.accuracy}

    def set_state(self, state: dict[str, Any]) -> None:
        self.step, self.loss, self.accuracy = state["step"], state["loss"], state["accuracy"]

    def speed(self) -> dict[str, float | None]:
        return {
            "throughput": self._total.rate,
            "timed_images": self._total.images,
            "timed_seconds": self._total.seconds,
            "warmup_steps": len(self._warm_sizes),
        }

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # Reading the loss waits for the devices to finish, so the time is taken after it.
        self.loss, self.accuracy = float(logs["loss"]), float(logs["accuracy"])
        now, rows = time.perf_counter(), self._rows_in_step(batch)
        if not self._warm_sizes:
            say(HEADER)
        if rows in self._warm_sizes:
            for tally in (self._total, self._recent):
                tally.images += rows
                tally.seconds += now - self._previous_end
        else:
            self._warm_sizes.add(rows)
        self._previous_end = now
        self.step += 1
        if self.step >= self._last_step:
            self.model.stop_training = True
        if self.step % self._display_every == 0 or self.step >= self._last_step:
            rate = "warm-up" if self._recent.rate is None else f"{self._recent.rate:.1f}"
            say(f"{self.step}\t{rate}\t{self.loss:.4f}\t{100 * self.accuracy:.2f}")
            self._recent = Tally()
