"""Measures how often `check --max-slowdown 1.1` cries wolf, and how often it misses 25%.

    python -m benchmarks.compare.check_alarms

Half of the checks are of a program that is bound by its model, and half by its input pipeline.
Finished checks are kept, so the command resumes.
"""

import argparse
import contextlib
import io
from pathlib import Path

from benchmarks import warm_start
from gpu_matrix import cli
from gpu_matrix.check.records import CHECK_FILE, load_check

PROGRAM = Path(__file__).with_name("slowed_program.py")
PACKAGES = ["--old", "tensorflow==2.22.0", "--old", "keras==3.16.0", "--backend", "venv"]


def check(out, bound_by, is_slower):
    if not (out / "check" / CHECK_FILE).exists():
        sides = ["--old-env=FAULT=none", f"--new-env=FAULT={bound_by if is_slower else 'no'}"]
        options = [*PACKAGES, *sides, "--max-slowdown=1.1", f"--out={out}", "--", bound_by]
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            warm_start.stop_if_interrupted(cli.main(["check", str(PROGRAM), *options]), out)
    return load_check(out / "check")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--equal", type=int, default=50)
    parser.add_argument("--slower", type=int, default=10)
    parser.add_argument("--out", type=Path, default=Path("build/check-alarms"))
    args = parser.parse_args()
    warm_start.install()
    for name, count in (("slower", args.slower), ("equal", args.equal)):
        checks = [
            check(args.out / f"{name}-{at}", ("work", "pipeline")[at % 2], name == "slower")
            for at in range(count)
        ]
        alarms = sum(any(change.kind == "slowdown" for change in each.changes) for each in checks)
        ratios = sorted(each.timing.ratio for each in checks if each.timing) or [0]
        print(
            f"{name}: {alarms} of {count} raise an alarm, and {sum(c.is_unknown for c in checks)} "
            f"are UNKNOWN. The ratios are {ratios[0]:.2f} to {ratios[-1]:.2f}."
        )


if __name__ == "__main__":
    main()
