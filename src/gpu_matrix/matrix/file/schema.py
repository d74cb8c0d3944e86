"""The keys of a matrix file. docs/reference/matrix-file.md is their reference."""

import difflib
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator
from pydantic_core import PydanticCustomError

from gpu_matrix.matrix import environments
from gpu_matrix.matrix.cells import BUILTIN_WORKLOAD
from gpu_matrix.matrix.file import values
from gpu_matrix.matrix.file.document import canonical_key
from gpu_matrix.matrix.file.values import Axis, Count, Listed, Name, Positive, ProfileName

FORMAT = 1

_SYNONYMS = {"tf": "tensorflow", "versions": "tensorflow", "devices": "gpus", "nodes": "workers"}
_SYNONYMS |= {"num_gpus": "gpus", "n_gpus": "gpus", "time_limit": "timeout", "path": "file"}
_SYNONYMS |= {"direction": "goal", "mode": "goal", "version": "format", "schema": "format"}
_SYNONYMS |= {"arguments": "args", "argv": "args"}


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, or all of them."""
    choices = list(choices)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices[:30])}."


class Section(BaseModel):
    """A mapping whose keys may be in any letter case, and must all be known."""

    shorthand: ClassVar[str | None] = None  # The key that a bare value stands for.

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, data: Any) -> Any:
        if data is None:
            return {}
        if isinstance(data, str):
            return cls.from_text(data)
        if not isinstance(data, dict):
            return data
        for key in data:
            name = canonical_key(key)
            if name not in cls.model_fields:
                synonym = _SYNONYMS.get(name)
                hint = suggest(synonym if synonym in cls.model_fields else name, cls.model_fields)
                raise PydanticCustomError(
                    "unknown_key", "unknown key '{key}'. {hint}", {"key": key, "hint": hint}
                )
        # A key with nothing after it is as good as left out.
        return {canonical_key(key): value for key, value in data.items() if value is not None}

    @classmethod
    def from_text(cls, text: str) -> Any:
        return {cls.shorthand: text} if cls.shorthand else text


class Row(Section):
    """One value of the `tensorflow` axis."""

    shorthand = "version"

    version: str
    keras: str | None = None

    @property
    def environment(self) -> environments.Environment:
        return environments.resolve(self.version, self.keras)

    @model_validator(mode="after")
    def _exists(self) -> Self:
        environments.resolve(self.version, self.keras)
        return self


class Tolerances(Section):
    plain: values.Tolerance | None = None
    versions: values.Tolerance | None = None

    @classmethod
    def from_text(cls, text: str) -> Any:
        return {"plain": text, "versions": text}


class Overrides(Section):
    """Settings, which the file, a profile, a workload or a workload's profile may give."""

    epochs: Positive | None = None
    batch_size: Positive | None = None
    train_rows: Positive | None = None
    seed: values.Seed | None = None
    threads: Count | None = None
    onednn: bool | None = None
    tests: Annotated[Literal["none", "fast", "all"], BeforeValidator(values.lowercase)] | None = (
        None
    )
    floor: values.MetricValue | None = None
    tolerance: Tolerances = Tolerances()
    timeout: values.Seconds | None = None
    memory: values.Bytes | None = None


class Filter(Section):
    """Matches the cells that have one of the given values for every key that is given."""

    tensorflow: Axis[str] | None = None
    keras: Axis[str] | None = None
    gpus: Axis[Count] | None = None
    workers: Axis[Count] | None = None
    workload: Axis[str] | None = None


class Include(Section):
    """Extra cells. A key that is left out takes every value of its axis.

    With `profiles`, just those profiles run them, whatever else each selects.
    """

    tensorflow: Axis[Row] | None = None
    keras: str | None = None
    gpus: Axis[Count] | None = None
    workers: Axis[Count] | None = None
    workload: Axis[str] | None = None
    profiles: Axis[ProfileName] | None = None


class Profile(Overrides, Filter):
    exclude: Listed[Filter] = []


