"""Copies what cells read into a scratch folder.

An edit during a run then reaches none of its cells, and a container's user can read the copy
whatever the permissions of the original.
"""

import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpu_matrix import assets
from gpu_matrix.backends.base import Mount
from gpu_matrix.errors import InputError
from gpu_matrix.matrix.cells import Workload
from gpu_matrix.running.script_files import ScriptFiles, find_files
from multi_gpu_bench.datasets import mnist

_PACKAGES = ("multi_gpu", "multi_gpu_bench", "multi_gpu_common")
# Names the built-in workload in stored weights and histories. Change it when the network changes.
_MNIST_REVISION = assets.Hashed("b04d845c4d4a5bc7b135e51bdd00d5e23d5cdbc19715721acfce765928ee2c54")
_SUPPORT = (
    "pyproject.toml",
    "benchmarks/test_training.py",
    "tests/__init__.py",
    "tests/multi_gpu",
)


@dataclass(frozen=True)
class StagedWorkload:
    code: Mount | None  # the folder of the workload's file or module
    data: dict[str, Mount]
    source_sha256: str  # of the one file that defines it
    inputs_sha256: str  # of everything it can read
    script: ScriptFiles | None = None


def stage_code(folder: Path) -> str:
    """Lay out the code that cells run as the repository does, and return its hash."""
    sources = {f"src/{name}": assets.PACKAGES / name for name in _PACKAGES}
    sources |= {name: assets.ROOT / name for name in _SUPPORT}
    for name, source in sources.items():
        _copy(_files(source), source, folder / name)
    return _hash_tree(folder)


def check_workload(workload: Workload) -> None:
    if workload.file and not workload.file.is_file():
        raise InputError(f"The workload {workload.name!r} has no file {workload.file}.")
    for name, path in workload.data.items():
        if not path.exists():
            raise InputError(f"The workload {workload.name!r} has no data {name!r} at {path}.")


def stage_workload(workload: Workload, folder: Path, as_other_user: bool) -> StagedWorkload:
    """A workload of the user's, with the Python modules and packages beside it."""
    check_workload(workload)
    home = workload.file.parent if workload.file else workload.folder or Path.cwd()
    module_file = home / f"{str(workload.module).replace('.', '/')}.py"
    own = [file for file in (workload.file or module_file,) if file.is_file()]
    packages = [marker.parent for marker in home.glob("*/__init__.py")]
    files = [*own, *home.glob("*.py"), *(file for path in packages for file in _files(path))]
    _copy(files, home, folder / "code")

    data = {}
    for name, path in workload.data.items():
        if as_other_user and not _anyone_can_read(path):
            _copy(_files(path), path, folder / "data" / name)
            path = folder / "data" / name
        data[name] = Mount(path, f"data/{name}")
    # Data can be large, so its size and age stand for its contents.
    listing = [
        (name, str(file.relative_to(path)), file.stat().st_size, file.stat().st_mtime_ns)
        for name, path in workload.data.items()
        for file in _files(path)
    ]
    return StagedWorkload(
        code=Mount(folder / "code", "workload"),
        data=data,
        source_sha256=assets.digest([*own, workload.module, workload.function]),
        inputs_sha256=assets.digest([_hash_tree(folder / "code"), listing]),
    )


def stage_script(
    workload: Workload, matrix: Path, out: Path, copy_to: Path | None
) -> StagedWorkload:
    assert workload.script and workload.folder
    check_workload(workload)
    data = list(workload.data.values())
    files = find_files(workload.script, workload.arguments, workload.folder, out, copy_to, data)
    source = assets.digest([workload.script, workload.arguments])
    return StagedWorkload(None, {}, source, files.sha256(but=matrix.resolve()), files)


def stage_mnist(data: Path | None, full: bool, folder: Path) -> StagedWorkload:
    """Check MNIST before anything is built. Cells have no network, so the host downloads it."""
    mounts = {}
    try:
        if full:
            digits = mnist.load(data)
            _make_folder(folder)
            np.savez(folder / "mnist.npz", **digits._asdict())
            (folder / "mnist.npz").chmod(0o644)
            mounts["mnist"] = Mount(folder, "data/mnist")
        elif data:
            mnist.load(data)
    except mnist.DataError as error:
        raise InputError(f"--data: {error}") from error
    source = assets.digest([_MNIST_REVISION, full])
    return StagedWorkload(None, mounts, source, source)


def _files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__", ".hypothesis", ".pytest_cache"})
        yield from (file for name in sorted(names) if (file := Path(folder, name)).is_file())


def _copy(files: Iterable[Path], source: Path, destination: Path) -> None:
    if source.is_dir():
        _make_folder(destination)
    for file in files:
        target = destination / file.relative_to(source)
        _make_folder(target.parent)
        shutil.copyfile(file, target)
        target.chmod(0o644)


def _make_folder(path: Path) -> None:
    if not path.exists():
        _make_folder(path.parent)
        path.mkdir()
        path.chmod(0o755)


def _anyone_can_read(path: Path) -> bool:
    needed = {True: stat.S_IROTH | stat.S_IXOTH, False: stat.S_IROTH}
    found = (each for each in (path, *path.rglob("*")) if each.exists())
    return all(
        each.stat().st_mode & needed[each.is_dir()] == needed[each.is_dir()] for each in found
    )


def _hash_tree(folder: Path) -> str:
    files = _files(folder)
    return assets.digest(part for file in files for part in (str(file.relative_to(folder)), file))
