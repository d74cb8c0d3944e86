"""Judge the results of several runs together.

A cell that --matrix, --profile and --only select, and that no part holds, fails the verdict.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from rich.console import Console

from gpu_matrix.cli import arguments
from gpu_matrix.matrix.run.options import RunOptions


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "parts", nargs="+", type=Path, metavar="PART", help="a run's folder, or a folder of them"
    )
    arguments.add_selection(parser)
    arguments.add_run_options(parser, require_gpu="refuse simulated parts")


def main(args: Namespace) -> int:
    from gpu_matrix.matrix.merge import merge

    return merge(args.parts, arguments.as_options(RunOptions, args), Console())
