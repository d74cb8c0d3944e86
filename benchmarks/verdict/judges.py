"""The three ways to get a verdict on a case: `run`, `explain` and `check`."""

import contextlib
import io
import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from benchmarks.warm_start import stop_if_interrupted
from gpu_matrix import cli
from gpu_matrix.check import wording
from gpu_matrix.check.comparing import Checker
from gpu_matrix.check.preparing import Side
from gpu_matrix.check.records import CHECK_FILE, load_check
from gpu_matrix.environments import programs, script_files
from gpu_matrix.environments.host import Host, scratch_for
from gpu_matrix.environments.options import HostOptions
from gpu_matrix.environments.sides import Sides, resolve_sides
from gpu_matrix.errors import InputError
from gpu_matrix.matrix.records import load_summary
from gpu_matrix.protocol import Limits
from gpu_matrix.replay.explanation import EXPLANATION_FILE, load_explanation
from gpu_matrix.replay.wording import differences
from gpu_matrix.stored import save

# By seed. Keras 2 draws other random numbers than Keras 3, and Keras 3.11 the same ones.
VERSIONS_AND_DEVICES = {0: (["2.20", "2.22"], 2), 1: (["2.15", "2.22"], 2), 2: (["2.22"], 4)}
# By seed, the old side of a program.
REQUIREMENTS = {0: ("tensorflow==2.22.*", "keras==3.13.*"), 1: ("tensorflow==2.15.*",)}
NEWER = ("tensorflow==2.22.*", "keras==3.16.*")
WITHOUT_ACCURACY = {"regression", "two_heads", "variational", "own_step", "binary"}
# The programs are short, and no step of theirs may be left out because the machine is busy.
SECONDS = 1800


class Verdict(NamedTuple):
    causes: list[str]  # of a different computation
    other_failures: list[str]
    notes: list[str]

    def is_right(self, expected: str | None) -> bool:
        """Whether the expected cause is named, if there is one, and nothing else is blamed."""
        if expected is None:
            return not (self.causes or self.other_failures)
        is_located = bool(self.causes) and all(expected in cause for cause in self.causes)
        return is_located and not self.other_failures


def run(file: Path, name: str, seed: int, out: Path) -> Verdict:
    if not (out / "summary.json").exists():
        _command(["run"], file, name, seed, out)
    summary = load_summary(out)
    failed = [check for check in summary.checks if not check.passed]
    return Verdict(
        [check.message for check in failed if check.kind == "computation"],
        [check.message for check in failed if check.kind != "computation"],
        summary.notes,
    )


def explain(file: Path, name: str, seed: int, out: Path) -> Verdict:
    """It replays plain Keras in the two versions, or with one version against the wrapper."""
    versions, devices = VERSIONS_AND_DEVICES[seed]
    cells = [f"tf{version}-plain-{name}" for version in versions]
    if len(cells) == 1:
        cells.append(f"tf{versions[0]}-gpu{devices}-{name}")
    stored = out / "explain" / "_".join(cells) / EXPLANATION_FILE
    printed = "" if stored.exists() else _command(["explain", *cells], file, name, seed, out)
    if not stored.exists():
        return Verdict([], printed.splitlines()[-1:] or ["The replay did not finish."], [])
    found = load_explanation(stored)
    return Verdict([f"{d.source}: {d.text}" for d in differences(found)], [], found.not_compared)


def check(file: Path, name: str, seed: int, out: Path) -> Verdict:
    if not (out / CHECK_FILE).exists():
        options, sides = HostOptions(backend="venv", out=out), _sides(seed)
        with scratch_for(out) as scratch, contextlib.closing(Host(options, scratch)) as host:
            spec = replace(programs.locate(file.name, file.parent), arguments=[name, str(seed)])
            files = script_files.find_files(spec, out)
            old, new = (Side(packages, files) for packages in (sides.old, sides.new))
            checker = Checker(host, file.name, host.out, Limits(SECONDS), SECONDS)
            try:
                result = checker.compare(old, new, reproduces=lambda _: False)
            except InputError as error:
                return Verdict([], [str(error)], [])
        save(result, out / CHECK_FILE)
        (out / "check.txt").write_text(wording.as_text(result) + "\n")
    result = load_check(out)
    return Verdict(
        [f"{each.source}: {each.text}" for each in result.changes if each.cause],
        [*(each.source for each in result.changes if not each.cause), *result.not_compared],
        result.notes,
    )


@cache
def _sides(seed: int) -> Sides:
    return resolve_sides(REQUIREMENTS[seed], NEWER, python=None, cuda=False, in_venv=True)


def _command(words: list[str], file: Path, name: str, seed: int, out: Path) -> str:
    """Run `gpu-matrix` on a matrix of one workload, and return what it printed."""
    versions, devices = VERSIONS_AND_DEVICES[seed]
    is_faulty = file.stem == "faulty"
    metric = "loss" if is_faulty or name in WITHOUT_ACCURACY else "accuracy"
    matrix = {
        "tensorflow": versions,
        "gpus": 1 if is_faulty else devices,
        "workloads": [{"name": name, "file": str(file), "function": name, "metric": metric}],
        **{"tests": "none", "batch_size": 32, "epochs": 5, "seed": seed},
    }
    out.mkdir(parents=True, exist_ok=True)
    (out / "matrix.yaml").write_text(json.dumps(matrix))
    arguments = ["--matrix", str(out / "matrix.yaml"), "--out", str(out), "--backend", "venv"]
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        code = cli.main([*words, *arguments])
    (out / "printed.txt").write_text(printed.getvalue())
    stop_if_interrupted(code, out)
    return printed.getvalue()
