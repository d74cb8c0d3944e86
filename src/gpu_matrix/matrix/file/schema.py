"""The keys of a matrix file. docs/reference/matrix-file.md is their reference."""

import difflib
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from gpu_matrix.environments import releases
from gpu_matrix.matrix.cells import BUILTIN_WORKLOAD
from gpu_matrix.matrix.file import values
from gpu_matrix.matrix.file.document import canonical_key
from gpu_matrix.matrix.file.json_schema import or_as, or_else
from gpu_matrix.matrix.file.values import Axis, Count, Listed, Name, Positive, ProfileName

FORMAT = 1

_SYNONYMS = {"tf": "tensorflow", "versions": "tensorflow", "devices": "gpus", "nodes": "workers"}
_SYNONYMS |= {"num_gpus": "gpus", "n_gpus": "gpus", "time_limit": "timeout", "path": "file"}
_SYNONYMS |= {"direction": "goal", "mode": "goal", "version": "format", "schema": "format"}
_SYNONYMS |= {"arguments": "args", "argv": "args"}
_KERAS_IN_A_ROW = 'It belongs in a row of `tensorflow`, as in {version: "2.22", keras: "3.13.2"}.'

_OR_BLANK = or_else({"type": "null"})


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, or all of them."""
    choices = list(choices)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices[:30])}."


class Section(BaseModel):
    """A mapping whose keys may be in any letter case, and must all be known."""

    # Editors show the fields' docstrings.
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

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
                hint = _KERAS_IN_A_ROW if name == "keras" else hint
                raise PydanticCustomError(
                    "unknown_key", "unknown key '{key}'. {hint}", {"key": key, "hint": hint}
                )
        # A key with no value counts as left out.
        return {canonical_key(key): value for key, value in data.items() if value is not None}

    @classmethod
    def from_text(cls, text: str) -> Any:
        """The keys that a bare value stands for. In most sections it is a mistake."""
        return text


class Row(Section):
    """One value of the `tensorflow` axis."""

    version: values.TensorFlow
    """The version of TensorFlow, such as "2.22"."""
    keras: values.Keras | None = None
    """A version of Keras, or tf-keras. By default, the one that was current with TensorFlow."""
    python: values.Python | None = None
    """The version of Python, such as "3.13"."""

    @classmethod
    def from_text(cls, text: str) -> Any:
        return {"version": text}

    @model_validator(mode="after")
    def _exists(self) -> Self:
        releases.resolve(self.version, self.keras, self.python)
        return self


RowOrVersion = Annotated[Row, or_as(values.TensorFlow)]


class Tolerances(Section):
    plain: values.Tolerance | None = None
    """How far the metric may be from plain Keras's."""
    versions: values.Tolerance | None = None
    """How far the metric may be from that of another version."""

    @classmethod
    def from_text(cls, text: str) -> Any:
        return {"plain": text, "versions": text}


class Overrides(Section):
    """Settings, which the file, a profile, a workload or a workload's profile may give."""

    epochs: Positive | None = None
    """Passes over the data."""
    batch_size: Positive | None = None
    """Rows in a batch, over all devices."""
    train_rows: Positive | None = None
    """Train on only this many of the first rows."""
    seed: values.Seed | None = None
    """Seeds the initial weights, the order of the rows and dropout."""
    threads: Count | None = None
    """TensorFlow's thread counts."""
    onednn: bool | None = None
    """Whether TensorFlow uses oneDNN's CPU kernels."""
    tests: Annotated[Literal["none", "fast", "all"], values.ANY_CASE] | None = None
    """Which of the wrapper's tests each cell runs."""
    floor: values.MetricValue | None = None
    """The worst value of the metric that passes, such as 0.95 or 95%."""
    tolerance: Annotated[Tolerances, or_as(values.Tolerance)] = Tolerances()
    """How far the metric may be from other cells'. By default, the noise is measured."""
    timeout: values.Seconds | None = None
    """The time limit for each cell, such as 15m."""
    memory: values.Bytes | None = None
    """The limit on each cell's host memory, such as 4g."""


class Filter(Section):
    """Matches the cells that have one of the given values for every key that is given."""

    tensorflow: Axis[str] | None = None
    """Versions, ids of rows, oldest, newest or all."""
    keras: Axis[str] | None = None
    """Versions, tf-keras or default."""
    python: Axis[str] | None = None
    """Versions, or default for the rows that name none."""
    gpus: Axis[Count] | None = None
    """Numbers of devices on each worker."""
    workers: Axis[Count] | None = None
    """Numbers of workers."""
    workload: Axis[str] | None = None
    """Names of workloads."""


