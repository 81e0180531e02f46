"""Following the location of a pydantic error through the schema that raised it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from emdash_guard.files.values import Loc

Schema = Mapping[str, Any]

_UNKNOWN: Schema = {"type": "any"}
_WRAPPED = ("schema", "lax_schema", "python_schema")


@dataclass(frozen=True)
class Place:
    loc: Loc
    """Keys and list positions only, without the names of union members."""
    siblings: tuple[str, ...]
    """The keys that the mapping around this place allows."""
    allowed: tuple[Any, ...]
    """The values that a Literal here allows."""


def locate(root: Schema, loc: Loc) -> Place:
    definitions = {schema["ref"]: schema for schema in root.get("definitions", ())}
    schema = _unwrap(root, definitions)
    kept: list[str | int] = []
    fields: dict[str, Schema] = {}
    for part in loc:
        if schema["type"] == "tagged-union":
            schema = schema["choices"].get(part, _UNKNOWN)
        elif schema["type"] == "union":
            schema = _member(schema, str(part), definitions)
        elif part != "[key]":
            kept.append(part)
            fields = _fields(schema)
            schema = fields.get(str(part)) or _item(schema)
        schema = _unwrap(schema, definitions)
    return Place(tuple(kept), tuple(fields), tuple(schema.get("expected", ())))


def _unwrap(schema: Schema, definitions: Mapping[str, Schema], stop: str = "") -> Schema:
    while stop not in schema:
        if schema["type"] == "definition-ref":
            schema = definitions[schema["schema_ref"]]
        elif inner := next((schema[key] for key in _WRAPPED if key in schema), None):
            schema = inner
        else:
            break
    return schema


def _fields(schema: Schema) -> dict[str, Schema]:
    fields = schema.get("fields", {})
    named = fields.items() if isinstance(fields, dict) else ((f["name"], f) for f in fields)
    return {
        alias if isinstance(alias := field.get("validation_alias"), str) else name: field
        for name, field in named
    }


def _item(schema: Schema) -> Schema:
    item: Schema | list[Schema] = (
        schema.get("items_schema") or schema.get("values_schema") or _UNKNOWN
    )
    return item[0] if isinstance(item, list) else item


def _member(union: Schema, label: str, definitions: Mapping[str, Schema]) -> Schema:
    """The member that pydantic calls `label`, such as `list[Prompt]`: the one named first in it."""
    best, best_rank = _UNKNOWN, (len(label), 0)
    for choice in union["choices"]:
        member, tag = choice if isinstance(choice, tuple) else (choice, None)
        inner = _unwrap(member, definitions, stop="cls")
        name = tag or (inner["cls"].__name__ if "cls" in inner else inner["type"])
        if name in label and (rank := (label.index(name), -len(name))) < best_rank:
            best, best_rank = member, rank
    return best
