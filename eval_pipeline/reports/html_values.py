"""Text, JSON values and tool calls in the form that the page's script renders."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from eval_pipeline.model import ToolCall
from eval_pipeline.model.text import replace_surrogates
from eval_pipeline.reports import formatting

MAX_TEXT_LENGTH = 50_000
# An escaped backslash, or a run of JSON escapes of characters outside ASCII.
_JSON_ESCAPES = re.compile(r"\\\\|(?:\\u(?!00[0-7])[0-9a-fA-F]{4})+")


class SparseStruct(msgspec.Struct, omit_defaults=True, gc=False):
    """Base class whose empty fields are omitted from the JSON."""


class Call(SparseStruct):
    name: str = ""
    arguments: str | None = None
    result: str | None = None
    error: str | None = None
    depth: int = 0  # the number of calls that enclose it
    duration: str | None = None
    finding: str | None = None  # such as `missing`, if a check failed because of this call


def flatten_calls(sequences: Iterable[Sequence[ToolCall]] | None) -> list[ToolCall]:
    return [call for sequence in sequences or () for call in sequence]


def build_calls(calls: Sequence[ToolCall], findings: Mapping[int, str] | None = None) -> list[Call]:
    """Serialize `calls` in order. `findings` has the value of `Call.finding` by index."""
    depths: dict[str | None, int] = {}
    built = []
    for index, call in enumerate(calls):
        depth = depths.get(call.parent_id, -1) + 1
        if call.id:
            depths[call.id] = depth
        start, end = call.started_at, call.finished_at
        built.append(
            Call(
                call.name,
                format_json(None if call.arguments == {} else call.arguments),
                format_json(call.result),
                format_json(call.error),
                depth,
                formatting.format_duration((end - start).total_seconds())
                if start and end
                else None,
                findings.get(index) if findings else None,
            )
        )
    return built


def format_json(value: Any) -> str | None:
    """Format `value` as text, because JavaScript would round large JSON integers."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        value = _JSON_ESCAPES.sub(_decode_escapes, value)  # so that it can be read and searched
    if value is None or isinstance(value, str):
        return value and limit_text(value)
    encoded = msgspec.json.encode(value)
    return limit_text(msgspec.json.format(encoded, indent=2 if len(encoded) > 60 else 0).decode())


def _decode_escapes(match: re.Match[str]) -> str:
    return match[0] if match[0] == "\\\\" else str(replace_surrogates(json.loads(f'"{match[0]}"')))


def encode_script_json(value: object) -> bytes:
    """Return `value` as JSON that is safe in a `<script>`."""
    return msgspec.json.encode(value).replace(b"<", rb"\u003c")


def limit_text(text: str) -> str:
    """Return `text` cut to `MAX_TEXT_LENGTH`, followed by the number of omitted characters."""
    if len(text) <= MAX_TEXT_LENGTH:
        return text
    omitted_count = len(text) - MAX_TEXT_LENGTH
    return f"{text[:MAX_TEXT_LENGTH]}\n[{omitted_count:,} more characters are in the store]"
