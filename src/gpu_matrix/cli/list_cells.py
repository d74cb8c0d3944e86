"""Show the cells of a matrix file: all of them, or those that --profile runs."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from rich.console import Console

from gpu_matrix import terminal
from gpu_matrix.cli import arguments
from gpu_matrix.errors import ExitCode
from gpu_matrix.matrix.cells import Cell, Matrix, select
from gpu_matrix.matrix.file import find_matrix
from gpu_matrix.matrix.report import text


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_selection(parser, profile=None)
    parser.add_argument("--format", choices=("table", "ids", "json"), default="table")


def main(args: Namespace) -> int:
    matrix = find_matrix(args.matrix)
    selection = select(matrix, args.profile or None, args.only)
    rows = [_describe(cell, matrix) for cell in selection.cells]
    if args.format == "ids":
        print("\n".join(row["id"] for row in rows))
    elif args.format == "json":
        print(json.dumps(rows, indent=2))
    else:
        _print_table(rows, len(selection.baselines))
    return ExitCode.OK


def _describe(cell: Cell, matrix: Matrix) -> dict[str, Any]:
    return {
        "id": cell.id,
        "tensorflow": cell.environment.tensorflow,
        "keras": ("tf-keras " if cell.environment.legacy_keras else "") + cell.environment.keras,
        "python": cell.environment.python,
        "gpus": cell.gpus,
        "workers": cell.workers,
        "shards": cell.shards,
        "workload": cell.workload.name,
        "profiles": [name for name, profile in matrix.profiles.items() if cell.id in profile.ids],
    }


def _print_table(rows: list[dict[str, Any]], baselines: int) -> None:
    rows = [row | {"profiles": ", ".join(row["profiles"])} for row in rows]
    columns = ["id", "tensorflow", "keras", "python", "gpus", "workers", "workload", "profiles"]
    if not any(row["python"] for row in rows):
        columns.remove("python")
    if all(row["workers"] == 1 for row in rows):
        columns.remove("workers")
    console = Console()
    values = [([str(row[column] or text.BLANK) for column in columns], "") for row in rows]
    terminal.print_table(console, columns, values)
    terminal.print_line(
        console,
        f"{text.count(len(rows), 'cell')} with {text.count(rows[0]['shards'], 'shard')}, "
        f"and {text.count(baselines, 'run')} of plain Keras.",
    )
