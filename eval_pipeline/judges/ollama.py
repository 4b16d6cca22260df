"""Ollama's native chat API.

Its OpenAI-compatible API silently drops the start of a prompt that exceeds the context, so the
judge would score text that it has not read.
"""

from typing import Any

import msgspec

from eval_pipeline.judges.routes import Route
from eval_pipeline.model import Json
from eval_pipeline.transport.chat_replies import TokenCount, convert_body
from eval_pipeline.transport.chat_requests import TOKEN_LIMITS
from eval_pipeline.transport.errors import CallError
from eval_pipeline.transport.session import CallSession

_TOP_LEVEL_FIELDS = "messages", "logprobs", "top_logprobs", "think", "keep_alive"


class _Message(msgspec.Struct):
    content: str = ""
    thinking: str | None = None


class _Chat(msgspec.Struct):
    message: _Message
    model: str | None = None
    done_reason: str = "abort"  # omitted when Ollama stops a model that repeats itself
    prompt_eval_count: TokenCount = None
    eval_count: TokenCount = None
    logprobs: Any = None


async def post_ollama(calls: CallSession, route: Route, body: Json) -> tuple[Any, float]:
    """Send an OpenAI-format `body`; return the reply in that format, and its latency."""
    request = _build_request(dict(body)) | {"model": route.model}
    try:
        reply, seconds = await calls.post(
            route.endpoint, "/api/chat", request, headers=route.headers
        )
    except CallError as error:
        if error.status == 400 and "context" in error.failure.message:
            message = f"{error.failure.message}; raise num_ctx in the judge's parameters"
            raise CallError(error.failure.kind, message) from None
        raise
    chat = convert_body(reply, _Chat, "an Ollama chat reply")
    choice = {
        "message": {"content": chat.message.content, "reasoning": chat.message.thinking},
        "finish_reason": chat.done_reason,
        "logprobs": {"content": chat.logprobs},
    }
    usage = {"prompt_tokens": chat.prompt_eval_count, "completion_tokens": chat.eval_count}
    return {"model": chat.model, "choices": [choice], "usage": usage}, seconds


def _build_request(options: Json) -> Json:
    request = {name: options.pop(name) for name in _TOP_LEVEL_FIELDS if name in options}
    if response_format := options.pop("response_format", None):
        request["format"] = (
            response_format["json_schema"]["schema"] if "json_schema" in response_format else "json"
        )
    if effort := options.pop("reasoning_effort", None):
        request["think"] = effort != "none" and effort
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    for name in options.keys() & set(TOKEN_LIMITS):
        options["num_predict"] = options.pop(name)
    options = options.pop("options", {}) | options
    return request | {"options": options, "stream": False, "truncate": False, "shift": False}
