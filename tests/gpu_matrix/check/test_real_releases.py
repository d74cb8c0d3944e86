"""The real commands on unedited scripts, between real releases."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from gpu_matrix import assets
from gpu_matrix.check.records import load_check
from gpu_matrix.cli import main
from gpu_matrix.matrix.records import load_summary

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

SCRIPTS = Path(__file__).with_name("scripts")
EXAMPLE = Path(__file__).parents[3] / "examples" / "upgrade"
STYLES = {"tabular": 0, "pipeline": 0, "generator": 0, "pydataset": 0, "fine_tuning": 1}
FILES = dict.fromkeys(STYLES, 0) | {"tabular": 2, "fine_tuning": 1}  # that each one saves
UPGRADE = ["--old", str(EXAMPLE / "requirements.txt"), "--new", "keras==3.16.0"]
BOTH = pytest.mark.parametrize(
    "backend", ["venv", pytest.param("docker", marks=pytest.mark.docker)]
)


@pytest.fixture
def enter(tmp_path, monkeypatch):
    def enter(folder):
        monkeypatch.chdir(shutil.copytree(folder, tmp_path / "my project"))
        return tmp_path / "out"

    return enter


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@BOTH
@pytest.mark.parametrize("style", STYLES)
def test_an_everyday_script_is_checked_and_its_files_stay(style, backend, enter, request):
    if backend == "docker":
        request.getfixturevalue("base_image")
    out, before = enter(SCRIPTS / style), files()
    options = ["--backend", backend, "--out", str(out), "--", "--epochs", "50"]
    assert main(["check", "train.py", *UPGRADE, *options]) == STYLES[style]
    found = load_check(out / "check")
    assert [call.saved.outcome for call in found.fits if call.saved] == ["same"] * FILES[style]
    last_fit = [call.number for call in found.fits if call.kind == "fit"][-1]
    assert [change.call for change in found.changes] == [last_fit] * STYLES[style]
    assert found.ended and not found.not_compared
    assert files() == before


@pytest.mark.readme
def test_the_readmes_example_finds_the_penalty(enter, capsys):
    out, before = enter(EXAMPLE), files()
    options = ["--backend", "venv", "--out", str(out), "--", "--epochs", "50"]
    assert main(["check", "train.py", "--new", "keras==3.16.0", *options]) == 1
    printed = capsys.readouterr().out
    for words in (
        "layer dense (Dense)",
        "The penalty of dense differs",
        "Keras 3.14.",
        "Time of a step",
    ):
        assert words in printed
    assert files() == before


@pytest.mark.readme
def test_the_penalty_is_bisected_and_its_reproducer_stands_alone(enter, capsys):
    out = enter(EXAMPLE)
    ends = [*UPGRADE, "--old", "keras==3.13.1"]  # One release on the way lacks the change.
    options = ["--backend", "venv", "--out", str(out), "--", "--epochs", "1"]
    assert main(["bisect", "train.py", *ends, *options]) == 1
    assert "keras 3.13.2 -> 3.14.0" in capsys.readouterr().out
    found = load_check(out / "check")
    assert found.environments_tried <= 3
    reproducer = found.changes[0].reproducer
    for release, output in (("3.13.2", reproducer.old_output), ("3.14.0", reproducer.new_output)):
        python = next(assets.cache_dir().glob(f"venvs/tf2.22-keras{release}-*/bin/python"))
        assert subprocess.check_output([python, "-I", reproducer.file], text=True) == output
    assert (
        len({re.sub("Keras.*", "", o) for o in (reproducer.old_output, reproducer.new_output)}) == 2
    )


@BOTH
def test_a_script_trains_to_the_same_bits_on_1_2_and_4_devices(backend, enter, request):
    if backend == "docker":
        request.getfixturevalue("base_image")
    out = enter(SCRIPTS / "tabular")
    rows = 'tensorflow: "2.22"\ngpus: [1, 2, 4]\ntests: none\n'
    Path("matrix.yaml").write_text(rows + "workloads: [{script: train.py, args: --epochs 2}]")
    before = files()
    assert main(["run", "--backend", backend, "--out", str(out)]) == 0
    cells = load_summary(out).cells
    assert [len(cell.history["val_accuracy"]) for cell in cells] == [2, 2, 2]
    assert len({cell.weights_sha256 for cell in cells}) == 1
    assert files() == before
