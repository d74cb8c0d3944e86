"""Does `check --old-gpus 1 --new-gpus 4` locate what MirroredStrategy changes, and nothing else?

    python -m benchmarks.strategies

Plain runs on 1 and on 4 logical devices decide which programs differ. It resumes.
"""

import argparse
import json
import re
import subprocess
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from benchmarks import warm_start
from benchmarks.verdict.__main__ import cases
from gpu_matrix import assets
from gpu_matrix.check import wording
from gpu_matrix.check.comparing import Checker
from gpu_matrix.check.preparing import Side
from gpu_matrix.check.records import load_check
from gpu_matrix.environments import programs, script_files
from gpu_matrix.environments.host import Host, scratch_for
from gpu_matrix.environments.options import HostOptions
from gpu_matrix.environments.sides import resolve_sides
from gpu_matrix.protocol import Limits
from gpu_matrix.stored import save

PROGRAMS = Path(__file__).with_name("programs.py").resolve()
KERAS = {"2": ["tensorflow==2.15.1"], "3": ["tensorflow==2.22.0", "keras==3.16.0"]}
ROUNDING = 1e-5
SECONDS = 1800  # No step may be left out because the machine is busy.


def plain_gaps(host, packages, file):
    """By program: the largest gaps in the weights and in the logs, or the name of an error."""
    if not file.exists():
        name = host.prepare(packages.software).removeprefix("venv:")
        python = assets.cache_dir() / "venvs" / name / "bin" / "python"
        command = [python, PROGRAMS, "--plain", *cases(PROGRAMS)]
        file.write_bytes(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    return json.loads(file.read_text().splitlines()[-1])


def checked(host, packages, name, file):
    if not file.exists():
        spec = replace(programs.locate(PROGRAMS.name, PROGRAMS.parent), arguments=[name])
        files = script_files.find_files(spec, host.out)
        checker = Checker(host, PROGRAMS.name, file.with_suffix(""), Limits(SECONDS), SECONDS)
        check = checker.compare(*(Side(packages, files, devices=count) for count in (1, 4)))
        save(check, file)
        file.with_suffix(".txt").write_text(wording.as_text(check) + "\n")
    return load_check(file)


def is_right(check, gaps, pattern):
    if isinstance(gaps, str):
        return any(each.kind == "crash" and gaps in each.text for each in check.changes)
    if max(gaps) <= ROUNDING:
        return check.ended and not (check.changes or check.is_unknown)
    return any(re.search(pattern, each.source) for each in check.changes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keras", nargs="+", choices=KERAS, default=list(KERAS))
    parser.add_argument("--only", nargs="+", choices=cases(PROGRAMS), default=cases(PROGRAMS))
    parser.add_argument("--out", type=Path, default=Path("build/strategies"))
    args, outcomes = parser.parse_args(), []
    warm_start.install()
    options = HostOptions(backend="venv", out=args.out)
    with scratch_for(args.out) as scratch, closing(Host(options, scratch)) as host:
        for keras in args.keras:
            packages = resolve_sides(KERAS[keras], [], python=None, cuda=False, in_venv=True).old
            plain = plain_gaps(host, packages, host.out / f"plain-{keras}.json")
            for name in args.only:
                check = checked(host, packages, name, host.out / f"{name}-{keras}.json")
                gaps = plain[name]
                outcomes.append(is_right(check, gaps, cases(PROGRAMS)[name]))
                truth = (
                    gaps if isinstance(gaps, str) else "weights {:.1g}, logs {:.1g}".format(*gaps)
                )
                found = "; ".join(each.source for each in check.changes) or wording.verdict(check)
                print(f"Keras {keras}, {name} ({truth}): {found}{'' if outcomes[-1] else ' WRONG'}")
    print(f"{sum(outcomes)} of {len(outcomes)} verdicts are right (simulated devices).")


if __name__ == "__main__":
    main()
