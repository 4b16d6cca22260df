"""Requests in the OpenAI and Anthropic chat formats, for agents and judges alike."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from eval_pipeline.model import Endpoint, Json
from eval_pipeline.transport.errors import CONTENT_FILTER, CallError
from eval_pipeline.transport.session import CallSession

OPENAI_PATH = "/chat/completions"
ANTHROPIC_PATH = "/v1/messages"
ANTHROPIC_HEADERS = {"anthropic-version": "2023-06-01"}  # later versions reject `temperature`
TOKEN_LIMITS = "max_completion_tokens", "max_tokens"
UNSUPPORTED_FIELD = re.compile(
    r"unsupported|not support|unknown|unrecogni[sz]ed|unexpected|not permitted|not allowed", re.I
)
"""Distinguishes a rejected field from a rejected value, such as a limit above the context size."""


def build_openai_body(system: str | None, messages: Sequence[Json], parameters: Json) -> Json:
    """Return the body of a chat completion request."""
    system_messages = [{"role": "system", "content": system}] if system else []
    return parameters | {"messages": [*system_messages, *messages]}


def build_anthropic_body(system: str | None, messages: Sequence[Json], parameters: Json) -> Json:
    """Return the body of a Messages request, translating OpenAI's names in `parameters`."""
    # The API rejects an empty message, which a blocked or tool-only earlier reply would be.
    sent_messages = [
        message for message in messages if message["content"] or message["role"] == "user"
    ]
    body: Json = rename_token_limit(parameters, "max_tokens") | {"messages": sent_messages}
    if system:
        body["system"] = system
    if stop := body.pop("stop", None):
        body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    if effort := body.pop("reasoning_effort", None):
        body["output_config"] = body.get("output_config", {}) | {"effort": effort}
    return body


def rename_token_limit(parameters: Json, name: str) -> Json:
    """Return `parameters` with the token limit, if there is one, under `name` alone."""
    limits = [parameters[key] for key in TOKEN_LIMITS if parameters.get(key) is not None]
    other_parameters = {key: value for key, value in parameters.items() if key not in TOKEN_LIMITS}
    return other_parameters | {name: limits[0]} if limits else other_parameters


def is_unsupported_field(error: CallError, name: str) -> bool:
    """Whether `error` says that the server does not accept the request field `name`."""
    message = error.failure.message
    return (
        error.status in (400, 422) and name in message and bool(UNSUPPORTED_FIELD.search(message))
    )


async def post_chat_completion(
    calls: CallSession,
    endpoint: Endpoint,
    path: str,
    body: Json,
    headers: Mapping[str, str],
    ceiling: float | None = None,
) -> tuple[Any, float]:
    """POST a chat completion request; return the reply's body and its latency in seconds.

    A prompt that a content filter blocked with HTTP 400 is returned as a filtered completion.
    Raises CallError for any other failure.
    """
    return await calls.post(
        endpoint, path, body, headers=headers, ceiling=ceiling, recover=_recover_filtered_prompt
    )


def _recover_filtered_prompt(error: CallError) -> Json:
    if error.failure.kind != CONTENT_FILTER:
        raise error
    return {"choices": [{"finish_reason": "content_filter"}]}