def _goal(value: Any) -> Any:
    text = values.lowercase(value)
    words = {"higher": "max", "maximize": "max", "lower": "min", "minimize": "min"}
    return words.get(text, text) if isinstance(text, str) else text


def _named_folders(value: Any) -> Any:
    """A folder without a name is known by its last part."""
    if isinstance(value, dict):
        return value
    folders = [] if value is None else value if isinstance(value, list) else [value]
    named = {PurePosixPath(str(folder).replace("\\", "/")).name: folder for folder in folders}
    if len(named) < len(folders):
        raise ValueError("two folders have the same name. Name each: {train: a/x, test: b/x}.")
    return named


class WorkloadEntry(Overrides):
    name: Name | None = None
    file: str | None = None
    module: values.DottedName | None = None
    script: str | None = None
    args: values.Arguments = []
    function: values.DottedName = "build"
    metric: Annotated[str, Field(min_length=1, max_length=100)] = "accuracy"
    goal: Annotated[Literal["max", "min"], BeforeValidator(_goal)] | None = None
    requirements: Listed[values.RequirementText] = []
    data: Annotated[dict[Name, str], BeforeValidator(_named_folders)] = {}
    profiles: dict[ProfileName, Overrides] = {}

    @classmethod
    def from_text(cls, text: str) -> Any:
        """mnist, path/to/file.py, file.py:function or package.module:function."""
        if text.lower() == BUILTIN_WORKLOAD:
            return {"name": BUILTIN_WORKLOAD}
        source, colon, function = text.partition(":")
        if not colon and not source.endswith(".py"):
            raise ValueError(
                f"unknown workload {text!r}. Write {BUILTIN_WORKLOAD}, FILE.py:FUNCTION "
                "or MODULE:FUNCTION."
            )
        kind = "file" if source.endswith(".py") else "module"
        return {kind: source} | ({"function": function} if colon else {})

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if len(given := [key for key in ("file", "module", "script") if getattr(self, key)]) > 1:
            raise ValueError(f"give `{given[0]}` or `{given[1]}`, not both.")
        if self.args and not self.script:
            raise ValueError("`args` are for a `script`.")
        if self.script and (own := self.model_fields_set & {"function", "batch_size"}):
            raise ValueError(f"`{min(own)}` cannot be set for a `script`. Give it `args` instead.")
        if not given:
            if (self.name or "").lower() != BUILTIN_WORKLOAD:
                raise ValueError(
                    f"a workload other than {BUILTIN_WORKLOAD} needs `file` or `module`, "
                    "or a `script`."
                )
            if fixed := self.model_fields_set & {"function", "metric", "goal", "data"}:
                raise ValueError(
                    f"`{min(fixed)}` cannot be set for the built-in {BUILTIN_WORKLOAD}."
                )
        return self


class AcceptEntry(Section):
    """A difference that the user has reviewed. A failed check prints the entry that covers it."""

    check: Annotated[Literal["computation", "spread"], BeforeValidator(values.lowercase)] = (
        "computation"
    )
    workload: str | None = None
    between: Axis[str] | None = None
    cause: str | None = None
    at: Listed[str] = []
    up_to: values.Tolerance | None = None
    reason: str

    @model_validator(mode="after")
    def _is_specific(self) -> Self:
        if not self.reason.strip():
            raise ValueError("give a `reason`, which the report shows.")
        if self.check == "computation" and not self.cause:
            raise ValueError("give the `cause`, as the failed check prints it.")
        if self.between and len(self.between) != 2:
            raise ValueError("`between` names two rows, or a row and `wrapper`.")
        return self


class MatrixFile(Overrides):
    format: int = FORMAT
    tensorflow: Axis[Row]
    gpus: Axis[Count]
    workers: Axis[Count] = [1]
    shards: Count | None = None
    workloads: Axis[WorkloadEntry] = [WorkloadEntry(name=BUILTIN_WORKLOAD)]
    include: Listed[Include] = []
    exclude: Listed[Filter] = []
    profiles: dict[ProfileName, Profile] = {}
    accept: Listed[AcceptEntry] = []
