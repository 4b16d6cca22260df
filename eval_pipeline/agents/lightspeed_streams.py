"""Parses the event streams of Lightspeed's endpoints."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any

from msgspec.structs import replace

from eval_pipeline.agents.lightspeed_replies import (
    LightspeedToolCall,
    UsageCounts,
    make_reply,
    read_response,
)
from eval_pipeline.agents.sse import DONE, iter_json_events
from eval_pipeline.model import Json, Reply
from eval_pipeline.model.proposal import get_mapping
from eval_pipeline.model.text import encode_text
from eval_pipeline.transport.chat_replies import convert_body
from eval_pipeline.transport.errors import MAX_EXCERPT_LENGTH, CallError, build_malformed_error
from eval_pipeline.transport.secrets import scrub_secrets


class StreamReader(ABC):
    """Reads one attempt's events. Times are measured from its creation, as the request is sent."""

    def __init__(self) -> None:
        self._sent_at = time.monotonic()
        self._time_to_first_token: float | None = None
        self.has_answer = False  # the event with the complete answer has arrived
        self.has_ended = False

    @abstractmethod
    def handle_event(self, event: Json) -> None: ...

    @abstractmethod
    def build_reply(self) -> Reply: ...

    def mark_output(self) -> None:
        if self._time_to_first_token is None:
            self._time_to_first_token = time.monotonic() - self._sent_at

    async def __call__(self, chunks: AsyncIterator[bytes]) -> Reply:
        has_events = False
        async with contextlib.aclosing(iter_json_events(chunks)) as events:
            async for name, value in events:
                has_events = True
                if name == "error":
                    raise _build_stream_error(value)
                if value == DONE:
                    self.has_ended = True
                    break
                if isinstance(value, dict):
                    self.handle_event(value)
        duration = time.monotonic() - self._sent_at
        if not has_events:
            raise build_malformed_error("the reply is not an event stream")
        if self.has_answer:
            return self._add_timings(self.build_reply(), duration)
        if self.has_ended:
            raise build_malformed_error("the stream ended with no final answer")
        raise CallError("Network", "the stream was cut off before the answer", symptom="broken")

    def _add_timings(self, reply: Reply, duration: float) -> Reply:
        first_token_seconds, tokens = (
            self._time_to_first_token,
            reply.usage.output if reply.usage else 0,
        )
        generation_seconds = 0 if first_token_seconds is None else duration - first_token_seconds
        return replace(
            reply,
            time_to_first_token=first_token_seconds,
            streaming_duration=duration,
            tokens_per_second=tokens / generation_seconds
            if tokens and generation_seconds > 0
            else None,
        )


class QueryStream(StreamReader):
    def __init__(self) -> None:
        super().__init__()
        self._text: Any = None
        self._conversation: Any = None
        self._counts = UsageCounts()
        self._calls: list[LightspeedToolCall] = []
        self._calls_by_id: dict[str, LightspeedToolCall] = {}

    def handle_event(self, event: Json) -> None:
        kind, data = event.get("event"), get_mapping(event, "data")
        if kind in ("token", "tool_call", "tool_result", "turn_complete"):
            self.mark_output()
        if kind == "start":
            self._conversation = data.get("conversation_id")
        elif kind == "tool_call":
            self._add_tool_call(data)
        elif kind == "tool_result" and (call := self._calls_by_id.get(str(data.get("id")))):
            call.set_result(data.get("content"), data.get("status"))
        elif kind == "turn_complete":
            self._text, self.has_answer = data.get("token"), True
        elif kind == "end":
            self._counts, self.has_ended = convert_body(data, UsageCounts, "an end event"), True
        elif kind == "error":
            raise _build_stream_error(data.get("token") or event.get("data") or event)

    def build_reply(self) -> Reply:
        if not isinstance(self._text, str):
            raise build_malformed_error("the turn_complete event has no text")
        if not (self._conversation and isinstance(self._conversation, str)):
            raise build_malformed_error("the stream has no conversation id")
        calls = (call.to_tool_call() for call in self._calls)
        return make_reply(self._text, self._conversation, self._counts, calls)

    def _add_tool_call(self, data: Json) -> None:
        call = convert_body(
            get_mapping(data, "token") if "token" in data else data,
            LightspeedToolCall,
            "a tool call",
        )
        if call.name or call.tool_name:
            self._calls.append(call)
            if data.get("id") is not None:
                self._calls_by_id[str(data["id"])] = call


class ResponseStream(StreamReader):
    """Assembles the body that the endpoint would have sent without streaming."""

    def __init__(self) -> None:
        super().__init__()
        self._body: Json = {}
        self._items: list[Json] = []

    def handle_event(self, event: Json) -> None:
        kind, response = event.get("type"), get_mapping(event, "response")
        if kind == "response.created":
            self._body["conversation"] = response.get("conversation")
        elif kind == "response.output_text.delta":
            self.mark_output()
        elif kind == "response.output_item.done":
            self._items.append(get_mapping(event, "item"))
        elif kind == "response.completed":
            self._body = response | {key: value for key, value in self._body.items() if value}
            self.has_answer = True
        elif kind == "response.incomplete":
            raise build_malformed_error(
                "the response is incomplete", response.get("incomplete_details") or ""
            )
        elif kind in ("error", "response.failed"):
            raise _build_stream_error(response.get("error") or event)

    def build_reply(self) -> Reply:
        return read_response(self._body | ({"output": self._items} if self._items else {}))


def _build_stream_error(error: Any) -> CallError:
    """Return an error that is not retried, since the agent may already have acted on the turn."""
    text = encode_text(error)
    return CallError(
        "Server", f"the stream reported an error: {scrub_secrets(text)[:MAX_EXCERPT_LENGTH]}"
    )
