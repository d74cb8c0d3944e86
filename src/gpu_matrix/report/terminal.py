"""The table and verdict that end a run."""

from collections.abc import Iterable, Sequence
from typing import Literal

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpu_matrix.formats.records import Summary
from gpu_matrix.report import layout, text

_MOST_REASONS = 20
_STYLES = {"pass": "", "fail": "red", "skip": "dim"}


def print_summary(summary: Summary, console: Console | None = None) -> None:
    console = console or Console()
    headings, rows = layout.table(summary)
    print_table(
        console,
        [heading.replace(" (", "\n(") for heading in headings],
        [(values, _STYLES[entry.outcome]) for entry, values in rows],
        right=range(1, 5),
    )
    if text.is_simulated(summary):
        print_line(console, f"Simulated: {text.SIMULATED_NOTE}", "yellow")
    style = "bold green" if summary.verdict == "pass" else "bold red"
    print_line(console, f"Verdict: {summary.verdict.upper()} ({text.run_line(summary)})", style)
    for reason in summary.reasons[:_MOST_REASONS]:
        print_line(console, f"  - {reason}")
    if len(summary.reasons) > _MOST_REASONS:
        print_line(console, f"  and {len(summary.reasons) - _MOST_REASONS} more in the report")
    for remark in layout.remarks(summary):
        print_line(console, f"  * {remark}", "yellow")
    for finding in (check.finding for check in summary.checks if check.kind != "computation"):
        if finding:
            print_line(console, f"{finding.cell_a} against {finding.cell_b}: {finding.headline}")
    if entries := layout.entries_to_accept(summary):
        print_line(console, f"\n{text.what_to_do(summary)}\n\n{entries}\n")


def print_line(console: Console, line: str, style: str = "") -> None:
    """Print `line` as it is: brackets in it are not markup, and it is not wrapped."""
    console.print(Text(text.printable(line), style), soft_wrap=True)


def print_table(
    console: Console,
    headings: Sequence[str],
    rows: Sequence[tuple[Sequence[str], str]],
    right: Iterable[int] = (),
) -> None:
    """Print rows of (values, style). No value is cut or folded, so ids can be copied and found."""
    right = set(right)
    cleaned = [[text.printable(value) for value in values] for values, _ in rows]
    titles = [text.printable(heading) for heading in headings]
    widths = [
        max(cell_len(line) for value in column for line in value.split("\n"))
        for column in zip(titles, *cleaned, strict=True)
    ]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.width = sum(widths) + 3 * (len(widths) - 1)
    for index, (title, width) in enumerate(zip(titles, widths, strict=True)):
        justify: Literal["left", "right"] = "right" if index in right else "left"
        table.add_column(Text(title), justify=justify, width=width, no_wrap=True)
    for values, (_, style) in zip(cleaned, rows, strict=True):
        table.add_row(*map(Text, values), style=style)
    console.print(table, crop=False)
    console.print()
