from pathlib import Path

import pytest

from gpu_matrix.check import command as check
from gpu_matrix.cli import main

SIDES = ["--old", "keras==3.8.0", "--new", "keras"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_everything_after_the_dashes_goes_to_the_script(monkeypatch):
    seen = []
    monkeypatch.setattr(check, "check_upgrade", lambda options, *_: seen.append(options) or 0)
    assert main(["bisect", "a.py", *SIDES, "--old", "b.txt", "--", "--out", "--", "-h"]) == 0
    (options,) = seen
    assert (options.old.requirements, options.bisect) == (("keras==3.8.0", "b.txt"), True)
    assert options.arguments == ("--out", "--", "-h")


@pytest.mark.parametrize(
    ("script", "more", "message"),
    [
        ("absent.py", [], "Cannot read the script absent.py"),
        ("broken.py", [], "broken.py is not a Python script"),
        ("absent.ipynb", [], "Cannot read the notebook absent.ipynb"),
        ("broken.ipynb", [], "broken.ipynb is a damaged notebook"),
        ("train", [], "train is neither a file nor a command"),
        ("-mpackage.absent", [], "The package package has no module package.absent"),
        ("-mtrain.py", [], "is not the name of a module"),
        ("train.py", ["--old", "uv.lock"], "uv.lock is damaged"),
        ("train.py", ["--old", "tensorflow==2.9.1"], "A check goes back to TensorFlow 2.12"),
        ("train.py", ["--old-ref", "main"], "--old-ref needs a git checkout"),
        ("train.py", ["--new-env", "TF_ENABLE_ONEDNN_OPTS"], "takes NAME=VALUE"),
        ("train.py", ["--new-env", "CUDA_VISIBLE_DEVICES=1"], "--old-gpus and --new-gpus"),
        ("train.py", ["--new", "absent.txt"], "there is no requirements file absent.txt"),
    ],
)
def test_bad_input_is_refused_before_anything_is_installed(script, more, message, capsys):
    Path("broken.py").write_text("print 'a'")
    Path("train.py").touch()
    Path("broken.ipynb").write_text('{"cells": [')
    Path("uv.lock").write_text("<<<<<<< HEAD")
    Path("package").mkdir()
    Path("package/__init__.py").touch()
    assert main(["check", script, *SIDES, *more]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.fixture
def options(monkeypatch):
    seen = []
    monkeypatch.setattr(check, "check_upgrade", lambda options, *_: seen.append(options) or 0)
    return lambda *words: main(["check", *words]) or seen[-1]


def test_something_must_differ_but_it_need_not_be_a_package(options, capsys):
    assert options("a.py") == 2 and "Say what would change" in capsys.readouterr().err
    found = options("-m", "a.b", "--new-gpus", "4", "--old-env", "A=b=c")
    assert (found.program, found.old.devices, found.new.devices) == ("-m a.b", 1, 4)
    assert (found.old.variables, options("a.py", "--old-gpus", "0").old.devices) == (
        {"A": "b=c"},
        0,
    )


SETTINGS = """[tool.gpu-matrix]
program = "train.py"
args = "--name 'a b'"
budget = "20s"
[[tool.gpu-matrix.accept]]
cause = "the loss"
reason = "reviewed"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_pyproject_holds_the_program_and_the_command_line_goes_first(options, encoding):
    Path("pyproject.toml").write_text(SETTINGS, encoding, newline="\r\n")
    found = options("--old-ref", "main")
    assert (found.program, found.arguments, found.budget_seconds) == (
        "train.py",
        ("--name", "a b"),
        20,
    )
    assert [entry.reason for entry in found.accept] == ["reviewed"]
    assert options("--old-ref", "main", "--").arguments == ()
    assert options("other.py", "--old-ref", "main").arguments == ()


@pytest.mark.parametrize(
    ("typed", "wrong", "message"),
    [
        ("program", "programme", "tool.gpu-matrix.programme: there is no such key"),
        ('"20s"', '"soon"', "budget: 'soon' is not a time limit"),
        ('reason = "reviewed"', "", "accept.reason: Field required"),
        ("reviewed", "say here why this is acceptable", "replace the `reason`"),
        ("]]", "]", "pyproject.toml is damaged"),
    ],
)
def test_a_wrong_setting_is_named(options, capsys, typed, wrong, message):
    Path("pyproject.toml").write_text(SETTINGS.replace(typed, wrong))
    assert options("--old-ref", "main") == 2 and message in capsys.readouterr().err
