"""Print the JSON schema by which editors complete and check a matrix file."""

from argparse import ArgumentParser, Namespace

from gpu_matrix.errors import ExitCode
from gpu_matrix.matrix.file import schema_for_editors


def add_arguments(parser: ArgumentParser) -> None:
    """It has none."""


def main(args: Namespace) -> int:
    print(schema_for_editors(), end="")
    return ExitCode.OK
