"""Train in every cell of the matrix, and give a verdict."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from rich.console import Console

from gpu_matrix.cli import arguments
from gpu_matrix.matrix.run.options import RunOptions


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_selection(parser)
    arguments.add_run_options(parser)
    parser.add_argument(
        "--resume", action="store_true", help="run only the cells that are missing or stale"
    )
    parser.add_argument(
        "--initial-weights",
        type=Path,
        metavar="DIR",
        help="start from an earlier run's initial-weights folder",
    )
    parser.add_argument(
        "--newest",
        action="store_true",
        help="compare the newest selected row with the newest releases of TensorFlow and Keras",
    )


def main(args: Namespace) -> int:
    from gpu_matrix.matrix.command import run_matrix

    return run_matrix(arguments.as_options(RunOptions, args), Console(highlight=False))
