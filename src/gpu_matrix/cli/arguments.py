"""The arguments that several subcommands share, and the typed options that they become."""

import argparse
from pathlib import Path
from typing import TypeAlias

from gpu_matrix.durations import parse_seconds
from gpu_matrix.environments.options import DEFAULT_OUT as DEFAULT_OUT
from gpu_matrix.matrix.cells import DEFAULT_PROFILE, Selection, select
from gpu_matrix.matrix.run.options import LaunchOptions

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_matrix(parser: argparse.ArgumentParser, profile: str | None = DEFAULT_PROFILE) -> None:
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


def add_selection(parser: argparse.ArgumentParser, profile: str | None = DEFAULT_PROFILE) -> None:
    add_matrix(parser, profile)
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="GLOB",
        help="only the cells whose ids match, such as 'tf2.22-*'; may be repeated",
    )


def add_run_options(
    parser: argparse.ArgumentParser,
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


def add_backend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        choices=("auto", "docker", "podman", "venv"),
        default="auto",
        help="auto (default) uses Docker or Podman where it can, else virtual environments",
    )


def add_out(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        default=DEFAULT_OUT,
        metavar="DIR",
        help="where results go (default: artifacts/)",
    )


def launch_options(args: argparse.Namespace) -> LaunchOptions:
    """The values of the arguments that `add_matrix` and `add_run_options` added."""
    return LaunchOptions(
        matrix=args.matrix,
        profile=args.profile,
        backend=args.backend,
        require_gpu=args.require_gpu,
        data=args.data,
        out=args.out,
    )


def selection(args: argparse.Namespace) -> Selection:
    """The cells that `gpu-matrix run` would run with the same options."""
    from gpu_matrix.matrix.file import find_matrix

    return select(find_matrix(args.matrix), args.profile, args.only)


def add_run_folder(parser: argparse.ArgumentParser) -> None:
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


def run_path(args: argparse.Namespace) -> Path:
    return Path(args.run or args.out or DEFAULT_OUT)


def folder_of(run: Path) -> Path:
    return run if run.is_dir() else run.parent


def seconds(text: str) -> float:
    try:
        return parse_seconds(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
