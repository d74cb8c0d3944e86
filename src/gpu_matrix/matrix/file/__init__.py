"""Reads a matrix file: it decodes and parses it, checks its keys, and expands it into cells."""

import sys
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from gpu_matrix import assets
from gpu_matrix.decoding import decode
from gpu_matrix.errors import MatrixFileError
from gpu_matrix.matrix.cells import Matrix
from gpu_matrix.matrix.file import document, json_schema, typography
from gpu_matrix.matrix.file.document import DocumentError, Location, line_of
from gpu_matrix.matrix.file.expansion import expand
from gpu_matrix.matrix.file.filters import EntryError
from gpu_matrix.matrix.file.schema import FORMAT, MatrixFile
from gpu_matrix.matrix.records import Acceptance

__all__ = ["find_matrix", "load_matrix", "schema_for_editors"]

_MOST_PROBLEMS_SHOWN = 10
_EXAMPLES = {"tensorflow": 'tensorflow: ["2.20", "2.22"]', "gpus": "gpus: [1, 2, 4]"}
_EXPECTED = {
    "int": "a whole number",
    "float": "a number such as 0.95",
    "bool": "true or false",
    "string": "a single value",
    "model": "`key: value` pairs",
    "dict": "`key: value` pairs",
}


def find_matrix(given: Path | None) -> Matrix:
    here = Path("matrix.yaml")
    if given or here.exists():
        return load_matrix(given or here)
    print("There is no matrix.yaml here: using the package's own.", file=sys.stderr)
    return load_matrix(assets.DEFAULT_MATRIX)


def load_matrix(path: Path) -> Matrix:
    """Raises MatrixFileError, with a `file:line: problem` line for each problem."""
    text = decode(document.read_bytes(path))
    try:
        return _load(path, text)
    except MatrixFileError:
        # Typographic marks are replaced only after a failure, so no valid value is ever altered.
        if (plain := typography.with_plain_marks(text)) == text:
            raise
        return _load(path, plain)


def schema_for_editors() -> str:
    return json_schema.render(MatrixFile)


def _load(path: Path, text: str) -> Matrix:
    try:
        root = document.parse(text)
        content = document.content_of(root)
        _check_format(content)
        file = MatrixFile.model_validate(content)
        cells, profiles = expand(file, path.absolute().parent)
    except DocumentError as error:
        where = f"{path}:{error.line}" if error.line else path
        raise MatrixFileError(f"{where}: {error}") from None
    except ValidationError as error:
        problems = [_describe(details) for details in error.errors()[:_MOST_PROBLEMS_SHOWN]]
    except EntryError as error:
        problems = [(error.location, str(error))]
    else:
        accept = (Acceptance(**entry.model_dump(exclude_none=True)) for entry in file.accept)
        return Matrix(path, cells, profiles, tuple(accept))
    lines = sorted({(line_of(root, location), message) for location, message in problems})
    raise MatrixFileError("\n".join(f"{path}:{line}: {message}" for line, message in lines))


def _check_format(content: Any) -> None:
    """This check comes first, or a newer format's keys would be reported as mistakes."""
    if not isinstance(content, dict):
        example = "` and `".join(_EXAMPLES.values())
        raise EntryError((), f"a matrix file needs at least the lines `{example}`.")
    for key, value in content.items():
        if document.canonical_key(key) == "format" and value not in (f"{FORMAT}", f"{FORMAT}.0"):
            problem = f"this release reads format {FORMAT}, not {value!r}."
            raise EntryError((key,), f"{problem} Correct it, or upgrade keras-multi-gpu.")


def _describe(details: ErrorDetails) -> tuple[Location, str]:
    location, kind, found = details["loc"], details["type"], details["input"]
    key = next((step for step in reversed(location) if isinstance(step, str)), "")
    if kind == "unknown_key":
        return (*location, details["ctx"]["key"]), details["msg"]
    if kind == "missing":
        hint = f" Add a line such as `{_EXAMPLES[key]}`." if key in _EXAMPLES else ""
        return location, f"the key {key!r} is missing.{hint}"
    if kind == "value_error":
        return location, f"{key}: {details['ctx']['error']}"
    shown = {list: "a list", dict: "a mapping", type(None): "a blank"}.get(type(found))
    expected = _EXPECTED.get(kind.partition("_")[0])
    problem = f"expected {expected}" if expected else details["msg"].removeprefix("Input ")
    if kind in ("string_too_short", "string_too_long"):
        problem = details["msg"].removeprefix("String ")
    return location, f"{key}: {problem}, not {shown or repr(found)[:60]}."
