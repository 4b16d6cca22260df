"""Raises the default token limit of a chat agent whose name does not show that it reasons."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from eval_pipeline.agents import Request
from eval_pipeline.agents.chat import get_token_limit
from eval_pipeline.model import Reply
from eval_pipeline.transport.chat_requests import TOKEN_LIMITS
from eval_pipeline.transport.discarded_replies import record_discarded_reply
from eval_pipeline.transport.model_families import REASONING_TOKEN_ALLOWANCE, is_reasoning_model


async def retry_truncated_reasoning(
    request: Request, send_request: Callable[[Request], Awaitable[Reply]]
) -> Reply:
    """Send `request`, and once more with a higher limit if reasoning exhausted the default one.

    After a successful retry, later requests to the endpoint start with the higher limit. A limit
    that the user set is never raised. Raises whatever `send_request` raises.
    """
    endpoint, reasoning_endpoints = request.agent.endpoint, request.calls.reasoning_endpoints
    if not (endpoint and _can_raise_limit(request)):
        return await send_request(request)
    if endpoint not in reasoning_endpoints:
        reply = await send_request(request)
        if not (reply.truncated and _has_reasoning(reply.separate_reasoning())):
            return reply
        record_discarded_reply(reply.usage, reply.cost)
    limit = get_token_limit(request.agent) + REASONING_TOKEN_ALLOWANCE
    agent = replace(request.agent, settings=request.agent.settings | {"max_tokens": limit})
    reply = await send_request(replace(request, agent=agent))
    reasoning_endpoints.add(endpoint)
    return reply


def _can_raise_limit(request: Request) -> bool:
    agent, endpoint = request.agent, request.agent.endpoint
    if not (endpoint and endpoint.has_default_token_limit):
        return False
    parameters = agent.settings.get("request_params", {}) | request.turn.request_params
    has_limit = any(name in parameters for name in TOKEN_LIMITS)
    return not (has_limit or is_reasoning_model(agent.model, endpoint.name))


def _has_reasoning(reply: Reply) -> bool:
    """Some providers hide reasoning, and leave only an empty reply or the model's name."""
    is_empty = not (reply.text.strip() or reply.tool_calls)
    return bool(reply.reasoning) or is_empty or is_reasoning_model(reply.model)
