"""The arguments that several subcommands share, and the typed options that they become."""

import inspect
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from gpu_matrix.durations import parse_seconds
from gpu_matrix.environments.options import DEFAULT_OUT
from gpu_matrix.matrix.cells import DEFAULT_PROFILE
from gpu_matrix.matrix.records import Summary, load_summary

_Options = TypeVar("_Options")


def as_options(kind: Callable[..., _Options], args: Namespace, **others: object) -> _Options:
    """Fill each field of `kind` from `others`, or else from the argument of the same name."""
    fields = inspect.signature(kind).parameters
    return kind(**{name: value for name, value in vars(args).items() if name in fields} | others)


def add_matrix(parser: ArgumentParser, profile: str | None = DEFAULT_PROFILE) -> None:
    """Add --matrix and --profile. With `profile=None`, no profile is chosen by default."""
    parser.add_argument(
        "--matrix",
        type=Path,
        metavar="FILE",
        help="the matrix file (default: ./matrix.yaml, else the one that ships with the package)",
    )
    parser.add_argument(
        "--profile",
        type=str.lower,
        default=profile,
        help="quick, full or one that the matrix file defines"
        + (f" (default: {profile})" if profile else ""),
    )


def add_selection(parser: ArgumentParser, profile: str | None = DEFAULT_PROFILE) -> None:
    add_matrix(parser, profile)
    meaning = "only the cells whose ids match, such as 'tf2.22-*'; may be repeated"
    add_repeated(parser, "--only", "GLOB", meaning)


def add_repeated(parser: ArgumentParser, flag: str, metavar: str, meaning: str) -> None:
    parser.add_argument(flag, action="append", default=[], metavar=metavar, help=meaning)


def add_run_options(
    parser: ArgumentParser,
    require_gpu: str = "fail where there is no GPU, and never simulate",
) -> None:
    """Add the options of every command that runs something in a cell."""
    add_backend(parser)
    parser.add_argument("--require-gpu", action="store_true", help=require_gpu)
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="MNIST for the full profile, as IDX files or mnist.npz (default: Keras's download)",
    )
    add_out(parser)


def add_backend(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        choices=("auto", "docker", "podman", "venv"),
        default="auto",
        help="auto (default) uses Docker or Podman where it can, else virtual environments",
    )


def add_out(
    parser: ArgumentParser, meaning: str = "where results go (default: artifacts/)"
) -> None:
    parser.add_argument("--out", type=Path, default=DEFAULT_OUT, metavar="DIR", help=meaning)


def add_run_folder(parser: ArgumentParser) -> None:
    """Add the run to read, as a positional argument or as the --out that `run` was given."""
    folder = parser.add_mutually_exclusive_group()
    folder.add_argument(
        "run",
        nargs="?",
        type=Path,
        metavar="RUN",
        help=f"the folder of a run, or its summary.json (default: {DEFAULT_OUT})",
    )
    folder.add_argument("--out", type=Path, metavar="DIR", help="the same as RUN")


def read_run(args: Namespace) -> tuple[Summary, Path]:
    """The summary and the folder of the run that the arguments of `add_run_folder` name."""
    run = Path(args.run or args.out or DEFAULT_OUT)
    return load_summary(run), run if run.is_dir() else run.parent


def seconds(text: str) -> float:
    try:
        return parse_seconds(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
