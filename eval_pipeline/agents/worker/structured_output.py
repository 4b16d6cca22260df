"""Structured output of a function agent, as JSON text."""

import dataclasses
import datetime
import decimal
import enum
import json
import os
import uuid
from collections.abc import Mapping
from typing import Any

# Their objects wrap an answer with metadata or the prompt, which could satisfy a text check.
_SDK_PACKAGES = frozenset(
    {"anthropic", "google", "langchain_core", "langgraph", "litellm", "openai", "pydantic_ai"}
)


def is_structured(value: Any) -> bool:
    """Return whether `value` is a mapping, dataclass or model, or a non-empty list of them."""
    if isinstance(value, list):
        return bool(value) and all(map(is_structured, value))
    if isinstance(value, type) or type(value).__module__.partition(".")[0] in _SDK_PACKAGES:
        return False
    return (
        isinstance(value, Mapping)
        or dataclasses.is_dataclass(value)
        or hasattr(value, "model_dump")
        or hasattr(value, "__struct_fields__")
    )


def encode_output(value: Any) -> str:
    """Return `value` if it is a string, or else its JSON.

    Raises:
        ValueError: It contains a value that has no JSON form, such as a generator.
    """
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, default=_convert_value, ensure_ascii=False)
    except TypeError as error:
        raise ValueError(str(error)) from None


def read_fields(value: Any) -> dict[Any, Any] | None:
    """Return the fields of a msgspec struct, dataclass or mapping, or None for another type."""
    if names := getattr(type(value), "__struct_fields__", None):  # msgspec
        return {name: getattr(value, name) for name in names}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    return None


def _convert_value(value: Any) -> Any:
    if hasattr(value, "model_dump"):  # pydantic; aliases are the names in its JSON Schema
        return value.model_dump(mode="json", by_alias=True)
    if (fields := read_fields(value)) is not None:
        return fields
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | uuid.UUID | os.PathLike | datetime.timedelta):
        return str(value)
    if hasattr(value, "tolist"):  # numpy
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} has no JSON form")
