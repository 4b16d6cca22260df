"""Parsers for the cells of checks that hold JSON, a pattern or a number. Each raises ValueError."""

import json
import re
from collections.abc import Iterable
from typing import Any

from eval_pipeline.formats.table.readers.cells import ListCell, MappingCell
from eval_pipeline.formats.table.schema.python_literals import normalize_json_text
from eval_pipeline.model import Json
from eval_pipeline.model.numerals import remove_grouping
from eval_pipeline.model.text import replace_surrogates

# The metrics' modules are imported on use, so a table without these columns does not load them.

_TOOL_NAME = re.compile(r"[^\s\"'`\[\]{}()*\u2018\u2019\u201c\u201d\u200b-\u200f\u2060\ufeff]+")
_CURRENCY_SYMBOLS = re.compile("[$\u00a2-\u00a5\u20a0-\u20c0]")


def parse_expected_calls(cell: str) -> list[Json]:
    """Parse `expected_tool_calls`: a JSON list of calls, or one call.

    A call may be a tool's name alone, and its `arguments` may be JSON text, as OpenAI writes them.
    """
    from eval_pipeline.metrics.actions import validate_expected_calls

    calls = _parse_json(cell, '[{"name": "refund", "arguments": {"id": 7}}]')
    if isinstance(calls, dict | list):
        calls = list(map(_normalize_call, calls if isinstance(calls, list) else [calls]))
    _raise_first_error(validate_expected_calls(calls))
    return list(calls)


def parse_expected_state(cell: str) -> Json:
    """Parse `expected_state`: a non-empty JSON object."""
    from eval_pipeline.metrics.actions import validate_expected_state

    state = _parse_json(cell, '{"status": "refunded"}')
    _raise_first_error(validate_expected_state(state))
    return dict(state)


def parse_json_schema(cell: str) -> Json:
    """Parse `json_schema`: a JSON Schema with no remote reference."""
    from eval_pipeline.metrics.json_assertions import find_schema_error

    schema = _parse_json(cell, '{"type": "object"}')
    _raise_first_error([find_schema_error(schema)])
    return dict(schema)


def parse_pattern(cell: str) -> str:
    """Parse `regex`: one pattern, in the syntax of Python's `re`."""
    from eval_pipeline.metrics.patterns import find_pattern_error

    if isinstance(cell, ListCell | MappingCell):
        raise ValueError("must be one pattern, as text")
    _raise_first_error([find_pattern_error(cell)])
    return cell


def parse_number(cell: str) -> str:
    """Parse `number` to decimal text. Digit grouping and a currency symbol are dropped."""
    from eval_pipeline.metrics.text_assertions import NUMBER_PATTERN

    text = _CURRENCY_SYMBOLS.sub("", remove_grouping(cell), count=1).strip().replace("\u2212", "-")
    if not NUMBER_PATTERN.fullmatch(text):
        raise ValueError(f"must be a number such as 1234.5, not {cell[:60]!r}")
    return text


def parse_tolerance(cell: str) -> str:
    """Parse `tolerance` to decimal text."""
    if (text := parse_number(cell)).startswith("-"):
        raise ValueError(f"must be 0 or more, not {cell!r}")
    return text


def parse_call_limit(cell: str) -> int:
    """Parse `max_tool_calls`."""
    if not re.fullmatch(r"[0-9]{1,9}(\.0)?", cell):
        raise ValueError(f"must be a whole number, 0 or more, not {cell[:60]!r}")
    return int(cell.removesuffix(".0"))


def validate_tool_names(names: list[str]) -> list[str]:
    """Return `names` without repeats.

    A name with a space, a quote, a bracket or a wildcard is rejected: it would match no call, so
    that `forbidden_tools` and `write_tools` would always pass.
    """
    for name in names:
        if not _TOOL_NAME.fullmatch(name):
            raise ValueError(
                f"{name[:60]!r} is not a tool's name; write exact names, separated by commas"
            )
    return list(dict.fromkeys(names))


def _normalize_call(call: Any) -> Any:
    if isinstance(call, str):
        return {"name": call}
    if isinstance(call, dict) and isinstance(arguments := call.get("arguments"), str):
        return call | {"arguments": _parse_json(arguments, '{"id": 7} in `arguments`')}
    if isinstance(call, dict) and arguments is None:
        return {key: value for key, value in call.items() if key != "arguments"}
    return call


def _parse_json(cell: str, example: str) -> Any:
    try:
        text = normalize_json_text(cell)
        return replace_surrogates(json.loads(text, object_pairs_hook=_build_object))
    except json.JSONDecodeError as error:
        cause = f"{error.msg} at character {error.pos + 1}"
        raise ValueError(f"must be JSON, such as {example} ({cause})") from None
    except RecursionError:
        raise ValueError("is nested too deeply") from None


def _build_object(pairs: list[tuple[str, Any]]) -> Json:
    result: Json = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} is repeated")
        result[key] = value
    return result


def _raise_first_error(errors: Iterable[str | None]) -> None:
    for error in filter(None, errors):
        raise ValueError(error)
