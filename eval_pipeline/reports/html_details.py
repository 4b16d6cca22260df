"""Build the full details of one trial, in the structure that the page's script renders."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import msgspec

from eval_pipeline.model import Check, Expected, Judgement, Panel, Reply, Result, Score, Status
from eval_pipeline.model.events import (
    AssistantMessage,
    Event,
    Reasoning,
    Retrieval,
    SystemMessage,
    ToolCalls,
    UserMessage,
)
from eval_pipeline.model.score_format import format_score
from eval_pipeline.reports import formatting
from eval_pipeline.reports.causes import describe_score
from eval_pipeline.reports.html_expected import Expectation, build_expectation, find_call_findings
from eval_pipeline.reports.html_values import (
    Call,
    SparseStruct,
    build_calls,
    flatten_calls,
    format_json,
    limit_text,
)
from eval_pipeline.reports.report import TrialReport

type PageEvent = tuple[str, str | list[str] | list[Call]]  # (kind, content)

_EVENT_KINDS = {
    SystemMessage: "system",
    UserMessage: "user",
    AssistantMessage: "assistant",
    Reasoning: "reasoning",
}
_NO_EXPECTED = Expected()


class _Result(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """`results.js` reads the fields in this order."""

    metric: str
    status: Status
    reason: str
    summary: str = ""  # the score beside its threshold, and a panel's vote
    votes: Sequence[tuple[str | None, str, Status, str]] = ()  # (judge, score, status, reason)


class _Reply(SparseStruct):
    """If it has `events`, they hold its reasoning, contexts and calls."""

    text: str = ""
    reasoning: str = ""
    facts: Sequence[str] = ()
    truncated: bool = False
    contexts: Sequence[str] = ()
    calls: Sequence[Call] = ()
    details: str | None = None
    state: str | None = None
    trace_id: str | None = None
    events: Sequence[PageEvent] = ()
    end_reason: str | None = None


class _Turn(SparseStruct):
    id: str
    query: str
    expected: Expectation
    attachments: Sequence[str] = ()
    history: Sequence[PageEvent] = ()
    reply: _Reply | None = None
    failure: str | None = None
    results: Sequence[_Result] = ()


class Detail(SparseStruct):
    turns: list[_Turn]
    description: str | None = None
    simulation: tuple[str, str, int] | None = None  # (goal, persona, max_turns)
    expected: Expectation | None = None  # of the whole conversation, like `results`
    results: Sequence[_Result] = ()


def build_detail(trial_report: TrialReport, panel: Panel) -> Detail:
    """Return the turns and results of `trial_report`. `panel` is the suite's panel of judges."""
    results: dict[str | None, list[Result]] = {}
    for result in trial_report.results:
        results.setdefault(result.turn, []).append(result)
    case, transcript, replies = trial_report.case, trial_report.transcript, trial_report.replies
    detail = Detail([], case.description)
    for index, turn in enumerate(case.turns):
        turn_replies, turn_results = replies[index : index + 1], results.get(turn.id, ())
        expected, findings = _compare_replies(
            turn.checks, turn.expected, turn_replies, turn_results
        )
        failure = transcript.failure if transcript else None
        # A conversation that failed midway keeps its events in the last reply.
        is_failed_turn = failure and index == min(len(replies), len(case.turns) - 1)
        detail.turns.append(
            _Turn(
                turn.id,
                limit_text(turn.query),
                expected,
                list(map(limit_text, turn.attachments)) if turn.attachments else (),
                build_events(turn.history, None) if turn.history else (),
                _build_reply(turn_replies[0], findings) if turn_replies else None,
                str(failure) if is_failed_turn else None,
                tuple([_build_result(result, panel) for result in turn_results]),
            )
        )
    if simulation := case.simulation:
        goal, persona = limit_text(simulation.goal), limit_text(simulation.persona)
        detail.simulation = goal, persona, simulation.max_turns
    if case_results := results.get(None):
        detail.expected, _ = _compare_replies(case.checks, _NO_EXPECTED, replies, case_results)
        detail.results = [_build_result(result, panel) for result in case_results]
    return detail


