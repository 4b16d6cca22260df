"""Converting between a conversation's ordered events and the Reply that summarises them."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from eval_pipeline.model.base import Json
from eval_pipeline.model.events import (
    AssistantMessage,
    Event,
    Reasoning,
    Retrieval,
    SystemMessage,
    ToolCall,
    ToolCalls,
    UserMessage,
)
from eval_pipeline.model.reasoning import join_reasoning, split_reasoning
from eval_pipeline.model.text import encode_text
from eval_pipeline.model.transcript import Reply

_ROLES: dict[type[SystemMessage | UserMessage | AssistantMessage], str] = {
    SystemMessage: "system",
    UserMessage: "user",
    AssistantMessage: "assistant",
}


def build_conversation_reply(events: Iterable[Event]) -> Reply:
    """Return the Reply that summarises a simulated or recorded conversation.

    Inline reasoning is split from each assistant message. `text`, `latency`, `stop_reason` and
    `refusal_signal` are those of the last assistant message that has text or a refusal signal.
    `tool_calls`, `contexts` and `reasoning` cover all `events`. Set the other fields (`usage`,
    `cost`, `state`, `trace_id`, `end_reason`) on the result with `msgspec.structs.replace`.
    """
    return summarise_events(tuple(_iter_separated_events(events)))


def summarise_events(events: tuple[Event, ...]) -> Reply:
    """Return the summary of `events`, whose inline reasoning has already been split."""
    messages = [event for event in events if isinstance(event, AssistantMessage)]
    answers = [message for message in messages if message.text.strip() or message.refusal_signal]
    last = (answers or messages or [AssistantMessage("")])[-1]
    retrievals = [event.contexts for event in events if isinstance(event, Retrieval)]
    return Reply(
        last.text,
        tuple([text for contexts in retrievals for text in contexts]) if retrievals else None,
        tuple([event.calls for event in events if isinstance(event, ToolCalls)]),
        stop_reason=last.stop_reason,
        refusal_signal=last.refusal_signal,
        latency=last.latency,
        reasoning=join_reasoning(*(event.text for event in events if isinstance(event, Reasoning))),
        raw_text=last.raw_text,
        events=events,
    )


def iter_turn_events(query: str, reply: Reply | None) -> Iterator[Event]:
    """Yield the events of one turn: those of a whole conversation, or `query` and its `reply`."""
    if reply and reply.events:
        yield from reply.events
        return
    yield UserMessage(query)
    if reply is None:
        return
    if reply.reasoning:
        yield Reasoning(reply.reasoning)
    if reply.contexts is not None:
        yield Retrieval(reply.contexts)
    yield from map(ToolCalls, reply.tool_calls or ())
    yield AssistantMessage(
        reply.text, reply.raw_text, reply.stop_reason, reply.refusal_signal, reply.latency
    )


def split_exchanges(events: Iterable[Event]) -> list[tuple[str, Reply]]:
    """Return each user message with a Reply that summarises it and the agent's response to it.

    Consecutive messages from one side are joined. A final message without a response is omitted.
    """
    groups: list[list[Event]] = [[]]
    has_response = False
    for event in events:
        if isinstance(event, UserMessage) and has_response:
            groups.append([])
            has_response = False
        groups[-1].append(event)
        has_response = has_response or not isinstance(event, UserMessage | SystemMessage)
    exchanges = []
    for group in groups if has_response else groups[:-1]:
        reply = summarise_events(tuple(group))
        query = "\n\n".join(event.text for event in group if isinstance(event, UserMessage))
        text = "\n\n".join(m.text for m in reply.assistant_messages if m.text.strip())
        exchanges.append((query, replace(reply, text=text, raw_text="")))
    return exchanges


def convert_to_chat_messages(events: Iterable[Event]) -> list[Json]:
    """Return `events` as OpenAI chat messages, without reasoning and retrievals.

    A tool call without an `id` is given one that is unique in the result.
    """
    messages: list[Json] = []
    for event in events:
        if isinstance(event, SystemMessage | UserMessage | AssistantMessage):
            messages.append({"role": _ROLES[type(event)], "content": event.text})
        elif isinstance(event, ToolCalls) and event.calls:
            messages += _build_tool_messages(event.calls, len(messages))
    return messages


def restore_events(messages: Iterable[Json]) -> list[Event]:
    """Return the events of `messages`, which `convert_to_chat_messages` returned.

    Tool results are strings, because chat messages do not keep their types.
    """
    event_types: dict[str, Any] = {role: event_type for event_type, role in _ROLES.items()}
    events: list[Event] = []
    remaining = iter(messages)
    for message in remaining:
        if requests := message.get("tool_calls"):
            # One tool message follows for each request, in the same order.
            events.append(ToolCalls(tuple(map(_restore_call, requests, remaining, strict=False))))
        else:
            events.append(event_types[message["role"]](message["content"]))
    return events


def _restore_call(request: Json, response: Json) -> ToolCall:
    function = request["function"]
    call = ToolCall(function["name"], function["arguments"], id=request["id"])
    with contextlib.suppress(msgspec.DecodeError):  # arguments that were not JSON stay a string
        call = replace(call, arguments=msgspec.json.decode(call.arguments))
    if response.get("is_error"):
        return replace(call, error=response["content"])
    return replace(call, result=response["content"] or None)


def _build_tool_messages(calls: tuple[ToolCall, ...], message_index: int) -> list[Json]:
    requests, results = [], []
    for index, call in enumerate(calls):
        call_id = call.id or f"call_{message_index}_{index}"
        function = {"name": call.name, "arguments": encode_text(call.arguments)}
        requests.append({"id": call_id, "type": "function", "function": function})
        output = call.result if call.error is None else call.error
        content = "" if output is None else encode_text(output)
        results.append({"role": "tool", "tool_call_id": call_id, "content": content})
    return [{"role": "assistant", "content": None, "tool_calls": requests}, *results]


def _iter_separated_events(events: Iterable[Event]) -> Iterator[Event]:
    for event in events:
        if not isinstance(event, AssistantMessage) or event.raw_text:
            yield event
            continue
        answer, inline = split_reasoning(event.text)
        if inline:
            yield Reasoning(inline)
        yield event if answer == event.text else replace(event, text=answer, raw_text=event.text)
