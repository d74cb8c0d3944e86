import os
import time
from types import SimpleNamespace

import pytest

from gpu_matrix.cli import main
from gpu_matrix.environments import cache
from gpu_matrix.environments.host import scratch_for
from tests.gpu_matrix.repositories import write

OLD = ["venvs/tf-old", "wheels/sha256-1", "images/aaa.lock"]


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.setenv("GPU_MATRIX_CACHE", str(tmp_path / "cache"))
    files = [
        "venvs/tf-old/ready",
        "venvs/tf-new/ready",
        "wheels/sha256-1/a-1.whl",
        "images/bbb.used",
    ]
    write(dict.fromkeys([*files, OLD[2]], ""), tmp_path / "cache")
    for name in OLD:
        os.utime(tmp_path / "cache" / name, (time.time() - 9 * 86400,) * 2)
    tags = [f"gpu-matrix:tf-{inputs}" for inputs in ("aaa", "bbb", "foreign")]
    engine = SimpleNamespace(
        address="", images=lambda _: [(tag, 1) for tag in tags], remove_image=tags.remove
    )
    monkeypatch.setattr(
        cache, "Engine", SimpleNamespace(connect=lambda: engine, connect_to_podman=lambda: engine)
    )
    return tags


def listed():
    return [entry.name for entry in cache.entries()]


def test_listing_removes_nothing_and_pruning_only_what_is_ours_and_old_enough(images, capsys):
    assert main(["cache"]) == 0 and "a-1.whl" in capsys.readouterr().out and len(listed()) == 5
    assert main(["cache", "prune", "--older-than", "7d"]) == 0
    assert listed() == ["tf-new", "gpu-matrix:tf-bbb"]
    assert main(["cache", "prune"]) == 0
    assert (listed(), images) == ([], ["gpu-matrix:tf-foreign"])


def test_nothing_is_pruned_under_a_run(images, tmp_path, capsys):
    with scratch_for(tmp_path / "out"):
        assert main(["cache", "prune"]) == 3
    assert "A run is using the cache" in capsys.readouterr().err and len(listed()) == 5
