"""The real command on whole projects, as a new user would run it."""

import shutil
import subprocess
from pathlib import Path

import pytest

from gpu_matrix import assets
from gpu_matrix.check.records import load_check
from gpu_matrix.cli import main
from gpu_matrix.environments import installers, sources
from gpu_matrix.environments.sides import resolve_sides
from gpu_matrix.matrix.records import load_summary
from tests.gpu_matrix.repositories import commit, snapshot, write

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

PROJECTS = Path(__file__).with_name("projects")
EXAMPLES = Path(__file__).parents[3] / "examples"
NEWEST = ["--old", "tensorflow==2.22.0", "--old", "keras==3.16.0"]


@pytest.fixture
def enter(tmp_path, monkeypatch):
    return lambda folder: monkeypatch.chdir(shutil.copytree(folder, tmp_path / "my project"))


@pytest.fixture
def check(tmp_path):
    def run(*words, code, name="check", backend="venv"):
        before, options = snapshot(), ["--backend", backend, "--out", str(tmp_path / "out")]
        assert main([name, *options, *words]) == code
        assert snapshot() == before
        return load_check(tmp_path / "out" / "check")

    return run


def replace_in(file, old, new):
    assert old in Path(file).read_text()
    Path(file).write_text(Path(file).read_text().replace(old, new))


def test_a_notebook_with_k_fold_validation(enter, check):
    enter(PROJECTS / "k_fold")
    found = check("notebooks/k_fold.ipynb", "--new", "keras==3.16.0", code=1)
    assert [change.source for change in found.changes] == ["layer dense (Dense)"]
    assert (found.fits[0].where, found.ended) == ("k_fold.ipynb cell 5, line 6", True)


def test_a_package_with_a_command_and_a_tape_loop(enter, check):
    enter(PROJECTS / "package")
    found = check("spirals-train", "--new", "keras==3.16.0", code=0)
    assert [(call.where, call.steps) for call in found.fits] == [("src/spirals/train.py:26", 32)]
    assert found.timing.turns >= 3


def test_a_gan(enter, check):
    enter(PROJECTS / "gan")
    found = check("gan.py", "--new", "keras==3.16.0", code=0)
    assert (found.fits[0].steps, found.fits[-1].saved.outcome) == (24, "same")


def test_inference_from_an_h5_file_of_tensorflow_2_12(enter, check):
    enter(PROJECTS / "inference")
    old = resolve_sides([], [], python=None, cuda=False, in_venv=True).old
    check("make_model.py", "--new", "tensorflow==2.13.1", code=0)
    python = next(assets.cache_dir().glob(f"venvs/{old.software.name}-*/bin/python"))
    subprocess.run([python, "make_model.py"], check=True)
    found = check("predict.py", "--new", "tensorflow==2.22.0", code=0)
    assert [call.kind for call in found.fits] == ["load_model", "predict"] and found.timing


def test_fine_tuning_with_hugging_face(enter, check):
    enter(PROJECTS / "hugging_face")
    upgrade = ["--new", "tensorflow==2.20.0", "--new", "tf-keras==2.20.1"]
    found = check("fine_tune.py", *upgrade, "--network", code=0)
    assert found.new.startswith("tf-keras 2.20.1") and found.fits[0].steps >= 3


@pytest.mark.parametrize("backend", ["venv", pytest.param("docker", marks=pytest.mark.docker)])
def test_a_commit_that_only_refactors_is_the_same_and_one_that_changes_is_located(
    enter, check, untimed, backend, request
):
    if backend == "docker":
        request.getfixturevalue("base_image")
    enter(PROJECTS / "package")
    replace_in("src/spirals/train.py", "np.random.randn(256, 2)", 'np.loadtxt("data/x.txt")')
    commit({".gitignore": "data"})
    write({"data/x.txt": "\n".join(f"{at % 7 - 3} {at % 5 - 2}" for at in range(64))})
    replace_in("src/spirals/model.py", "self.hidden", "self.body")
    replace_in("src/spirals/model.py", "Dense(2)", 'Dense(2, name="logits")')
    found = check("-m", "spirals.train", "--old-ref", "main", code=0, backend=backend)
    assert (found.packages, list(found.settings)) == ({}, ["code"])
    replace_in("src/spirals/model.py", '"tanh"', '"relu"')
    found = check("src/spirals/train.py", "--old-ref", "main", code=1, backend=backend)
    assert [change.source for change in found.changes] == ["layer dense (Dense)"]


