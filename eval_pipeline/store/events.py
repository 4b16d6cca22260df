"""Transcripts as format 2 stores them: ordered, tagged events.

A reader ignores fields that it does not know, so an event can gain optional fields.
"""

from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal
from typing import Any

from msgspec.structs import replace

from eval_pipeline.model import (
    Cost,
    Failure,
    Frozen,
    Json,
    Reply,
    ToolCall,
    Transcript,
    Trial,
    Usage,
)
from eval_pipeline.model.conversation import summarise_events
from eval_pipeline.model.events import Event as ConversationEvent
from eval_pipeline.model.transcript import DiscardedReply

_SUMMARY_DEFAULTS: Json = {
    "text": "", "contexts": None, "tool_calls": None, "reasoning": "", "raw_text": "",
}  # fmt: skip


class UserMessage(Frozen, frozen=True, tag="user_message"):
    """Starts a turn. A `text` of None stands for the query of the case's turn at that index."""

    text: str | None = None


class Reasoning(Frozen, frozen=True, tag="reasoning"):
    text: str


class Retrieval(Frozen, frozen=True, tag="retrieval"):
    contexts: tuple[str, ...]


class ToolCallEvent(Frozen, frozen=True, tag="tool_call"):
    name: str
    arguments: Any = {}
    result: Any = None
    error: Any = None
    sequence: int = 0  # the index of the turn's sequence of calls that includes this one
    id: str | None = None
    parent_id: str | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None


class AssistantMessage(Frozen, frozen=True, tag="assistant_message"):
    """A reply. Apart from `sequence_count`, the fields are those of `Reply`."""

    text: str = ""
    sequence_count: int | None = None  # of tool calls; None: the agent reported no tool calls
    conversation_id: str | None = None
    model: str | None = None
    usage: Usage | None = None
    cost: Cost | None = None
    stop_reason: str | None = None
    refusal_signal: str | None = None
    latency: float | None = None
    time_to_first_token: float | None = None
    streaming_duration: float | None = None
    tokens_per_second: float | None = None
    recorded: bool = False
    details: Json = {}
    raw_text: str = ""
    trace_id: str | None = None
    end_reason: str | None = None


class State(Frozen, frozen=True, tag="state"):
    """The state of the system under test at this point of the conversation."""

    value: Json


class Conversation(Frozen, frozen=True, tag="conversation"):
    """A simulated or recorded conversation, which is one turn of its case.

    Attributes:
        events: What was sent and received, in order.
        summary: The turn's reply, without `events` and the `derived_fields`.
        derived_fields: The reply's fields that are computed from `events` on reading.
    """

    events: tuple[ConversationEvent, ...]
    summary: Reply
    derived_fields: tuple[str, ...] = ("text", "contexts", "tool_calls", "reasoning", "raw_text")


Event = (
    UserMessage | Reasoning | Retrieval | ToolCallEvent | AssistantMessage | State | Conversation
)

_AUTHORED_QUERY = UserMessage()


class StoredTranscript(Frozen, frozen=True, tag="Transcript"):
    """A `Transcript`, with events in place of its replies."""

    id: str
    trial: Trial
    started_at: datetime
    events: tuple[Event, ...] = ()
    failure: Failure | None = None
    skipped: str | None = None
    verifications: dict[str, int | Failure] = {}
    simulator_usage: Usage | None = None
    simulator_cost: Decimal | None = None
    discarded_replies: tuple[DiscardedReply, ...] = ()


def convert_to_events(transcript: Transcript) -> StoredTranscript:
    """Return the stored form of `transcript`, which `convert_from_events` restores exactly."""
    return StoredTranscript(
        transcript.id,
        transcript.trial,
        transcript.started_at,
        tuple([event for reply in transcript.replies for event in _iter_events(reply)]),
        transcript.failure,
        transcript.skipped,
        transcript.verifications,
        transcript.simulator_usage,
        transcript.simulator_cost,
        transcript.discarded_replies,
    )


