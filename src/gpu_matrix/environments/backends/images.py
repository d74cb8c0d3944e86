"""Builds one image for each lock, with a tag that changes whenever its inputs do."""

import os
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock

from gpu_matrix import assets
from gpu_matrix.environments import installers, locks, wheels
from gpu_matrix.environments.backends.docker_engine import Engine
from gpu_matrix.environments.indexes import Indexes
from gpu_matrix.environments.locks import Software
from gpu_matrix.environments.releases import DEFAULT_PYTHON
from gpu_matrix.errors import HostError


def base_tags(python: str) -> tuple[str, str]:
    """The image that is built from Debian's packages, and the official one."""
    suffix = "" if python == DEFAULT_PYTHON else f"-py{python}"
    return f"gpu-matrix-base:local{suffix}", f"python:{python}-slim-bookworm"


OFFICIAL_BASE = base_tags(DEFAULT_PYTHON)[1]


def find_base(engine: Engine, log: Path, python: str = DEFAULT_PYTHON) -> str:
    """Use a base image that the engine has, or pull the official one, or build one from Debian."""
    local, official = base_tags(python)
    for tag in (local, official):
        if engine.has_image(tag):
            return tag
    try:
        engine.pull(official)
    except HostError as error:
        if not shutil.which("mmdebstrap"):
            raise HostError(
                f"{official} cannot be pulled ({error}); to build a base image from Debian's "
                f"packages instead, install mmdebstrap and run {build_command(python)}"
            ) from error
        return build_local_base(engine, log, python)
    return official


def build_local_base(engine: Engine, log: Path, python: str = DEFAULT_PYTHON) -> str:
    local, _ = base_tags(python)
    with FileLock(assets.cache_dir() / "images" / "base.lock"):
        if not engine.has_image(local):
            variables = {**os.environ, "BASE_PYTHON": python}
            if engine.podman:  # The script would choose Docker if both are installed.
                variables["DOCKER_HOST"] = engine.address
            installers.run_tool(["sh", assets.BASE_IMAGE_SCRIPT], log, variables)
    return local


def build_command(python: str) -> str:
    chosen = "" if python == DEFAULT_PYTHON else f"BASE_PYTHON={python} "
    return f"{chosen}sh {assets.BASE_IMAGE_SCRIPT}"


def ensure_image(engine: Engine, base: str, software: Software, scratch: Path, log: Path) -> str:
    """Return the image's tag. Another Keras or extra packages are a layer on the usual image.

    `base` has the default Python. Any other Python has a base of its own.
    """
    lock = locks.lock_for(software, log)
    added = locks.entries(lock)
    if parent := software.parent:
        base = ensure_image(engine, base, parent, scratch, log)
        parent_lock = locks.lock_for(parent, log)
        added = locks.added_to(parent_lock, lock)
        if not added and len(locks.entries(lock)) == len(locks.entries(parent_lock)):
            return base
    elif software.python != DEFAULT_PYTHON:
        base = find_base(engine, log, software.python)
    inputs = assets.digest([assets.DOCKERFILE, engine.image_id(base), locks.entries(lock)])[:12]
    tag = f"gpu-matrix:{software.name}-{inputs}"
    with FileLock(assets.cache_dir() / "images" / f"{inputs}.lock"):
        (assets.cache_dir() / "images" / f"{inputs}.used").touch()
        if not engine.has_image(tag):
            with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as context:
                _fill_context(Path(context), software, lock, added, log)
                recipe = assets.DOCKERFILE.read_text()
                Path(context, "Dockerfile").write_text(_as_layer(recipe) if parent else recipe)
                version = software.environment.series
                arguments = {"BASE_IMAGE": base, "TF_VERSION": version, "FLAVOUR": software.flavour}
                engine.build(Path(context), tag, arguments, log)
    return tag


def _as_layer(recipe: str) -> str:
    """Keep only the installation, since some storage drivers copy all of TensorFlow each step."""
    copy = "COPY --chown=65534:65534 ci/locks/*.txt ci/wheels /opt/cell/"
    installation = recipe.partition("\nRUN ")[2]
    return f"ARG BASE_IMAGE\nFROM ${{BASE_IMAGE}}\n{copy}\nRUN {installation}"


def _fill_context(
    context: Path, software: Software, lock: str, added: list[str], log: Path
) -> None:
    """The host fetches the wheels, so that its index settings and secrets stay out of the image."""
    folder = context / "ci" / "wheels"
    listed = context / "ci" / "locks" / f"tf{software.environment.series}-{software.flavour}.txt"
    for each in (folder, listed.parent):
        each.mkdir(parents=True)
    listed.write_text("\n".join(locks.entries(lock)) + "\n")
    cached = {entry: wheels.find(locks.hashes(entry)) for entry in added}
    for wheel in filter(None, cached.values()):
        shutil.copy(wheel, folder)
    if missing := [entry for entry in added if cached[entry] is None]:
        wheels.download_to(folder, missing, software.python, Indexes(), log)
    # These are the packages of the image below that stay as they are.
    kept = (locks.name_and_version(each) for each in locks.entries(lock) if each not in added)
    (folder / "kept").write_text("".join(f"{name}\n" for name, _ in kept))
