"""Compares JSON values: a tool call's arguments, or a final state, with the expected ones."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from eval_pipeline.metrics.patterns import Matcher, find_pattern_error

MAX_DISPLAYED_LENGTH = 300
MAX_DEPTH = 50
_ABSENT = object()


class Difference(NamedTuple):
    """A location where the actual value is not the expected one."""

    path: tuple[str | int, ...]
    expected: Any
    actual: Any

    def __str__(self) -> str:
        path = format_path(self.path)
        if self.expected is _ABSENT:
            return f"{path} is {format_value(self.actual)}, expected no such key"
        actual = "missing" if self.actual is _ABSENT else format_value(self.actual)
        if (pattern := get_pattern(self.expected)) is not None:
            return f"{path} is {actual}, expected a match of {pattern}"
        return f"{path} is {actual}, expected {format_value(self.expected)}"


def get_pattern(value: Any) -> Any:
    """Return the pattern of `{"regex": ...}`, or None for any other value."""
    return value.get("regex") if isinstance(value, dict) and len(value) == 1 else None


def iter_differences(
    expected: Mapping[str, Any], actual: Any, matcher: Matcher, *, allow_nested_keys: bool = False
) -> Iterator[Difference]:
    """Yield each difference between the keys of `expected` and the same keys of `actual`.

    Numbers compare by value, and never equal a boolean or a string.

    Args:
        expected: The values by key. `{"regex": ...}` at any depth is a pattern to search for.
        actual: The actual mapping. Any other value lacks every key.
        matcher: Runs the pattern searches.
        allow_nested_keys: Whether a nested, non-empty mapping may have further keys too.

    Raises:
        MetricError: The searches exceeded the timeout of `matcher`.
    """

    def compare_values(left: Any, right: Any, path: tuple[str | int, ...]) -> Iterator[Difference]:
        if (pattern := get_pattern(left)) is not None:
            is_present = right is not _ABSENT and right is not None
            if not (is_present and matcher.search_pattern(pattern, _encode_text(right))):
                yield Difference(path, left, right)
        elif isinstance(left, dict) and isinstance(right, dict):
            for key, item in left.items():
                yield from compare_values(item, right.get(key, _ABSENT), (*path, key))
            if not (allow_nested_keys and left):
                for key, item in right.items():
                    if key not in left:
                        yield Difference((*path, key), _ABSENT, item)
        elif _is_list(left) and _is_list(right) and len(left) == len(right):
            for index, (left_item, right_item) in enumerate(zip(left, right, strict=True)):
                yield from compare_values(left_item, right_item, (*path, index))
        elif left != right or isinstance(left, bool) != isinstance(right, bool):
            yield Difference(path, left, right)

    for name, value in expected.items():
        actual_value = actual.get(name, _ABSENT) if isinstance(actual, dict) else _ABSENT
        yield from compare_values(value, actual_value, (name,))


def validate_expected_values(values: Mapping[Any, Any]) -> Iterator[str]:
    """Yield an error for each part of `values` that is not JSON or is an invalid pattern."""
    pending: list[tuple[tuple[str | int, ...], Any]] = [((), values)]
    while pending:
        path, value = pending.pop()
        if len(path) > MAX_DEPTH:
            yield f"{path[0]} is nested more than {MAX_DEPTH} levels deep"
        elif path and (pattern := get_pattern(value)) is not None:
            if error := find_pattern_error(pattern):
                yield f"the regex for {format_path(path)} {error}"
        elif isinstance(value, dict):
            yield from (f"the key {key!r} is not text" for key in value if type(key) is not str)
            pending += (((*path, key), item) for key, item in value.items())
        elif _is_list(value):
            pending += (((*path, index), item) for index, item in enumerate(value))
        elif not isinstance(value, str | int | None) and not (
            isinstance(value, float) and math.isfinite(value)
        ):
            yield f"{format_path(path)} is {value!r}, which is not a JSON value"


def format_path(path: tuple[str | int, ...]) -> str:
    """Return `path` in the form `items[0].id`."""
    return "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in path).removeprefix(".")


def format_value(value: Any) -> str:
    """Return `value` as JSON, or its size if it is longer than `MAX_DISPLAYED_LENGTH`.

    A value is never truncated, since masking would not recognize part of a forbidden string.
    """
    text = msgspec.json.encode(value, enc_hook=str).decode()
    if len(text) <= MAX_DISPLAYED_LENGTH:
        return text
    if isinstance(value, dict):
        return f"a mapping of {len(value):,} keys"
    if _is_list(value):
        return f"a list of {len(value):,} items"
    return f"a value of {len(str(value)):,} characters"


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _encode_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=str).decode()
