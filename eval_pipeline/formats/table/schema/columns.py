"""The fields of a table of cases: their accepted headers and their cell parsers."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from eval_pipeline.formats.table.readers.cells import ListCell, MappingCell
from eval_pipeline.formats.table.readers.header import ColumnSpec, normalize_header
from eval_pipeline.formats.table.readers.rows import Table
from eval_pipeline.formats.table.schema import check_cells, structured_cells
from eval_pipeline.formats.table.schema.check_headers import (
    is_check_header,
    is_forbidden_tools_header,
    suggest_field,
)
from eval_pipeline.formats.table.schema.extra_checks import parse_extra_checks
from eval_pipeline.formats.table.schema.messages import parse_messages
from eval_pipeline.formats.table.schema.python_literals import normalize_json_text
from eval_pipeline.formats.validation import format_suggestion, parse_amount
from eval_pipeline.model import InputError
from eval_pipeline.model.text import replace_surrogates

HEADERS_BY_FIELD = {
    field: tuple(names.split())
    for field, names in {
        "input": "input question query prompt user_input inputs questions queries",
        "turns": "turns",
        "messages": "messages",
        "goal": "goal",
        "persona": "persona",
        "max_turns": "max_turns",
        "expected": (
            "expected answer expected_answer expected_response expected_output reference "
            "reference_answer ground_truth answers"
        ),
        "contains": "contains expect_contains must_contain keywords expected_keywords",
        "not_contains": "not_contains expect_not_contains must_not_contain forbidden",
        "refusal": "refusal expect_refusal should_refuse",
        "tools": "tools expected_tools",
        "expected_tool_calls": "expected_tool_calls",
        "ordered": "ordered",
        "write_tools": "write_tools",
        "forbidden_tools": "forbidden_tools",
        "max_tool_calls": "max_tool_calls",
        "expected_state": "expected_state",
        "regex": "regex",
        "json_schema": "json_schema",
        "number": "number",
        "tolerance": "tolerance",
        "rubric": "rubric",
        "max_latency_ms": "max_latency_ms",
        "max_cost_usd": "max_cost_usd",
        "extra_checks": "extra_checks",
        "response": "response actual actual_output actual_response actual_answer",
        "contexts": "contexts context retrieved_contexts retrieval_context",
        "tool_calls": "tool_calls actual_tool_calls",
        "state": "state final_state",
        "latency_ms": "latency_ms",
        "repeat": "repeat",
        "required": "required",
        "id": "id case case_id test_id",
        "conversation": (
            "conversation conversation_id conversation_group_id conv_id session_id thread_id"
        ),
        "turn": "turn turn_id turn_number",
        "tag": "tag tags",
        "masked_fields": "masked_fields",
    }.items()
}
_FIELD_BY_NAME = {name: field for field, names in HEADERS_BY_FIELD.items() for name in names}
QUESTION_FIELDS = "input", "turns", "messages", "goal"
"""A row needs one of these fields."""
RECORDED_FIELDS = "response", "contexts", "tool_calls", "state", "latency_ms"
"""The parts of a recorded reply."""
EXPECTATION_FIELDS = (
    "expected", "contains", "not_contains", "refusal", "tools", "expected_tool_calls", "ordered",
    "write_tools", "forbidden_tools", "max_tool_calls", "expected_state", "regex", "json_schema",
    "number", "tolerance", "rubric", "max_latency_ms", "max_cost_usd", "extra_checks",
)  # fmt: skip
_CHECK_NAMES = {
    field: HEADERS_BY_FIELD[field] for field in (*EXPECTATION_FIELDS, "conversation", "required")
}
_BULLET_OR_QUOTES = re.compile(
    r"""^[^\S\n]*+([-*\u2022]\s|["'\u2018\u201c].*["'\u2019\u201d]\s*$)""", re.MULTILINE
)
_LIST = re.compile(r"""\[\s*(["'\u2018\u201c]|np\.str_\(|\]$)""")
_PROMPTFOO_ASSERTION = re.compile(
    r"(not-)?(i?contains(-any|-all|-json)?|starts-with|llm-rubric|javascript):(?=\s*\S)"
)
_INSPECT_SANDBOX_HEADERS = "sandbox", "setup", "files"
_INVISIBLE = re.compile("[\u00a0\u00ad\u200b\u200e\u200f\u202f\u2060\ufeff]")
_INDEX_HEADER = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
MAX_TURNS = 100
_YES, _NO = ("true", "yes", "y", "1", "x"), ("false", "no", "n", "0")


def build_column_spec(column_overrides: Mapping[str, str]) -> ColumnSpec:
    """Return the ColumnSpec for `column_overrides`, the field-to-header mapping of `--column`.

    Raises:
        InputError: A field is unknown, or is mapped to two headers.
    """
    fields = _FIELD_BY_NAME
    # `HEADER=` ignores a column, and is validated against the table.
    column_overrides = {
        name: header
        for name, header in column_overrides.items()
        if header or name.lower() in fields
    }
    if unknown := [name for name in column_overrides if name.lower() not in fields]:
        raise InputError(
            f"--column: no field {name!r}; the fields are {', '.join(HEADERS_BY_FIELD)}"
            + format_suggestion(name, HEADERS_BY_FIELD)
            for name in unknown
        )
    headers: dict[str, str] = {}
    for name, header in column_overrides.items():
        if headers.setdefault(field := fields[name.lower()], header) != header:
            conflicting = f"{headers[field]!r} and {header!r}"
            raise InputError(f"--column: only one {field} column is read, not both {conflicting}")
    return ColumnSpec(HEADERS_BY_FIELD, ["input"], headers, "--column", QUESTION_FIELDS)


def list_unused_headers(table: Table) -> list[str]:
    """Return the headers that nothing reads, apart from the index column that pandas writes."""
    used_headers = {*table.columns.values(), *table.used_headers}
    return [h for h in table.header if h not in used_headers and not _INDEX_HEADER.fullmatch(h)]


def find_header_errors(
    table: Table, column_overrides: Mapping[str, str], has_metadata: bool = False
) -> Iterator[str]:
    """Yield an error for each column whose check would be dropped or misread.

    Args:
        table: The table, with its columns already matched to fields.
        column_overrides: The `--column` flags. A header with an empty value is ignored on purpose.
        has_metadata: Whether a plugin metric receives the unknown columns, and so may check them.
    """
    overridden_fields = {_FIELD_BY_NAME.get(name.lower()) for name in column_overrides}
    ignored = {
        normalize_header(name): name
        for name in column_overrides
        if name.lower() not in _FIELD_BY_NAME
    }
    for name in sorted(ignored.keys() - set(map(normalize_header, table.header))):
        hint = format_suggestion(ignored[name], [*HEADERS_BY_FIELD, *table.header])
        yield f"--column: no field or column {ignored[name]!r}{hint}"
    for check_field in "contains", "not_contains", "tools", "expected_tool_calls":
        if is_forbidden_tools_header(header := table.columns.get(check_field, "")):
            yield (
                f"{table.source}: {header!r} cannot be the {check_field} column, which does not "
                f"check that a tool was not called; pass --column 'forbidden_tools={header}'"
            )
    for header in list_unused_headers(table):
        field = suggest_field(header, _CHECK_NAMES)
        if normalize_header(header) in ignored or (field and field in overridden_fields):
            continue
        if header in _INSPECT_SANDBOX_HEADERS and table.columns.get("expected") == "target":
            yield (
                f"{table.source}: column {header!r} is for Inspect's sandbox, which is not "
                f"supported. To run without it, pass --column {header}="
            )
        elif field and (mapped_header := table.columns.get(field)):
            yield (
                f"{table.source}: only one {field} column is read; move what is in "
                f"{header!r} to {mapped_header!r}, or leave it out with "
                f"--column '{field}={mapped_header}'"
            )
        elif field:
            yield (
                f"{table.source}: is {header!r} the {field} column? If so pass "
                f"--column '{field}={header}', and if not --column {field}="
            )
        elif not has_metadata and is_check_header(header, _CHECK_NAMES):
            yield (
                f"{table.source}: column {header!r} looks like a check, but would not be applied; "
                f"the checks are {', '.join(EXPECTATION_FIELDS)}. To run without it, pass "
                f"--column '{header}='"
            )


def _parse_text(cell: str) -> str:
    if type(cell) is not str and isinstance(cell, ListCell | MappingCell):
        raise ValueError(
            f"must be text, not a {'list' if isinstance(cell, ListCell) else 'mapping'}"
        )
    return cell


def _parse_alternatives(cell: str) -> list[str]:
    if isinstance(cell, ListCell):
        return list(cell.items)
    if assertion := _PROMPTFOO_ASSERTION.match(cell):
        raise ValueError(
            f"starts with promptfoo's {assertion[0]!r}, which would be compared as text; rename "
            'the column to __expected, or write the answer as a list, such as ["contains: nuts"]'
        )
    return [str(cell)]


def _make_list_parser(separator: str) -> Callable[[str], list[str]]:
    separator_pattern = re.compile(separator)

    def parse_list(cell: str) -> list[str]:
        if type(cell) is str and cell[:1] != "[" and not separator_pattern.search(cell):
            return [item] if (item := cell.strip()) else []
        if isinstance(cell, ListCell):
            return list(cell.items)
        if not _LIST.match(cell):
            return [
                item
                for part in separator_pattern.split(_parse_text(cell))
                if (item := part.strip())
            ]
        try:
            parsed = json.loads(normalize_json_text(cell))
        except ValueError, RecursionError:
            parsed = [None]
        if not all(isinstance(item, str) for item in parsed):
            raise ValueError('a list must be JSON strings in double quotes, as in ["a", "b"]')
        return [replace_surrogates(item) for item in parsed if item.strip()]

    return parse_list


def _parse_forbidden_strings(cell: str) -> list[str]:
    """Parse a `not_contains` cell, and reject one that is ambiguous.

    As one string, `a, b` would forbid neither word. As two, it might forbid too much.
    """
    if not _LIST.match(cell) and not isinstance(cell, ListCell):
        if invisible := _INVISIBLE.search(cell):
            code = f"{ord(invisible[0]):04x}"
            raise ValueError(
                f"has the invisible character U+{code.upper()}, so would match no ordinary reply; "
                f'type it again, or write a list such as ["a\\u{code}b"]'
            )
        if _BULLET_OR_QUOTES.search(cell):
            raise ValueError(
                "has a bullet or quotes that would count as part of the string; remove them, or "
                'write a list such as ["a", "b"]'
            )
        if re.search(r"[;|]|(?<!\d),|,(?!\d{3})", cell):
            raise ValueError(
                "could be one string or several; put each on its own line in the cell, or write "
                'a list such as ["a", "b"] or ["a, b"]'
            )
    return _make_list_parser("\n")(cell)


def parse_tool_names(cell: str) -> list[str]:
    """Parse a cell or flag that lists tools. Raises ValueError if one is not a tool's name."""
    return check_cells.validate_tool_names(_make_list_parser("[\n,;|]")(cell))


def _parse_rubric(cell: str) -> str:
    return (
        "\n".join(f"- {item}" for item in cell.items)
        if isinstance(cell, ListCell)
        else _parse_text(cell)
    )


def _parse_boolean(cell: str) -> bool:
    if cell.lower() not in _YES + _NO:
        raise ValueError(f"must be yes or no, not {cell!r}")
    return cell.lower() in _YES


def _parse_turn_limit(cell: str) -> int:
    if not (re.fullmatch(r"[1-9][0-9]{0,2}(\.0)?", cell) and float(cell) <= MAX_TURNS):
        raise ValueError(f"must be a whole number from 1 to {MAX_TURNS}, not {cell!r}")
    return int(float(cell))


def _parse_milliseconds(cell: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}(\.0)?", cell):
        raise ValueError(f"must be a whole number of milliseconds, such as 2000, not {cell!r}")
    return int(float(cell))


CELL_PARSERS: dict[str, Callable[[str], Any]] = dict.fromkeys(HEADERS_BY_FIELD, _parse_text) | {
    "expected": _parse_alternatives,
    "response": str,
    "contains": _make_list_parser("\n"),
    "not_contains": _parse_forbidden_strings,
    "refusal": _parse_boolean,
    "tools": _make_list_parser("[\n,;|]"),
    "expected_tool_calls": check_cells.parse_expected_calls,
    "ordered": _parse_boolean,
    "write_tools": parse_tool_names,
    "forbidden_tools": parse_tool_names,
    "max_tool_calls": check_cells.parse_call_limit,
    "expected_state": check_cells.parse_expected_state,
    "regex": check_cells.parse_pattern,
    "json_schema": check_cells.parse_json_schema,
    "number": check_cells.parse_number,
    "tolerance": check_cells.parse_tolerance,
    "rubric": _parse_rubric,
    "max_latency_ms": _parse_milliseconds,
    "max_cost_usd": lambda cell: str(parse_amount(cell.removeprefix("$"))),
    "extra_checks": parse_extra_checks,
    "contexts": _make_list_parser(r"\Z"),
    "messages": parse_messages,
    "input_messages": parse_messages,  # this and the next two come only from `dialects`
    "assert": json.loads,
    "failure": str,
    "tool_calls": structured_cells.parse_tool_calls,
    "state": structured_cells.parse_state,
    "latency_ms": structured_cells.parse_latency,
    "repeat": structured_cells.parse_repeat,
    "required": _parse_boolean,
    "max_turns": _parse_turn_limit,
    "tag": _make_list_parser("[\n,;|]"),
    "masked_fields": _make_list_parser("[\n,;|]"),
}
"""The parser of each field's cells. Each raises ValueError for an invalid cell."""
