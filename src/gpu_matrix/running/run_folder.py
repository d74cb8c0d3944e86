"""The output folder: one run in it at a time, and earlier runs kept under `earlier/`."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from gpu_matrix.errors import HostError, InputError, ResultsError
from gpu_matrix.formats.records import RESULT_FILE, SUMMARY_FILE, load_summary

BUILD_LOGS = "build-logs"
INITIAL_WEIGHTS = "initial-weights"
EXPLANATIONS = "explain"
CHECK = "check"
EARLIER = "earlier"
BENCHMARK_LOG = "benchmark.log"
_RESERVE_BYTES = 2 * 2**20


@contextmanager
def hold(out: Path) -> Iterator[None]:
    lock = FileLock(out / ".lock", timeout=0)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise HostError(f"Another run is using {out}. Wait, or give another --out.") from None
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"--out {out} is not a folder that can be written to.") from error
    try:
        yield
    finally:
        lock.release()


def cell_folders(out: Path) -> list[str]:
    """The names of the folders that cells have written, finished or not."""
    marks = (RESULT_FILE, BENCHMARK_LOG)
    return sorted({mark.parent.name for name in marks for mark in out.glob(f"tf[0-9]*/{name}")})


def set_aside(out: Path, names: Iterable[str]) -> Path | None:
    """Move these entries of `out` to a new folder under `earlier/`, and return that."""
    present = [name for name in dict.fromkeys(names) if (out / name).exists()]
    if not present:
        return None
    try:
        label = load_summary(out / SUMMARY_FILE).run.started
    except ResultsError:
        label = datetime.now(UTC)
    stem = f"{label:%Y%m%dT%H%M%SZ}"
    choices = (out / EARLIER / (f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
    folder = next(choice for choice in choices if not choice.exists())
    folder.mkdir(parents=True)
    for name in present:
        (out / name).rename(folder / name)
    return folder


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
