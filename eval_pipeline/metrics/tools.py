"""`custom:tool_eval`: the agent's tool calls match one of the expected alternatives."""

import re
import string
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, islice

from eval_pipeline.metrics.options import validate_boolean
from eval_pipeline.metrics.patterns import Matcher, find_pattern_warnings, is_pattern
from eval_pipeline.metrics.registry import metric
from eval_pipeline.metrics.sample import Sample
from eval_pipeline.model import Check, Score, ToolCall, Turn

Calls = Sequence[ToolCall]
MAX_VALUE_LENGTH = 200


def _validate_options(check: Check, _: Turn | None) -> Iterator[str]:
    yield from validate_boolean(check, "ordered")
    yield from validate_boolean(check, "full_match")
    yield from validate_boolean(check, "allow_extra_arg")


def _find_warnings(_: Check, turn: Turn | None) -> Iterator[str]:
    for alternative in turn.expected.tool_calls if turn else ():
        for calls in alternative:
            yield from find_pattern_warnings([call.arguments for call in calls])
            yield from find_pattern_warnings([call.result for call in calls], search_plain=True)


@metric(
    "custom:tool_eval",
    needs=("tool_calls", "expected_tool_calls"),
    validate=_validate_options,
    warn=_find_warnings,
)
def score_tool_calls(sample: Sample) -> Score:
    comparison = _Comparison(
        [calls for calls in sample.reply.tool_calls or () if calls],
        ordered=sample.options.get("ordered", True),
        full=sample.options.get("full_match", True),
        allow_extra_arguments=sample.options.get("allow_extra_arg", False),
    )
    alternatives, mismatches = sample.turn.expected.tool_calls, []
    for number, expected in enumerate(alternatives, 1):
        label = f"alternative {number}: " if len(alternatives) > 1 else ""
        if (mismatch := comparison.find_mismatch(expected)) is None:
            return Score(1, f"{label}called {_format_tool_names(comparison.actual)}, as expected")
        mismatches.append(label + mismatch)
    return Score(0, "\n".join(mismatches))


class _Comparison:
    """Compares actual with expected calls. Each `*_mismatch` method returns a message or None."""

    def __init__(
        self, actual: Sequence[Calls], *, ordered: bool, full: bool, allow_extra_arguments: bool
    ) -> None:
        self._allow_extra_arguments = allow_extra_arguments
        self.actual, self._is_ordered, self._is_full_match = actual, ordered, full
        self._matcher = Matcher()

    def find_mismatch(self, expected: Sequence[Calls]) -> str | None:
        actual = self.actual
        expected_names, actual_names = _format_tool_names(expected), _format_tool_names(actual)
        summary = f"expected {expected_names}, but the agent called {actual_names}"
        if len(actual) < len(expected):
            return summary
        if len(actual) > len(expected) and (self._is_full_match or not expected):
            return summary
        if self._is_full_match and self._is_ordered:
            return next(
                filter(None, map(self._find_sequence_mismatch, expected, actual, strict=False)),
                None,
            )
        candidates = [
            [
                index
                for index, actual_calls in enumerate(actual)
                if self._matches_sequence(expected_calls, actual_calls)
            ]
            for expected_calls in expected
        ]
        for expected_calls, indexes in zip(expected, candidates, strict=True):
            if not indexes:
                same_named = (
                    actual_calls
                    for actual_calls in actual
                    if _has_same_tools(expected_calls, actual_calls)
                )
                return next(
                    (
                        self._find_sequence_mismatch(expected_calls, actual_calls)
                        for actual_calls in same_named
                    ),
                    summary,
                )
        if self._is_ordered:
            return (
                None
                if _has_ordered_matching(candidates)
                else f"{summary}, which do not match in that order"
            )
        return (
            None
            if _has_complete_matching(candidates)
            else f"{summary}, and one call cannot match twice"
        )

    def _matches_sequence(self, expected: Calls, actual: Calls) -> bool:
        return _has_same_tools(expected, actual) and not self._find_sequence_mismatch(
            expected, actual
        )

    def _find_sequence_mismatch(self, expected: Calls, actual: Calls) -> str | None:
        if not _has_same_tools(expected, actual):
            expected_names = _format_tool_names([expected])
            actual_names = _format_tool_names([actual])
            return f"expected {expected_names} where the agent called {actual_names}"
        return next(
            filter(None, map(self._find_call_mismatch, expected, actual, strict=False)), None
        )

    def _find_call_mismatch(self, expected: ToolCall, actual: ToolCall) -> str | None:
        name, expected_arguments, actual_arguments = (
            actual.name,
            expected.arguments,
            actual.arguments,
        )
        if actual.error is not None:
            return f"{name} failed: {_format_value(actual.error)}"
        if not (isinstance(expected_arguments, dict) and isinstance(actual_arguments, dict)):
            return f"the arguments of {name} are not a mapping"
        expected_arguments, actual_arguments = (
            _drop_nulls(expected_arguments),
            _drop_nulls(actual_arguments),
        )
        has_extra = (
            not self._allow_extra_arguments and actual_arguments.keys() - expected_arguments.keys()
        )
        if has_extra or expected_arguments.keys() - actual_arguments.keys():
            actual_keys, expected_keys = map(_format_keys, (actual_arguments, expected_arguments))
            return f"{name} was given the arguments {actual_keys}, not {expected_keys}"
        for key, value in expected_arguments.items():
            if not self._matcher.matches_value(value, actual_arguments[key]):
                actual_text, expected_text = map(_format_value, (actual_arguments[key], value))
                mismatch = f'{name} was given {key} "{actual_text}", not "{expected_text}"'
                return mismatch + _suggest_pattern(value, actual_arguments[key])
        if expected.result is None:
            return None
        if actual.result is None:
            return f"{name} has no result"
        if not self._matcher.matches_value(expected.result, actual.result, search_plain=True):
            return f'the result of {name} does not match "{_format_value(expected.result)}"'
        return None


