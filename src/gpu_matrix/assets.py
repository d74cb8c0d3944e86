"""The files besides Python modules that a run needs, in a checkout or in an installed wheel."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent

# The wheel's _assets folder has the layout of the repository: see pyproject.toml.
ROOT = _PACKAGE / "_assets" if (_PACKAGE / "_assets").is_dir() else _PACKAGE.parents[1]
PACKAGES = _PACKAGE.parent
DOCKERFILE = ROOT / "Dockerfile"
LOCKS = ROOT / "ci" / "locks"
BASE_IMAGE_SCRIPT = ROOT / "ci" / "build-base-image.sh"
DEFAULT_MATRIX = ROOT / "matrix.yaml"


def cache_dir() -> Path:
    """Holds virtual environments and resolved locks. Deleting it loses nothing but time."""
    if chosen := os.environ.get("GPU_MATRIX_CACHE"):
        return Path(chosen).resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpu-matrix"


class Hashed(str):
    """A part of a digest that is given by its own SHA-256, in hexadecimal."""


def digest(parts: Iterable[object]) -> str:
    """A SHA-256 of file contents (for paths) and plain values."""
    combined = hashlib.sha256()
    for part in parts:
        content = part.read_bytes() if isinstance(part, Path) else repr(part).encode()
        own = bytes.fromhex(part) if isinstance(part, Hashed) else hashlib.sha256(content).digest()
        combined.update(own)
    return combined.hexdigest()
