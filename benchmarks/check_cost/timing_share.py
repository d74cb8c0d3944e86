"""Measures how much timing the steps adds to a check, in turns with checks that leave it out.

python -m benchmarks.check_cost.timing_share readme ten_fits
"""

import argparse
import contextlib
import io
import tempfile
import time
from dataclasses import replace
from statistics import median
from unittest import mock

from benchmarks.check_cost.__main__ import CASES
from gpu_matrix import cli
from gpu_matrix.check import command
from gpu_matrix.check.comparing import Checker


def seconds_of_a_check(case: str, times_steps: bool) -> float:
    script, sides, arguments = CASES[case]

    def checker(*args, **kwargs):
        return replace(Checker(*args, **kwargs), times_steps=times_steps)

    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(command, "Checker", checker),
        contextlib.chdir(script.parent),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        contextlib.redirect_stderr(io.StringIO()),
    ):
        started = time.monotonic()
        cli.main(["check", script.name, *sides, "--backend=venv", f"--out={out}", "--", *arguments])
        seconds = time.monotonic() - started
    assert ("Time of a step" in printed.getvalue()) == times_steps, printed.getvalue()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for case in args.cases:
        seconds_of_a_check(case, times_steps=False)  # This builds the environments.
        pairs = [
            (seconds_of_a_check(case, True), seconds_of_a_check(case, False))
            for _ in range(args.rounds)
        ]
        added = sorted(timed / untimed - 1 for timed, untimed in pairs)
        print(
            f"{case}: timing adds {median(added):.0%} ({added[0]:.0%} to {added[-1]:.0%}) "
            f"to {median(untimed for _, untimed in pairs):.0f} s."
        )


if __name__ == "__main__":
    main()
