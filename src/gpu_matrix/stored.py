"""What every stored record shares: its schema version, and how it is written and read."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from gpu_matrix.errors import ResultsError
from gpu_matrix.files import write_atomically

SCHEMA_VERSION = 1


class UnreadableError(ResultsError):
    """The file is missing or damaged, as opposed to another program's or a newer release's."""


class Record(BaseModel):
    model_config = ConfigDict(populate_by_name=True, allow_inf_nan=False)


class Versioned(Record):
    schema_version: int = Field(default=SCHEMA_VERSION, alias="schema")


def save(record: Versioned, path: Path) -> None:
    write_atomically(path, record.model_dump_json(indent=2, by_alias=True) + "\n")


_V = TypeVar("_V")


def load(kind: type[_V], path: Path, newest: int = SCHEMA_VERSION) -> _V:
    """Read a stored record, or raise a ResultsError that says what is wrong with the file."""
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise UnreadableError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UnreadableError(f"{path} is not valid JSON: {error}") from error
    version = document.get("schema") if isinstance(document, dict) else None
    if not isinstance(version, int):
        raise ResultsError(f"{path} was not written by gpu-matrix: it has no schema version.")
    if version > newest:
        raise ResultsError(
            f"{path} has schema {version}, and this release reads up to {newest}. "
            "Upgrade keras-multi-gpu."
        )
    try:
        return TypeAdapter(kind).validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(str(part) for part in first["loc"])
        raise UnreadableError(f"{path} is damaged: {field}: {first['msg']}.") from error
