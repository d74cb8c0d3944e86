from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpu_matrix.check import command, preparing
from gpu_matrix.check.comparing import Checker
from gpu_matrix.check.records import load_check
from gpu_matrix.cli import main
from gpu_matrix.environments.pins import Pin
from gpu_matrix.environments.resolving import Resolved
from gpu_matrix.environments.sides import Sides

OLD, NEW = (
    Resolved({"tensorflow": Pin("tensorflow", "2.22.0"), "keras": Pin("keras", k)})
    for k in ("3.1.0", "3.2.0")
)
FOLDER = Path("artifacts/check")


@pytest.fixture
def untimed(monkeypatch):
    def checker(*args, **kwargs):
        return replace(Checker(*args, **kwargs), times_steps=False)

    monkeypatch.setattr(command, "Checker", checker)


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Runs the command on train.py, between OLD and NEW. Nothing is resolved or installed."""
    (tmp_path / "my project").mkdir()
    monkeypatch.chdir(tmp_path / "my project")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(preparing, "resolve_sides", lambda *_, **__: Sides(OLD, NEW, []))
    Path("train.py").touch()

    def run(*options, name="check"):
        code = main([name, "train.py", "--old", "a", "--new", "b", "--backend", "venv", *options])
        out, err = capsys.readouterr()
        stored = load_check(FOLDER) if (FOLDER / "check.json").exists() else None
        return SimpleNamespace(code=code, out=out, err=err, stored=stored)

    return run
