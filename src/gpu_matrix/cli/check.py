"""gpu-matrix check, and gpu-matrix bisect"""

import math
import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from gpu_matrix.check.options import (
    DEFAULT_TIMEOUT_SECONDS,
    MOST_DEVICES,
    CheckOptions,
    SideOptions,
)
from gpu_matrix.check.settings import Settings, load_settings
from gpu_matrix.cli import arguments
from gpu_matrix.environments import programs, project, script_variables
from gpu_matrix.environments.releases import PYTHONS
from gpu_matrix.errors import InputError

NAMES = {
    "check": "find out whether other packages, code or devices change what your program computes",
    "bisect": "find the release that changed what your program computes",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [PROGRAM | -m MODULE] [options] [-- ARGS]"
    parser.description = (
        f"{NAMES[parser.get_default('command')].capitalize()}. ARGS go to the program, which is "
        "not edited. Exits with 1 if something changed, and with 3 if a part could not be compared."
    )
    program = parser.add_mutually_exclusive_group()
    program.add_argument(
        "program",
        nargs="?",
        metavar="PROGRAM",
        help="a script, a notebook or a project's command (default: that of pyproject.toml)",
    )
    program.add_argument("-m", dest="module", metavar="MODULE", help="a module to run")
    _add_sides(parser)
    parser.add_argument(
        "--max-slowdown",
        type=_ratio,
        metavar="RATIO",
        help="make a step that takes over RATIO times as long a finding, such as 1.1",
    )
    parser.add_argument(
        "--python",
        choices=PYTHONS,
        help="of both environments (default: this one, if the requirements allow it)",
    )
    parser.add_argument("--network", action="store_true", help="let the program reach the network")
    arguments.add_backend(parser)
    arguments.add_out(parser)
    for flag, meaning in (
        ("--budget", "how long the program may train; epochs are shortened to fit (default: 2m)"),
        ("--timeout", "the most that one run of the program may take (default: 30m, or 3 budgets)"),
    ):
        parser.add_argument(flag, type=arguments.seconds, metavar="TIME", help=meaning)


def _add_sides(parser: ArgumentParser) -> None:
    meanings = {
        "old": "what you have now: a requirements or lock file, a pyproject.toml, an environment, "
        "or such as keras==3.13.2 (default: the project's lock file, or else its requirements)",
        "new": "what you would change, such as keras==3.16.0",
    }
    parser.add_argument(
        "--old-ref", metavar="REF", help="run the old side as it was at this commit"
    )
    for side, meaning in meanings.items():
        arguments.add_repeated(parser, f"--{side}", "REQ", f"{meaning}; may repeat")
        variable = f"a variable of the {side} side; may repeat"
        arguments.add_repeated(parser, f"--{side}-env", "NAME=VALUE", variable)
        gpus = f"the {side} side's GPUs; 0 is the CPU"
        parser.add_argument(f"--{side}-gpus", type=_devices, metavar="N", help=gpus)


def main(args: Namespace) -> int:
    from gpu_matrix.check.command import check_upgrade

    root = project.find_root(Path.cwd())
    settings = load_settings(root)
    program = _program(args, settings, root)
    old, new = _side(args, "old"), _side(args, "new")
    differences = (new.requirements, args.old_ref, old.variables, new.variables)
    if not any(differences) and old.devices is None:
        raise InputError("Say what would change: give --new, --old-ref, --new-gpus or --new-env.")
    is_the_projects = program == settings.program and args.script_arguments is None
    budget = args.budget or settings.budget or CheckOptions.budget_seconds
    timeout = args.timeout or settings.timeout or max(DEFAULT_TIMEOUT_SECONDS, 3 * budget)
    options = arguments.as_options(
        CheckOptions,
        args,
        program=program,
        old=replace(old, requirements=old.requirements or _from_here(settings.old, root)),
        new=new,
        arguments=tuple(settings.args if is_the_projects else args.script_arguments or ()),
        bisect=args.command == "bisect",
        budget_seconds=budget,
        timeout_seconds=timeout,
        max_slowdown=args.max_slowdown or settings.max_slowdown,
        accept=settings.acceptances,
    )
    return check_upgrade(options, Console(), Console(stderr=True))


def _program(args: Namespace, settings: Settings, root: Path | None) -> str:
    if args.module or args.program:
        return programs.MODULE_FLAG + args.module if args.module else str(args.program)
    if settings.program is None:
        raise InputError(
            "Name a program, or give `program` under [tool.gpu-matrix] in pyproject.toml."
        )
    if root != Path.cwd():
        raise InputError(f"The project's program starts in {root}, so run the check there.")
    return settings.program


def _from_here(given: list[str], root: Path | None) -> tuple[str, ...]:
    """pyproject.toml names its files from its own folder."""
    paths = {each: os.path.relpath(Path(root or "", each)) for each in given}
    return tuple(path if Path(path).exists() else each for each, path in paths.items())


def _side(args: Namespace, name: str) -> SideOptions:
    given = vars(args)
    variables = dict(script_variables.parse(f"--{name}-env", each) for each in given[f"{name}_env"])
    devices = given[f"{name}_gpus"]
    if devices is None and (args.old_gpus, args.new_gpus) != (None, None):
        devices = 1
    return SideOptions(tuple(given[name]), variables, devices)


def _devices(text: str) -> int:
    if not (text.isdecimal() and int(text) <= MOST_DEVICES):
        raise ArgumentTypeError(f"{text!r} is not a number of GPUs from 0 to {MOST_DEVICES}.")
    return int(text)


def _ratio(text: str) -> float:
    with suppress(ValueError):
        if 1 < (ratio := float(text)) < math.inf:
            return ratio
    raise ArgumentTypeError(f"{text!r} is no ratio above 1. For 10% slower, write 1.1.")
