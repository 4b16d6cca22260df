"""Mask forbidden strings, which are often secrets, in everything read from the store for output."""

import copy
import re
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, Self

import msgspec

from eval_pipeline.model import Case, Suite, ToolCall
from eval_pipeline.model.forbidden import MASK as MASK
from eval_pipeline.model.forbidden import ForbiddenStrings, iter_texts
from eval_pipeline.model.normalization import MappedText

type Span = tuple[int, int]

_NOT_CONTAINS = "assert:not_contains"
_LIMIT_METRICS = frozenset({"assert:latency", "assert:cost"})
# Latin, Greek and Cyrillic. In a script without spaces, a token would span the whole sentence.
_WORD = "A-Za-z0-9_\u00c0-\u052f"
_TOKEN_SUFFIX = re.compile(rf"(?:[{_WORD}+/=-]++|[.~%](?=[{_WORD}-]))*+")
_REVERSED_TOKEN_PREFIX = re.compile(rf"(?:[{_WORD}+-]++|\.(?=[{_WORD}-]))*+")
_PEM_BLOCK = re.compile(r"-----BEGIN .*?(?:-----END [^-]{0,80}-----|\Z)", re.DOTALL | re.IGNORECASE)
_IDENTIFIERS = frozenset(
    {
        "id",
        "trial",
        "transcript",
        "turn",
        "metric",
        "status",
        "judge",
        "kind",
        "stop_reason",
        "end_reason",
        "tags",
    }
)
_NO_VALUES = frozenset[str]()
_FREE_FORM = frozenset({"arguments", "result", "error", "details", "state", "metadata"})


class Mask:
    """Masks every string that any case of the suite forbids, in any text.

    The enclosing token or PEM block is masked too: forbidding `eyJ` masks a whole JWT.
    """

    def __init__(self, *suites: Suite) -> None:
        """Each is a whole suite: a suite from `get_chunk` lacks the other chunks' strings."""
        values = {value for suite in suites for value in suite.summary.forbidden_strings}
        self._forbidden = ForbiddenStrings(values) if values else None
        self._exempt = _NO_VALUES
        # Most matches are the forbidden strings themselves, in the options of their checks.
        self._values = values

    def narrow_to_case(self, case: Case) -> Self:
        """Return the mask for `case` and its transcripts and results."""
        return self.exclude_values(self.find_exempt_values(case))

    def exclude_values(self, values: frozenset[str]) -> Self:
        """Return a mask that leaves the forbidden strings in `values` visible."""
        if not values:
            return self
        narrowed = copy.copy(self)
        narrowed._values, narrowed._exempt = set(), values
        return narrowed

    def find_exempt_values(self, case: Case) -> frozenset[str]:
        """Return the strings that `case` does not forbid and has in a question or expectation."""
        if not self._forbidden:
            return _NO_VALUES
        authored = (
            [(turn.query, turn.expected) for turn in case.turns],
            case.simulation and (case.simulation.goal, case.simulation.persona),
            [
                check.options
                for _, check in case.iter_checks()
                if check.metric.startswith("assert:")
                and check.metric not in (_NOT_CONTAINS, *_LIMIT_METRICS)
                and not check.options.get("negate")
            ],
        )
        if not self._has_possible_match(authored):
            return _NO_VALUES
        texts = filter(self._has_possible_match, iter_texts(authored))
        authored_values = _NO_VALUES.union(*map(self._forbidden.find_values, texts))
        return authored_values.difference(_iter_forbidden(case))

    def text(self, text: str) -> str:
        """Return `text` with `MASK` in place of each token that has a forbidden string."""
        if text in self._values:
            return MASK
        if not (self._forbidden and self._has_possible_match(text)):
            return text
        spans: list[Span] = []
        for variant, matches in self._forbidden.find_occurrences(MappedText.track_offsets(text)):
            match_spans = sorted((start, end) for start, end, v in matches if v not in self._exempt)
            if match_spans and (offsets := variant.offsets):
                for start, end in _extend_spans(variant.text, match_spans):
                    following = offsets[end] if end < len(offsets) else len(text)
                    spans.append((offsets[start], max(following, offsets[end - 1] + 1)))
        parts: list[str] = []
        masked_end = 0
        for start, end in sorted(spans):
            if start >= masked_end:
                parts += text[masked_end:start], MASK
            masked_end = max(masked_end, end)
        return "".join([*parts, text[masked_end:]])

    def value[T](self, value: T, case: Case | None = None) -> T:
        """Return a copy of a model value with all its text masked, except identifiers.

        If `value` belongs to one `case`, the mask is first narrowed to that case.
        """
        if not self._has_possible_match(value):
            return value
        masked: T = (self.narrow_to_case(case) if case else self)._mask_recursively(value)
        return masked

    def _mask_recursively(self, value: Any, free_form: bool = False) -> Any:
        """Mask `value` recursively. In `free_form` data from an agent, keys and numbers are masked
        too.
        """
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, msgspec.Struct):
            identifiers = () if isinstance(value, ToolCall) else _IDENTIFIERS  # an agent sets `id`
            fields = {
                name: self._mask_recursively(item, name in _FREE_FORM)
                for name, item in msgspec.structs.asdict(value).items()
                if item and name not in identifiers and self._has_possible_match(item)
            }
            return msgspec.structs.replace(value, **fields)
        if isinstance(value, dict):
            return {
                self._mask_recursively(name, True) if free_form else name: self._mask_recursively(
                    item, free_form
                )
                for name, item in value.items()
            }
        if isinstance(value, list | tuple):
            return type(value)(
                [
                    self._mask_recursively(i, free_form) if self._has_possible_match(i) else i
                    for i in value
                ]
            )
        leaks = free_form and isinstance(value, int | float) and self.text(str(value)) != str(value)
        return MASK if leaks else value

    def _has_possible_match(self, value: object) -> bool:
        return self._forbidden is not None and self._forbidden.may_occur_in(value)


def _iter_forbidden(case: Case) -> Iterator[str]:
    for _, check in case.iter_checks():
        yield from check.list_forbidden_strings()


def _extend_spans(text: str, spans: list[Span]) -> Iterator[Span]:
    """Extend each of the sorted `spans` to the whole token or PEM block that it is part of."""
    blocks = [block.span() for block in _PEM_BLOCK.finditer(text)]
    previous_end = 0
    for start, end in spans:
        if end <= previous_end:
            continue
        index = bisect_right(blocks, start, key=lambda block: block[1])
        if index < len(blocks) and blocks[index][0] < end:
            start, end = min(start, blocks[index][0]), max(end, blocks[index][1])
        else:
            if not text[start].isspace():
                start -= _get_match_length(
                    _REVERSED_TOKEN_PREFIX, text[previous_end:start][::-1], 0
                )
            end += _get_match_length(_TOKEN_SUFFIX, text, end)
        yield start, end
        previous_end = end


def _get_match_length(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() - start if match else 0