def test_the_edit_that_a_finding_shows_makes_four_devices_train_as_one(
    enter, check, untimed, tmp_path
):
    enter(EXAMPLES / "mirrored")
    devices = ["train.py", "--old-gpus", "1", "--new-gpus", "4"]
    sources = [change.source for change in check(*devices, code=1).changes]
    assert sources == ["layer batch_normalization (BatchNormalization)", "optimizer (SGD)"]
    subprocess.run(["git", "apply", tmp_path / "out/check/wrapper.patch"], check=True)
    assert "scope" not in Path("train.py").read_text()
    found = check(*devices, code=0)
    assert any("on all 4 devices. 100% of its matrix work" in note for note in found.notes)


def test_a_matrix_runs_a_modules_own_strategy_on_each_device_count(enter, tmp_path):
    enter(EXAMPLES / "mirrored")
    rows = 'tensorflow: "2.22"\ngpus: [1, 2]\ntests: none\ntolerance: {plain: 9}\n'
    write({"matrix.yaml": rows + "workloads: [{script: -m train, metric: loss}]"})
    assert main(["run", "--backend", "venv", "--out", str(tmp_path / "out")]) == 1
    failed = [each for each in load_summary(tmp_path / "out").checks if not each.passed]
    assert {(each.cells[1], *each.to_accept.between) for each in failed} == {
        ("tf2.22-gpu2-train", "tf2.22", "strategy")
    }
    assert "BatchNormalization" in failed[0].message


KNOWN = """
import os
import numpy as np
from tensorflow import keras

remedy, layers = os.environ.get("REMEDY"), keras.layers
factor = 0.01 * {"multiply": 8, "divide": 1 / 8}.get(remedy, 1)
as_in_keras_2 = {"recurrent_activation": lambda x: keras.ops.clip(0.2 * x + 0.5, 0, 1)}
gates = as_in_keras_2 if remedy == "divide" else {}
penalised = layers.Dense(2, activity_regularizer=keras.regularizers.L2(factor))
x = np.random.normal(size=(16, 3, 4, 1)).astype("float32")
"""
FROM_KERAS_2 = """
stack = [layers.ConvLSTM1D(1, 2, **gates), layers.Flatten()]
model = keras.Sequential([keras.Input((3, 4, 1)), *stack, penalised])
model.compile("sgd" if os.environ.get("ONLY_LAYERS") else "nadam", "mse")
model.fit(x, x[:, 0, :2, 0], 8, verbose=0)
"""
TO_THE_NEWEST = """
x[::2, 2:] = 0
stack = [layers.Masking(), layers.LSTM(2, return_sequences=True), layers.LSTM(2)]
model = keras.Sequential([keras.Input((3, 4)), *stack, penalised])
model.compile("sgd", "mse")
model.fit(x[..., 0], x[:, 0, :2, 0], 8, verbose=0)
"""


def test_the_remedies_for_keras_3_give_the_results_of_keras_2(
    check, untimed, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path.joinpath("project").mkdir() or tmp_path / "project")
    write({"train.py": KNOWN + FROM_KERAS_2, "requirements.txt": "tensorflow==2.15.1"})
    upgrade = ["train.py", "--new", "tensorflow==2.22.0", "--new", "keras==3.13.2"]
    advice = [change.known for change in check(*upgrade, code=1).changes]
    for each, words in zip(advice, ("0.2 * x + 0.5", "divide the", "tf-keras"), strict=True):
        assert words in each and "in Keras 3.0." in each
    check(*upgrade, "--new-env", "TF_USE_LEGACY_KERAS=1", code=0)
    monkeypatch.setenv("ONLY_LAYERS", "1")
    check(*upgrade, "--new-env", "REMEDY=divide", code=0)


def test_the_remedies_for_keras_3_16_give_the_results_of_3_13(
    check, untimed, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path.joinpath("project").mkdir() or tmp_path / "project")
    write(
        {"train.py": KNOWN + TO_THE_NEWEST, "requirements.txt": "tensorflow==2.22.0\nkeras==3.13.2"}
    )
    masks, penalty = (c.known for c in check("train.py", "--new", "keras==3.16.0", code=1).changes)
    assert "keep `keras<3.16`" in masks and "Keras 3.14." in penalty and "multiply the" in penalty
    check("train.py", "--new", "keras>=3.14,<3.16", "--new-env", "REMEDY=multiply", code=0)


def test_poetrys_own_export_reads_its_lock(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = '[tool.poetry]\npackage-mode = false\n[tool.poetry.dependencies]\npython = "^3.11"\n'
    write({"pyproject.toml": table + 'six = "1.16.0"'})
    installers.uv(
        ["tool", "run", *sources._POETRY, "lock"], variables={"POETRY_VIRTUALENVS_CREATE": "0"}
    )
    for file in map(Path, ("pyproject.toml", "poetry.lock")):
        file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    before = snapshot()
    [line] = sources.read("--old", "poetry.lock", "3.11").lines
    assert line.text.startswith("six==1.16.0") and line.hashes and snapshot() == before
