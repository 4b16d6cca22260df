"""Compare a tool call's argument or result with an expected value or regex."""

import functools
import math
import re
import time
import warnings
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

import regex

from eval_pipeline.metrics.registry import MetricError
from eval_pipeline.model.text import parse_json

TIMEOUT_SECONDS = 2.0  # CPU time for all the searches of one turn
MAX_REPEATS = 10_000  # `regex` unrolls each required repeat, at about 250 bytes each
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?")
_METACHARACTER = re.compile(r"[\\^$*+?{}\[\]|()]")
# Any other letter or a quote makes the brackets literal: `[high-priority]`, `["us-east"]`.
_RANGE = r"(?:[a-z]-[a-z]|[A-Z]-[A-Z]|[0-9]-[0-9]|[^\x00-\x7f]-[^\x00-\x7f])"
_CLASS_MEMBER = r"""[^\[\]"'A-Za-z0-9]"""
_PATTERN_CONSTRUCT = re.compile(
    r"\.[*+]|[\\|]|\(\?|\A\^|\$\Z|.\{(?:[0-9]+(?:,[0-9]*)?|,[0-9]+)\}"
    rf"|\[(?:(?!{_RANGE}){_CLASS_MEMBER})*+{_RANGE}(?:{_RANGE}|{_CLASS_MEMBER}|')*+\]"
)
# `re` treats these braces as literals, but `regex` reads some of them as fuzzy matching.
_LITERAL_BRACE = re.compile(r"(\\N\{|\\.)|\{(?!(?:\d+|\d*,\d*)\})", re.DOTALL)
_PATTERN_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\{(\d+)(?:,\d*)?\}|.", re.DOTALL)
_COMMENT_OR_NAMED_CLASS = re.compile(
    r"\(\?(#|[a-z]*x)|\[:"
)  # a comment or named class can hide a bracket
# A leading `.*` does not change whether a search matches, but makes its time quadratic in the line
# length.
_LEADING_WILDCARD = re.compile(r"\A\.\*(?![?+{])")


class Matcher:
    """Compares the values of one turn. All its regex searches share one timeout."""

    def __init__(
        self,
        timeout_seconds: float = TIMEOUT_SECONDS,
        clock: Callable[[], float] = time.thread_time,
    ) -> None:
        self._timeout_seconds = self._seconds_left = timeout_seconds
        self._clock = clock

    def matches_value(self, expected: Any, actual: Any, *, search_plain: bool = False) -> bool:
        """Return whether `actual` equals `expected`, or matches it as a regex.

        With `search_plain`, an expected string without regex syntax may match a substring.

        Raises:
            MetricError: The searches exceeded the timeout.
        """
        if isinstance(expected, dict) and isinstance(actual, dict):
            return expected.keys() == actual.keys() and all(
                self.matches_value(item, actual[key], search_plain=search_plain)
                for key, item in expected.items()
            )
        if isinstance(expected, list | tuple) and isinstance(actual, list | tuple):
            return len(expected) == len(actual) and all(
                self.matches_value(*pair, search_plain=search_plain)
                for pair in zip(expected, actual, strict=True)
            )
        text = str(actual)
        if str(expected) == text or _is_equal_scalar(expected, actual):
            return True
        if not isinstance(expected, str):
            return False
        if search_plain or is_pattern(expected):
            is_boolean = isinstance(actual, bool)
            return self.search_pattern(expected, text) or (
                is_boolean and self.search_pattern(expected, text.lower())
            )
        return self._matches_json_text(expected, actual)

    def _matches_json_text(self, expected: str, actual: Any) -> bool:
        """A JSON array or object inside a string matches whatever its spacing and key order."""
        if not expected.startswith(("[", "{")):
            return False
        try:
            decoded = parse_json(actual) if isinstance(actual, str) else actual
            return self.matches_value(parse_json(expected), decoded)
        except ValueError:
            return False

    def search_pattern(self, pattern: str, text: str) -> bool:
        """Return whether `text` has a match of `pattern`. An invalid pattern has none.

        Raises:
            MetricError: The searches exceeded the timeout.
        """
        compiled = _compile_pattern(pattern)
        if isinstance(compiled, str):
            return False
        started = self._clock()
        try:
            if self._seconds_left <= 0:  # used up by many short searches
                raise TimeoutError
            return compiled.search(text, timeout=self._seconds_left) is not None
        except TimeoutError:
            raise MetricError(
                f"searching for the pattern {pattern} took over {self._timeout_seconds:g} s; "
                "simplify it"
            ) from None
        finally:
            self._seconds_left -= self._clock() - started


