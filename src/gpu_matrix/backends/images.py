"""One image for each version, tagged by its inputs."""

import platform
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock

from gpu_matrix import assets
from gpu_matrix.backends.docker_engine import Engine
from gpu_matrix.errors import HostError
from gpu_matrix.software import installers, locks
from gpu_matrix.software.locks import Software

OFFICIAL_BASE = "python:3.11-slim-bookworm"
LOCAL_BASE = "gpu-matrix-base:local"


def find_base(engine: Engine, log: Path) -> str:
    """The base image that is there, else the official one, else one from Debian's packages."""
    for tag in (LOCAL_BASE, OFFICIAL_BASE):
        if engine.has_image(tag):
            return tag
    try:
        engine.pull(OFFICIAL_BASE)
    except HostError as error:
        if not shutil.which("mmdebstrap"):
            raise HostError(
                f"{OFFICIAL_BASE} cannot be pulled ({error}); to build a base image from Debian's "
                f"packages instead, install mmdebstrap and run {assets.BASE_IMAGE_SCRIPT}"
            ) from error
        return build_local_base(engine, log)
    return OFFICIAL_BASE


def build_local_base(engine: Engine, log: Path) -> str:
    with FileLock(assets.cache_dir() / "images" / "base.lock"):
        if not engine.has_image(LOCAL_BASE):
            installers.run_tool(["sh", assets.BASE_IMAGE_SCRIPT], log)
    return LOCAL_BASE


def ensure_image(engine: Engine, base: str, software: Software, scratch: Path, log: Path) -> str:
    """Return the image's tag. Another Keras or extra packages are a layer on the usual image."""
    lock = locks.lock_for(software, log)
    entries = locks.entries(lock)
    if parent := software.parent:
        base = ensure_image(engine, base, parent, scratch, log)
        entries = locks.added_to(locks.lock_for(parent, log), lock)
        if not entries:
            return base
    inputs = assets.digest([assets.DOCKERFILE, engine.image_id(base), entries])[:12]
    tag = f"gpu-matrix:{software.name}-{inputs}"
    with FileLock(assets.cache_dir() / "images" / f"{inputs}.lock"):
        if not engine.has_image(tag):
            with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as context:
                version = software.environment.series
                _fill_context(Path(context), f"tf{version}-{software.flavour}.txt", entries, log)
                recipe = assets.DOCKERFILE.read_text()
                Path(context, "Dockerfile").write_text(_as_layer(recipe) if parent else recipe)
                arguments = {"BASE_IMAGE": base, "TF_VERSION": version, "FLAVOUR": software.flavour}
                engine.build(Path(context), tag, arguments, log)
    return tag


def _as_layer(recipe: str) -> str:
    """Only the installation. On some storage drivers each step walks through all of TensorFlow."""
    copy = "COPY --chown=65534:65534 ci/locks/*.txt ci/wheels /opt/cell/"
    installation = recipe.partition("\nRUN ")[2]
    return f"ARG BASE_IMAGE\nFROM ${{BASE_IMAGE}}\n{copy}\nRUN {installation}"


def _fill_context(context: Path, lock_name: str, entries: list[str], log: Path) -> None:
    """The host fetches the wheels, since only it has the user's index settings and certificates."""
    lock = context / "ci" / "locks" / lock_name
    lock.parent.mkdir(parents=True)
    lock.write_text("\n".join(entries) + "\n")
    machine = {"arm64": "aarch64", "AMD64": "x86_64"}.get(platform.machine(), platform.machine())
    systems = [f"manylinux_2_{minor}" for minor in range(locks.GLIBC_MINOR, 4, -1)]
    installers.pip(
        [
            *("download", "--no-deps", "--require-hashes", "--only-binary=:all:"),
            *("--python-version", installers.PYTHON, "--progress-bar=off"),
            *(f"--platform={system}_{machine}" for system in (*systems, "manylinux2014")),
            *("--requirement", lock, "--dest", context / "ci" / "wheels"),
        ],
        log,
    )
