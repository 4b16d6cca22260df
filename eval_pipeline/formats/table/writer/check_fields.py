"""Converts checks to the fields of the case schema: the inverse of `build_row_checks`."""

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from eval_pipeline.formats.table.schema.checks import (
    ASSERTIONS,
    CASE_METRICS,
    CORRECTNESS,
    EQUALS,
    MODIFIERS,
)
from eval_pipeline.formats.table.schema.columns import CELL_PARSERS
from eval_pipeline.formats.table.schema.explicit_checks import get_base_id
from eval_pipeline.formats.table.schema.extra_checks import build_extra_check
from eval_pipeline.model import Check, Expected, Json

type CellEncoder = Callable[[Any], str]
"""Returns the cell that the reader of one file format gets for a written value."""

_FIELD_BY_METRIC = {metric: field for field, (metric, _) in ASSERTIONS.items()}
_MERGED_FIELDS = frozenset({"contains", "not_contains", "tools", "forbidden_tools"})
_INERT_OPTIONS = frozenset({"default", "description", "name", "owner", "note", "notes", "comment"})
_DEFAULT_OPTIONS = {"match": "all", "ignore_case": False, "negate": False, "ordered": False}


class Difference(NamedTuple):
    """A part of a case that its row lacks, or has only approximately."""

    subject: str  # a metric's id, or a part such as `attachments`
    description: str
    is_omitted: bool = True


class FieldBuilder:
    """Accumulates the fields of one turn, or those beside `turns`.

    A value is written only if the reader parses it back to the same value.

    Args:
        encode_cell: Models the file format.
        differences: Receives each check that is omitted or approximated.
    """

    def __init__(self, encode_cell: CellEncoder, differences: list[Difference]) -> None:
        self.fields: Json = {}
        self._values: Json = {}  # `fields`, as the reader parses them
        self._encode_cell, self._differences = encode_cell, differences

    def add_checks(
        self, checks: Iterable[Check], expected: Expected, is_beside_turns: bool = False
    ) -> None:
        """Add the fields of `checks`, whose references are in `expected`.

        A check that no field expresses exactly becomes an item of `extra_checks`.
        """
        # These two depend on the fields of other checks.
        late_ids = "assert:write_tools", "assert:answered"
        for check in sorted(checks, key=lambda check: check.metric in late_ids):
            if check.problem:
                cause = "the check could not be applied in the evaluation"
                self._differences.append(Difference(check.metric, cause))
                continue
            try:
                if is_beside_turns and get_base_id(check) not in CASE_METRICS:
                    raise ValueError("beside turns, its field would check only the last turn")
                if approximation := self._add_check(check, expected):
                    self._differences.append(Difference(check.metric, approximation, False))
            except ValueError:
                self.add_extra_check(check, expected)

    def add_extra_check(self, check: Check, expected: Expected) -> None:
        """Add `check` to `extra_checks`, or to the differences if the schema lacks its inputs."""
        try:
            item = build_extra_check(check, expected)
        except ValueError as error:
            self._differences.append(Difference(check.metric, f"{error}, which has no field"))
        else:
            self.fields.setdefault("extra_checks", []).append(item)

    def _add_check(self, check: Check, expected: Expected) -> str | None:
        """Return how the fields differ from `check`, if they do. Raises ValueError if none fits."""
        metric_id = get_base_id(check)
        options = {
            name: value
            for name, value in check.options.items()
            if name not in _INERT_OPTIONS and _DEFAULT_OPTIONS.get(name, ...) != value
        }
        is_binary = metric_id.startswith("assert:") or metric_id == "custom:rubric"
        if check.passing_score <= 0 or not (is_binary or check.threshold is None):
            raise ValueError("no field has a threshold")
        values, approximation = self._map_options(metric_id, options, expected)
        if options:
            raise ValueError(f"the schema has no field for its option {min(options)}")
        for field in _MERGED_FIELDS & values.keys() & self._values.keys():
            values[field] = list(dict.fromkeys([*self._values[field], *values[field]]))
        for field in values.keys() & self._values.keys() - _MERGED_FIELDS:
            if values[field] != self._values[field]:
                raise ValueError(f"another check has the field {field}")
        self.fields |= {field: self._encode_value(field, value) for field, value in values.items()}
        self._values |= values
        return approximation

    def _map_options(
        self, metric_id: str, options: Json, expected: Expected
    ) -> tuple[Json, str | None]:
        """Return the values by field, and any approximation. Used `options` are removed."""
        values: Json
        if metric_id in (EQUALS, CORRECTNESS):
            answers = [options.pop("value")] if "value" in options else expected.responses
            values = {"expected": [answer.strip().replace("\r\n", "\n") for answer in answers]}
            if metric_id == EQUALS:
                return values, None
            return values, "written as expected; pass --judge to have it judged"
        if metric_id == "assert:answered":
            return {"regex": r"\S"}, None
        if not (field := _FIELD_BY_METRIC.get(metric_id)):
            raise ValueError("the schema has no field for it")
        if (option := ASSERTIONS[field][1]) is None:
            return {field: options.pop("expected", True)}, None
        values = {field: options.pop(option, None)}
        if field == "write_tools":
            if options.pop("calls", []) != self._values.get("expected_tool_calls", []):
                raise ValueError("the calls that it allows differ from expected_tool_calls")
        elif (modifier := MODIFIERS.get(field)) and modifier[1] in options:
            values[modifier[0]] = options.pop(modifier[1])
        for name in values.keys() & {"number", "tolerance", "max_cost_usd", "rubric"}:
            values[name] = str(values[name]).strip().replace("\r\n", "\n")
        return values, None

    def _encode_value(self, field: str, value: Any) -> Any:
        """Return a form of `value` that is read back as `value`. Raises ValueError if none is."""
        candidates = [value]
        if field == "expected":
            candidates = [*value, value] if len(value) == 1 else candidates
        elif isinstance(value, list):  # items keep their outer spaces only in JSON text
            candidates.append(json.dumps(value))
        for candidate in candidates:
            try:
                cell = self._encode_cell(candidate)
                if cell and CELL_PARSERS[field](cell) == value:
                    return candidate
            except ValueError:
                continue
        raise ValueError(f"its value would not be read back unchanged from the field {field}")
