"""Real MNIST, checked against its published contents. Needs no TensorFlow."""

import gzip
import hashlib
import io
import os
import struct
import urllib.request
import zipfile
import zlib
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

import numpy as np
from boltons.fileutils import atomic_save

SUBSET_FILE = Path(__file__).parent / "data" / "mnist-subset.npz"
KERAS_URL = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz"
_LARGEST_FILE_BYTES = 2**27  # The largest real file has 47 MB.


class DataError(Exception):
    """The data is missing, or is not MNIST."""


class Mnist(NamedTuple):
    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


# These are the hashes of the unpacked IDX files, in the order of Mnist's fields.
_SHA256 = {
    "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
}
_UNREADABLE = (OSError, EOFError, ValueError, KeyError, zlib.error, zipfile.BadZipFile)


def load(folder: Path | None = None) -> Mnist:
    """All of MNIST, from IDX files (gzipped or not) or mnist.npz, else from Keras's download."""
    source = Path(folder) if folder is not None else download()
    if not source.exists():
        raise DataError(f"{source} does not exist.")
    if source.is_file():
        return _load_npz(source)
    files = {stem: _find_idx(source, stem) for stem in _SHA256}
    missing = [stem for stem, path in files.items() if not path]
    if not missing:
        return Mnist(*(_read_idx(path, stem) for stem, path in files.items() if path))
    if (source / "mnist.npz").exists():
        return _load_npz(source / "mnist.npz")
    raise DataError(f"{source} has no mnist.npz, and lacks {', '.join(missing)} (gzipped or not).")


def load_subset() -> Mnist:
    """The 8,000 training and 2,000 test images that ship in the package: see `take_subset`."""
    return _read_npz(SUBSET_FILE)


def take_subset(mnist: Mnist, train_per_class: int = 800, test_per_class: int = 200) -> Mnist:
    """The first images of each digit, interleaved, so that any first 10n rows are balanced."""

    def rows(labels: np.ndarray, count: int) -> np.ndarray:
        return np.stack([np.flatnonzero(labels == digit)[:count] for digit in range(10)], 1).ravel()

    train, test = rows(mnist.y_train, train_per_class), rows(mnist.y_test, test_per_class)
    return Mnist(mnist.x_train[train], mnist.y_train[train], mnist.x_test[test], mnist.y_test[test])


def scale(images: np.ndarray) -> np.ndarray:
    """Pixels as float32 from 0 to 1, with a channel axis."""
    return (images.astype("float32") / np.float32(255))[..., np.newaxis]


def download() -> Path:
    """The file that `keras.datasets.mnist.load_data()` uses, fetched if Keras has not done so."""
    path = Path(os.environ.get("KERAS_HOME", "~/.keras")).expanduser() / "datasets" / "mnist.npz"
    if path.exists():
        return path
    try:
        with urllib.request.urlopen(KERAS_URL, timeout=30) as reply:
            content = reply.read(_LARGEST_FILE_BYTES)
        _load_npz(Path(path.name), content)
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_save(str(path), overwrite_part=True) as file:
            file.write(content)
    except (OSError, HTTPException, DataError) as error:
        raise DataError(
            f"Could not download MNIST from {KERAS_URL} ({error}). "
            "Name a folder that holds mnist.npz or the four IDX files instead."
        ) from error
    return path


def _find_idx(folder: Path, stem: str) -> Path | None:
    # Some archivers unpack to "train-images.idx3-ubyte".
    spellings = (stem, stem.replace("-idx", ".idx"))
    paths = (folder / (name + suffix) for name in spellings for suffix in ("", ".gz"))
    return next(filter(Path.is_file, paths), None)


def _read_idx(path: Path, stem: str) -> np.ndarray:
    try:
        with path.open("rb") as file:
            gzipped = file.read(2) == b"\x1f\x8b"  # browsers unpack a download and keep its name
        with gzip.open(path) if gzipped else path.open("rb") as stream:
            content = stream.read(_LARGEST_FILE_BYTES)
    except _UNREADABLE as error:
        raise DataError(f"{path} is damaged or cannot be read: {error}") from error
    _check(content, stem, str(path))
    # An IDX file has two zeros, a byte for the type, one for the rank, the sizes and the values.
    shape = struct.unpack_from(f">{content[3]}I", content, 4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape).copy()


def _read_npz(path: Path, content: bytes | None = None) -> Mnist:
    try:
        file = path.open("rb") if content is None else io.BytesIO(content)
        with file, np.lib.npyio.NpzFile(file) as archive:
            return Mnist(*(archive[name] for name in Mnist._fields))
    except _UNREADABLE as error:
        raise DataError(f"{path} is damaged or cannot be read: {error}") from error


def _load_npz(path: Path, content: bytes | None = None) -> Mnist:
    mnist = _read_npz(path, content)
    for name, array, stem in zip(Mnist._fields, mnist, _SHA256, strict=True):
        idx_header = struct.pack(f">HBB{array.ndim}I", 0, 0x08, array.ndim, *array.shape)
        _check(idx_header + array.tobytes(), stem, f"{name} in {path}")
    return mnist


def _check(content: bytes, stem: str, source: str) -> None:
    if hashlib.sha256(content).hexdigest() != _SHA256[stem]:
        raise DataError(f"{source} is damaged: its contents are not those of MNIST's {stem}.")
