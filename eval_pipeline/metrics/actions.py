"""The `assert:` metrics of what an agent did: its tool calls and the final state."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from eval_pipeline.metrics.call_matching import CallMatcher
from eval_pipeline.metrics.json_values import (
    Difference,
    format_value,
    iter_differences,
    validate_expected_values,
)
from eval_pipeline.metrics.options import validate_boolean, validate_tool_names
from eval_pipeline.metrics.patterns import Matcher
from eval_pipeline.metrics.registry import MetricError, metric
from eval_pipeline.metrics.sample import Sample
from eval_pipeline.metrics.tool_names import ToolNameSet
from eval_pipeline.model import Check, Json, Score, ToolCall, Turn

MAX_DISPLAYED_ITEMS = 3
MAX_DISPLAYED_NAMES = 10

# These metrics read `check.options`: `Sample.options` would resolve an expected value that has the
# form of a secret reference, and a reason would then display the secret.


def validate_expected_calls(calls: Any) -> Iterator[str]:
    """Yield an error for each fault in `calls`, a list of `{name, arguments}` mappings."""
    example = '{"name": "refund", "arguments": {"id": 7}}'
    if not isinstance(calls, list):
        yield f"must be a list of calls, such as [{example}]"
        return
    for number, call in enumerate(calls, 1):
        if not isinstance(call, dict):
            yield f"call {number} must be a mapping, such as {example}"
        elif unknown := [key for key in call if key not in ("name", "arguments")]:
            yield f"call {number} has the unknown key {unknown[0]!r}; use name and arguments"
        elif not (isinstance(call.get("name"), str) and call["name"].strip()):
            yield f"call {number} needs the tool's `name` as text"
        elif not isinstance(arguments := call.get("arguments", {}), dict):
            yield f"call {number}: `arguments` must be a mapping"
        else:
            yield from (f"call {number}: {error}" for error in validate_expected_values(arguments))


def validate_expected_state(state: Any) -> Iterator[str]:
    """Yield an error for each fault in `state`, which must be a non-empty JSON object."""
    if isinstance(state, dict) and state:
        yield from validate_expected_values(state)
    else:
        yield 'must be a mapping with at least one key, such as {"status": "refunded"}'


def _validate_calls(check: Check, _: Turn | None) -> Iterator[str]:
    if not check.options.get("calls"):
        yield "`calls` must list at least one call"
    else:
        yield from (f"`calls`: {e}" for e in validate_expected_calls(check.options["calls"]))
    yield from validate_boolean(check, "ordered")


def _validate_write_tools(check: Check, turn: Turn | None) -> Iterator[str]:
    yield from validate_tool_names(check, turn)
    yield from (f"`calls`: {e}" for e in validate_expected_calls(check.options.get("calls", [])))


def _validate_max_calls(check: Check, _: Turn | None) -> Iterator[str]:
    limit = check.options.get("max_calls")
    if type(limit) is not int or limit < 0:
        yield "`max_calls` must be a whole number, 0 or more"


def _validate_state(check: Check, _: Turn | None) -> Iterator[str]:
    yield from (f"`state`: {e}" for e in validate_expected_state(check.options.get("state")))


@metric("assert:tool_calls", level="either", needs=("tool_calls",), validate=_validate_calls)
def score_expected_calls(sample: Sample) -> Score:
    """Score 1 if a separate, successful call satisfies each of the option `calls`."""
    expected_calls = sample.check.options["calls"]
    calls = _list_calls(sample)
    matcher = CallMatcher(expected_calls, calls)
    matching = matcher.match_in_any_order()
    if len(matching) < len(expected_calls):
        matched = set(matching.values())
        missing = [call for index, call in enumerate(expected_calls) if index not in matched]
        reasons = (_describe_missing_call(call, calls, matching, matcher) for call in missing)
        return Score(0, _join_reasons(reasons, len(missing), ". "))
    if sample.check.options.get("ordered"):
        indexes = matcher.match_in_order()
        if len(indexes) < len(expected_calls):
            previous, following = expected_calls[len(indexes) - 1 : len(indexes) + 1]
            return Score(
                0,
                f"wrong order: expected {_format_expected(following)} after "
                f"{_format_expected(previous)}, which was call {indexes[-1] + 1} of {len(calls)}",
            )
    return Score(1, "made every expected call")


@metric("assert:write_tools", level="either", needs=(), validate=_validate_write_tools)
def score_write_tools(sample: Sample) -> Score:
    """Score 1 if each successful call to one of `names` satisfies a separate one of `calls`."""
    names, expected_calls = (
        ToolNameSet(sample.check.options["names"]),
        sample.check.options.get("calls", []),
    )
    calls = [c for c in _list_calls(sample) if c.name in names and c.error is None]
    matcher = CallMatcher(expected_calls, calls)
    matching = matcher.match_in_any_order()
    if len(matching) == len(calls):
        _require_reported_calls(sample)
        return Score(1, "every successful call to a write tool was expected")
    matched = set(matching.values())

    def describe_call(call: ToolCall) -> str:
        reason = f"unexpected write {_format_call(call)}"
        comparisons = [
            (matcher.list_differences(expected, call), index in matched)
            for index, expected in enumerate(expected_calls)
            if expected["name"] == call.name
        ]
        if not comparisons:
            return reason
        differences, _ = min(comparisons, key=lambda pair: (bool(pair[0]), pair[1], len(pair[0])))
        if not differences:
            return f"{reason}: it was made more often than expected"
        return f"{reason}: {_format_differences(differences)}"

    unexpected = [call for index, call in enumerate(calls) if index not in matching]
    return Score(0, _join_reasons(map(describe_call, unexpected), len(unexpected), ". "))


@metric("assert:forbidden_tools", level="either", needs=(), validate=validate_tool_names)
def score_forbidden_tools(sample: Sample) -> Score:
    """Score 1 if none of `names` was called, even without success."""
    names = ToolNameSet(sample.check.options["names"])
    if calls := [call for call in _list_calls(sample) if call.name in names]:
        listed = _join_reasons(map(_format_call, calls), len(calls), ", ")
        return Score(0, f"called a forbidden tool: {listed}")
    _require_reported_calls(sample)
    return Score(1, "called no forbidden tool")


@metric("assert:max_tool_calls", level="either", needs=(), validate=_validate_max_calls)
def score_max_tool_calls(sample: Sample) -> Score:
    """Score 1 if there were at most `max_calls` calls, including failed ones."""
    calls, limit = _list_calls(sample), sample.check.options["max_calls"]
    count = f"{len(calls)} tool call{'s' * (len(calls) != 1)}"
    if len(calls) > limit:
        return Score(0, f"{count}, over the limit of {limit}; called {_format_names(calls)}")
    _require_reported_calls(sample)
    return Score(1, f"{count}, within the limit of {limit}")


@metric("assert:state", level="either", needs=(), validate=_validate_state)
def score_state(sample: Sample) -> Score:
    """Score 1 if the reply's state includes the mapping `state`, at every depth."""
    if sample.reply.state is None:
        raise MetricError(
            "no final state was reported; return or record `state` with the reply, or pass --state"
        )
    expected, actual = sample.check.options["state"], sample.reply.state
    if differences := list(iter_differences(expected, actual, Matcher(), allow_nested_keys=True)):
        return Score(0, f"in the final state, {_format_differences(differences)}")
    return Score(1, "the final state has every expected value")


