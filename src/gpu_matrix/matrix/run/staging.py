"""Copies a workload's code and data into a scratch folder, where its cells read them."""

import json
import stat
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from gpu_matrix import assets
from gpu_matrix.environments import programs
from gpu_matrix.environments.backends.base import Mount
from gpu_matrix.environments.script_files import ScriptFiles, find_files
from gpu_matrix.environments.staging import copy_files, files_in, hash_tree, make_folder
from gpu_matrix.errors import InputError
from gpu_matrix.matrix.cells import Workload
from multi_gpu_bench.datasets import mnist

# Stored weights and histories know the built-in workload by this. Change it with the network.
_MNIST_REVISION = assets.Hashed("b04d845c4d4a5bc7b135e51bdd00d5e23d5cdbc19715721acfce765928ee2c54")
_MOST_SPEC_BYTES = 100_000  # A cell gets its spec in one variable, which Linux limits.


@dataclass(frozen=True)
class StagedWorkload:
    code: Mount | None  # the folder of the workload's file or module
    data: dict[str, Mount]
    source_sha256: str  # of the one file that defines it
    inputs_sha256: str  # of everything it can read
    script: ScriptFiles | None = None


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
    files = [*own, *home.glob("*.py"), *(file for path in packages for file in files_in(path))]
    copy_files(files, home, folder / "code")

    data = {}
    for name, path in workload.data.items():
        if as_other_user and not _anyone_can_read(path):
            copy_files(files_in(path), path, folder / "data" / name)
            path = folder / "data" / name
        data[name] = Mount(path, f"data/{name}")
    # Data can be large, so sizes and modification times are hashed in place of contents.
    listing = [
        (name, str(file.relative_to(path)), file.stat().st_size, file.stat().st_mtime_ns)
        for name, path in workload.data.items()
        for file in files_in(path)
    ]
    return StagedWorkload(
        code=Mount(folder / "code", "workload"),
        data=data,
        source_sha256=assets.digest([*own, workload.module, workload.function]),
        inputs_sha256=assets.digest([hash_tree(folder / "code"), listing]),
    )


def stage_script(workload: Workload, matrix: Path, out: Path) -> StagedWorkload:
    assert workload.script and workload.folder
    check_workload(workload)
    data = list(workload.data.values())
    spec = programs.locate(str(workload.script), workload.folder)
    spec = replace(spec, arguments=list(workload.arguments))
    if len(json.dumps(asdict(spec))) > _MOST_SPEC_BYTES:
        raise InputError(f"{workload.script} has more code than a matrix's limit of 100 kB.")
    files = find_files(spec, out, data, network=workload.network)
    source = assets.digest([Path(spec.path) if spec.path else workload.script, workload.arguments])
    return StagedWorkload(None, {}, source, files.sha256(but=matrix.resolve()), files)


def stage_mnist(data: Path | None, full: bool, folder: Path) -> StagedWorkload:
    """Check MNIST before anything is built. Cells have no network, so the host downloads it."""
    mounts = {}
    try:
        if full:
            digits = mnist.load(data)
            make_folder(folder)
            np.savez(folder / "mnist.npz", **digits._asdict())
            (folder / "mnist.npz").chmod(0o644)
            mounts["mnist"] = Mount(folder, "data/mnist")
        elif data:
            mnist.load(data)
    except mnist.DataError as error:
        raise InputError(f"--data: {error}") from error
    source = assets.digest([_MNIST_REVISION, full])
    return StagedWorkload(None, mounts, source, source)


def _anyone_can_read(path: Path) -> bool:
    needed = {True: stat.S_IROTH | stat.S_IXOTH, False: stat.S_IROTH}
    found = (each for each in (path, *path.rglob("*")) if each.exists())
    return all(
        each.stat().st_mode & needed[each.is_dir()] == needed[each.is_dir()] for each in found
    )
