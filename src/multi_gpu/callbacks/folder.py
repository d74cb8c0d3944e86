"""A folder of checkpoints that is valid at every instant, whenever its writer is killed."""

import os
import re
import warnings
from contextlib import suppress
from pathlib import Path

from boltons.fileutils import atomic_save
from filelock import BaseFileLock, FileLock, Timeout

from multi_gpu.callbacks.checkpoint import CheckpointError, Position, ResumeWarning, verify

_NAME = re.compile(r"step-(\d+)-epoch-(\d+)\.npz")
_PARTIAL = ".step-*.partial"  # A killed writer leaves such a file behind.
_LOCK = ".lock"


class CheckpointFolder:
    def __init__(self, path: Path, keep: int) -> None:
        self.path = path
        self._keep = keep
        self._lock: BaseFileLock | None = None

    def open(self) -> None:
        """Takes the folder for this process. The system frees it if the process is killed."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            # The process shares one lock, so that a `fit` that raised does not block the next.
            self._lock = FileLock(
                self.path.resolve() / _LOCK, timeout=0, thread_local=False, is_singleton=True
            )
            self._lock.acquire()
        except Timeout:
            raise CheckpointError(f"Another run is writing checkpoints in {self.path}.") from None
        except OSError as error:
            raise CheckpointError(f"Cannot write checkpoints in {self.path}: {error}") from error

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release(force=True)
            self._lock = None

    def files(self) -> list[Path]:
        """The checkpoint files, oldest first."""
        matches = filter(None, (_NAME.fullmatch(path.name) for path in self.path.iterdir()))
        return [self.path / m[0] for m in sorted(matches, key=lambda m: (int(m[1]), int(m[2])))]

    def read_latest(self) -> bytes | None:
        """The newest intact checkpoint. Newer ones that are damaged are reported and renamed."""
        damaged: dict[Path, Exception] = {}
        for path in reversed(self.files()):
            try:
                content = path.read_bytes()
                verify(content)
            except (CheckpointError, OSError) as error:
                damaged[path] = error
                continue
            for bad, reason in damaged.items():
                bad.replace(bad.with_suffix(".damaged"))
                warnings.warn(
                    f"The checkpoint {bad} is damaged: {reason}. Using {path.name} instead.",
                    ResumeWarning,
                    stacklevel=2,
                )
            return content
        if damaged:
            reasons = "; ".join(f"{path.name}: {error}" for path, error in damaged.items())
            raise CheckpointError(
                f"Every checkpoint in {self.path} is damaged ({reasons}). "
                "To start again from the beginning, move them away."
            )
        return None

    def write(self, position: Position, content: bytes) -> None:
        name = f"step-{position.step:09d}-epoch-{position.epoch:04d}.npz"
        partial = self.path / f".{name}.partial"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with atomic_save(
                str(self.path / name), part_file=partial.name, overwrite_part=True
            ) as file:
                file.write(content)
        except OSError as error:
            with suppress(OSError):  # boltons leaves the file behind when the disk fills up.
                partial.unlink()
            raise CheckpointError(
                f"Could not write a checkpoint in {self.path}: {error}. Earlier ones are intact."
            ) from error
        self._sync_names()  # The new name must be on disk before an older file is deleted.
        for old in (*self.files()[: -self._keep], *self.path.glob(_PARTIAL)):
            old.unlink()

    def clear(self) -> None:
        for path in (*self.files(), *self.path.glob(_PARTIAL), self.path / _LOCK):
            path.unlink(missing_ok=True)
        with suppress(OSError):  # A folder that holds other files is kept.
            self.path.rmdir()

    def _sync_names(self) -> None:
        descriptor = os.open(self.path, os.O_RDONLY)
        with suppress(OSError):  # Not every file system can sync a folder.
            os.fsync(descriptor)
        os.close(descriptor)
