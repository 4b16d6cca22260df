"""Agents behind an OpenAI, Anthropic or Responses endpoint, such as a model gateway's route.

Settings: `model` (the name sent in the request), `max_tokens`, and `request_params` for the body.
"""

from urllib.parse import quote

from msgspec.structs import replace

from eval_pipeline.agents.history import build_anthropic_history
from eval_pipeline.agents.registry import Request, driver
from eval_pipeline.agents.reply_parser import parse_reply_fields
from eval_pipeline.agents.worker.response_items import extract_contexts, extract_tool_calls
from eval_pipeline.model import Agent, Endpoint, Json, Reply
from eval_pipeline.transport.chat_replies import read_anthropic, read_openai
from eval_pipeline.transport.chat_requests import (
    ANTHROPIC_HEADERS,
    ANTHROPIC_PATH,
    OPENAI_PATH,
    TOKEN_LIMITS,
    build_anthropic_body,
    build_openai_body,
    is_unsupported_field,
    post_chat_completion,
    rename_token_limit,
)
from eval_pipeline.transport.errors import CallError
from eval_pipeline.transport.model_families import (
    REASONING_TOKEN_ALLOWANCE,
    is_reasoning_model,
    requires_max_completion_tokens,
)
from eval_pipeline.transport.responses_api import RESPONSES_PATH, post_response, read_response
from eval_pipeline.transport.secrets import reveal

STATELESS_DRIVERS = "openai", "anthropic", "openai_responses"
"""Drivers that send the whole conversation with each turn."""
DEFAULT_MAX_TOKENS = 1024
MAX_CORRELATION_ID = 200


@driver("openai")
async def call_openai(request: Request) -> Reply:
    """Send the turn as a chat completion, with the token limit under a name the server accepts."""
    agent, calls, endpoint = request.agent, request.calls, _get_endpoint(request.agent)
    parameters, headers = _build_parameters(request), _build_headers(request)
    body = build_openai_body(agent.system_prompt, request.messages(), parameters)

    async def send_request(limit_name: str) -> Reply:
        renamed = rename_token_limit(body, limit_name)
        posted = await post_chat_completion(
            calls, endpoint, OPENAI_PATH, renamed, headers, request.ceiling
        )
        return read_openai(*posted)

    preferred, fallback = TOKEN_LIMITS
    if not (
        "max_completion_tokens" in body
        or requires_max_completion_tokens(body["model"], agent.model)
    ):
        preferred, fallback = fallback, preferred
    if calls.token_limit_names.get(endpoint) == fallback:
        preferred, fallback = fallback, preferred
    try:
        return await send_request(preferred)
    except CallError as error:
        if not is_unsupported_field(error, preferred):
            raise
    reply = await send_request(fallback)
    calls.token_limit_names[endpoint] = fallback
    return reply


@driver("anthropic")
async def call_anthropic(request: Request) -> Reply:
    """Send the turn to a Messages API."""
    agent, endpoint = request.agent, _get_endpoint(request.agent)
    system_prompts, messages = build_anthropic_history(request.case.turns[0].history)
    system = "\n\n".join(filter(None, (agent.system_prompt, *system_prompts)))
    messages += request.messages(with_history=False)
    # A reply with only tool calls has no text, and the API rejects an empty message.
    messages = [m for m in messages if m["content"] or m["role"] == "user"]
    body = build_anthropic_body(system, messages, _build_parameters(request))
    # A gateway takes neither a key nor a version; Anthropic's own API needs both.
    headers = _build_headers(request) | (ANTHROPIC_HEADERS if endpoint.credentials else {})
    posted = await request.calls.post(
        endpoint, ANTHROPIC_PATH, body, headers=headers, ceiling=request.ceiling
    )
    return read_anthropic(*posted)


@driver("openai_responses")
async def call_responses_api(request: Request) -> Reply:
    """Send the whole conversation to a Responses API, which then need not store it."""
    agent, calls, endpoint = request.agent, request.calls, _get_endpoint(request.agent)
    chat_body = build_openai_body(None, request.messages(), _build_parameters(request))
    if agent.system_prompt:
        chat_body["instructions"] = agent.system_prompt
    body, latency = await post_response(
        calls, endpoint, RESPONSES_PATH, chat_body, _build_headers(request), request.ceiling
    )
    reply, items = read_response(body, latency), body["output"]
    parts = parse_reply_fields(
        {"text": "", "tool_calls": extract_tool_calls(items), "contexts": extract_contexts(items)}
    )
    return replace(reply, tool_calls=parts.tool_calls, contexts=parts.contexts)


def get_token_limit(agent: Agent) -> int:
    """Return the agent's token limit for a turn whose `request_params` set none."""
    configured = (agent.settings.get(name) for name in TOKEN_LIMITS)
    limit = next((value for value in configured if isinstance(value, int)), DEFAULT_MAX_TOKENS)
    endpoint = agent.endpoint
    is_default = endpoint and endpoint.has_default_token_limit
    if endpoint and is_default and is_reasoning_model(agent.model, endpoint.name):
        return limit + REASONING_TOKEN_ALLOWANCE
    return limit


def _get_endpoint(agent: Agent) -> Endpoint:
    assert agent.endpoint, "a chat agent has an endpoint"
    return agent.endpoint


def _build_parameters(request: Request) -> Json:
    agent = request.agent
    model = agent.settings.get("model") or _get_endpoint(agent).name
    extras: Json = reveal(agent.settings.get("request_params", {}) | request.turn.request_params)
    return {"model": model, "max_tokens": get_token_limit(agent)} | extras


def _build_headers(request: Request) -> dict[str, str]:
    correlation_id = f"eval-{request.index}-{quote(request.case.id, safe='')}"
    return {"x-correlation-id": correlation_id[:MAX_CORRELATION_ID]}
