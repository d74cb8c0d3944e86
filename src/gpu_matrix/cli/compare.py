"""Exits with 1 if a cell's metric has changed, if it is clearly slower or if it no longer runs, and
with 2 if the runs cannot be compared.
"""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from gpu_matrix import terminal
from gpu_matrix.errors import ExitCode
from gpu_matrix.matrix.records import CellResult, load_summary
from gpu_matrix.matrix.report import history, text
from gpu_matrix.matrix.verdict import comparison
from gpu_matrix.matrix.verdict.comparison import Change


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("before", type=Path, help="an earlier run, or a history site")
    parser.add_argument("after", type=Path, help="the run to judge")
    parser.add_argument(
        "--threshold",
        type=_share,
        default=comparison.DEFAULT_THRESHOLD,
        metavar="SHARE",
        help="the least slowdown that counts, as 0.1 or 10%% (default: %(default)s)",
    )
    parser.add_argument(
        "--tolerance",
        type=_share,
        metavar="GAP",
        help="how far the metric may move (default: not at all on the same software and hardware, "
        "else the run's tolerance between versions)",
    )
    parser.add_argument(
        "--allow-incomparable",
        action="store_true",
        help="still say what cannot be compared, but exit with 0 for it",
    )


def _share(argument: str) -> float:
    try:
        value = float(argument.removesuffix("%")) / (100 if argument.endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ArgumentTypeError(f"{argument!r} is not a number such as 0.1 or 10%")
    return value


def main(args: Namespace) -> int:
    console = Console()
    incomparable = ExitCode.OK if args.allow_incomparable else ExitCode.BAD_INPUT
    after = load_summary(args.after)
    reference = args.before
    if history.is_site(reference):
        reference = history.reference_for(after, args.before)
        if reference is None:
            terminal.print_line(console, f"{args.before} has no earlier run that passed.", "yellow")
            return incomparable
        terminal.print_line(console, f"Comparing with {reference}.")
    before = load_summary(reference)

    changes = comparison.compare(before, after, args.threshold, args.tolerance)
    _print_changes(console, changes)
    if text.is_simulated(after) or text.is_simulated(before):
        terminal.print_line(console, f"Simulated: {text.SIMULATED_NOTE}", "yellow")

    if failed := sum(bool(change.problems) for change in changes):
        terminal.print_line(console, f"FAIL: {text.count(failed, 'cell')} regressed.", "bold red")
        return ExitCode.FAILED
    if any(change.obstacles for change in changes):
        terminal.print_line(console, "NOT COMPARABLE: see above for what differs.", "bold yellow")
        return incomparable
    # The runs of plain Keras do not count, since they say nothing about the wrapper.
    cell_ids = {cell.id for cell in after.cells}
    if not (compared := sum(c.metric_compared and c.id in cell_ids for c in changes)):
        terminal.print_line(console, "NOT COMPARABLE: no cell has a result in both.", "bold yellow")
        return incomparable
    line = f"PASS: no regression was shown in {text.count(compared, 'cell')}."
    terminal.print_line(console, line, "bold green")
    return ExitCode.OK


def _print_changes(console: Console, changes: Sequence[Change]) -> None:
    headings = ["cell", "epoch before", "epoch after", "change", "metric before", "metric after"]
    on_two_lines = [heading.replace(" ", "\n") for heading in headings]
    rows = [(_row(change), "red" if change.problems else "") for change in changes]
    terminal.print_table(console, on_two_lines, rows, right=range(1, 6))
    cells_by_remark = defaultdict(list)
    for change in changes:
        by_style = {"": change.notes, "yellow": change.obstacles, "red": change.problems}
        for style, remarks in by_style.items():
            for remark in remarks:
                cells_by_remark[style, remark].append(change.id)
    for (style, remark), ids in cells_by_remark.items():
        cells = ", ".join(ids[:4]) + (f" and {len(ids) - 4} more" if len(ids) > 4 else "")
        terminal.print_line(console, f"{cells}: {remark}", style)


def _row(change: Change) -> list[str]:
    pair: list[CellResult | None] = [change.before, change.after]
    return [
        change.id,
        *(text.seconds(cell.median_epoch_seconds if cell else None) for cell in pair),
        text.BLANK if change.ratio is None else f"{change.ratio - 1:+.1%}",
        *(text.metric(cell.metric_value, cell.metric) if cell else text.BLANK for cell in pair),
    ]
