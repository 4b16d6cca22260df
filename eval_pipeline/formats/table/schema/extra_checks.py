"""Reads and writes `extra_checks`, the field for checks that no other field expresses."""

from collections.abc import Iterable

import msgspec

from eval_pipeline.formats.table.schema.explicit_checks import get_base_id
from eval_pipeline.formats.table.schema.structured_cells import convert_to_json, load_cell_value
from eval_pipeline.metrics import find_metric
from eval_pipeline.metrics.callables import ID_PREFIX
from eval_pipeline.metrics.validation import validate_check
from eval_pipeline.model import Check, Expected, Json, Turn

_EXAMPLE = '[{"metric": "assert:starts_with", "options": {"value": "Dear"}}]'


class _Item(msgspec.Struct, forbid_unknown_fields=True):
    metric: str
    threshold: float | None = None
    options: Json = {}
    expected: Json = {}  # the fields of `Expected`


def parse_extra_checks(cell: str) -> list[Json]:
    """Return the validated items in `cell`. Raises ValueError, which names the invalid item."""
    items = []
    for number, value in enumerate(load_cell_value(cell, list, _EXAMPLE), 1):
        try:
            item = msgspec.convert(convert_to_json(value), _Item)
            if unknown := sorted(item.expected.keys() - set(Expected.__struct_fields__)):
                raise ValueError(f"expected has the unknown key {unknown[0]!r}")
            if item.threshold is not None and not 0 <= item.threshold <= 1:
                raise ValueError(f"threshold must be from 0 to 1, not {item.threshold}")
            if "#" in item.metric:  # a labelled assert:not_contains would not be masked
                raise ValueError(f"metric must have no #label, as {item.metric!r} does")
            check = Check(item.metric, item.threshold, item.options)
            _require_valid_check(check, msgspec.convert(item.expected, Expected))
        except ValueError as error:
            raise ValueError(f"item {number}: {error}") from None
        items.append(msgspec.to_builtins(item))
    return items


def build_extra_check(check: Check, expected: Expected) -> Json:
    """Return the item that is read back as `check`, with the references that it may use.

    Raises:
        ValueError: The check needs a part of its case that the schema lacks, such as a script.
    """
    metric_id = get_base_id(check)
    metric = find_metric(metric_id)
    if metric and not metric_id.startswith(ID_PREFIX):  # a plugin or callable is loaded by `run`
        _require_valid_check(check, expected)
    item: Json = {"metric": metric_id}
    item |= {} if check.threshold is None else {"threshold": check.threshold}
    item |= {"options": check.options} if check.options else {}
    is_self_contained = metric_id.startswith(("assert:", "custom:rubric", "custom:weighted")) and (
        not (metric and "expected_response" in metric.get_required_fields(check))
    )
    if expected != Expected() and not is_self_contained:
        item["expected"] = msgspec.to_builtins(expected)
    return item


def distribute_extra_checks(values: Json, is_beside_turns: bool = False) -> None:
    """Move `extra_checks` in a row's `values` to its `checks`, `case_checks` and `references`.

    Raises:
        ValueError: Two items, or an item and the field `expected`, have different references.
    """
    values.setdefault("checks", [])
    for item in values.pop("extra_checks"):
        merge_references(values, item.pop("expected"))
        level = _get_level(item["metric"])
        is_case_check = level == "conversation" or (is_beside_turns and level == "either")
        values.setdefault("case_checks" if is_case_check else "checks", []).append(item)


def merge_references(values: Json, references: Json) -> None:
    """Add `references` to those of `values`. Raises ValueError if one has two values."""
    merged = values.setdefault("references", {})
    for name, value in references.items():
        if merged.setdefault(name, value) != value:
            raise ValueError(f"the items have different values for expected.{name}")
    responses = merged.get("responses", values.get("expected", ()))
    if "expected" in values and _strip_texts(responses) != _strip_texts(values["expected"]):
        raise ValueError("expected.responses differs from the field expected")


def _strip_texts(texts: Iterable[str]) -> list[str]:
    return [text.strip().replace("\r\n", "\n") for text in texts]


def _get_level(metric_id: str) -> str:
    metric = find_metric(metric_id)
    return metric.level if metric else "turn"


def _require_valid_check(check: Check, expected: Expected) -> None:
    is_case_check = _get_level(check.metric) == "conversation"
    turn = None if is_case_check else Turn("1", "query", expected=expected)
    for message in validate_check(check, turn, live=True):
        raise ValueError(message)
