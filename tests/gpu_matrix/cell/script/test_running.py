"""The ways to start a program, each in a process of its own and without TensorFlow."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import nbformat
import pytest

from gpu_matrix.environments.programs import locate
from gpu_matrix.errors import InputError
from tests.gpu_matrix.repositories import write

pytestmark = pytest.mark.fast

RUN = """
import json, sys
from gpu_matrix.cell.script.running import run_script
from gpu_matrix.protocol import ScriptSpec
ending = run_script(ScriptSpec.from_fields(json.loads(sys.argv[1])))
print(f"\\n{ending.outcome} at {ending.where}: {ending.text}")
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(program):
        command = [sys.executable, "-P", "-c", RUN, json.dumps(asdict(locate(program, tmp_path)))]
        return subprocess.run(
            command, capture_output=True, text=True, check=True
        ).stdout.splitlines()[-1]

    return run


@pytest.mark.parametrize(
    "program", ["-m app.cli.train", "-m app", "src/app/cli/train.py", "app-train"]
)
def test_a_module_of_a_package_runs_however_it_is_named(run, program):
    main = "def main():\n    raise ValueError(NAME)\nif __name__ == '__main__':\n    main()"
    write(
        {
            "pyproject.toml": '[project.scripts]\napp-train = "app.cli.train:main"',
            "src/app/__init__.py": "NAME = 'found'",
            "src/app/__main__.py": "from .cli import train\ntrain.main()",
            "src/app/cli/train.py": f"from .. import NAME\n{main}",
        }
    )
    assert run(program) == "crashed at src/app/cli/train.py:3: ValueError: found"


def test_a_module_that_is_nowhere_is_refused(run):
    assert run("-m nobody.has") == "refused at None: There is no such module."


def notebook(*sources, version=4, **saved_as):
    cells = [nbformat.v4.new_markdown_cell("Title"), *map(nbformat.v4.new_code_cell, sources)]
    text = nbformat.writes(nbformat.v4.new_notebook(cells=cells), version)
    Path("notebooks").mkdir()
    Path("notebooks/a.ipynb").write_text(text, **saved_as)
    return "notebooks/a.ipynb"


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("\r\n\r\nx = 1\r\n1 / 0", 4),
        ("%%time\n!true\n1 / 0", 3),
        ("x = 1\n%time 1 / 0", 2),
        ("\n%cd ..\nfail()", 0),
    ],
)
def test_a_crash_in_a_notebook_has_its_cell_and_line(run, source, line):
    ending = run(
        notebook("def fail():\n    1 / 0", source, version=3, encoding="utf-8-sig", newline="\r\n")
    )
    where = f"cell 3, line {line}" if line else "cell 2, line 2"
    assert ending == f"crashed at a.ipynb {where}: ZeroDivisionError: division by zero"


def test_a_notebook_starts_in_its_folder_and_installs_nothing(run, tmp_path, monkeypatch):
    """If any installer ran, it would leave a file."""
    write(
        {
            "bin/pip": f"#!/bin/sh\ntouch {tmp_path}/installed",
            "lib/pip.py": f"open('{tmp_path}/installed', 'w')",
        }
    )
    Path("bin/pip").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}/lib")
    ways = [
        "!pip install a && touch after",
        "%pip install a",
        "%conda install a",
        "%%bash\npip install a",
    ]
    ways += ["import subprocess as s, sys\ns.check_call([sys.executable, '-m', 'pip', 'install'])"]
    assert run(notebook(*ways)) == "ended at None: "
    assert Path("notebooks/after").exists() and not Path("installed").exists()


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"nbformat": 4}',
        '{"nbformat": 9, "cells": []}',
        '{"nbformat": 4, "cells": [1]}',
        '{"nbformat": 4, "metadata": {}, "cells": [{"cell_type": "Code", "metadata": {}}]}',
    ],
)
def test_a_damaged_notebook_is_named(tmp_path, text):
    (tmp_path / "a.ipynb").write_text(text)
    with pytest.raises(InputError, match=r"^a.ipynb is a damaged notebook: [^\n]+$"):
        locate("a.ipynb", tmp_path)


def test_a_script_that_can_do_without_its_relative_import_stays_a_script(run):
    source = "try:\n    from . import b\nexcept ImportError:\n    import b\nassert not __package__"
    write({"v1.0/a.py": source, "v1.0/b.py": ""})
    assert run("v1.0/a.py") == "ended at None: "
