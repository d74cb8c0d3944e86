"""How the reader's model becomes a JSON schema, by which editors complete and check a file."""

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
    """The reader takes every value as text, so quotes make no difference to it."""

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        return {**super().str_schema(schema), "type": ["string", "number"]}

    def int_schema(self, schema: core_schema.IntSchema) -> JsonSchemaValue:
        return {**super().int_schema(schema), "type": ["integer", "string"], "pattern": _NUMBER}

    def float_schema(self, schema: core_schema.FloatSchema) -> JsonSchemaValue:
        return {**super().float_schema(schema), "type": ["number", "string"], "pattern": _NUMBER}

    def bool_schema(self, schema: core_schema.BoolSchema) -> JsonSchemaValue:
        return {"enum": [True, False, "true", "false", "yes", "no", "on", "off"]}

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """A key with no value counts as left out. Editors would insert a default of null."""
        inner = core_schema.nullable_schema(schema["schema"])
        default = schema.get("default")
        shown = {"default": default} if isinstance(default, str | int) else {}
        return {**self.generate_inner(inner), **shown}

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


@dataclass(frozen=True)
class AlsoWritten:
    """Tells editors what else a validator takes. `others` gets the type's own schema."""

    others: Callable[[JsonSchemaValue], list[JsonSchemaValue]]

    def __get_pydantic_json_schema__(
        self, source: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        own = handler(source)
        return {"anyOf": [own, *self.others(own)]}


def or_as(kind: Any) -> AlsoWritten:
    """For a validator that takes a value of this other kind too."""
    return AlsoWritten(lambda _: [TypeAdapter(kind).json_schema(schema_generator=_AsText)])


def text(pattern: str) -> JsonSchemaValue:
    return {"type": "string", "pattern": pattern}


def version(pattern: str, *offered: str) -> WithJsonSchema:
    """Editors read an unquoted 2.20 as the number 2.2, so they cannot check a number."""
    return WithJsonSchema({"anyOf": [{"enum": list(offered)}, text(pattern), {"type": "number"}]})


def render(model: type[BaseModel]) -> str:
    schema = model.model_json_schema(schema_generator=_AsText)
    return json.dumps({"$schema": _AsText.schema_dialect, **schema}, indent=2) + "\n"
