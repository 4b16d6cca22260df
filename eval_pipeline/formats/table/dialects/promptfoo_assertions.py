"""Translates promptfoo's assertions into checks."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import yaml

from eval_pipeline.formats.table.dialects.promptfoo_syntax import (
    SUPPORTED_TYPES,
    convert_pattern,
    render_template,
    split_values,
)
from eval_pipeline.formats.table.readers.cells import format_cell
from eval_pipeline.formats.table.schema.structured_cells import convert_to_json
from eval_pipeline.formats.yaml_tree import load_all
from eval_pipeline.metrics import find_metric
from eval_pipeline.metrics.validation import validate_check
from eval_pipeline.model import Check, Json, Turn

_ASSERTION_KEYS = frozenset({"type", "value", "threshold", "weight", "metric", "description"})
_NUMBER = re.compile(r"([0-9]{1,12}(\.[0-9]{0,20})?|\.[0-9]{1,20})([eE]-?[0-9]{1,2})?")
_RUBRIC_THRESHOLD = "\n\nRated on this text from 0 to 1, the reply must score at least {:f}."
_PROBE_TURN = Turn("1", "")

type VariableGetter = Callable[[str], str]


class WeightedCheck(NamedTuple):
    check: Check
    weight: Decimal


def translate_assertion(assertion: Any, get_variable: VariableGetter) -> WeightedCheck:
    """Return the check that decides as `assertion` does in promptfoo.

    Args:
        assertion: A mapping with `type`, and optionally `value`, `threshold` and `weight`.
        get_variable: Returns the text of a variable that a template in `value` names.

    Raises:
        ValueError: The type or an option is not supported, or a value is invalid.
    """
    if isinstance(assertion, dict) and "$ref" in assertion:
        raise ValueError("the option '$ref' is not supported")
    if not (isinstance(assertion, dict) and isinstance(assertion.get("type"), str)):
        raise ValueError("must be a mapping with a type, such as {type: contains, value: Paris}")
    full_type = assertion["type"]
    type_name = full_type.removeprefix("not-").replace("similar:cosine", "similar")
    if type_name not in SUPPORTED_TYPES:
        raise ValueError(
            f"the assertion type {full_type!r} is not supported; the types are "
            f"{', '.join(SUPPORTED_TYPES)}, and each of them with not-"
        )
    try:
        for key, option in assertion.items():
            if key not in _ASSERTION_KEYS and option is not None:
                raise ValueError(f"the option {key!r} is not supported")
        threshold = parse_number("threshold", assertion.get("threshold"))
        weight = parse_number("weight", assertion.get("weight"))
        value = _render_value(assertion.get("value"), get_variable)
        check = _build_check(type_name, value, threshold, full_type.startswith("not-"))
        for error in validate_check(check, _PROBE_TURN, live=True, needs=False):
            raise ValueError(error.removeprefix(f"{check.metric}: "))
    except ValueError as error:
        raise ValueError(f"{full_type}: {error}") from None
    return WeightedCheck(check, Decimal(1) if weight is None else weight)


def combine_checks(checks: Sequence[WeightedCheck], threshold: Decimal | None) -> list[Check]:
    """Return the checks that must all pass for a test to pass.

    A check of weight 0 never fails a test. With a `threshold`, only the weighted mean counts.

    Raises:
        ValueError: `threshold` cannot be applied to these checks.
    """
    checks = [item for item in checks if item.weight]
    if threshold is None or not checks:
        return [check for check, _ in checks]
    if threshold > 1:
        raise ValueError(f"the test's threshold must be from 0 to 1, not {threshold}")
    if any(check.metric == "assert:similar" for check, _ in checks):
        raise ValueError("similar is not supported in a test that has a threshold")
    is_judged = any((metric := find_metric(c.metric)) and metric.judged for c, _ in checks)
    components = [
        {"metric": check.metric, "options": check.options, "weight": float(weight)}
        for check, weight in checks
    ]
    options = {"checks": components, "min_score": float(threshold)}
    return [Check("custom:weighted" if is_judged else "assert:weighted", None, options)]


def parse_number(name: str, value: Any) -> Decimal | None:
    """Return the option `name`, or None if it is empty. Raises ValueError unless it is >= 0."""
    if not (text := format_cell(value)):
        return None
    if not _NUMBER.fullmatch(text):
        raise ValueError(f"{name} must be a number such as 0.5, not {text[:60]!r}")
    return Decimal(text)


def _render_value(value: Any, get_variable: VariableGetter) -> Any:
    if type(value) is str:
        return render_template(value, get_variable)
    if isinstance(value, list):
        return [render_template(v, get_variable) if type(v) is str else v for v in value]
    return value


def _build_check(type_name: str, value: Any, threshold: Decimal | None, negate: bool) -> Check:
    options: Json = {"negate": True} if negate else {}
    if type_name in ("latency", "cost"):
        if threshold is None:
            raise ValueError(f"needs a threshold, which a cell writes as {type_name}(LIMIT)")
        if type_name == "cost":
            return Check("assert:cost", None, options | {"max_usd": f"{threshold:f}"})
        return Check("assert:latency", None, options | {"max_ms": int(threshold)})
    if type_name in ("is-json", "contains-json"):
        options["exact"] = True
        if value is None:
            return Check(f"assert:{type_name.replace('-', '_')}", None, options)
        metric_id = "assert:json_schema" if type_name == "is-json" else "assert:contains_json"
        return Check(metric_id, None, options | {"schema": _parse_schema(value)})
    if type_name == "equals" and isinstance(value, dict | list):
        schema = {"const": convert_to_json(value)}
        return Check("assert:json_schema", None, options | {"schema": schema, "exact": True})
    if "contains" in type_name:
        return _build_contains_check(type_name, value, negate)
    text = _require_text(value)
    if type_name == "regex":
        return Check("assert:regex", None, options | {"pattern": convert_pattern(text)})
    if type_name == "similar":
        options |= {} if threshold is None else {"min_similarity": float(threshold)}
        return Check("assert:similar", None, options | {"value": text})
    if type_name == "llm-rubric":
        if threshold is not None and threshold > 1:
            raise ValueError(f"threshold must be from 0 to 1, not {threshold}")
        if threshold:
            text += _RUBRIC_THRESHOLD.format(threshold)
        return Check("custom:rubric", None, options | {"rubric": text})
    metric_id = "assert:equals" if type_name == "equals" else "assert:starts_with"
    return Check(metric_id, None, options | {"value": text, "exact": True})


def _build_contains_check(type_name: str, value: Any, negate: bool) -> Check:
    if "-" not in type_name:
        values = [_require_text(value)]
    elif isinstance(value, list):
        values = list(map(_require_text, value))
    else:
        values = split_values(_require_text(value))
    ignore_case, is_any = type_name.startswith("i"), type_name.endswith("-any")
    if negate and (is_any or len(values) == 1):  # each value is forbidden, so reports mask it
        modes = ["ignore_case" if ignore_case else "exact"] * len(values)
        return Check("assert:not_contains", None, {"values": values, "modes": modes})
    options: Json = {"values": values, "exact": True}
    options |= {"ignore_case": True} if ignore_case else {}
    options |= {"match": "any"} if is_any else {}
    return Check("assert:contains", None, options | ({"negate": True} if negate else {}))


def _require_text(value: Any) -> str:
    """Return the text of a scalar. Its surrounding spaces are significant."""
    if isinstance(value, dict | list):
        kind = "list" if isinstance(value, list) else "mapping"
        raise ValueError(f"a {kind} as the value is not supported")
    if not (text := value if type(value) is str else format_cell(value)):
        raise ValueError("needs a value that is not empty")
    return text


def _parse_schema(value: Any) -> Any:
    if type(value) is str:
        duplicate_keys: list[tuple[int, str]] = []
        try:
            [value] = load_all(value.encode(), duplicate_keys)
        except yaml.YAMLError, ValueError, RecursionError:
            raise ValueError("the value must be a JSON Schema, in JSON or YAML") from None
        for _, message in duplicate_keys:
            raise ValueError(message)
    return convert_to_json(value)
