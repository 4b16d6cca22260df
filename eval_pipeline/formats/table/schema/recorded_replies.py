"""Derives a row's question, history and recorded reply from its parsed values."""

from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from eval_pipeline.model import Failure, Json, Reply, ToolCall
from eval_pipeline.model.conversation import build_conversation_reply
from eval_pipeline.model.events import AssistantMessage, Event, Reasoning, ToolCalls, UserMessage

_NO_ANSWER = Failure("NotRecorded", "the recorded conversation has no assistant message")


class Exchange(NamedTuple):
    """What a row asks, and the reply that it records, which is None if an agent is called."""

    query: str
    history: tuple[Event, ...]
    reply: Reply | None


def build_exchange(values: Json, live: bool) -> Exchange:
    """Return the exchange of a row whose parsed cells are `values`.

    Args:
        values: The row's values by field, as JSON values.
        live: Whether an agent is called.

    Raises:
        ValueError: The row's `messages` cannot be sent, or conflict with another field.
    """
    query = values.get("input", "")
    if "messages" not in values:
        return Exchange(query, (), None if live else _build_reply(values))
    events, media_index = msgspec.convert(values["messages"], tuple[list[Event], int | None])
    if not live and "response" not in values:
        questions = (event.text for event in events if isinstance(event, UserMessage))
        return Exchange(query or next(questions, ""), (), _build_conversation(events, values))

    user_indexes = [index for index, event in enumerate(events) if isinstance(event, UserMessage)]
    last_question = events[user_indexes[-1]] if user_indexes else None
    is_user_simulated = live and "goal" in values and last_question is None
    if is_user_simulated or (query and last_question != UserMessage(query)):
        end = len(events)
    elif isinstance(last_question, UserMessage) and last_question.text.strip():
        end, query = user_indexes[-1], last_question.text
    else:
        raise ValueError("has no question; its last user message is missing or empty")
    if live and media_index is not None and media_index <= end:
        raise ValueError("has an image, audio or file part, but only text is sent to an agent")
    history = tuple(event for event in events[:end] if not isinstance(event, Reasoning))
    if live:
        return Exchange(query, history, None)
    if any(isinstance(event, AssistantMessage | ToolCalls) for event in events[end:]):
        raise ValueError("already has a reply to its last user message, so response must be empty")
    return Exchange(query, history, _build_reply(values))


def _build_reply(values: Json) -> Reply:
    calls = None
    if "tool_calls" in values:
        calls = tuple((call,) for call in msgspec.convert(values["tool_calls"], list[ToolCall]))
    return _add_recorded_parts(Reply(values.get("response", ""), tool_calls=calls), values)


def _build_conversation(events: list[Event], values: Json) -> Reply:
    if "tool_calls" in values:
        if any(isinstance(event, ToolCalls) for event in events):
            raise ValueError("has tool calls, so tool_calls must be empty")
        calls = msgspec.convert(values["tool_calls"], list[ToolCall])
        answer_indexes = [n for n, e in enumerate(events) if isinstance(e, AssistantMessage)]
        index = answer_indexes[-1] if answer_indexes else len(events)
        events[index:index] = [ToolCalls((call,)) for call in calls]
    reply = build_conversation_reply(events)
    if not (reply.tool_calls or reply.text.strip() or reply.reasoning):
        return replace(reply, failure=_NO_ANSWER)
    return _add_recorded_parts(reply, values)


def _add_recorded_parts(reply: Reply, values: Json) -> Reply:
    if "failure" in values:
        return replace(reply, failure=Failure("NotRecorded", values["failure"]))
    contexts, latency_ms = values.get("contexts"), values.get("latency_ms")
    return replace(
        reply,
        contexts=None if contexts is None else tuple(contexts),
        state=values.get("state"),
        latency=None if latency_ms is None else latency_ms / 1000,
    )
