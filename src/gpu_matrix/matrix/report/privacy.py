"""Keeps the paths and addresses of the run's machine out of what is published."""

import re
import socket

from gpu_matrix.matrix.records import Summary
from gpu_matrix.matrix.report.text import with_each_text

# Only these fields are cleaned, since elsewhere a version such as 12.1.3.1 looks like an address.
_FREE_TEXT = {"command", "reproduce", "reason", "reasons", "notes", "message"}
_FREE_TEXT |= {"headline", "detail", "details", "not_compared", "text"}
_STOP = r"""\s'"`<>(),;\]"""
_ADDRESSES = re.compile(
    rf"""
    \b[a-z][a-z+]*://[^{_STOP}]+
    | (?<![\w.=-])\d{{1,3}}(?:\.\d{{1,3}}){{3}}(?::\d+)?(?![\w-]|\.\d)
    | \[[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*\](?=:\d)
    | (?<=host=')[^']+
    """,
    re.VERBOSE,
)
# This allows a few spaces in a folder's name, and skips TensorFlow's device names such as /GPU:0.
_PATH = re.compile(
    rf"""(?<![^\s'"`=(,:])~?/(?!device:|job:|[CG]PU:)
    (?:[^/{_STOP}]+(?:[ ][^/.{_STOP}]+){{0,2}}/)*(?P<name>[^/:{_STOP}]*[^/:.{_STOP}])/?""",
    re.VERBOSE,
)


def without_host(text: str) -> str:
    """The text without addresses, host name and folders. File names stay, for tracebacks."""
    text = _ADDRESSES.sub("[address]", text)
    text = _PATH.sub(lambda found: f".../{found['name']}" if "." in found["name"] else "...", text)
    name = socket.gethostname()
    is_distinctive = not name.isalpha() or len(name) > 10
    return re.sub(rf"\b{re.escape(name)}\b", "[host]", text) if is_distinctive else text


def public_copy(summary: Summary) -> Summary:
    def clean(field: str, text: str) -> str:
        if field == "backend_reason":
            # The container engine's message follows in brackets, and may hold private details.
            return without_host(text.partition(" (")[0])
        return without_host(text) if field in _FREE_TEXT else text

    return with_each_text(summary, clean)
