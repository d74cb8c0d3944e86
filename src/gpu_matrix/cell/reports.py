"""Writes what a cell has to tell the host, and reads what the host tells it later."""

import errno
import json
import os
import re
import resource
import shutil
import tempfile
import time
import traceback
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from gpu_matrix.cell import frames
from gpu_matrix.protocol import NEARLY_FULL_BYTES, Ending, Outcome, Report
from gpu_matrix.sandbox import inside

# The host reads these as one of a few fixed words, or as code.
_NOT_FOR_THE_USER = {"kind", "outcome", "stage", "statistic", "variables", "packages"}
_POLL_SECONDS = 0.02


class Reporter:
    """Appends whole lines, so the host may read at any time and a forked child may write too."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)

    def __call__(self, report: Report) -> None:
        has_failed = report.ending and report.ending.outcome in (Outcome.CRASHED, Outcome.FAILED)
        # Not every library says that the disk is full when it is.
        if has_failed and shutil.disk_usage(tempfile.gettempdir()).free < NEARLY_FULL_BYTES:
            assert report.ending
            report.ending = replace(report.ending, text=os.strerror(errno.ENOSPC))
        line = json.dumps(_for_the_user(asdict(report)), ensure_ascii=False)
        # A file's name may hold bytes that are no text, and the host would refuse the line.
        os.write(self._descriptor, line.encode(errors="replace") + b"\n")


def wait_for_the_host(file: Path) -> Any:
    """The content of a JSON file, once the host has written it."""
    while not file.exists():
        time.sleep(_POLL_SECONDS)
    return json.loads(file.read_bytes())


def peak_bytes() -> int:
    """The most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def described(error: BaseException) -> str:
    """An error in one line, without the colours that Keras puts in it."""
    # An error in a graph lists the whole stack from which its op was traced.
    message = re.sub(
        r"(?s) defined at \(most recent call last\):.*\n +File [^\n]*", ":", str(error)
    )
    text = inside.for_the_user(f"{type(error).__name__}: {message}")
    return " ".join(re.sub(r"\x1b\[\d*m", "", text).split())[:800]


def own_failure(error: Exception) -> Ending:
    """The ending for an error of ours, whose traceback goes to the log."""
    traceback.print_exception(error)
    text = f"gpu-matrix itself failed, with {described(error)}"
    return Ending(Outcome.FAILED, frames.where(), text)


def _for_the_user(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: v if key in _NOT_FOR_THE_USER else _for_the_user(v) for key, v in value.items()
        }
    if isinstance(value, list | tuple):
        return [*map(_for_the_user, value)]
    return inside.for_the_user(value) if isinstance(value, str) else value