class Include(Section):
    """Extra cells. A key that is left out takes every value of its axis.

    With `profiles`, just those profiles run them, whatever else each selects.
    """

    tensorflow: Axis[RowOrVersion] | None = None
    """The versions to add."""
    keras: values.Keras | None = None
    """The Keras that they get."""
    python: Axis[values.Python] | None = None
    """The Pythons that they get."""
    gpus: Axis[Count] | None = None
    """Numbers of devices on each worker."""
    workers: Axis[Count] | None = None
    """Numbers of workers."""
    workload: Axis[str] | None = None
    """Names of workloads."""
    profiles: Axis[ProfileName] | None = None
    """The only profiles that run these cells."""


class Profile(Overrides, Filter):
    exclude: Listed[Filter] = []
    """Cells that this profile leaves out."""


class WorkloadEntry(Overrides):
    name: Name | None = None
    """Becomes part of ids and paths. By default, the file's or module's."""
    file: str | None = None
    """A Python file with the function, relative to this file."""
    module: values.DottedName | None = None
    """A module with the function."""
    script: str | None = None
    """A program that needs no edit: a script, a notebook, -m MODULE or a project's command."""
    args: values.Arguments = []
    """The script's arguments."""
    network: bool = False
    """Whether the script may reach the network."""
    function: values.DottedName = "build"
    """Builds the model and its data."""
    metric: Annotated[str, Field(min_length=1, max_length=100)] = "accuracy"
    """A name that model.evaluate reports."""
    goal: values.Goal | None = None
    """Whether a higher or a lower metric is better."""
    requirements: Listed[values.RequirementText] = []
    """Extra packages, as pip names them."""
    data: values.Folders = {}
    """Folders that the workload reads, by name."""
    profiles: dict[ProfileName, Annotated[Overrides, _OR_BLANK]] = {}
    """This workload's settings in each profile."""

    @classmethod
    def from_text(cls, text: str) -> Any:
        """Read mnist, path/to/file.py, file.py:function or package.module:function."""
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
        if self.network and not self.script:
            raise ValueError("`network` is for a `script`.")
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

    check: Annotated[Literal["computation", "spread"], values.ANY_CASE] = "computation"
    """The check that failed."""
    workload: str | None = None
    """The workload's name. By default, every one."""
    between: Axis[str] | None = None
    """Two rows, or a row and wrapper or strategy. By default, every pair."""
    cause: str | None = None
    """The cause, as the check names it."""
    at: Listed[str] = []
    """The places where the cause may show. * stands for any text."""
    up_to: values.Tolerance | None = None
    """The largest difference, as a share of the values at its place."""
    reason: str
    """Why the difference is acceptable. The report shows it."""

    @model_validator(mode="after")
    def _is_specific(self) -> Self:
        if not self.reason.strip():
            raise ValueError("give a `reason`, which the report shows.")
        if self.check == "computation" and not self.cause:
            raise ValueError("give the `cause`, as the failed check prints it.")
        if self.between and len(self.between) != 2:
            raise ValueError("`between` names two rows, or a row and `wrapper` or `strategy`.")
        return self


class MatrixFile(Overrides):
    """The cells that gpu-matrix runs, and how they are judged."""

    format: int = FORMAT
    """The version of this file's format."""
    tensorflow: Axis[RowOrVersion]
    """The versions to run."""
    python: values.Python | None = None
    """The Python of every row that names none."""
    gpus: Axis[Count]
    """The numbers of devices on each worker."""
    workers: Axis[Count] = [1]
    """The numbers of processes that train together."""
    shards: Count | None = None
    """How many parts every cell divides a batch into. By default, the most devices of any."""
    workloads: Axis[Annotated[WorkloadEntry, or_as(str)]] = [WorkloadEntry(name=BUILTIN_WORKLOAD)]
    """What to train: mnist, FILE.py:FUNCTION, or a mapping."""
    include: Listed[Include] = []
    """Cells to add."""
    exclude: Listed[Filter] = []
    """Cells to remove."""
    profiles: dict[ProfileName, Annotated[Profile, _OR_BLANK]] = {}
    """Named choices of cells and settings. quick and full always exist."""
    accept: Listed[AcceptEntry] = []
    """Differences that you have reviewed."""
