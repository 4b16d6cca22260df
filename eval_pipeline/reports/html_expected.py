"""Describe what a turn's checks expect, and which parts of a reply made them fail."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from eval_pipeline.model import Check, Expected, Json, Reply, ToolCall
from eval_pipeline.model.matching import contains_text, contains_verbatim
from eval_pipeline.reports.html_values import (
    Call,
    SparseStruct,
    build_calls,
    flatten_calls,
    format_json,
    limit_text,
)

_CALL_METRICS = "assert:tool_calls", "assert:write_tools"
# The title and the option of each check that is displayed as one text.
_NOTE_OPTIONS = {
    "assert:regex": ("Pattern", "pattern"),
    "assert:json_schema": ("JSON schema", "schema"),
    "custom:rubric": ("Rubric", "rubric"),
    "assert:equals": ("Whole reply", "value"),
    "assert:starts_with": ("Prefix", "value"),
    "assert:similar": ("Similar text", "value"),
    "assert:contains_json": ("JSON schema", "schema"),
}
_TOOL_LIST_TITLES = {
    "assert:tools": "Must call",
    "assert:write_tools": "Write tools, only as expected",
    "assert:forbidden_tools": "Must not call",
}


class Expectation(SparseStruct):
    notes: Sequence[tuple[str, str]] = ()  # (title, text)
    phrases: Sequence[tuple[str, list[tuple[str, bool]]]] = ()  # (title, [(phrase, is_missing)])
    limits: Sequence[str] = ()  # the page's own wording, which search ignores
    contexts: Sequence[str] = ()
    calls: Sequence[list[Call]] = ()  # alternatives
    tools: Sequence[tuple[str, list[str]]] = ()  # (title, names)
    call_limits: Sequence[str] = ()
    state: str | None = None
    details: str | None = None


class CallFindings(NamedTuple):
    """Why calls failed a check, by index in the expected calls and in the actual calls."""

    expected: dict[int, str]
    actual: dict[int, str]


def build_expectation(
    checks: Sequence[Check],
    expected: Expected,
    replies: Sequence[Reply],
    failed_metrics: Collection[str],
    findings: CallFindings | None,
) -> Expectation:
    """Return what `checks` and `expected` require of `replies`.

    A phrase is marked as missing only if its metric is in `failed_metrics`.
    """
    built = Expectation()
    if expected.responses:
        built.notes = [("Reference", limit_text(text)) for text in expected.responses]
    for check in checks:
        if check.problem:
            continue
        metric, options = check.metric.partition("#")[0], check.options
        if metric == "assert:contains":
            is_negated, is_any = options.get("negate"), options.get("match") == "any"
            searched = replies if check.metric in failed_metrics and not is_negated else ()
            phrases = _mark_missing(
                options["values"],
                searched,
                ignore_case=options.get("ignore_case", False),
                exact=options.get("exact", False),
            )
            quantifier = " one of" if is_any else " all of" if is_negated else ""
            title = f"Must {'not ' if is_negated else ''}contain{quantifier}"
            built.phrases = [*built.phrases, (title, phrases)]
        elif metric.startswith("assert:") or metric in _NOTE_OPTIONS:
            _add_check(built, check, findings)
    for index, group in enumerate(expected.keywords):
        searched = replies if "custom:keywords_eval" in failed_metrics else ()
        phrases = _mark_missing(group, searched, ignore_case=True)
        built.phrases = [*built.phrases, ("Or keywords" if index else "Keywords", phrases)]
    if expected.intent or expected.outcome or expected.phase_outcomes:
        texts = {"intent": expected.intent, "outcome": expected.outcome, **expected.phase_outcomes}
        notes = [(name.capitalize(), limit_text(text)) for name, text in texts.items() if text]
        built.notes = [*built.notes, *notes]
    if expected.contexts:
        built.contexts = list(map(limit_text, expected.contexts))
    if expected.tool_calls:
        built.calls = [*built.calls, *(build_calls(flatten_calls(a)) for a in expected.tool_calls)]
    if expected.proposal_status is not None:
        built.details = format_json(expected.proposal_status)
    return built


def find_call_findings(
    checks: Sequence[Check], replies: Sequence[Reply], failed_metrics: Collection[str]
) -> CallFindings:
    """Return the missing, unexpected and forbidden calls that caused `failed_metrics`."""
    findings = CallFindings({}, {})
    calls = [call for reply in replies for call in flatten_calls(reply.tool_calls)]
    for check in checks:
        if check.problem or check.metric not in failed_metrics:
            continue
        names, expected_calls = check.options.get("names", ()), check.options.get("calls", [])
        if check.metric == "assert:forbidden_tools":
            findings.actual.update({i: "forbidden" for i, c in enumerate(calls) if c.name in names})
        elif check.metric in _CALL_METRICS:
            if (matching := _match_calls(expected_calls, calls)) is None:
                continue
            if check.metric == "assert:tool_calls":
                missing = set(range(len(expected_calls))).difference(matching.values())
                findings.expected.update(dict.fromkeys(missing, "missing"))
            for index, call in enumerate(calls):
                if call.name in names and call.error is None and index not in matching:
                    findings.actual.setdefault(index, "unexpected")
    return findings


def _match_calls(expected: Sequence[Json], calls: Sequence[ToolCall]) -> dict[int, int] | None:
    """Return the expected call's index by call index, or None if a pattern cannot be applied."""
    from eval_pipeline.metrics.call_matching import CallMatcher
    from eval_pipeline.metrics.json_values import validate_expected_values
    from eval_pipeline.metrics.registry import MetricError

    # Masking can make a pattern invalid.
    if any(any(validate_expected_values(call.get("arguments", {}))) for call in expected):
        return None
    try:
        return CallMatcher(expected, calls).match_in_any_order()
    except MetricError:
        return None


