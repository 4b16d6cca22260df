"""The JSON Schema of a judge's answer, and its variants for providers' strict modes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from eval_pipeline.model import Json

_BOUNDS = frozenset(
    {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
    | {"minLength", "maxLength", "minItems", "maxItems"}
)
_ENUM_TYPES: dict[frozenset[type], Json] = {
    frozenset({str}): {"type": "string"},
    frozenset({int}): {"type": "integer"},
}


@dataclass(frozen=True)
class OutputSchema[T]:
    """A JSON Schema, and `convert`, which builds a T from an object or raises ValueError."""

    schema: Json
    convert: Callable[[Json], T]

    @functools.cached_property
    def strict_schema(self) -> Json | None:
        """The schema for strict modes. None if it has a free-form map, which they reject."""
        return _build_strict_schema(self.schema, frozenset())

    @functools.cached_property
    def unbounded_schema(self) -> Json | None:
        """`strict_schema` without ranges and lengths, which Anthropic rejects."""
        return _build_strict_schema(self.schema, _BOUNDS)


@functools.cache
def get_output_schema(kind: Any) -> OutputSchema[Any]:
    """Return the OutputSchema of a pydantic model, a dataclass or a msgspec Struct."""
    if hasattr(kind, "model_json_schema"):
        return OutputSchema(kind.model_json_schema(), kind.model_validate)
    [root], definitions = msgspec.json.schema_components([kind])
    schema = definitions.pop(root["$ref"].rpartition("/")[2])
    convert = functools.partial(msgspec.convert, type=kind, strict=False)
    return OutputSchema(schema | ({"$defs": definitions} if definitions else {}), convert)


class _FreeFormError(Exception):
    """The schema has an object without declared properties."""


def _build_strict_schema(schema: Json, omitted_keywords: frozenset[str]) -> Json | None:
    def convert_node(node: Json) -> Json:
        if "$ref" in node:  # strict modes allow no other keyword beside `$ref`
            return {"$ref": node["$ref"]}
        node = {
            key: value for key, value in node.items() if key not in omitted_keywords | {"default"}
        }
        if "enum" in node and "type" not in node:  # msgspec writes none for a Literal
            node |= _ENUM_TYPES.get(frozenset(map(type, node["enum"])), {})
        if node.get("type") == "object":
            if "properties" not in node:
                raise _FreeFormError
            node |= {"required": list(node["properties"]), "additionalProperties": False}
        for key in node.keys() & {"properties", "$defs"}:
            node[key] = {name: convert_node(child) for name, child in node[key].items()}
        for key in node.keys() & {"anyOf", "allOf", "oneOf"}:
            node[key] = [convert_node(child) for child in node[key]]
        if isinstance(node.get("items"), dict):
            node["items"] = convert_node(node["items"])
        return node

    try:
        return convert_node(schema)
    except _FreeFormError:
        return None
