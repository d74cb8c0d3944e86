"""Puts users' text into Markdown and JUnit XML, where it must stay text."""

import re
from collections.abc import Sequence

import junitparser

from gpu_matrix.terminal import printable

_LONGEST_TEXT = 600
# This matches markup, and what GitHub turns into a link, a mention, an emoji or a formula.
_ACTIVE = re.compile(
    r"[\\`*_~\[\]|#$@!]|:(?=\S)|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= |$)", re.IGNORECASE
)
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def escape(value: str) -> str:
    """One line that renders as `value`, also inside a table."""
    line = " ".join(printable(value).split())
    if len(line) > _LONGEST_TEXT:
        line = f"{line[:_LONGEST_TEXT]}..."
    return _ACTIVE.sub(lambda found: f"\\{found[0]}", line.translate(_ENTITIES))


def junit_result(
    kind: type[junitparser.junitparser.FinalResult], messages: Sequence[str]
) -> junitparser.junitparser.FinalResult:
    result = kind(printable(messages[0]).partition("\n")[0])
    result.text = printable("\n".join(messages))
    return result


def junit_document(suite: junitparser.TestSuite) -> str:
    document = junitparser.JUnitXml("gpu-matrix")
    document.add_testsuite(suite)
    document.update_statistics()
    return f'<?xml version="1.0" encoding="utf-8"?>\n{document.tostring().decode()}\n'
