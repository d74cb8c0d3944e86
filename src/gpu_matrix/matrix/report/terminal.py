"""The table and verdict that end a run."""

from rich.console import Console

from gpu_matrix.matrix.records import Summary
from gpu_matrix.matrix.report import layout, text
from gpu_matrix.terminal import print_line, print_table

_MOST_REASONS = 20
_STYLES = {"pass": "", "fail": "red", "skip": "dim"}


def print_summary(summary: Summary, console: Console) -> None:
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
