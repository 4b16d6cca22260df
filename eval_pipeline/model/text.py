"""Sanitizing, truncation and JSON conversion of text for storage and output."""

import json
import re
from typing import Any

import msgspec

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\ud[89a-f]", re.IGNORECASE)
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]+")


def sanitize_line(text: str) -> str:
    """Replace line breaks and terminal control characters in `text` with spaces."""
    return _CONTROL.sub(" ", text)


def replace_surrogates(value: Any) -> Any:
    """Replace lone surrogates, which no UTF-8 file can hold, throughout a JSON value."""
    if isinstance(value, str):
        return value if value.isascii() else _LONE_SURROGATE.sub("\ufffd", value)
    if isinstance(value, dict):
        return {replace_surrogates(key): replace_surrogates(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replace_surrogates(item) for item in value]
    return value


def encode_pretty_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n"


def parse_json(text: str) -> Any:
    """Parse a service's JSON into values that can be stored. Raises ValueError."""
    try:
        value = json.loads(text)
        return replace_surrogates(value) if _ESCAPED_SURROGATE.search(text) else value
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def truncate_text(text: str, max_length: int) -> str:
    """Return `text` cut to `max_length` characters, including a final `...` if it was longer."""
    return text if len(text) <= max_length else f"{text[: max_length - 3]}..."


def encode_text(value: object) -> str:
    """Return a string unchanged, and any other JSON value as compact JSON."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
