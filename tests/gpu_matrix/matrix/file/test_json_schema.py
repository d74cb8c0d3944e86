"""Editors take what the reader takes, and mark its usual mistakes."""

import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft7Validator, Draft202012Validator
from ruamel.yaml import YAML

from gpu_matrix import assets
from gpu_matrix.cli import main
from gpu_matrix.errors import MatrixFileError
from gpu_matrix.matrix.file import schema_for_editors

from .test_reading import CLEAN, EVERY_KEY, SAME_AS_CLEAN

SCHEMA = json.loads(schema_for_editors())
MANUAL = (assets.ROOT / "docs/reference/matrix-file.md").read_text()
SPELLINGS = ("unquoted", "quoted counts", "no brackets", "prefixes", "blank sections")
VALID = [
    EVERY_KEY,
    assets.DEFAULT_MATRIX.read_text(),
    *re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL),
    *(SAME_AS_CLEAN[name].removesuffix("---\n") for name in SPELLINGS),
    CLEAN + "floor: 99%\ntolerance: 1%\ntimeout: 90\nonednn: off\nprofiles: {nightly: }",
    CLEAN + "workloads: {script: a.py, args: [--rate, 0.1], data: [x], goal: lower}",
]
MISTAKES = [
    "exlude: []",
    "epochs: 0",
    "epochs: many",
    "tests: some",
    "workers: []",
    "python: '3.9'",
    "floor: high",
    "tolerance: -1",
    "tolerance: {plan: 0.1}",
    "profiles: {quick: {epoch: 2}}",
    "include: {tensorflow: {keras: tf-keras}}",
    "include: {tensorflow: banana}",
    "workloads: [{file: a.py, goal: best}]",
    "accept: [{cause: x}]",
]


def marks(text):
    content = YAML(typ="safe").load(text)
    # Many editors still apply the older draft, whatever the schema says.
    editors = (Draft7Validator(SCHEMA), Draft202012Validator(SCHEMA))
    return [not editor.is_valid(content) for editor in editors]


@pytest.mark.parametrize("text", VALID, ids=range(len(VALID)))
def test_a_file_that_the_reader_takes_has_no_marks(load, text):
    assert load(text).all_cells
    assert not any(marks(text))


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_is_marked(load, line):
    with pytest.raises(MatrixFileError):
        load(CLEAN + line)
    assert all(marks(CLEAN + line))


def test_every_key_is_described():
    Draft202012Validator.check_schema(SCHEMA)
    for section in (SCHEMA, *SCHEMA["$defs"].values()):
        assert all(key.get("description") for key in section["properties"].values())


def test_the_committed_schema_is_current():
    committed = json.loads((assets.ROOT / "matrix.schema.json").read_text())
    assert committed == SCHEMA, "run `gpu-matrix schema > matrix.schema.json`"


def test_init_writes_the_schema_that_its_matrix_names(tmp_path, capsys):
    assert main(["init", str(tmp_path)]) == 0
    text = Path(tmp_path, "matrix.yaml").read_text()
    named = re.match(r"# yaml-language-server: \$schema=(\S+)", text)[1]
    capsys.readouterr()
    assert main(["schema"]) == 0
    assert (tmp_path / named).read_text() == capsys.readouterr().out
    assert not any(marks(text))
