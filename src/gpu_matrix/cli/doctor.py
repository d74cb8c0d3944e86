"""Check that this machine can run the matrix, and say how to fix it."""

from argparse import ArgumentParser, Namespace

from rich.console import Console

from gpu_matrix.cli import arguments
from gpu_matrix.errors import ExitCode
from gpu_matrix.matrix.cells import select
from gpu_matrix.matrix.file import find_matrix
from gpu_matrix.terminal import print_line

_STYLES = {"ok": "", "warning": "yellow", "problem": "red"}


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_selection(parser)
    parser.add_argument(
        "--backend",
        choices=("auto", "docker", "podman"),
        default="auto",
        help="podman checks Podman even where Docker answers too",
    )
    arguments.add_out(parser, "where results will go")
    parser.add_argument(
        "--require-gpu",
        action="store_true",
        help="fail unless every cell can run on real GPUs in containers",
    )


def main(args: Namespace) -> int:
    from gpu_matrix.matrix.doctor import Health, examine

    cells = select(find_matrix(args.matrix), args.profile, args.only).cells
    diagnoses = examine(cells, args.out, args.require_gpu, args.backend)
    console = Console()
    for each in diagnoses:
        print_line(console, f"{each.health:<8} {each.topic:<11} {each.found}", _STYLES[each.health])
        if each.remedy:
            print_line(console, f"{'':<20} {each.remedy}")
    return ExitCode.HOST if any(d.health is Health.PROBLEM for d in diagnoses) else ExitCode.OK
