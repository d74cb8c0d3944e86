"""The interpreters that this host has, for cells that run in virtual environments."""

import platform
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

from packaging.version import Version
from uv import find_uv_bin

from gpu_matrix.environments import installers
from gpu_matrix.environments.releases import DEFAULT_PYTHON, PYTHONS, Environment
from gpu_matrix.errors import BuildError

HOST = f"{sys.version_info.major}.{sys.version_info.minor}"
ADVICE = (
    f"A check needs Python {PYTHONS[0]} or later. Allow that and lock again, or give --old the "
    "environment itself."
)


@cache
def installed(version: str) -> Path | None:
    """The interpreter of this version: the running one, one on the PATH, or one of uv's."""
    if version == HOST:
        return Path(sys.executable)
    find = [find_uv_bin(), "--no-config", "python", "find", "--no-project", "--system", version]
    found = subprocess.run(find, capture_output=True, text=True, check=False)
    return None if found.returncode else Path(found.stdout.strip())


def with_one_at_hand(environment: Environment) -> Environment:
    """Give an environment that names no Python the default, or else one that is installed."""
    if environment.python or installed(DEFAULT_PYTHON):
        return environment
    fitting = (each for each in (HOST, *PYTHONS) if each in environment.pythons)
    return replace(environment, python=next(filter(installed, fitting), None))


def for_a_script(in_venv: bool) -> list[str]:
    """The Pythons to try on a user's requirements: the running one, then older, then newer."""
    older = [each for each in reversed(PYTHONS) if Version(each) <= Version(HOST)]
    newer = [each for each in PYTHONS if each not in older]
    return [
        each
        for each in (*older, *newer)
        if not in_venv or each == DEFAULT_PYTHON or installed(each)
    ]


def marker_values(version: str) -> dict[str, str]:
    """What a requirement's marker sees differently in a cell with this Python."""
    in_full = platform.python_version() if version == HOST else f"{version}.0"
    return {"python_version": version, "python_full_version": in_full, "extra": ""}


def make_venv(version: str, folder: Path, log: Path) -> None:
    """Make an empty virtual environment. uv tries to download a Python that is not installed."""
    interpreter = installed(version)
    try:
        installers.uv(["venv", "--no-project", "--python", interpreter or version, folder], log)
    except BuildError:
        if interpreter:
            raise
        raise BuildError(
            f"Python {version} is not installed, and could not be downloaded (see {log}). Put a "
            f"python{version} on the PATH, from your system's packages or from conda-forge, "
            "or use --backend docker."
        ) from None