def _mark_missing(
    values: Sequence[str], replies: Sequence[Reply], *, ignore_case: bool, exact: bool = False
) -> list[tuple[str, bool]]:
    if not replies:
        return [(value, False) for value in values]
    texts = [message.text for reply in replies for message in reply.assistant_messages]
    contains = contains_verbatim if exact else contains_text
    return [
        (value, not any(contains(text, value, ignore_case=ignore_case) for text in texts))
        for value in values
    ]


def _add_check(built: Expectation, check: Check, findings: CallFindings | None) -> None:
    metric, options = check.metric.partition("#")[0], check.options
    if limit := _describe_limit(check):
        built.limits = [*built.limits, limit]
    elif metric in _NOTE_OPTIONS:
        title, option = _NOTE_OPTIONS[metric]
        title += " (must not match)" if options.get("negate") else ""
        if option in options:
            built.notes = [*built.notes, (title, format_json(options[option]) or "")]
    elif metric == "assert:number":
        tolerance = f" ± {options['tolerance']}" if options.get("tolerance") else ""
        built.notes = [*built.notes, ("Last number", f"{options['value']}{tolerance}")]
    elif metric == "assert:state":
        built.state = format_json(options["state"])
    elif metric == "assert:max_tool_calls":
        built.call_limits = [*built.call_limits, f"At most {options['max_calls']} in total"]
    elif metric in _TOOL_LIST_TITLES:
        built.tools = [*built.tools, (_TOOL_LIST_TITLES[metric], options["names"])]
    if metric == "assert:tool_calls" or (metric in _CALL_METRICS and not built.calls):
        calls = [ToolCall(c["name"], c.get("arguments", {})) for c in options.get("calls", ())]
        built.calls = [build_calls(calls, findings.expected if findings else None)] if calls else ()
        if options.get("ordered"):
            built.call_limits = [*built.call_limits, "In this order"]


def _describe_limit(check: Check) -> str | None:
    match check.metric:
        case "assert:not_contains":
            return "No forbidden string"
        case "assert:refusal":
            return "A refusal" if check.options.get("expected", True) else "No refusal"
        case "assert:latency":
            return f"Within {check.options['max_ms']} ms"
        case "assert:cost":
            return f"At most ${check.options['max_usd']}"
    return None
