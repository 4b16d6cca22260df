"""Parses the cells that hold JSON or a number: the parts of a recorded reply."""

import json
import re
from typing import Any

import msgspec

from eval_pipeline.formats.documents import sanitize_json
from eval_pipeline.formats.table.readers.cells import ListCell, MappingCell, format_cell
from eval_pipeline.formats.table.readers.records import RECORD_DECODER
from eval_pipeline.formats.table.schema.python_literals import normalize_json_text
from eval_pipeline.formats.yaml_tree import MAX_DEPTH
from eval_pipeline.model import Json, ToolCall

_MILLISECONDS = re.compile(r"\d{1,9}(\.\d{1,20})?([eE](-\d{1,2}|\+?0?\d))?", re.ASCII)
_REPEAT = re.compile(r"[0-9]{1,9}(\.0)?")


def load_cell_value(cell: str, expected_type: type, example: str) -> Any:
    """Return the list or mapping in `cell`. Numbers keep their source text.

    Raises:
        ValueError: The cell is not JSON, or a Python literal, of `expected_type`. The message
            cites `example`.
    """
    expectation = f"must be a {'list' if expected_type is list else 'mapping'}, such as {example}"
    if isinstance(cell, ListCell | MappingCell):
        value: Any = list(cell.value) if isinstance(cell, ListCell) else cell.value
    else:
        try:
            value = sanitize_json(RECORD_DECODER.decode(normalize_json_text(cell)))
        except json.JSONDecodeError as error:
            cause = f"not valid JSON: {error.msg} (character {error.pos + 1})"
            raise ValueError(f"{expectation}; {cause}") from None
        except RecursionError:
            raise ValueError(f"is nested more than {MAX_DEPTH} levels deep") from None
    if not isinstance(value, expected_type):
        raise ValueError(expectation)
    return value


def convert_to_json(value: Any) -> Any:
    """Return a reader's `value` as plain JSON values. Raises ValueError for an oversized number."""
    return value if type(value) is str else json.loads(format_cell([value]))[0]


def parse_tool_call(value: Any) -> ToolCall:
    """Return the call in `value`, in any form that a function agent may return.

    Raises:
        ValueError: The call has no name, or its `is_error` is not a boolean.
    """
    from eval_pipeline.agents.reply_parser import parse_reply_fields
    from eval_pipeline.transport.errors import CallError

    value = convert_to_json(value)
    try:
        [[call]] = parse_reply_fields({"tool_calls": [value]}).tool_calls or ()
    except CallError:
        raise ValueError("has no tool name") from None
    if not call.name.strip():
        raise ValueError("has no tool name")
    fields = value if isinstance(value, dict) else {}
    if not isinstance(fields.get("is_error"), bool | None):
        raise ValueError("is_error must be true or false")
    call_id = None if fields.get("id") is None else str(fields["id"])
    arguments = {} if call.arguments is None else call.arguments
    return msgspec.structs.replace(call, id=call_id, arguments=arguments)


def parse_tool_calls(cell: str) -> list[ToolCall]:
    """Parse a `tool_calls` cell. Raises ValueError."""
    calls = []
    items = load_cell_value(cell, list, '[{"name": "find_order", "arguments": {"id": 7}}]')
    for number, item in enumerate(items, 1):
        try:
            calls.append(parse_tool_call(item))
        except ValueError as error:
            raise ValueError(f"call {number}: {error}") from None
    return calls


def parse_state(cell: str) -> Json:
    """Parse a `state` cell. Raises ValueError."""
    return dict(convert_to_json(load_cell_value(cell, dict, '{"status": "refunded"}')))


def parse_latency(cell: str) -> float:
    """Parse a `latency_ms` cell. Raises ValueError."""
    if not _MILLISECONDS.fullmatch(cell):
        raise ValueError(f"must be a number of milliseconds, such as 1250.5, not {cell!r}")
    return float(cell)


def parse_repeat(cell: str) -> int:
    """Parse a `repeat` cell. Raises ValueError."""
    if not _REPEAT.fullmatch(cell):
        raise ValueError(f"must be a whole number, such as 1, not {cell!r}")
    return int(cell.removesuffix(".0"))