def convert_from_events(stored: StoredTranscript) -> Transcript:
    """Return a transcript in which each assistant message has the events that precede it."""
    replies = []
    reasoning = ""
    contexts: tuple[str, ...] | None = None
    calls: list[ToolCallEvent] = []
    for event in stored.events:
        if isinstance(event, AssistantMessage):
            replies.append(_build_reply(event, reasoning, contexts, calls))
            reasoning, contexts, calls = "", None, []
        elif isinstance(event, ToolCallEvent):
            calls.append(event)
        elif isinstance(event, Retrieval):
            contexts = (contexts or ()) + event.contexts
        elif isinstance(event, Reasoning):
            reasoning += event.text
        elif isinstance(event, State) and replies:
            replies[-1] = replace(replies[-1], state=event.value)
        elif isinstance(event, Conversation):
            derived = summarise_events(event.events)
            fields = {name: getattr(derived, name) for name in event.derived_fields}
            replies.append(replace(event.summary, events=event.events, **fields))
    return Transcript(
        stored.id,
        stored.trial,
        stored.started_at,
        tuple(replies),
        stored.failure,
        stored.skipped,
        stored.verifications,
        stored.simulator_usage,
        stored.simulator_cost,
        stored.discarded_replies,
    )


def _iter_events(reply: Reply) -> Iterator[Event]:
    if reply.events:
        yield _build_conversation(reply)
        return
    yield _AUTHORED_QUERY
    if reply.reasoning:
        yield Reasoning(reply.reasoning)
    if reply.contexts is not None:
        yield Retrieval(reply.contexts)
    for sequence_index, calls in enumerate(reply.tool_calls or ()):
        for call in calls:
            yield ToolCallEvent(
                call.name, call.arguments, call.result, call.error, sequence_index,
                call.id, call.parent_id, call.started_at, call.finished_at,
            )  # fmt: skip
    yield AssistantMessage(
        reply.text,
        None if reply.tool_calls is None else len(reply.tool_calls),
        reply.conversation_id,
        reply.model,
        reply.usage,
        reply.cost,
        reply.stop_reason,
        reply.refusal_signal,
        reply.latency,
        reply.time_to_first_token,
        reply.streaming_duration,
        reply.tokens_per_second,
        reply.recorded,
        reply.details,
        reply.raw_text,
        reply.trace_id,
        reply.end_reason,
    )
    if reply.state is not None:
        yield State(reply.state)


def _build_conversation(reply: Reply) -> Conversation:
    derived = summarise_events(reply.events)
    defaults = {
        name: default
        for name, default in _SUMMARY_DEFAULTS.items()
        if getattr(reply, name) == getattr(derived, name)
    }
    return Conversation(reply.events, replace(reply, events=(), **defaults), tuple(defaults))


def _build_reply(
    message: AssistantMessage,
    reasoning: str,
    contexts: tuple[str, ...] | None,
    calls: list[ToolCallEvent],
) -> Reply:
    tool_calls = None
    if calls or message.sequence_count is not None:
        sequences: dict[int, list[ToolCall]] = {i: [] for i in range(message.sequence_count or 0)}
        for call in calls:
            sequences.setdefault(call.sequence, []).append(
                ToolCall(
                    call.name, call.arguments, call.result, call.error,
                    call.id, call.parent_id, call.started_at, call.finished_at,
                )
            )  # fmt: skip
        tool_calls = tuple(map(tuple, sequences.values()))
    return Reply(
        message.text,
        contexts,
        tool_calls,
        message.conversation_id,
        message.model,
        message.usage,
        message.cost,
        message.stop_reason,
        message.refusal_signal,
        message.latency,
        message.time_to_first_token,
        message.streaming_duration,
        message.tokens_per_second,
        message.recorded,
        message.details,
        reasoning,
        message.raw_text,
        trace_id=message.trace_id,
        end_reason=message.end_reason,
    )
