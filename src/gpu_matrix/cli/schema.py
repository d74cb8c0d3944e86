"""gpu-matrix schema"""

import argparse

from gpu_matrix.cli import arguments
from gpu_matrix.errors import ExitCode


def add_parser(subparsers: arguments.Subparsers) -> None:
    parser = subparsers.add_parser(
        "schema",
        help="print the JSON schema of the matrix file",
        description="Print the JSON schema by which editors complete and check a matrix file.",
    )
    parser.set_defaults(handler=print_schema)


def print_schema(args: argparse.Namespace) -> int:
    from gpu_matrix.matrix.file import schema_for_editors

    print(schema_for_editors(), end="")
    return ExitCode.OK
