"""Agents behind Lightspeed's HTTP API. The service keeps the history, under a conversation id.

Settings: `version`, `provider`, `model`, `request_params` for the body, and `mcp_headers`.
"""

import json
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from eval_pipeline.agents.lightspeed_replies import read_inference, read_query, read_response
from eval_pipeline.agents.lightspeed_streams import QueryStream, ResponseStream, StreamReader
from eval_pipeline.agents.registry import Request, driver
from eval_pipeline.model import Agent, Credential, Endpoint, Json, Reply
from eval_pipeline.transport.secrets import resolve_credential, reveal

DEFAULT_VERSION = "v1"


def _build_mcp_headers(agent: Agent) -> dict[str, str]:
    servers = {}
    for name, server in (agent.settings.get("mcp_headers") or {}).items():
        token = resolve_credential(Credential(env=server["env_var"]))
        servers[name] = {server.get("header_name") or "Authorization": f"Bearer {token}"}
    return {"mcp-headers": json.dumps(servers)} if servers else {}


def _check_mcp_tokens(agent: Agent) -> None:
    _build_mcp_headers(agent)


@driver("query", check=_check_mcp_tokens)
async def call_query(request: Request) -> Reply:
    return await _post_json(
        request, _build_path(request, "query"), _build_query_body(request), read_query
    )


@driver("streaming", check=_check_mcp_tokens)
async def call_streaming_query(request: Request) -> Reply:
    path = _build_path(request, "streaming_query")
    reply = await _post_streaming(request, path, _build_query_body(request), QueryStream)
    # This endpoint does not return its retrieved contexts, so those in the case are used.
    supplied = request.turn.supplied
    return replace(reply, contexts=supplied.contexts if supplied else None)


@driver("infer", check=_check_mcp_tokens)
async def call_infer(request: Request) -> Reply:
    body = {"question": request.turn.query, "include_metadata": True}
    return await _post_json(
        request, "/api/lightspeed" + _build_path(request, "infer"), body, read_inference
    )


@driver("responses", check=_check_mcp_tokens)
async def call_responses(request: Request) -> Reply:
    settings, path = request.agent.settings, _build_path(request, "responses")
    fields = {
        "input": request.turn.query,
        "model": "/".join(filter(None, (settings.get("provider"), settings.get("model")))),
        "instructions": request.agent.system_prompt,
        "conversation": _get_conversation_id(request),
    }
    body = {key: value for key, value in fields.items() if value} | _get_request_params(request)
    if body.get("stream"):
        return await _post_streaming(request, path, body, ResponseStream)
    return await _post_json(request, path, body, read_response)


def _build_query_body(request: Request) -> Json:
    attachments = [
        {"attachment_type": "configuration", "content": content, "content_type": "text/plain"}
        for content in request.turn.attachments
    ]
    fields = {
        "query": request.turn.query,
        "provider": request.agent.settings.get("provider"),
        "model": request.agent.settings.get("model"),
        "conversation_id": _get_conversation_id(request),
        "system_prompt": request.agent.system_prompt,
        "attachments": attachments or None,
    }
    extras = {
        key: value for key, value in _get_request_params(request).items() if key not in fields
    }
    return {key: value for key, value in fields.items() if value is not None} | extras


def _get_conversation_id(request: Request) -> str | None:
    return request.replies[-1].conversation_id if request.replies else None


def _get_request_params(request: Request) -> Json:
    agent_params = request.agent.settings.get("request_params") or {}
    extras: Json = reveal(agent_params | request.turn.request_params)
    return extras


def _build_path(request: Request, name: str) -> str:
    return f"/{request.agent.settings.get('version') or DEFAULT_VERSION}/{name}"


def _get_endpoint(agent: Agent) -> Endpoint:
    """Mark the endpoint as stateful: a retried turn would repeat its history entry and tools."""
    assert agent.endpoint, "an HTTP agent has an endpoint"
    return replace(agent.endpoint, stateful=True)


async def _post_json(
    request: Request, path: str, body: Json, parse_reply: Callable[[Any], Reply]
) -> Reply:
    agent = request.agent
    reply_body, latency = await request.calls.post(
        _get_endpoint(agent), path, body, headers=_build_mcp_headers(agent), ceiling=request.ceiling
    )
    return replace(parse_reply(reply_body), latency=latency)


async def _post_streaming(
    request: Request, path: str, body: Json, create_reader: Callable[[], StreamReader]
) -> Reply:
    agent = request.agent
    reply, latency = await request.calls.post_streaming(
        _get_endpoint(agent),
        path,
        body,
        create_reader,
        headers=_build_mcp_headers(agent),
        ceiling=request.ceiling,
    )
    return replace(reply, latency=latency)
