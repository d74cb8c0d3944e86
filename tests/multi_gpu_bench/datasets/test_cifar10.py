import os
import pickle
import tarfile

import numpy as np
import pytest

from multi_gpu_bench.datasets import cifar10
from multi_gpu_bench.datasets.mnist import DataError

NAMES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
ROWS = 4
PIXELS = np.random.RandomState(0).randint(256, size=(6, ROWS, 3072), dtype=np.uint8)
LABELS = np.arange(6 * ROWS).reshape(6, ROWS) % 10


def write_cifar(folder, version="py", protocol=2):
    """Four made-up images a batch, in CIFAR-10's layout."""
    folder = folder / f"cifar-10-batches-{version}"
    folder.mkdir(parents=True)
    for name, pixels, labels in zip(NAMES, PIXELS, LABELS, strict=True):
        if version == "bin":
            records = np.column_stack([labels.astype(np.uint8), pixels])
            (folder / f"{name}.bin").write_bytes(records.tobytes())
        else:
            batch = {b"batch_label": b"made up", b"labels": labels.tolist(), b"data": pixels}
            (folder / name).write_bytes(pickle.dumps(batch, protocol))
    return folder


def assert_is_the_written_data(data):
    assert data.x_train.shape == (5 * ROWS, 32, 32, 3)
    # A row holds 1,024 red values, then green, then blue, each in row-major order.
    assert data.x_train[ROWS + 1, 2, 5].tolist() == PIXELS[1, 1, 2 * 32 + 5 :: 1024].tolist()
    assert data.y_train.tolist() == LABELS[:5].ravel().tolist()
    assert data.y_test.tolist() == LABELS[5].tolist()


@pytest.mark.parametrize(("version", "protocol"), [("py", 2), ("py", 5), ("bin", None)])
def test_folders_and_archives_of_both_versions(tmp_path, version, protocol):
    folder = write_cifar(tmp_path / "unpacked", version, protocol)
    archive = tmp_path / f"cifar-10-{'python' if version == 'py' else 'binary'}.tar.gz"
    with tarfile.open(archive, "w:gz") as packed:
        packed.add(folder, folder.name)
    for source in (folder, folder.parent, archive, tmp_path):
        assert_is_the_written_data(cifar10.load(source))

    archive.write_bytes(archive.read_bytes()[:-5000])
    with pytest.raises(DataError, match="damaged"):
        cifar10.load(archive)


def test_keras_download_is_found_or_the_way_to_get_it_is_given(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    with pytest.raises(DataError, match=r"cs\.toronto\.edu.*--data_dir.*--synthetic"):
        cifar10.load()
    write_cifar(tmp_path / "datasets" / "cifar-10-batches-py-target")
    assert_is_the_written_data(cifar10.load())


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda _: b"", "data_batch_3 is not a CIFAR-10 batch"),
        (lambda _: pickle.dumps({b"data": PIXELS[0], b"labels": [1]}), "1 labels for"),
        (lambda _: pickle.dumps({b"data": PIXELS[0], b"labels": [10] * ROWS}), "from 0 to 9"),
        (lambda path: pickle.dumps(MakesAFolder(path)), "mkdir, which is not an array"),
    ],
)
def test_a_bad_batch_is_named_and_runs_no_code(tmp_path, content, message):
    (write_cifar(tmp_path) / "data_batch_3").write_bytes(content(tmp_path / "made"))
    with pytest.raises(DataError, match=message):
        cifar10.load(tmp_path)
    assert not (tmp_path / "made").exists()


def test_a_missing_batch_is_named(tmp_path):
    (write_cifar(tmp_path) / "test_batch").unlink()
    with pytest.raises(DataError, match="lacks test_batch"):
        cifar10.load(tmp_path)
