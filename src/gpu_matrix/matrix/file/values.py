"""The kinds of value in a matrix file, each in the spellings that people use."""

import re
import shlex
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, TypeVar

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WithJsonSchema

from gpu_matrix.durations import parse_seconds
from gpu_matrix.environments.releases import PYTHONS, SERIES, TF_KERAS, parse_python
from gpu_matrix.matrix.file.json_schema import AlsoWritten, or_as, or_else, text, version

_NUMBER = r"\d+\.?\d*(?:e[-+]?\d{1,2})?|\.\d+"
MAX_DEVICES = 1024

T = TypeVar("T")

_BYTES = {"k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_LEAST_MEMORY = 64 * 2**20
_GOALS = {"higher": "max", "maximize": "max", "lower": "min", "minimize": "min"}


def _listed(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _split(value: Any) -> Any:
    """`1, 2, 4` without its brackets is a list too."""
    if isinstance(value, str):
        return [part.strip(" \"'") for part in value.split(",") if part.strip()]
    return _listed(value)


def _words(value: Any) -> Any:
    """A line of arguments is split as a shell would."""
    return shlex.split(value) if isinstance(value, str) else _listed(value)


def _not_empty(values: list[T]) -> list[T]:
    if not values:
        raise ValueError("the list is empty, so it selects no cell. Give at least one value.")
    return values


def _lowercase(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _goal(value: Any) -> Any:
    word = _lowercase(value)
    return _GOALS.get(word, word) if isinstance(word, str) else word


def _named_folders(value: Any) -> Any:
    """A folder that is given without a name is named after the last part of its path."""
    if isinstance(value, dict):
        return value
    folders = _listed(value)
    named = {PurePosixPath(str(folder).replace("\\", "/")).name: folder for folder in folders}
    if len(named) < len(folders):
        raise ValueError("two folders have the same name. Name each: {train: a/x, test: b/x}.")
    return named


def _bytes(value: Any) -> int:
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([kmgt])i?)?b?", str(value).strip().lower()[:40])
    size = int(float(match[1]) * _BYTES.get(match[2], 1)) if match else 0
    if size < _LEAST_MEMORY:
        raise ValueError(f"{value!r} is not a memory limit of 64m or more. Write one such as 4g.")
    return size


def _percent_as_fraction(value: Any) -> Any:
    match = re.fullmatch(rf"({_NUMBER})\s*%", str(value).strip()[:40])
    return f"{match[1]}e-2" if match else value


def _name(value: str) -> str:
    # Names go into cell ids, and from there into paths, image tags and job names.
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,38}[A-Za-z0-9])?", value):
        suggestion = re.sub(r"[^A-Za-z0-9]+", "-", value)[:40].strip("-") or "model"
        raise ValueError(
            f"{value!r} cannot be a name: use up to 40 letters and digits, with _ . or - "
            f"between them. Did you mean {suggestion!r}?"
        )
    return value


def _dotted_name(value: str) -> str:
    if not all(part.isidentifier() for part in value.split(".")):
        raise ValueError(f"{value!r} is not a Python name, such as build or my_package.models.")
    return value


def _requirement(value: str) -> str:
    try:
        requirement = Requirement(value)
    except InvalidRequirement:
        requirement = None
    if requirement is None or not value.isprintable():
        raise ValueError(f"{value!r} is not a requirement, such as scikit-learn==1.5.2.")
    if requirement.name.lower().replace("_", "-") in ("tensorflow", "keras", "tf-keras"):
        raise ValueError(f"the version of {requirement.name} comes from the `tensorflow` axis.")
    return value


Listed = Annotated[list[T], BeforeValidator(_listed), AlsoWritten(lambda own: [own["items"]])]
Axis = Annotated[
    list[T],
    BeforeValidator(_split),
    AfterValidator(_not_empty),
    Field(json_schema_extra={"minItems": 1}),
    AlsoWritten(lambda own: [own["items"], text(",")]),
]

Arguments = Annotated[list[str], BeforeValidator(_words), AlsoWritten(lambda own: [own["items"]])]
Count = Annotated[int, Field(ge=1, le=MAX_DEVICES)]
Positive = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
_PERCENTAGE = (BeforeValidator(_percent_as_fraction), or_else(text(r"^[\d.]+\s*%$")))
MetricValue = Annotated[float, Field(allow_inf_nan=False), *_PERCENTAGE]
_QUANTITY = WithJsonSchema({"type": ["number", "string"], "pattern": r"^\s*[\d.]"})
Seconds = Annotated[float, PlainValidator(parse_seconds), _QUANTITY]
Bytes = Annotated[int, PlainValidator(_bytes), _QUANTITY]
Tolerance = Annotated[float, Field(allow_inf_nan=False, ge=0), *_PERCENTAGE]
Name = Annotated[str, AfterValidator(_name)]
ANY_CASE = BeforeValidator(_lowercase)
ProfileName = Annotated[Name, ANY_CASE]
Goal = Annotated[Literal["max", "min"], BeforeValidator(_goal), or_else({"enum": list(_GOALS)})]
Folders = Annotated[dict[Name, str], BeforeValidator(_named_folders), or_as(Listed[str])]
DottedName = Annotated[str, AfterValidator(_dotted_name)]
TensorFlow = Annotated[str, version(r"\d\.\d", *SERIES)]
Keras = Annotated[str, version(r"\d\.\d|[kK]eras|legacy", TF_KERAS)]
Python = Annotated[str, AfterValidator(parse_python), version(r"3\.?1[1-9](\.[x*])?$", *PYTHONS)]
RequirementText = Annotated[str, AfterValidator(_requirement)]