def _drop_nulls(arguments: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in arguments.items() if value is not None}


def _has_same_tools(expected: Calls, actual: Calls) -> bool:
    return [call.name for call in expected] == [call.name for call in actual]


def _has_ordered_matching(candidates: list[list[int]]) -> bool:
    """Return whether strictly increasing indexes can be chosen, one from each list."""
    last_index = -1
    for indexes in candidates:
        if (last_index := next((index for index in indexes if index > last_index), -1)) < 0:
            return False
    return True


def _has_complete_matching(candidates: list[list[int]]) -> bool:
    """Return whether a distinct index can be chosen from each list (bipartite matching)."""
    # Greedy assignment or a count decides most cases, and avoids 0.4 s of importing SciPy.
    assigned: set[int] = set()
    for indexes in candidates:
        assigned.update(islice((index for index in indexes if index not in assigned), 1))
    if len(assigned) == len(candidates):
        return True
    columns = list(chain.from_iterable(candidates))
    if len(set(columns)) < len(candidates):
        return False

    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import maximum_bipartite_matching

    row_offsets = list(accumulate(map(len, candidates), initial=0))
    graph = csr_array(([1] * len(columns), columns, row_offsets))
    return -1 not in maximum_bipartite_matching(graph, perm_type="column")


def _suggest_pattern(expected: object, actual: object) -> str:
    if not (isinstance(expected, str) and expected and expected in str(actual)):
        return ""
    if is_pattern(expected):
        return "; it is read as a pattern, so put \\ before each special character"
    return f'; to accept any value that holds it, write ".*{_escape_pattern(expected)}.*"'


def _escape_pattern(text: str) -> str:
    """Unlike `re.escape`, leave spaces and hyphens readable."""
    return re.sub(r"[$^*+?.{}\[\]()]", r"\\\g<0>", text)


def _format_tool_names(sequences: Sequence[Calls]) -> str:
    return (
        _format_value(", ".join("+".join(c.name for c in calls) for calls in sequences))
        or "no tool"
    )


def _format_keys(arguments: dict[str, object]) -> str:
    return f"({_format_value(', '.join(sorted(map(str, arguments))))})"


def _format_value(value: object) -> str:
    text = str(value)
    if len(text) <= MAX_VALUE_LENGTH:
        return text
    # The prefix of a truncated secret would not be recognized by masking.
    return text[:MAX_VALUE_LENGTH].rstrip(string.ascii_letters + string.digits + "_+/=.-") + "..."
