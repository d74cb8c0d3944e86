"""`[tool.gpu-matrix]` in pyproject.toml: what a project's checks run, and what they accept."""

import shlex
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from gpu_matrix.durations import parse_seconds
from gpu_matrix.environments import project
from gpu_matrix.errors import InputError
from gpu_matrix.replay.accepting import ASK_FOR_A_REASON, Acceptance

_PROBLEMS = {"extra_forbidden": "there is no such key", "string_pattern_mismatch": "it is empty"}
_Seconds = Annotated[float, BeforeValidator(parse_seconds)]
_Text = Annotated[str, Field(pattern=r"\S")]


def _words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


class _Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        alias_generator=lambda name: name.replace("_", "-"),
        populate_by_name=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )


class _Accept(_Table):
    cause: _Text
    at: Annotated[list[str], BeforeValidator(_listed)] = []
    up_to: float | None = Field(default=None, ge=0)
    reason: _Text


class Settings(_Table):
    program: _Text | None = None
    args: Annotated[list[str], BeforeValidator(_words)] = []
    old: Annotated[list[str], BeforeValidator(_listed)] = []
    budget: _Seconds | None = None
    timeout: _Seconds | None = None
    max_slowdown: float | None = Field(default=None, gt=1)
    accept: list[_Accept] = []

    @property
    def acceptances(self) -> tuple[Acceptance, ...]:
        return tuple(Acceptance(**dict(entry)) for entry in self.accept)


def load_settings(root: Path | None) -> Settings:
    if root is None:
        return Settings()
    where = f"{root / project.PYPROJECT}: tool.gpu-matrix"
    try:
        settings = Settings.model_validate(project.table(root, "tool.gpu-matrix"))
    except ValidationError as error:
        first = error.errors()[0]
        problem = _PROBLEMS.get(first["type"], first["msg"])
        key = ".".join(part for part in first["loc"] if isinstance(part, str))
        raise InputError(
            f"{where}.{key}: {problem.removeprefix('Value error, ').rstrip('.')}."
        ) from None
    if any(entry.reason == ASK_FOR_A_REASON for entry in settings.accept):
        raise InputError(f"{where}.accept: replace the `reason` with your own.")
    return settings
