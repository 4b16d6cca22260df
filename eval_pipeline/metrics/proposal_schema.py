"""Validate the assertions of an expected AgenticRun status, so that a misspelt one cannot pass."""

import difflib
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from eval_pipeline.model.proposal import PHASES

_DURATION = re.compile(r"(?=.)(?:([0-9]{1,9})h)?(?:([0-9]{1,9})m)?(?:([0-9]{1,9})s)?")


class _ValueRule(NamedTuple):
    description: str
    is_valid: Callable[[Any], object]


_TEXT = _ValueRule("text", lambda value: isinstance(value, str | int | float) and value != "")
_BOOLEAN = _ValueRule("true or false", lambda value: isinstance(value, bool))
_COUNT = _ValueRule("a whole number", lambda value: type(value) is int and value >= 0)
_MAPPING = _ValueRule("a mapping", lambda value: isinstance(value, dict))
_PHASE = _ValueRule(f"one of {', '.join(PHASES)}", lambda value: value in PHASES)
# The operator has more phases than `PHASES`. Listing an extra one is allowed, because it never
# matches.
_PHASES = _ValueRule(
    f"a list with any of {', '.join(PHASES)}",
    lambda value: isinstance(value, list) and any(item in PHASES for item in value),
)
_COMPONENT = {
    "type": _TEXT,
    "absent": _BOOLEAN,
    "match": _MAPPING,
    "match_contains": _MAPPING,
    "required": [_TEXT],
}
_OPTION = {
    "risk_in": [_TEXT],
    "confidence_in": [_TEXT],
    "diagnosis_contains": [_TEXT],
    "components": [_COMPONENT],
}
_STATUS = {
    "phase": _PHASE,
    "phase_in": _PHASES,
    "max_duration": _ValueRule("a duration such as 2m30s", lambda v: _DURATION.fullmatch(str(v))),
    "max_attempts": _COUNT,
    "analysis": {"min_options": _COUNT, "options": [_OPTION]},
    "execution": {"phase": _TEXT},
    "conditions": [{"type": _TEXT, "status": _TEXT, "reason": _TEXT}],
    "verification": {"passed": _BOOLEAN, "summary_contains": _TEXT},
}


def validate_assertions(expected: Any) -> Iterator[str]:
    return _validate_value(expected, _STATUS, "")


def parse_duration_seconds(duration: str) -> int:
    parts = _DURATION.fullmatch(duration)
    assert parts, "durations are checked at load"
    hours, minutes, second_count = map(int, parts.groups("0"))
    return (hours * 60 + minutes) * 60 + second_count


def _validate_value(value: Any, schema: Any, key_path: str) -> Iterator[str]:
    if isinstance(schema, _ValueRule):
        if not schema.is_valid(value):
            yield f"`{key_path}` must be {schema.description}, not {value!r}"
    elif not isinstance(value, type(schema)):
        yield f"`{key_path}` must be a {'list' if isinstance(schema, list) else 'mapping'}"
    elif isinstance(schema, list):
        for index, item in enumerate(value):
            yield from _validate_value(item, schema[0], f"{key_path}[{index}]")
    else:
        if "type" in schema and "type" not in value:
            yield f"`{key_path}` needs a `type`"
        for key, item in value.items():
            child_path = f"{key_path}.{key}".removeprefix(".")
            if key in schema:
                yield from _validate_value(item, schema[key], child_path)
            elif similar := difflib.get_close_matches(str(key), schema, n=1):
                yield f"unknown assertion `{child_path}`; did you mean {similar[0]!r}?"
            else:
                yield f"unknown assertion `{child_path}`; the choices are {', '.join(schema)}"
