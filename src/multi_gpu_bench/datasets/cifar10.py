"""Reads CIFAR-10 (Krizhevsky, 2009) in its Python or binary version. Needs no TensorFlow."""

import io
import os
import pickle
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from multi_gpu_bench.datasets.mnist import DataError

HOW_TO_GET_IT = (
    "Download cifar-10-python.tar.gz or cifar-10-binary.tar.gz from "
    "https://www.cs.toronto.edu/~kriz/cifar.html and pass it, or its folder, as --data_dir. "
    "To measure throughput without it, pass --synthetic."
)
_BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
_FOLDERS = (
    ".",
    "cifar-10-batches-py",
    "cifar-10-batches-bin",
    "cifar-10-batches-py-target/cifar-10-batches-py",  # where Keras 3 unpacks it
)
_ARCHIVES = ("cifar-10-python.tar.gz", "cifar-10-binary.tar.gz")
_PIXELS = 3 * 32 * 32
_LARGEST_BATCH_BYTES = 256 << 20  # a real one has 31 MB


class Cifar10(NamedTuple):
    x_train: np.ndarray  # uint8, rows × 32 × 32 × 3
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


def load(source: Path | None = None) -> Cifar10:
    """Reads a folder or archive; by default, what `keras.datasets.cifar10` has downloaded."""
    if source is None:
        source = Path(os.environ.get("KERAS_HOME", "~/.keras")).expanduser() / "datasets"
    try:
        files = _read_files(source)
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise DataError(f"{source} is damaged or cannot be read: {error}") from error
    if not files:
        raise DataError(f"Found no CIFAR-10 in {source}. {HOW_TO_GET_IT}")
    if missing := [batch for batch in _BATCHES if batch not in files]:
        raise DataError(f"{source} lacks {', '.join(missing)}. {HOW_TO_GET_IT}")
    *train, test = (_parse(*files[batch]) for batch in _BATCHES)
    images, labels = zip(*train, strict=True)
    return Cifar10(np.concatenate(images), np.concatenate(labels), *test)


def _read_files(source: Path) -> dict[str, tuple[str, bytes]]:
    """Each batch's file name and contents."""
    if source.is_file():
        return _read_archive(source)
    for folder in _FOLDERS:
        for suffix in ("", ".bin"):
            paths = {batch: source / folder / (batch + suffix) for batch in _BATCHES}
            if found := {batch: path for batch, path in paths.items() if path.is_file()}:
                return {batch: (str(path), path.read_bytes()) for batch, path in found.items()}
    archives = (source / name for name in _ARCHIVES if (source / name).is_file())
    return next(map(_read_archive, archives), {})


def _read_archive(path: Path) -> dict[str, tuple[str, bytes]]:
    files = {}
    with tarfile.open(path) as archive:
        for member in archive:
            batch = PurePosixPath(member.name).name.removesuffix(".bin")
            if batch in _BATCHES and member.isfile() and (stream := archive.extractfile(member)):
                if member.size > _LARGEST_BATCH_BYTES:
                    raise DataError(f"{member.name} in {path} is too large to be CIFAR-10.")
                files[batch] = (f"{path}/{member.name}", stream.read())
    return files


def _parse(name: str, content: bytes) -> tuple[np.ndarray, np.ndarray]:
    try:
        if name.endswith(".bin"):
            records = np.frombuffer(content, np.uint8).reshape(-1, 1 + _PIXELS)
            pixels, labels = records[:, 1:], records[:, 0]
        else:
            batch = _ArrayUnpickler(io.BytesIO(content), encoding="bytes").load()
            batch = {os.fsdecode(key): value for key, value in batch.items()}
            pixels, labels = np.asarray(batch["data"]), np.asarray(batch["labels"])
        if pixels.dtype != np.uint8 or pixels.shape != (len(labels), _PIXELS) or not len(labels):
            raise ValueError(f"it has {len(labels)} labels for {pixels.dtype}{list(pixels.shape)}")
        if labels.ndim != 1 or not np.isin(labels, range(10)).all():
            raise ValueError("its labels are not from 0 to 9")
    except Exception as error:  # a damaged pickle can raise anything
        raise DataError(f"{name} is not a CIFAR-10 batch: {error}") from error
    return pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels.astype(np.uint8)


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and nothing else, so that a downloaded file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        empty = np.empty(0)
        allowed = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): np.dtype,
            ("numpy.core.multiarray", "_reconstruct"): empty.__reduce__()[0],
            ("numpy.core.multiarray", "scalar"): np.uint8(0).__reduce__()[0],
            ("numpy.core.numeric", "_frombuffer"): empty.__reduce_ex__(5)[0],
            ("_codecs", "encode"): str.encode,
        }
        found = allowed.get((module.replace("numpy._core", "numpy.core"), name))
        if found is None:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not an array")
        return found
