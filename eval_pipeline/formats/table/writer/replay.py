"""Converts a recorded conversation to a case that asks a live agent its questions."""

from collections.abc import Sequence

from msgspec.structs import replace

from eval_pipeline.formats.table.schema.checks import CASE_METRICS
from eval_pipeline.formats.table.writer.check_fields import Difference
from eval_pipeline.formats.traces.conversation import UNKNOWN_QUERY
from eval_pipeline.model import Case, Check, Turn
from eval_pipeline.model.events import (
    AssistantMessage,
    Event,
    SystemMessage,
    ToolCalls,
    UserMessage,
)
from eval_pipeline.model.forbidden import find_forbidden, iter_texts

_NOT_CONTAINS, _FORBIDDEN_TOOLS = "assert:not_contains", "assert:forbidden_tools"
_CASE_METRICS = (*CASE_METRICS, _NOT_CONTAINS)
_ANY_MESSAGE_METRICS = "assert:contains", "assert:tools"


def convert_recorded_conversation(case: Case, repeat: int, differences: list[Difference]) -> Case:
    """Return `case` with its recorded conversation, if it has one, as history or as turns.

    History is never scored. So if the checks depend on the responses to several user messages,
    each message becomes a turn. Otherwise that one message is the question, after its history.

    Args:
        case: Any case.
        repeat: The try whose conversation is used.
        differences: Receives what the result lacks.
    """
    turn = case.turns[0]
    reply = turn.supplied_by_repeat.get(str(repeat), turn.supplied)
    if not (reply and (reply.events or reply.trace_id)):
        return case
    history, own_events = list(turn.history), list(reply.events)
    if not reply.events:
        differences.append(Difference("later messages", "the trace could not be read to its end"))
        own_events.append(UserMessage("" if turn.query == UNKNOWN_QUERY else turn.query))
    if reply.trace_id:  # a trace's system prompt is part of the agent, which may have changed
        history = [event for event in history if not isinstance(event, SystemMessage)]
        own_events = [event for event in own_events if not isinstance(event, SystemMessage)]
    events = history + own_events
    questions = {i: event.text for i, event in enumerate(events) if isinstance(event, UserMessage)}
    if not questions:
        return replace(case, turns=(replace(turn, history=tuple(history)),))
    checks = (*turn.checks, *case.checks)
    indexes = _find_scored_questions(events, len(history), checks) or {max(questions)}
    if len(indexes) == 1:
        [index] = indexes
        return replace(
            case, turns=(replace(turn, query=questions[index], history=tuple(events[:index])),)
        )
    if any(isinstance(event, SystemMessage) for event in events):
        differences.append(Difference("system messages", "turns cannot have them"))
    for check in turn.checks:
        if check.metric.partition("#")[0] in _ANY_MESSAGE_METRICS:
            differences.append(Difference(check.metric, "applied to the last turn only", False))
    turns = [Turn(str(index), text) for index, text in questions.items() if index <= max(indexes)]
    case_checks = tuple(c for c in turn.checks if c.metric.partition("#")[0] in _CASE_METRICS)
    last_checks = tuple(check for check in turn.checks if check not in case_checks)
    turns[-1] = replace(turns[-1], checks=last_checks, expected=turn.expected)
    return replace(case, turns=tuple(turns), checks=case.checks + case_checks)


def _find_scored_questions(
    events: Sequence[Event], start_index: int, checks: Sequence[Check]
) -> set[int]:
    """Return the indexes of the user messages whose responses decide `checks`.

    The events before `start_index` are history.
    """
    responses: dict[int, list[Event]] = {}
    question_index = None
    for index, event in enumerate(events):
        if isinstance(event, UserMessage):
            question_index = index
        elif question_index is not None and index >= start_index:
            if isinstance(event, AssistantMessage | ToolCalls):
                responses.setdefault(question_index, []).append(event)
    indexes = set[int]()
    for check in checks if responses else ():
        metric_id = check.metric.partition("#")[0]
        if metric_id in (_NOT_CONTAINS, _FORBIDDEN_TOOLS) and not check.problem:
            indexes.update(i for i, part in responses.items() if _has_violation(check, part))
        elif metric_id in (*_CASE_METRICS, *_ANY_MESSAGE_METRICS):
            indexes.update(responses)
        else:
            indexes.add(max(responses))
    return indexes or set(list(responses)[-1:])


def _has_violation(check: Check, events: Sequence[Event]) -> bool:
    calls = [call for event in events if isinstance(event, ToolCalls) for call in event.calls]
    if check.metric == _FORBIDDEN_TOOLS:
        return any(call.name in check.options["names"] for call in calls)
    values = check.list_forbidden_strings()
    texts = [event.received_text for event in events if isinstance(event, AssistantMessage)]
    texts += iter_texts([call.arguments for call in calls], include_keys=True)
    return any(find_forbidden(text, values) for text in texts)
