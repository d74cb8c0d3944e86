"""What a run of the matrix keeps in the output folder."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpu_matrix.environments import out_folder
from gpu_matrix.errors import ResultsError
from gpu_matrix.matrix.records import RESULT_FILE, SUMMARY_FILE, load_summary

INITIAL_WEIGHTS = "initial-weights"
EXPLANATIONS = "explain"
BENCHMARK_LOG = "benchmark.log"
SHARED_FOLDERS = (out_folder.BUILD_LOGS, INITIAL_WEIGHTS, EXPLANATIONS)
_RESERVE_BYTES = 2 * 2**20


def written_folders(out: Path) -> list[str]:
    """The names of the folders that the cells share, and of their own, finished or not."""
    marks = (mark for name in (RESULT_FILE, BENCHMARK_LOG) for mark in out.glob(f"tf[0-9]*/{name}"))
    return [*SHARED_FOLDERS, *(mark.parent.name for mark in marks)]


def set_aside(out: Path, names: Iterable[str]) -> Path | None:
    """Move these entries to a folder that is named for the start of the run that wrote them."""
    started = None
    with suppress(ResultsError):
        started = load_summary(out / SUMMARY_FILE).run.started
    return out_folder.set_aside(out, names, started)


@contextmanager
def reserved_space(out: Path) -> Iterator[None]:
    """Hold some room back, so that the summary can still be written once the disk is full."""
    reserve = out / ".reserve"
    try:
        reserve.write_bytes(bytes(_RESERVE_BYTES))
        yield
    finally:
        with suppress(OSError):
            reserve.unlink()
