"""The `assert:` metrics of a reply that is JSON, or has some."""

import importlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from eval_pipeline.metrics.negation import allow_negation, build_score
from eval_pipeline.metrics.registry import metric
from eval_pipeline.metrics.sample import Sample
from eval_pipeline.model import Check, Score, Turn

MAX_DEPTH = 50
_OPENING_BRACKET = re.compile(r"[\[{]")
_BRACKET_OR_STRING = re.compile(r'[\[\]{}]|"(?:[^"\\\n]|\\.)*+"?')
_OPENING_FENCE = re.compile(r"(`{3,}+|~{3,}+)[ \t]*+(?:json[c5]?\b|[a-z]++(?=[ \t]*+\r?\n))?", re.I)


def find_schema_error(schema: Any) -> str | None:
    """Return why `schema` is not a usable JSON Schema, as a predicate, or None if it is one."""
    from eval_pipeline.metrics.schema_validation import compile_schema

    try:
        compile_schema(json.dumps(schema, allow_nan=False))
    except (ValueError, TypeError) as error:
        return str(error)
    except RecursionError:
        return "is nested too deeply"
    return None


def parse_reply_json(text: str, exact: bool = False) -> Any:
    """Return the JSON value of `text`, which may be fenced unless `exact`. Raises ValueError."""
    text = text.strip().removeprefix("\ufeff")
    fence = None if exact else _OPENING_FENCE.match(text)
    if fence and text.endswith(fence[1], fence.end()):
        text = text[fence.end() : -len(fence[1])]
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        raise ValueError(str(error).removeprefix("JSON is malformed: ")) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def iter_embedded_json(text: str) -> Iterator[Any]:
    """Yield each outermost JSON object or array in `text`, in time linear in its length."""
    position = 0
    for start, end in sorted(_iter_bracket_spans(text)):
        if start >= position:
            try:
                yield msgspec.json.decode(text[start:end])
            except msgspec.DecodeError:
                continue
            position = end


def _iter_outermost_objects(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, dict):
            yield value
        elif isinstance(value, list):
            yield from _iter_outermost_objects(value)


def _iter_bracket_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the span of each pair of brackets that has at most `MAX_DEPTH` levels inside."""
    stack: list[list[int]] = []  # the start of each open bracket, and the depth inside it
    position = 0
    while token := (_BRACKET_OR_STRING if stack else _OPENING_BRACKET).search(text, position):
        position = token.end()
        if token[0] in "[{":
            stack.append([token.start(), 0])
        elif token[0] in "]}":
            start, depth = stack.pop()
            if stack:
                stack[-1][1] = max(stack[-1][1], depth + 1)
            if depth <= MAX_DEPTH:
                yield start, position


def _validate_optional_schema(check: Check, turn: Turn | None) -> Iterator[str]:
    if "schema" in check.options:
        yield from _validate_schema(check, turn)


def _validate_schema(check: Check, _: Turn | None) -> Iterator[str]:
    if error := find_schema_error(check.options.get("schema")):
        yield f"`schema` {error}"


def _import_validator() -> None:
    importlib.import_module("eval_pipeline.metrics.schema_validation")


@metric(
    "assert:json_schema",
    level="either",
    validate=allow_negation(_validate_schema),
    prepare=_import_validator,
)
def score_json_schema(sample: Sample) -> Score:
    """Score 1 if the reply is JSON that is valid against `schema`."""
    from eval_pipeline.metrics.schema_validation import find_violation

    try:
        value = parse_reply_json(sample.response, sample.check.options.get("exact", False))
    except ValueError as error:
        return build_score(sample, False, f"the reply is not JSON: {error}")
    if violation := find_violation(sample.check.options["schema"], value):
        return build_score(sample, False, f"the reply does not fit the schema: {violation}")
    return build_score(sample, True, "the reply is JSON that fits the schema")


@metric("assert:is_json", level="either", validate=allow_negation())
def score_is_json(sample: Sample) -> Score:
    """Score 1 if the reply is any JSON value, with or without a code fence."""
    try:
        parse_reply_json(sample.response, sample.check.options.get("exact", False))
    except ValueError as error:
        return build_score(sample, False, f"the reply is not JSON: {error}")
    return build_score(sample, True, "the reply is JSON")


@metric("assert:contains_json", level="either", validate=allow_negation(_validate_optional_schema))
def score_contains_json(sample: Sample) -> Score:
    """Score 1 if the reply has a JSON object, or with `schema` an object or array that fits it."""
    values = iter_embedded_json(sample.response)
    if sample.check.options.get("exact"):
        values = _iter_outermost_objects(values)
    if "schema" not in sample.check.options:
        # An array needs an object in it, since a citation such as `[1]` is JSON too.
        items = (item for v in values for item in (v if isinstance(v, list) else [v]))
        has_object = any(isinstance(item, dict) for item in items)
        reason = f"the reply has {'a' if has_object else 'no'} JSON object"
        return build_score(sample, has_object, reason)
    from eval_pipeline.metrics.schema_validation import find_violation

    reason = "the reply has no JSON"
    for value in values:
        if not (violation := find_violation(sample.check.options["schema"], value)):
            return build_score(sample, True, "the reply has JSON that fits the schema")
        reason = f"no JSON in the reply fits the schema: {violation}"
    return build_score(sample, False, reason)
