"""Add a run, with its logs, to a folder of static pages that shows trends. Nothing is uploaded."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gpu_matrix.cli import arguments
from gpu_matrix.errors import ExitCode
from gpu_matrix.matrix.report import history


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_run_folder(parser)
    parser.add_argument(
        "--site",
        type=Path,
        default=Path("site"),
        metavar="DIR",
        help="the folder of the site, made if need be (default: %(default)s)",
    )


def main(args: Namespace) -> int:
    summary, run_folder = arguments.read_run(args)
    folder = history.publish(summary, run_folder, args.site)
    print(f"Published as {folder}. The history is {args.site / 'index.html'}.")
    return ExitCode.OK
