"""The program's second run on both sides, which has no probes and is only timed."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from math import inf

from gpu_matrix.environments.backends.base import Backend, Job
from gpu_matrix.environments.worker import Worker
from gpu_matrix.protocol import TIMED_FILE, Request, Timed
from gpu_matrix.replay.sides import Replay, collect, start_sides, tell

# A program that has loaded more than this before TensorFlow is not run four times at once.
_MOST_EARLY_BYTES = 1.5e9


class TimedRun:
    """Each side waits, once it has imported TensorFlow, until it is told which steps to time.

    That import is most of a small program's start, and so can happen during the comparison.
    """

    def __init__(self, backend: Backend, requests: Sequence[Request]) -> None:
        self._backend = backend
        self._requests = [replace(each, is_timed=True) for each in requests]
        self._processes = ExitStack()
        self._jobs: Sequence[Job] = ()
        self._workers: list[Worker] = []

    def close(self) -> None:
        self._processes.close()

    def start_beside(self, watched: Replay) -> None:
        """Call this whenever the run that is being compared has news.

        Its sides mostly wait for each other once they take steps, which leaves a core free.
        """
        sizes = (each.peak_bytes if each else inf for each in watched.starts)
        if watched.progress and watched.progress.steps and max(sizes) < _MOST_EARLY_BYTES:
            self._start(watched.jobs)

    def run(
        self, watched: Replay, timed: Timed, is_enough: Callable[[Replay], bool], seconds: float
    ) -> Generator[None, None, Replay]:
        """Yields whenever it is waiting, and gives up after so many seconds."""
        self._start(watched.jobs)
        tell(self._workers, TIMED_FILE, timed)
        found, deadline = Replay(starts=watched.starts), time.monotonic() + seconds
        while not (any(found.endings) or is_enough(found) or time.monotonic() > deadline):
            yield
            collect(self._workers, found)
        return found

    def _start(self, jobs: Sequence[Job]) -> None:
        if jobs == self._jobs:
            return
        self.close()  # The program has started again, with other variables.
        self._jobs = jobs
        # Their time limit must outlast the comparison, the search for reproducers and the timing.
        limit = 3 * jobs[0].timeout_seconds + 300
        own = [
            replace(job, log=job.log.with_suffix(".timing.log"), timeout_seconds=limit)
            for job in jobs
        ]
        self._workers = start_sides(self._backend, own, self._requests, self._processes)
