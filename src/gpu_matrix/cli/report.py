"""Write a run's reports again from its summary.json, and show its table."""

from argparse import ArgumentParser, Namespace

from rich.console import Console

from gpu_matrix.cli import arguments
from gpu_matrix.errors import ExitCode
from gpu_matrix.matrix.report import write_reports
from gpu_matrix.matrix.report.terminal import print_summary


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_run_folder(parser)


def main(args: Namespace) -> int:
    summary, folder = arguments.read_run(args)
    page, *others = write_reports(summary, folder)
    print_summary(summary, Console())
    print(f"Wrote {page}, and beside it {', '.join(path.name for path in others)}.")
    return ExitCode.OK
