import dataclasses
import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from multi_gpu import ExactResume
from multi_gpu.callbacks import CheckpointError, Position, checkpoint
from multi_gpu.callbacks.checkpoint import Checkpoint, decode, encode
from multi_gpu.callbacks.folder import CheckpointFolder
from multi_gpu.compat import keras

VERSION_1 = Path(__file__).parent / "fixtures" / "checkpoint-v1.npz"
VERSION_2 = VERSION_1.with_name("checkpoint-v2.npz")


def sample(step=7):
    return Checkpoint(
        Position(1, 2, step),
        {"steps_per_epoch": 5, "steps_per_execution": 1},
        3,
        {"weights/0": np.float32([[0.5, -1]]), "optimizer/0": np.array(7, np.int64)},
        {"EarlyStopping/0": {"best": np.float32(0.25), "best_weights": [np.float32([1, 2])]}},
        {"the loss": "mean_squared_error", "optimizer 0 learning_rate": "0.1"},
        {"optimizer 0 learning_rate": "0.05"},
    )


@pytest.mark.parametrize(
    "read", [VERSION_1.read_bytes, VERSION_2.read_bytes, lambda: encode(sample())]
)
def test_stored_and_fresh_checkpoints_open(read):
    found = decode(read())
    assert (found.position, found.settings, found.seed) == ((1, 2, 7), sample().settings, 3)
    np.testing.assert_equal(found.variables, sample().variables)
    np.testing.assert_equal(found.callbacks, sample().callbacks)
    assert found.variables["weights/0"].dtype == np.float32
    described = ({}, {}) if read == VERSION_1.read_bytes else dataclasses.astuple(sample())[-2:]
    assert (found.description, found.optimizers_now) == described


def test_numpy_opens_a_checkpoint():
    with np.load(VERSION_1, allow_pickle=False) as archive:
        assert archive["0"].tolist() == [[0.5, -1]]


@settings(derandomize=True, database=None, deadline=None)
@given(st.data())
def test_any_flipped_bit_or_cut_is_noticed(data):
    content = bytearray(VERSION_1.read_bytes())
    place = data.draw(st.integers(0, len(content) - 1))
    with pytest.raises(CheckpointError, match="do not match its checksum"):
        decode(bytes(content[:place]))
    content[place] ^= 1 << data.draw(st.integers(0, 7))
    with pytest.raises(CheckpointError, match="do not match its checksum"):
        decode(bytes(content))


def test_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as later_release:
        later_release.setattr(checkpoint, "FORMAT_VERSION", 3)
        content = encode(sample())
    with pytest.raises(CheckpointError, match="format version 3"):
        decode(content)


@pytest.fixture
def folder(tmp_path):
    folder = CheckpointFolder(tmp_path, keep=2)
    folder.open()
    (tmp_path / "notes.npz").touch()
    for step in (8, 9, 10):
        folder.write(sample(step).position, encode(sample(step)))
    yield folder
    folder.close()


def test_only_its_own_old_files_are_deleted(folder):
    assert [decode(path.read_bytes()).position.step for path in folder.files()] == [9, 10]
    folder.clear()
    assert [path.name for path in folder.path.iterdir()] == ["notes.npz"]


def test_with_every_checkpoint_damaged_nothing_starts_or_is_lost(folder):
    for path in folder.files():
        path.write_bytes(b"")
    with pytest.raises(CheckpointError, match="Every checkpoint"):
        folder.read_latest()
    assert len(folder.files()) == 2


def test_a_full_disk_leaves_the_earlier_checkpoints(folder, monkeypatch):
    def no_space(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(CheckpointError, match="No space left"):
        folder.write(sample(11).position, encode(sample(11)))
    assert decode(folder.read_latest()).position.step == 10


def test_two_runs_cannot_share_a_folder(tmp_path):
    hold = "import filelock, sys; f = filelock.FileLock(sys.argv[1]); f.acquire(); print(); input()"
    command = [sys.executable, "-uc", hold, tmp_path / ".lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(CheckpointError, match="Another run"):
            CheckpointFolder(tmp_path, keep=2).open()
        other.communicate(b"\n")


def test_a_keras_whose_fit_has_changed_is_named(tmp_path, monkeypatch):
    def fit(self, callbacks):
        callbacks[0].set_params({})
        callbacks[0].on_train_begin()

    monkeypatch.setattr(keras.Model, "fit", fit)
    with pytest.raises(RuntimeError, match="cannot follow `fit` in this Keras"):
        keras.Sequential().fit([ExactResume(tmp_path)])
