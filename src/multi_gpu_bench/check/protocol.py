"""The files through which the host and a worker talk. Needs no TensorFlow."""

from pathlib import Path


def task_file(inbox: Path, number: int) -> Path:
    return inbox.with_name(f"{inbox.name}-{number}.task")


def reply_file(inbox: Path, number: int) -> Path:
    return inbox.with_name(f"{inbox.name}-{number}.reply")
