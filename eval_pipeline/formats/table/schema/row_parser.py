"""Parses the cells of one row, and expands its `turns` into the values of each turn."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from eval_pipeline.formats.table.readers.cells import ListCell, UnreadableCell, format_cell
from eval_pipeline.formats.table.readers.header import normalize_header
from eval_pipeline.formats.table.readers.rows import EMPTY_LIST_FIELDS, Row, Table
from eval_pipeline.formats.table.schema.checks import find_row_errors
from eval_pipeline.formats.table.schema.columns import (
    CELL_PARSERS,
    HEADERS_BY_FIELD,
    QUESTION_FIELDS,
    RECORDED_FIELDS,
)
from eval_pipeline.formats.table.schema.extra_checks import (
    distribute_extra_checks,
    merge_references,
)
from eval_pipeline.formats.table.schema.structured_cells import convert_to_json, load_cell_value
from eval_pipeline.formats.validation import ErrorCollector, format_suggestion
from eval_pipeline.model import Json
from eval_pipeline.model.events import AssistantMessage, ToolCalls

LABEL_FIELDS = frozenset(
    {"id", "conversation", "turn", "tag", "repeat", "metadata", "masked_fields"}
)
CASE_FIELDS = frozenset(
    {"turns", "messages", "conversation", "turn", "repeat", "goal", "persona", "max_turns"}
)
"""The fields that an item of `turns` cannot have."""
TURN_LIST_TOOL_FIELDS = (
    "expected_tool_calls", "ordered", "write_tools", "forbidden_tools", "max_tool_calls",
)  # fmt: skip
"""Beside `turns`, these fields check the calls of all turns together."""
_EVERY_TURN_FIELDS = "not_contains", "max_latency_ms", "write_tools", "repeat"
_CONCATENATED_FIELDS = "contains", "not_contains", "tools", "write_tools", "tag"
_UNSENT_FIELDS = frozenset(RECORDED_FIELDS)
FIELD_BY_HEADER = {
    normalize_header(name): field for field, names in HEADERS_BY_FIELD.items() for name in names
}

ReportError = Callable[[str | None, str], None]
"""Takes the field, if any, and the message."""


class RowParser:
    """Converts rows to mappings from field to value, one for each turn.

    Args:
        table: The table that the rows are from.
        has_agent: Whether an agent is called, so that recorded replies are not parsed.
        optional_fields: The fields that the run may not use. An invalid cell is read as empty.

    Attributes:
        errors: A message for each value that is invalid.
        deferred_errors: The messages for each of `optional_fields` that has invalid cells.
        fields: The fields that have a column, or a value in an item of `turns`.
        has_recorded_replies: Whether the table has a part of a reply.
    """

    def __init__(
        self, table: Table, has_agent: bool, optional_fields: Collection[str] = ()
    ) -> None:
        self.errors = ErrorCollector()
        self.deferred_errors: dict[str, ErrorCollector] = {}
        self._optional_fields = optional_fields
        self.fields = set(table.columns)
        self._table = table
        self._skipped_fields = _UNSENT_FIELDS if has_agent else frozenset()
        self._has_recorded_messages = False

    @property
    def has_recorded_replies(self) -> bool:
        return self._has_recorded_messages or not self.fields.isdisjoint(
            ("response", "tool_calls", "state")
        )

    def parse_row(self, row: Row) -> list[Json]:
        """Return the values of each turn of `row`, or an empty list if it asks nothing."""

        report_error = functools.partial(self._report_error, row.number)
        cells = row.cells
        values = self._parse_cells(cells, report_error)
        if not self.fields.issuperset(cells):  # a dialect's translation added a field
            self.fields.update(cells, ["messages"] if "input_messages" in cells else [])
        if "assert" in values:
            values |= values.pop("assert")
        if "extra_checks" in values:
            _expand_extra_checks(values, report_error, is_beside_turns="turns" in cells)
        if "input_messages" in cells:
            if "input_messages" not in values:
                return []
            # Earlier assistant messages are examples, and never the recorded reply.
            values = {"messages": values.pop("input_messages"), "response": ""} | values
        elif "input" not in cells and cells.keys().isdisjoint(QUESTION_FIELDS):
            if any(
                values.get(field, field in self._skipped_fields)
                for field in cells.keys() - LABEL_FIELDS
            ) or values.get("checks"):
                field = next(f for f in QUESTION_FIELDS if f in self._table.columns)
                report_error(field, "is empty, but the row is not")
            return []
        if "goal" in self.fields and "goal" not in cells:
            for field in sorted(cells.keys() & {"persona", "max_turns"}):
                report_error(field, "applies to goal, which is empty")
        if "repeat" in cells and cells.keys().isdisjoint(("id", "conversation", "input")):
            report_error("repeat", "needs an id, which names the case that this row is a try of")
        if row.unknown and (metadata := _convert_metadata(row.unknown)):
            values["metadata"] = values.get("metadata", {}) | metadata
        if "messages" in cells and "messages" in values and not self._has_recorded_messages:
            self._has_recorded_messages = any(
                isinstance(event, AssistantMessage | ToolCalls)
                for event in values["messages"].events
            )
        if "turns" not in cells:
            return [] if values.keys().isdisjoint(QUESTION_FIELDS) else [values]
        for field in cells.keys() & {"input", "messages", "goal", "turn"}:
            report_error(field, "cannot be combined with turns")
        try:
            items = load_cell_value(cells["turns"], list, '["Hello", {"input": "And then?"}]')
        except ValueError as error:
            report_error("turns", str(error))
            return []
        turns = [self._parse_turn(n, item, report_error) for n, item in enumerate(items, 1)]
        if not turns:
            report_error("turns", "must have at least one turn")
        if not turns or not all("input" in turn for turn in turns):
            return []
        _distribute_values(values, turns, report_error)
        return turns

    def _report_error(self, row_number: int, field: str | None, message: str) -> None:
        errors = self.errors
        if field and field in self._optional_fields:
            errors = self.deferred_errors.setdefault(field, ErrorCollector())
        if field == "input_messages":
            field = "input"
        errors.append(self._table.format_error(row_number, field, message))

    def _parse_cells(self, cells: Mapping[str, str], report_error: ReportError) -> Json:
        values = {}
        for field, cell in cells.items():
            if field != "turns" and field not in self._skipped_fields:
                try:
                    if type(cell) is UnreadableCell:
                        raise ValueError(cell)
                    values[field] = CELL_PARSERS[field](cell)
                except ValueError as error:
                    report_error(field, str(error))
        if "ordered" in values or "tolerance" in values:
            for field, message in find_row_errors(values, cells):
                report_error(field, message)
        return values

    def _parse_turn(self, number: int, item: Any, report_row_error: ReportError) -> Json:
        def report_error(field: str | None, message: str) -> None:
            location = f"turn {number}, {field}" if field else f"turn {number}"
            report_row_error("turns", f"{location}: {message}")

        cells: dict[str, str] = {}
        for key, value in item.items() if isinstance(item, dict) else [("input", item)]:
            field, cell = FIELD_BY_HEADER.get(normalize_header(str(key))), format_cell(value)
            if field is None:
                report_error(None, f"unknown key {key!r}{format_suggestion(key, HEADERS_BY_FIELD)}")
            elif field in CASE_FIELDS:
                report_error(key, "applies to a whole case, not to one of its turns")
            elif field in cells:
                report_error(key, f"is a second value for {field}")
            elif isinstance(cell, UnreadableCell):
                report_error(key, cell)
            elif cell or (field in EMPTY_LIST_FIELDS and isinstance(cell, ListCell)):
                cells[field] = cell or "[]"
        if "input" not in cells:
            report_error("input", "is empty")
        cells.pop("id", None)  # turns are identified by their number
        self.fields.update(cells)
        values = self._parse_cells(cells, report_error)
        if "extra_checks" in values:
            _expand_extra_checks(values, report_error, is_beside_turns=False)
        return values


def _expand_extra_checks(values: Json, report_error: ReportError, is_beside_turns: bool) -> None:
    try:
        distribute_extra_checks(values, is_beside_turns)
    except ValueError as error:
        report_error("extra_checks", str(error))


def _distribute_values(values: Json, turns: list[Json], report_error: ReportError) -> None:
    """Add the `values` that stand beside `turns` to the turns, or the case, that they apply to."""
    tool_fields: Collection[str] = TURN_LIST_TOOL_FIELDS
    if "expected_tool_calls" not in values and any("expected_tool_calls" in t for t in turns):
        tool_fields = "forbidden_tools", "max_tool_calls"  # each turn lists its own writes
    elif "expected_tool_calls" in values and any("write_tools" in t for t in turns):
        report_error("write_tools", "must be beside turns, as expected_tool_calls is")
    for field, value in values.items():
        if field in tool_fields or field in ("tools", "max_cost_usd", "rubric"):
            turns[0].setdefault("case_values", {})[field] = value
            continue
        if field in ("checks", "case_checks"):
            turns[-1][field] = [*turns[-1].get(field, ()), *value]
            continue
        if field == "references":
            try:
                merge_references(turns[-1], value)
            except ValueError as error:
                report_error("extra_checks", str(error))
            continue
        if field in _EVERY_TURN_FIELDS:
            targets = turns
        else:
            targets = turns[:1] if field in LABEL_FIELDS or field == "required" else turns[-1:]
        for turn in targets:
            if field not in turn:
                turn[field] = value
            elif field in _CONCATENATED_FIELDS:
                turn[field] = list(dict.fromkeys([*turn[field], *value]))
            elif field not in _EVERY_TURN_FIELDS and turn[field] != value:
                report_error(field, "differs from the value in turns; keep one")


def _convert_metadata(unknown_cells: Mapping[str, Any]) -> Json:
    """Return the non-empty cells as JSON values. A `metadata` mapping is merged with the rest."""
    metadata: Json = {}
    for header, value in unknown_cells.items():
        cell = format_cell(value)
        if (cell or isinstance(cell, ListCell)) and not isinstance(cell, UnreadableCell):
            is_text = isinstance(value, str | bytes) and not hasattr(value, "value")
            try:
                metadata[header] = str(cell) if is_text else convert_to_json(value)
            except ValueError:  # an integer with thousands of digits
                metadata[header] = str(cell)
    return (
        metadata.pop("metadata") | metadata if type(metadata.get("metadata")) is dict else metadata
    )
