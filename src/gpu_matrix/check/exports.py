"""The result of a check for a CI service: the job's summary in Markdown, and JUnit XML."""

from collections.abc import Iterable

import junitparser

from gpu_matrix.check import wording
from gpu_matrix.check.records import UpgradeCheck
from gpu_matrix.markup import escape, junit_document, junit_result
from gpu_matrix.replay.accepting import as_toml
from gpu_matrix.terminal import printable

# GitHub drops a job summary of more than 1 MiB.
_MOST_ITEMS, _MOST_LINES, _LONGEST_LINE = 50, 200, 2000


def markdown(check: UpgradeCheck) -> str:
    lines = [f"## {escape(wording.verdict(check))}", "", escape(wording.title(check)), ""]
    for change in check.changes[:_MOST_ITEMS]:
        lines += [f"- **{escape(wording.heading(change))}**"]
        lines += [f"  - {escape(line)}" for line in wording.change_lines(change)]
    if (more := len(check.changes) - _MOST_ITEMS) > 0:
        lines.append(f"- {more} more findings are in check.txt.")
    for remark in list(wording.remarks(check))[-_MOST_ITEMS:]:
        lines += ["", escape(remark)]
    if check.edit:
        lines += ["", wording.EDIT, "", *_as_code([check.edit])]
    if entries := [f"{as_toml(each.to_accept)}\n" for each in check.changes if each.to_accept]:
        lines += [
            "",
            "To accept a finding, add its entry to pyproject.toml:",
            "",
            *_as_code(entries),
        ]
    return "\n".join(lines) + "\n"


def _as_code(texts: Iterable[str]) -> list[str]:
    """No text can close an indented block, as it could a fenced one."""
    lines = printable("\n".join(texts)).split("\n")
    return [f"    {line[:_LONGEST_LINE]}" for line in lines[:_MOST_LINES]]


def junit(check: UpgradeCheck) -> str:
    """A test case for each finding, and one for the verdict."""
    suite, group = junitparser.TestSuite("gpu-matrix check"), printable(check.script)
    verdict = junitparser.TestCase("verdict", group, 0)
    verdict.system_out = printable(wording.as_text(check))
    if check.open_changes or check.is_unknown:
        kind = junitparser.Failure if check.open_changes else junitparser.Error
        verdict.result = [junit_result(kind, [wording.verdict(check), *wording.remarks(check)])]
    suite.add_testcase(verdict)
    for change in check.changes:
        case = junitparser.TestCase(printable(wording.heading(change)), group, 0)
        lines = [line.strip() for line in wording.change_lines(change)]
        case.result = [
            junit_result(junitparser.Skipped if change.accepted else junitparser.Failure, lines)
        ]
        suite.add_testcase(case)
    return junit_document(suite)
