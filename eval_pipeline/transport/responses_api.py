"""Requests and replies of OpenAI's Responses API, for agents and judges."""

from collections.abc import Mapping
from typing import Any

import msgspec

from eval_pipeline.model import Endpoint, Json, Reply, Usage
from eval_pipeline.model.reasoning import join_reasoning, split_reasoning
from eval_pipeline.transport.chat_replies import (
    GUARDRAIL,
    TokenCount,
    convert_body,
    read_reasoning,
)
from eval_pipeline.transport.chat_requests import rename_token_limit
from eval_pipeline.transport.errors import CONTENT_FILTER, MAX_EXCERPT_LENGTH, CallError
from eval_pipeline.transport.session import CallSession

RESPONSES_PATH = "/responses"
_INCOMPLETE_STOPS = {"max_output_tokens": "max_tokens", "content_filter": GUARDRAIL}


class _Content(msgspec.Struct):
    type: str
    text: str = ""
    refusal: str = ""
    logprobs: list[Any] | None = None


class _Message(msgspec.Struct):
    content: list[_Content]
    phase: str | None = None


class _InputDetails(msgspec.Struct):
    cached_tokens: TokenCount = None
    cache_write_tokens: TokenCount = None


class _Usage(msgspec.Struct):
    input_tokens: TokenCount = None
    output_tokens: TokenCount = None
    input_tokens_details: _InputDetails | None = None

    def to_usage(self) -> Usage | None:
        if self.input_tokens is None or self.output_tokens is None:
            return None
        details = self.input_tokens_details or _InputDetails()
        read_tokens = min(self.input_tokens, details.cached_tokens or 0)
        write_tokens = min(self.input_tokens - read_tokens, details.cache_write_tokens or 0)
        uncached_tokens = self.input_tokens - read_tokens - write_tokens
        return Usage(uncached_tokens, self.output_tokens, read_tokens, write_tokens)


class _IncompleteDetails(msgspec.Struct):
    reason: str | None = None


class _Response(msgspec.Struct):
    output: list[Json]
    status: str | None = None
    error: Any = None
    incomplete_details: _IncompleteDetails | None = None
    model: str | None = None
    usage: _Usage | None = None


def build_responses_body(chat_body: Json) -> Json:
    """Translate the body of a chat completion request. The server is asked not to store it."""
    body: Json = {"store": False} | rename_token_limit(chat_body, "max_output_tokens")
    body["input"] = [item for message in body.pop("messages") for item in _build_items(message)]
    if "max_output_tokens" in chat_body:
        body["max_output_tokens"] = chat_body["max_output_tokens"]
    if effort := body.pop("reasoning_effort", None):
        body["reasoning"] = body.get("reasoning", {}) | {"effort": effort}
    if verbosity := body.pop("verbosity", None):
        body["text"] = body.get("text", {}) | {"verbosity": verbosity}
    if output_format := body.pop("response_format", None):
        flattened = {"type": output_format.get("type"), **output_format.get("json_schema", {})}
        body["text"] = body.get("text", {}) | {"format": flattened}
    if body.pop("logprobs", None):
        body["include"] = [*body.get("include", ()), "message.output_text.logprobs"]
    return body


def _build_items(message: Json) -> list[Json]:
    if message["role"] == "tool":
        call_id = message.get("tool_call_id")
        return [{"type": "function_call_output", "call_id": call_id, "output": message["content"]}]
    calls = [
        {"type": "function_call", "call_id": call.get("id"), **call["function"]}
        for call in message.get("tool_calls") or ()
    ]
    if calls and not message.get("content"):
        return calls
    return [{"role": message["role"], "content": message["content"]}, *calls]


async def post_response(
    calls: CallSession,
    endpoint: Endpoint,
    path: str,
    chat_body: Json,
    headers: Mapping[str, str],
    ceiling: float | None = None,
) -> tuple[Any, float]:
    """POST `chat_body` in the Responses format; return the reply's body and latency in seconds.

    A prompt that a content filter blocked with HTTP 400 is returned as a filtered response.
    Raises CallError for any other failure.
    """
    body = build_responses_body(chat_body)
    return await calls.post(
        endpoint, path, body, headers=headers, ceiling=ceiling, recover=_recover_filtered_prompt
    )


def _recover_filtered_prompt(error: CallError) -> Json:
    if error.failure.kind != CONTENT_FILTER:
        raise error
    return {
        "status": "incomplete",
        "incomplete_details": {"reason": "content_filter"},
        "output": [],
    }


def read_response(body: Any, latency: float) -> Reply:
    """Return the Reply in a response, without its tool calls.

    Raises:
        CallError: `body` is not a response, or the server failed or did not finish it.
    """
    response = convert_body(body, _Response, "a Responses API reply")
    reason = response.incomplete_details.reason if response.incomplete_details else None
    stop = _INCOMPLETE_STOPS.get(reason or "")
    if response.error or not (stop or response.status in (None, "completed")):
        error = response.error
        cause = (error.get("message") or error if isinstance(error, dict) else error) or reason
        suffix = f": {str(cause)[:MAX_EXCERPT_LENGTH]}" if cause else ""
        raise CallError("Unfinished", f"the response has status {response.status}{suffix}")
    messages = _read_messages(response.output)
    answers = [m for m in messages if m.phase != "commentary"] or messages
    has_refusal = any(part.type == "refusal" for m in answers for part in m.content)
    signal = "content refusal" if has_refusal else None
    reasoning = (
        read_reasoning(item.get("content") or item.get("summary"))
        for item in response.output
        if item.get("type") == "reasoning"
    )
    reply = Reply(
        text=_join_messages(answers),
        model=response.model,
        usage=response.usage.to_usage() if response.usage else None,
        stop_reason=stop or "end_turn",
        refusal_signal="incomplete_details content_filter" if stop == GUARDRAIL else signal,
        latency=latency,
        reasoning=join_reasoning(*reasoning),
    )
    if len(answers) == len(messages):
        return reply
    return add_commentary(reply, _join_messages([m for m in messages if m.phase == "commentary"]))


def add_commentary(reply: Reply, commentary: str) -> Reply:
    """Add text that the caller received beside the answer. Only forbidden strings in it count."""
    if not commentary:
        return reply
    answer, inline_reasoning = split_reasoning(reply.text)
    return msgspec.structs.replace(
        reply,
        text=answer,
        reasoning=join_reasoning(reply.reasoning, commentary, inline_reasoning),
        raw_text=f"{commentary}\n{reply.text}",
    )


def read_logprobs(body: Json) -> Json | None:
    """Return the log probabilities of a response's answer, in the chat completion format."""
    messages = [m for m in _read_messages(body["output"]) if m.phase != "commentary"]
    tokens = [token for m in messages for part in m.content for token in part.logprobs or ()]
    return {"content": tokens} if tokens else None


def _read_messages(output: list[Json]) -> list[_Message]:
    items = [item for item in output if item.get("type") == "message"]
    return convert_body(items, list[_Message], "a list of Responses API messages")


def _join_messages(messages: list[_Message]) -> str:
    texts = ("".join(part.text or part.refusal for part in message.content) for message in messages)
    return "\n".join(filter(None, texts))
