import gzip
import hashlib
import http.server
import threading
from functools import partial

import numpy as np
import pytest

from multi_gpu_bench.datasets import mnist


@pytest.fixture
def small(monkeypatch):
    """Forty real images stand in for the whole set, with their own published hashes."""
    digits = mnist.Mnist(*(array[:40] for array in mnist.load_subset()))
    hashes = [hashlib.sha256(idx(array)).hexdigest() for array in digits]
    monkeypatch.setattr(mnist, "_SHA256", dict(zip(mnist._SHA256, hashes, strict=True)))
    return digits


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def write_idx(folder, digits, suffix="", pack=bytes):
    paths = [folder / (stem + suffix) for stem in mnist._SHA256]
    for path, array in zip(paths, digits, strict=True):
        path.write_bytes(pack(idx(array)))
    return paths


def assert_same(loaded, digits):
    for ours, theirs in zip(loaded, digits, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_the_subset_is_small_balanced_and_credited():
    subset = mnist.load_subset()
    assert mnist.SUBSET_FILE.stat().st_size < 2_000_000
    assert np.bincount(subset.y_train).tolist() == [800] * 10
    assert np.bincount(subset.y_test).tolist() == [200] * 10
    assert np.bincount(subset.y_train[:2560]).tolist() == [256] * 10
    # MNIST's first image is a 5, and its first test image a 7.
    assert (subset.x_train[5].sum(), subset.x_test[7].sum()) == (27525, 18454)
    assert "LeCun" in (mnist.SUBSET_FILE.parent / "README.md").read_text()


@pytest.mark.parametrize(
    ("suffix", "pack"), [("", bytes), (".gz", gzip.compress), (".gz", bytes), ("", gzip.compress)]
)
def test_reads_idx_files_whatever_their_names_say_of_gzip(tmp_path, small, suffix, pack):
    write_idx(tmp_path, small, suffix, pack)
    assert_same(mnist.load(tmp_path), small)


def test_reads_npz_by_its_folder_or_its_name(tmp_path, small):
    np.savez(tmp_path / "mnist.npz", **small._asdict())
    assert_same(mnist.load(tmp_path), small)
    assert_same(mnist.load(tmp_path / "mnist.npz"), small)


def test_names_what_is_missing(tmp_path, small):
    with pytest.raises(mnist.DataError, match="does not exist"):
        mnist.load(tmp_path / "nowhere")
    write_idx(tmp_path, small)[3].unlink()
    with pytest.raises(mnist.DataError, match="lacks t10k-labels-idx1-ubyte"):
        mnist.load(tmp_path)


def flip_a_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


DAMAGE = [flip_a_bit, lambda content: content[:-9], lambda content: b"", lambda _: b"<html>"]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("form", ["idx", "gz", "npz"])
def test_a_damaged_file_is_an_error_that_names_it(tmp_path, small, form, damage):
    if form == "npz":
        path = tmp_path / "mnist.npz"
        np.savez(path, **small._asdict())
    else:
        path = write_idx(tmp_path, small, *((".gz", gzip.compress) if form == "gz" else ()))[2]
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(mnist.DataError, match=f"{path.name} is damaged"):
        mnist.load(tmp_path)


def test_other_images_in_the_same_format_are_refused(tmp_path, small):
    np.savez(tmp_path / "mnist.npz", **small._replace(x_train=255 - small.x_train)._asdict())
    with pytest.raises(mnist.DataError, match=r"x_train in .* not those of MNIST"):
        mnist.load(tmp_path)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The file that Keras's address gives, on a local server."""
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(mnist, "KERAS_URL", f"http://127.0.0.1:{server.server_port}/m.npz")
        monkeypatch.setenv("KERAS_HOME", str(tmp_path / "keras"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield tmp_path / "m.npz"
        server.shutdown()


def test_downloads_once_into_the_cache_of_keras(tmp_path, small, served):
    np.savez(served, **small._asdict())
    assert_same(mnist.load(), small)
    served.unlink()
    assert_same(mnist.load(), small)
    assert (tmp_path / "keras/datasets/mnist.npz").exists()


def test_a_bad_download_is_an_error_and_is_not_kept(tmp_path, small, served):
    served.write_text("Please log in to use this network")
    with pytest.raises(mnist.DataError, match="Could not download"):
        mnist.load()
    assert not list(tmp_path.glob("keras/datasets/*"))
