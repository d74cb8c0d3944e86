"""Lists and removes what runs have left in the cache: environments, images, wheels and locks."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gpu_matrix import assets
from gpu_matrix.environments.backends.docker_engine import Engine
from gpu_matrix.errors import HostError

IMAGE_REPOSITORY = "gpu-matrix"
_FOLDERS = {"venvs": "environment", "wheels": "wheel", "locks": "lock"}


@dataclass(frozen=True)
class Entry:
    kind: str
    name: str
    path: Path  # Its time of change is that of the entry's last use.
    bytes: int  # Environments share most of their files, and images their layers.
    engine: Engine | None = None

    @property
    def last_used(self) -> float:
        return self.path.stat().st_mtime

    def remove(self) -> None:
        if self.engine:
            self.engine.remove_image(self.name)
        if self.path.is_dir():
            # This goes first, so that a folder that is half removed is built again.
            (self.path / "ready").unlink(missing_ok=True)
            shutil.rmtree(self.path)
        for file in (self.path, Path(f"{self.path}.lock")):
            file.unlink(missing_ok=True)


@contextmanager
def held(alone: bool = False) -> Iterator[None]:
    """Any number of runs may hold the cache together, and only pruning holds it `alone`."""
    assets.cache_dir().mkdir(parents=True, exist_ok=True)
    with (assets.cache_dir() / "in-use").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
        except BlockingIOError:
            raise HostError("A run is using the cache. Prune it when that has ended.") from None
        yield


def entries() -> Iterator[Entry]:
    for folder, kind in _FOLDERS.items():
        for path in sorted((assets.cache_dir() / folder).glob("*")):
            if path.suffix != ".lock":
                wheel = next(path.glob("*.whl"), path) if kind == "wheel" else path
                yield Entry(kind, wheel.name, path, _size(path))
    engines = {}
    for connect in (Engine.connect, Engine.connect_to_podman):
        with suppress(HostError):
            engine = connect()
            engines[engine.address] = engine
    for engine in engines.values():
        # An engine may serve other users, so only the images that this cache knows of count.
        for tag, size in engine.images(IMAGE_REPOSITORY):
            inputs = tag.rpartition("-")[2]
            marks = (assets.cache_dir() / "images" / f"{inputs}.{end}" for end in ("used", "lock"))
            if mark := next(filter(Path.exists, marks), None):
                yield Entry("image", tag, mark, size, engine)


def _size(path: Path) -> int:
    files = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    return sum(each.lstat().st_size for each in (path, *files))