def _compare_replies(
    checks: Sequence[Check], expected: Expected, replies: Sequence[Reply], results: Sequence[Result]
) -> tuple[Expectation, Mapping[int, str] | None]:
    """Return the expectation, and the findings about the actual calls by index."""
    failed = [result.metric for result in results if result.status == "FAIL"] if replies else []
    findings = find_call_findings(checks, replies, failed) if failed else None
    expectation = build_expectation(checks, expected, replies, failed, findings)
    return expectation, findings.actual if findings else None


def _build_reply(reply: Reply, findings: Mapping[int, str] | None) -> _Reply:
    built = _Reply(
        limit_text(reply.text),
        facts=tuple(_iter_facts(reply)),
        truncated=reply.truncated,
        details=format_json(reply.details) if reply.details else None,
        state=None if reply.state is None else format_json(reply.state),
        trace_id=reply.trace_id,
        end_reason=reply.end_reason,
    )
    if reply.events:
        built.events = build_events(reply.events, findings)
        return built
    built.reasoning = limit_text(reply.reasoning)
    if reply.contexts:
        built.contexts = list(map(limit_text, reply.contexts))
    if reply.tool_calls:
        built.calls = build_calls(flatten_calls(reply.tool_calls), findings) or ()
    return built


def _iter_facts(reply: Reply) -> Iterator[str]:
    if reply.recorded:
        yield "recorded"
    if reply.model:
        yield reply.model
    if reply.latency is not None:
        yield formatting.format_duration(reply.latency)
    if reply.time_to_first_token is not None:
        yield f"first token in {formatting.format_duration(reply.time_to_first_token)}"
    if usage := reply.usage:
        yield f"{usage.prompt:,} tokens in, {usage.output:,} out"
    if reply.cost:
        yield formatting.format_usd(reply.cost.usd)
    if reply.refusal_signal:
        yield f"refusal shown by {reply.refusal_signal}"


def build_events(events: Sequence[Event], findings: Mapping[int, str] | None) -> list[PageEvent]:
    """Serialize `events`. `findings` has the value of `Call.finding` by the index of a call."""
    sequences = [event.calls for event in events if isinstance(event, ToolCalls)]
    calls = iter(build_calls(flatten_calls(sequences), findings))
    built: list[PageEvent] = []
    for event in events:
        if isinstance(event, ToolCalls):
            built.append(("calls", list(islice(calls, len(event.calls)))))
        elif isinstance(event, Retrieval):
            built.append(("retrieval", list(map(limit_text, event.contexts))))
        else:
            built.append((_EVENT_KINDS[type(event)], limit_text(event.text)))
    return built


def _build_result(result: Result, panel: Panel) -> _Result:
    """Serialize `result`. A panel's reason is omitted where it repeats the summary and votes."""
    if result.metric.startswith("assert:") and not result.judgements:
        return _Result(result.metric, result.status, limit_text(result.reason))
    summary = "" if result.score is None else describe_score(result, panel)
    votes = [_build_vote(judgement, result.passing_score) for judgement in result.judgements]
    reason = limit_text((result.judge_result or result).reason)  # the summary names any label
    if len(votes) == 1:
        votes, reason = [(*votes[0][:3], reason)], ""
    elif votes:
        is_undecided = not summary and any(status != "ERROR" for _, _, status, _ in votes)
        reason = reason.partition("\n")[0] if is_undecided else ""
    return _Result(result.metric, result.status, reason, summary, votes or ())


def _build_vote(judgement: Judgement, threshold: float) -> tuple[str | None, str, Status, str]:
    outcome = judgement.outcome
    if not isinstance(outcome, Score):
        return judgement.judge, "", "ERROR", limit_text(str(outcome))
    status: Status = "PASS" if outcome.value >= threshold else "FAIL"
    score = format_score(outcome.value, threshold)
    return judgement.judge, score, status, limit_text(outcome.reason)
