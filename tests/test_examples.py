"""The examples run as their docstrings say, and learn something."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytest.importorskip("tensorflow")

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name):
    """The example's output, and the figures of its `label: number` lines."""
    process = subprocess.run(
        [sys.executable, EXAMPLES / f"{name}.py"],
        env=os.environ | {"MULTI_GPU_SIMULATE": "2"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert "UnsplitWarning" not in process.stderr
    figures = re.findall(r"^([a-z ]+): ([\d.]+)$", process.stdout, re.MULTILINE)
    return process.stdout, {label: float(number) for label, number in figures}


def test_every_example_has_a_test():
    assert all(f"test_{path.stem}" in globals() for path in EXAMPLES.glob("*.*py*"))


def test_quickstart(tmp_path):
    notebook = nbformat.read(EXAMPLES / "quickstart.ipynb", as_version=4)
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "-1", "MULTI_GPU_SIMULATE": ""}
    NotebookClient(notebook, timeout=600).execute(cwd=tmp_path, env=variables)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = "\n".join(each.get("text") or each.data["text/plain"] for each in outputs)
    assert float(re.search(r"training accuracy: ([\d.]+)", shown)[1]) > 0.85
    assert "same as one device (128 rows, simulated devices)" in shown
    assert "The busiest device does 25%" in shown
    assert "UnsplitWarning" not in shown


def test_mnist():
    output, figures = run("mnist")
    assert "same as one device" in output
    assert figures["test accuracy"] > 0.9


def test_stateful_rnn():
    _, figures = run("stateful_rnn")
    assert figures["error of the forecast"] < figures["error of repeating the last value"] / 3


def test_custom_loop():
    _, figures = run("custom_loop")
    assert figures["last loss on one device"] < 1  # Guessing gives ln 32, or 3.5.
    assert figures["last loss on two devices"] == pytest.approx(
        figures["last loss on one device"], abs=1e-4
    )


@pytest.mark.slow
def test_distilgpt2_lora():
    pytest.importorskip("keras_hub")
    output, figures = run("distilgpt2_lora")
    assert figures["last loss"] < figures["first loss"] / 3
    assert "same as one device" in output
    assert "sheep: all is well" in output