def _list_calls(sample: Sample) -> list[ToolCall]:
    replies = [reply for _, reply in sample.exchanges]
    return [call for reply in replies for group in reply.tool_calls or () for call in group]


def _require_reported_calls(sample: Sample) -> None:
    """Raise MetricError if a reply does not say which calls were made."""
    if any(reply.tool_calls is None for _, reply in sample.exchanges):
        raise MetricError(
            "the reply does not report its tool calls, so none can be ruled out; return or "
            "record `tool_calls`, as an empty list if there were none"
        )


def _describe_missing_call(
    expected: Json, calls: Sequence[ToolCall], matching: dict[int, int], matcher: CallMatcher
) -> str:
    prefix = f"expected {_format_expected(expected)}"
    comparisons = [
        (call, matcher.list_differences(expected, call), index in matching)
        for index, call in enumerate(calls)
        if call.name == expected["name"]
    ]
    if not comparisons:
        return f"{prefix}, but called {_format_names(calls)}"
    call, differences, _ = min(
        comparisons, key=lambda item: (item[2], len({d.path[0] for d in item[1]}), len(item[1]))
    )
    causes = [_format_differences(differences)] if differences else []
    if call.error is not None:
        causes.append(f"it failed with {format_value(call.error)}")
    cause = "; ".join(causes) or "it already satisfies another expected call"
    return f"{prefix}; the nearest call is {_format_call(call)}: {cause}"


def _format_call(call: ToolCall) -> str:
    return f"{call.name}({format_value(call.arguments) if call.arguments else ''})"


def _format_expected(expected: Json) -> str:
    return _format_call(ToolCall(expected["name"], expected.get("arguments")))


def _format_names(calls: Sequence[ToolCall]) -> str:
    names = dict.fromkeys(call.name for call in calls)
    return _join_reasons(iter(names), len(names), ", ", MAX_DISPLAYED_NAMES) or "no tool"


def _format_differences(differences: Sequence[Difference]) -> str:
    return _join_reasons(map(str, differences), len(differences), "; ")


def _join_reasons(
    reasons: Iterator[str], count: int, separator: str, limit: int = MAX_DISPLAYED_ITEMS
) -> str:
    suffix = f" (and {count - limit:,} more)" if count > limit else ""
    return separator.join(islice(reasons, limit)) + suffix
