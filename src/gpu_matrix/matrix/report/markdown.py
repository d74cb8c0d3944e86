"""The job summary, in GitHub's and GitLab's Markdown."""

from collections.abc import Iterable

from gpu_matrix.markup import escape
from gpu_matrix.matrix.records import Summary
from gpu_matrix.matrix.report import layout, text

# GitHub drops a job summary of more than 1 MiB.
_MOST_REASONS = 50
_MOST_ROWS = 2000


def render(summary: Summary) -> str:
    lines = [f"## GPU matrix: {summary.verdict.upper()}", "", escape(text.run_line(summary)), ""]
    if text.is_simulated(summary):
        lines += [f"> **Simulated.** {text.SIMULATED_NOTE}", ""]
    for noun, items in (("reason", summary.reasons), ("note", layout.remarks(summary))):
        lines += [f"- {escape(item)}" for item in items[:_MOST_REASONS]]
        lines += _more(len(items) - _MOST_REASONS, noun)
    if entries := layout.entries_to_accept(summary).splitlines()[:_MOST_ROWS]:
        lines += ["", text.what_to_do(summary), "", *(f"    {line}" for line in entries)]

    failed = [check.finding for check in summary.checks if not check.passed]
    for finding in [each for each in layout.findings(summary) if each in failed][:_MOST_REASONS]:
        pair = f"{finding.cell_a} against {finding.cell_b}: {finding.kind}"
        lines += ["", f"**{escape(pair)}**", "", escape(finding.headline), ""]
        lines += [f"- {escape(detail)}" for detail in finding.details[:10]]

    headings, rows = layout.table(summary)
    if len(rows) > _MOST_ROWS:  # Not every row fits, so failures go first.
        rows.sort(key=lambda row: row[0].outcome != "fail")
    lines += ["", _row(headings), "| --- | --: | --: | --: | --: | --- | --- |"]
    lines += [_row(values) for _, values in rows[:_MOST_ROWS]]
    lines += _more(len(rows) - _MOST_ROWS, "row")
    return "\n".join(lines) + "\n"


def _row(values: Iterable[str]) -> str:
    return f"| {' | '.join(value if value == text.BLANK else escape(value) for value in values)} |"


def _more(left_out: int, noun: str) -> list[str]:
    if left_out <= 0:
        return []
    return ["", f"See report.html for {text.count(left_out, f'more {noun}')}."]