def _is_equal_scalar(expected: Any, actual: Any) -> bool:
    """Compare a number or boolean by value with another, or with its text.

    Two strings are never compared by value, since `1.10` and `1.1` may be versions.
    """
    if isinstance(expected, str) and isinstance(actual, str):
        return False
    texts = str(expected), str(actual)
    if isinstance(expected, bool) or isinstance(actual, bool):
        return texts[0].lower() == texts[1].lower()
    return all(map(_NUMBER.fullmatch, texts)) and Decimal(texts[0]) == Decimal(texts[1])


def is_pattern(text: str) -> bool:
    """Return whether the expected argument `text` has an unmistakable regex construct."""
    return _PATTERN_CONSTRUCT.search(text) is not None


def find_pattern_error(pattern: object) -> str | None:
    """Return why `pattern` cannot be searched for, as a predicate, or None if it can."""
    if not (isinstance(pattern, str) and pattern):
        return "must be non-empty text"
    compiled = _compile_pattern(pattern)
    return f"is not a valid pattern: {compiled}" if isinstance(compiled, str) else None


def find_pattern_warnings(expected: Any, *, search_plain: bool = False) -> Iterator[str]:
    """Yield a warning for each text in `expected` that looks like a pattern but is literal.

    `search_plain` is as for `Matcher.matches`.
    """
    if isinstance(expected, dict | list | tuple):
        for item in expected.values() if isinstance(expected, dict) else expected:
            yield from find_pattern_warnings(item, search_plain=search_plain)
    elif isinstance(expected, str) and _METACHARACTER.search(expected):
        if not (search_plain or is_pattern(expected)):
            yield (
                f"{expected} has regex metacharacters but is compared as literal text; "
                "to use it as a pattern, enclose it in (?:...)"
            )
        elif isinstance(error := _compile_pattern(expected), str):
            yield f"{expected} is not a valid pattern ({error}), so only equal text matches it"


@functools.lru_cache(4096)
def _compile_pattern(pattern: str) -> Any:
    """Compile `pattern` with `regex`, which has timeouts. Return a message if it is invalid."""
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            re.compile(pattern)
        if _estimate_unrolled_length(pattern) > len(pattern) + MAX_REPEATS:
            return f"it requires over {MAX_REPEATS:,} repeats"
        literal = _LITERAL_BRACE.sub(lambda match: match[1] or r"\{", pattern)
        return regex.compile(_LEADING_WILDCARD.sub("", literal))
    except (re.error, regex.error, ValueError, OverflowError, RecursionError) as error:
        return str(error)


def _estimate_unrolled_length(pattern: str) -> int:
    """Estimate the length of `pattern` with each `x{3}` unrolled to `xxx`."""
    if _COMMENT_OR_NAMED_CLASS.search(pattern):
        counts = [int(count) + 1 for count in re.findall(r"\{\s*(\d{1,10})", pattern)]
        return math.prod(counts) * len(pattern) << min(pattern.count("("), pattern.count("+"))
    groups, last_length = [0], 0
    for token in _PATTERN_TOKEN.finditer(pattern):
        if token[0] == "(":
            groups.append(0)
        elif token[0] == ")" and len(groups) > 1:
            last_length = groups.pop()
            groups[-1] += last_length
        elif token[1] or token[0] == "+":
            groups[-1] += last_length * int(token[1] or 1)
        else:
            groups[-1] += (last_length := 1)
    return sum(groups)
