"""Builds the JSON schema with which editors complete and check a matrix file."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, GetJsonSchemaHandler, TypeAdapter, WithJsonSchema
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import CoreSchema, core_schema

FILE_NAME = "matrix.schema.json"
_NUMBER = r"^\s*[-+]?[\d_.]+([eE][-+]?\d+)?\s*$"


class _AsText(GenerateJsonSchema):
    """Allows each value with or without quotes, since the file is read as text."""

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        return {**super().str_schema(schema), "type": ["string", "number"]}

    def int_schema(self, schema: core_schema.IntSchema) -> JsonSchemaValue:
        return {**super().int_schema(schema), "type": ["integer", "string"], "pattern": _NUMBER}

    def float_schema(self, schema: core_schema.FloatSchema) -> JsonSchemaValue:
        return {**super().float_schema(schema), "type": ["number", "string"], "pattern": _NUMBER}

    def bool_schema(self, schema: core_schema.BoolSchema) -> JsonSchemaValue:
        return {"enum": [True, False, "true", "false", "yes", "no", "on", "off"]}

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """Allow a key with no value, but show no default of null, which editors would insert."""
        inner = core_schema.nullable_schema(schema["schema"])
        default = schema.get("default")
        shown = {"default": default} if isinstance(default, str | int) else {}
        return {**self.generate_inner(inner), **shown}

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


@dataclass(frozen=True)
class AlsoWritten:
    """Adds a value's other spellings to its schema. `others` makes them from the usual one."""

    others: Callable[[JsonSchemaValue], list[JsonSchemaValue]]

    def __get_pydantic_json_schema__(
        self, source: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        own = handler(source)
        return {"anyOf": [own, *self.others(own)]}


def or_else(other: JsonSchemaValue) -> AlsoWritten:
    return AlsoWritten(lambda _: [other])


def or_as(kind: Any) -> AlsoWritten:
    """Marks a value that may also be written as a `kind`."""
    return or_else(TypeAdapter(kind).json_schema(schema_generator=_AsText))


def text(pattern: str) -> JsonSchemaValue:
    return {"type": "string", "pattern": pattern}


def version(pattern: str, *offered: str) -> WithJsonSchema:
    """Editors read an unquoted 2.20 as the number 2.2, so they cannot check a number."""
    return WithJsonSchema({"anyOf": [{"enum": list(offered)}, text(pattern), {"type": "number"}]})


def render(model: type[BaseModel]) -> str:
    schema = model.model_json_schema(schema_generator=_AsText)
    return json.dumps({"$schema": _AsText.schema_dialect, **schema}, indent=2) + "\n"
