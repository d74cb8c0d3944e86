"""What was released keeps working: import paths, arguments, flags and stored formats.

names.txt has a line for each released module: its path, and its names with their parameters.
"""

import argparse
import importlib
import inspect
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpu_matrix.cli import build_parser
from gpu_matrix.formats.explanation import Comparison, load_explanation
from gpu_matrix.formats.history import History
from gpu_matrix.formats.records import load_result, load_summary
from gpu_matrix.formats.stored import load
from gpu_matrix.formats.upgrade import load_check
from gpu_matrix.matrix.file import load_matrix

TESTS = Path(__file__).parents[1]
MODULES = [line.split() for line in Path(__file__).with_name("names.txt").read_text().splitlines()]
SELECTION = "--matrix --profile --only"
LAUNCH = "--backend --require-gpu --data --out"
FLAGS = {
    "check": "--old --new --backend --out --timeout",
    "bisect": "--old --new --backend --out --timeout",
    "run": f"{SELECTION} {LAUNCH} --resume --initial-weights",
    "list": f"{SELECTION} --format",
    "init": "",
    "report": "--out",
    "compare": "--threshold --tolerance --allow-incomparable",
    "explain": f"--matrix --profile {LAUNCH} --steps --max-mib",
    "publish": "--out --site",
    "merge": f"{SELECTION} --out --require-gpu",
    "pipeline": f"{SELECTION} --label --install --branch --check",
    "doctor": f"{SELECTION} --out --require-gpu",
}
TRAIN_RESULT = TESTS / "multi_gpu_bench/train/fixtures/result-v1.json"


@pytest.mark.parametrize("line", MODULES, ids=lambda line: line[0])
def test_every_released_name_imports_and_takes_its_arguments(line):
    module = importlib.import_module(line[0])
    for entry in line[1:]:
        name, _, listed = entry.removesuffix(")").partition("(")
        found = getattr(module, name)
        if listed:
            positional = [each for each in listed.split(",") if not each.endswith("=")]
            signature = inspect.signature(found)
            assert list(signature.parameters)[: len(positional)] == positional, entry
            signature.bind(**dict.fromkeys(listed.replace("=", "").split(",")))


def test_an_old_path_gives_the_same_module_in_every_spelling():
    script = """
import gpu_matrix, gpu_matrix.matrix.cells as cells, gpu_matrix.cli.arguments as arguments
assert gpu_matrix.cells is cells
from gpu_matrix.commands import options
import gpu_matrix.matrix_file.schema as old, gpu_matrix.matrix.file.schema as new
assert options is arguments and old is new and new.__spec__.name == new.__name__
assert not hasattr(gpu_matrix, "never_released")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("command", FLAGS)
def test_every_released_flag_is_known(command):
    [commands] = [a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction)]
    assert set(FLAGS[command].split()) <= set(commands.choices[command]._option_string_actions)


def test_every_released_flag_of_multi_gpu_train_is_known():
    from multi_gpu_bench.train.settings import parse

    assert set(json.loads(TRAIN_RESULT.read_text())["settings"]) <= set(parse([]).as_json())


def read_checkpoint(path):
    from multi_gpu.callbacks.checkpoint import decode

    return decode(path.read_bytes()).variables


FORMATS = {
    "gpu_matrix/matrix/file/format-1.yaml": lambda path: load_matrix(path).all_cells,
    "gpu_matrix/formats/fixtures/run-v1/summary.json": lambda path: load_summary(path).cells,
    "gpu_matrix/formats/fixtures/run-v1/tf2.22-gpu2": lambda path: load_result(path).metric_value,
    "gpu_matrix/report/history-1.json": lambda path: load(History, path).runs,
    "gpu_matrix/explain/fixtures/explanation-v1.json": lambda path: load_explanation(path).causes,
    "gpu_matrix/explain/fixtures/comparison-v1.json": lambda path: load(Comparison, path).sites,
    "gpu_matrix/upgrade/fixtures/check-v1.json": lambda path: load_check(path).changes[0].boundary,
    "multi_gpu/callbacks/fixtures/checkpoint-v1.npz": read_checkpoint,
    "multi_gpu/callbacks/fixtures/checkpoint-v2.npz": read_checkpoint,
    "multi_gpu_bench/cell/fixtures/initial-weights-v1.npz": lambda path: np.load(path).files,
}


@pytest.mark.parametrize("fixture", FORMATS)
def test_every_released_format_has_a_fixture_that_opens(fixture):
    assert FORMATS[fixture](TESTS / fixture)
