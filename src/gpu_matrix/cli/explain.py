"""Replay the same training steps in two cells, and say where they first differ by more than
rounding. Exits with 1 if they compute something different.
"""

import difflib
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable

from rich.console import Console

from gpu_matrix.cli import arguments
from gpu_matrix.errors import ExitCode, InputError, SelectionError
from gpu_matrix.matrix.cells import Cell, Matrix
from gpu_matrix.matrix.file import find_matrix
from gpu_matrix.matrix.run.options import RunOptions
from gpu_matrix.replay.explanation import EXPLANATION_FILE, Kind
from gpu_matrix.terminal import print_line

_MOST_STEPS = 1000


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("cell_a", metavar="CELL_A", help="the reference, such as tf2.15-plain")
    parser.add_argument("cell_b", metavar="CELL_B", help="the cell to check, such as tf2.22-gpu4")
    parser.add_argument(
        "--steps",
        type=_whole_number(_MOST_STEPS),
        default=20,
        metavar="N",
        help="how many steps to replay (default: %(default)s)",
    )
    parser.add_argument(
        "--max-mib",
        type=_whole_number(2**20),
        default=1024,
        metavar="N",
        help="batches are cut if a step's values take over a quarter of it (default: %(default)s)",
    )
    arguments.add_matrix(parser)
    arguments.add_run_options(parser)


def main(args: Namespace) -> int:
    from gpu_matrix.environments.backends.base import wait_for
    from gpu_matrix.matrix.replays.pair import folder_for, replay_cells
    from gpu_matrix.matrix.run.host import open_host
    from gpu_matrix.replay import wording

    console, progress = Console(), Console(stderr=True)
    matrix = find_matrix(args.matrix)
    a, b = (find_cell(matrix, args.profile, name) for name in (args.cell_a, args.cell_b))
    if a.workload.name != b.workload.name:
        raise InputError(
            f"{a.id} trains {a.workload.name} and {b.id} trains {b.workload.name}. "
            "Name two cells of one workload."
        )
    print_line(progress, f"Replaying {a.id} against {b.id}")
    with open_host(arguments.as_options(RunOptions, args), matrix) as host:
        explanation = wait_for(replay_cells(host, a, b, args.steps, args.max_mib * 2**20 // 4))
    for line in wording.as_text(explanation).splitlines():
        print_line(console, line)
    print_line(progress, f"Wrote {folder_for(host, a, b) / EXPLANATION_FILE}")
    return ExitCode.FAILED if explanation.kind is Kind.COMPUTATION else ExitCode.OK


def find_cell(matrix: Matrix, profile: str, name: str) -> Cell:
    """Any cell of the matrix or its plain Keras run, with the settings of `profile`."""
    cells = matrix.with_settings_of(profile)
    by_id = {cell.id.lower(): cell for wrapped in cells for cell in (wrapped, wrapped.plain())}
    if name.lower() not in by_id:
        nearest = by_id[difflib.get_close_matches(name.lower(), by_id, n=1, cutoff=0)[0]]
        raise SelectionError(
            f"{matrix.path} has no cell {name!r}. Did you mean {nearest.id!r}? "
            "`gpu-matrix list` shows the ids."
        )
    return by_id[name.lower()]


def _whole_number(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and 1 <= int(text) <= most):
            raise ArgumentTypeError(f"must be a whole number from 1 to {most}")
        return int(text)

    return parse
