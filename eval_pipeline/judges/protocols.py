"""Sends one question to a judge in its provider's chat format."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from eval_pipeline.judges.ollama import post_ollama
from eval_pipeline.judges.output_schema import OutputSchema
from eval_pipeline.judges.routes import Route
from eval_pipeline.model import Json, Reply
from eval_pipeline.transport.chat_replies import read_anthropic, read_openai
from eval_pipeline.transport.chat_requests import (
    ANTHROPIC_HEADERS,
    ANTHROPIC_PATH,
    build_anthropic_body,
    build_openai_body,
    post_chat_completion,
)
from eval_pipeline.transport.errors import CallError
from eval_pipeline.transport.responses_api import (
    RESPONSES_PATH,
    post_response,
    read_logprobs,
    read_response,
)
from eval_pipeline.transport.session import CallSession

_CHAT_OPERATION = "chat/completions"
_RESPONSES_ONLY = re.compile(r"v1/responses|Responses API|not a chat model", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Question:
    """One request to a judge. `shape` is the schema that its answer must match."""

    prompt: str
    system: str | None = None
    shape: OutputSchema[Any] | None = None
    top_logprobs: int | None = None
    parameters: Json = field(default_factory=dict)

    @property
    def messages(self) -> list[Json]:
        return [{"role": "user", "content": self.prompt}]


class Completion(NamedTuple):
    reply: Reply
    logprobs: Any = None  # in OpenAI's format


async def send_question(calls: CallSession, route: Route, question: Question) -> Completion:
    """Send `question` in the format of `route.provider`. Raises CallError."""
    if route.provider.protocol == "anthropic":
        headers = ANTHROPIC_HEADERS | route.headers
        body = _build_anthropic_request(question) | {"model": route.model}
        with _open_circuit_on_404(calls, route):
            posted = await calls.post(route.endpoint, ANTHROPIC_PATH, body, headers=headers)
        return Completion(read_anthropic(*posted))
    body = _build_openai_request(question)
    if not (route.uses_responses_api or route.endpoint in calls.responses_endpoints):
        try:
            completion, seconds = await post_openai(calls, route, _CHAT_OPERATION, body)
        except CallError as error:
            if not _requires_responses_api(route, error):
                raise
        else:
            reply = read_openai(completion, seconds)
            return Completion(reply, completion["choices"][0].get("logprobs"))
    path, body = RESPONSES_PATH + route.query, body | {"model": route.model}
    with _open_circuit_on_404(calls, route):
        response, seconds = await post_response(calls, route.endpoint, path, body, route.headers)
    calls.responses_endpoints.add(route.endpoint)
    return Completion(read_response(response, seconds), read_logprobs(response))


def _requires_responses_api(route: Route, error: CallError) -> bool:
    """Whether `error` says that the model is served by the Responses API instead."""
    return (
        route.provider.protocol == "openai"
        and error.status in (400, 404)
        and bool(_RESPONSES_ONLY.search(error.failure.message))
    )


async def post_openai(
    calls: CallSession, route: Route, operation: str, body: Json
) -> tuple[Any, float]:
    """Send an OpenAI-format `body`, translating it if needed; return the reply and its latency."""
    with _open_circuit_on_404(calls, route):
        if route.provider.protocol == "litellm":
            from eval_pipeline.judges.litellm_adapter import post_litellm

            return await post_litellm(calls, route, operation, body)
        if route.provider.protocol == "ollama" and operation == _CHAT_OPERATION:
            return await post_ollama(calls, route, body)
        path, body = f"/{operation}{route.query}", body | {"model": route.model}
        if operation == _CHAT_OPERATION:
            return await post_chat_completion(calls, route.endpoint, path, body, route.headers)
        return await calls.post(route.endpoint, path, body, headers=route.headers)


@contextlib.contextmanager
def _open_circuit_on_404(calls: CallSession, route: Route) -> Iterator[None]:
    """Open the circuit on a 404 before any success: providers return it for an unknown model."""
    try:
        yield
    except CallError as error:
        client = calls.get_client(route.endpoint)
        is_not_found = error.status == 404 and not _requires_responses_api(route, error)
        if is_not_found and not client.has_succeeded:
            client.open_circuit(f"{client.label} was not found; check its model and URL ({error})")
        raise


def _build_openai_request(question: Question) -> Json:
    body = build_openai_body(question.system, question.messages, question.parameters)
    if shape := question.shape:
        schema = {
            "schema": shape.strict_schema or shape.schema,
            "strict": bool(shape.strict_schema),
        }
        body["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "answer", **schema},
        }
    if question.top_logprobs:
        body |= {"logprobs": True, "top_logprobs": question.top_logprobs}
    return body


def _build_anthropic_request(question: Question) -> Json:
    body = build_anthropic_body(question.system, question.messages, question.parameters)
    if question.shape and question.shape.unbounded_schema:
        output_format = {"type": "json_schema", "schema": question.shape.unbounded_schema}
        body["output_config"] = body.get("output_config", {}) | {"format": output_format}
    return body
