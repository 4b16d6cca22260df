"""An agent behind the A2A protocol. The agent keeps the history, under a context id."""

import asyncio
import contextlib
import uuid
import weakref
from typing import Any
from urllib.parse import quote

from msgspec.structs import replace

from eval_pipeline.agents.a2a_card import CARD_PATH, REST, Interface, select_interface
from eval_pipeline.agents.a2a_replies import Message, Task, build_reply, parse_result
from eval_pipeline.agents.registry import Request, driver
from eval_pipeline.model import Endpoint, Json, Reply
from eval_pipeline.transport.errors import MAX_EXCERPT_LENGTH, CallError, build_malformed_error
from eval_pipeline.transport.session import CallSession

MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.05, 2.0
CANCEL_TIMEOUT_SECONDS = 2.0
_LEGACY_METHODS = {
    "SendMessage": "message/send",
    "GetTask": "tasks/get",
    "CancelTask": "tasks/cancel",
}
_REST_PATHS = {
    "SendMessage": "/message:send",
    "GetTask": "/tasks/{id}",
    "CancelTask": "/tasks/{id}:cancel",
}

_interfaces = weakref.WeakKeyDictionary[CallSession, dict[Endpoint, Interface]]()


@driver("a2a")
async def call_a2a(request: Request) -> Reply:
    """Send the turn as a message, and wait until the agent's task ends or asks for input."""
    assert request.agent.endpoint, "an A2A agent has an endpoint"
    # A retried message would repeat its entry in the history, and its tool calls.
    endpoint = replace(request.agent.endpoint, stateful=True)
    interface = await _discover_interface(request.calls, request.agent.endpoint)
    client = _Client(request.calls, endpoint, interface)
    previous = request.replies[-1] if request.replies else Reply()
    message = _build_message(request, previous, interface.is_legacy)
    try:
        result, latency = await request.calls.run(
            endpoint, lambda: client.send_message(message), ceiling=request.ceiling
        )
    except CallError:
        await client.cancel_running_task()
        raise
    reply = build_reply(result, previous.details)
    conversation_id = reply.conversation_id or message.get("contextId")
    return replace(reply, conversation_id=conversation_id, latency=latency)


def _build_message(request: Request, previous: Reply, is_legacy: bool) -> Json:
    kind = {"kind": "text"} if is_legacy else {}
    fields = {
        "kind": "message" if is_legacy else None,
        "messageId": str(uuid.uuid4()),
        "role": "user" if is_legacy else "ROLE_USER",
        "parts": [kind | {"text": request.turn.query}],
        "contextId": previous.conversation_id,
        "taskId": previous.details.get("task_id"),
    }
    return {name: value for name, value in fields.items() if value}


async def _discover_interface(calls: CallSession, endpoint: Endpoint) -> Interface:
    interfaces = _interfaces.setdefault(calls, {})
    async with calls.get_lock(f"agent card {endpoint.url}"):
        if endpoint not in interfaces:
            interfaces[endpoint] = await _fetch_interface(calls, endpoint)
    return interfaces[endpoint]


async def _fetch_interface(calls: CallSession, endpoint: Endpoint) -> Interface:
    # A separate client keeps the card's latency out of the agent's adaptive concurrency limit.
    card_endpoint = replace(endpoint, name="the agent card")
    try:
        card, _ = await calls.run(
            card_endpoint, lambda: calls.send_once(endpoint, CARD_PATH, None, {})
        )
        return select_interface(card, endpoint.url)
    except CallError as error:
        if error.status in (404, 405):  # the URL may be the JSON-RPC endpoint itself
            return Interface(endpoint.url)
        if not error.failure.unusable:
            raise
        cause = error.failure.message
    except ValueError as error:
        cause = str(error)[:MAX_EXCERPT_LENGTH]
    client = calls.get_client(card_endpoint)
    client.open_circuit(f"{client.label} is unusable: {cause}")
    raise CallError("AgentCard", f"{client.label} is unusable: {cause}")


class _Client:
    """Makes the requests of one turn."""

    def __init__(self, calls: CallSession, endpoint: Endpoint, interface: Interface) -> None:
        self._calls, self._interface = calls, interface
        self._endpoint = replace(endpoint, url=interface.url)
        self._running_task_id: str | None = None

    async def send_message(self, message: Json) -> Message | Task:
        """Return the agent's message, or its task once that is no longer running."""
        configuration = {"configuration": {"blocking": True}} if self._interface.is_legacy else {}
        result = parse_result(
            await self._call_method("SendMessage", {"message": message} | configuration)
        )
        loop = asyncio.get_running_loop()
        started_at, retry_after = loop.time(), 0.0
        while isinstance(result, Task) and result.is_running:
            self._running_task_id = result.id
            # Polling adds at most a tenth to the measured latency of a long task.
            interval = min(max(MIN_POLL_SECONDS, (loop.time() - started_at) / 10), MAX_POLL_SECONDS)
            await asyncio.sleep(max(interval, retry_after))
            try:
                result = parse_result(await self._call_method("GetTask", {"id": result.id}))
                retry_after = 0.0
            except CallError as error:
                if error.symptom in (None, "rejected"):
                    raise
                retry_after = error.retry_after or 0.0
        self._running_task_id = None
        return result

    async def cancel_running_task(self) -> None:
        """Ask the agent to stop a task whose result will not be read. Errors are ignored."""
        if self._running_task_id:
            with contextlib.suppress(CallError, TimeoutError):
                async with asyncio.timeout(CANCEL_TIMEOUT_SECONDS):
                    await self._call_method("CancelTask", {"id": self._running_task_id})

    async def _call_method(self, method: str, parameters: Json) -> Any:
        interface = self._interface
        headers = {"a2a-version": "0.3" if interface.is_legacy else "1.0"}
        if interface.binding == REST:
            prefix = f"/{quote(interface.tenant, safe='')}" if interface.tenant else ""
            path = prefix + _REST_PATHS[method].format(id=quote(parameters.get("id", ""), safe=""))
            body = None if method == "GetTask" else parameters
            return await self._calls.send_once(self._endpoint, path, body, headers)
        body = {
            "jsonrpc": "2.0",
            "id": uuid.uuid4().hex,
            "method": _LEGACY_METHODS[method] if interface.is_legacy else method,
            "params": parameters | ({"tenant": interface.tenant} if interface.tenant else {}),
        }
        response = await self._calls.send_once(self._endpoint, "", body, headers)
        if isinstance(response, dict) and (error := response.get("error")):
            raise CallError("A2A", f"{method} failed: {str(error)[:MAX_EXCERPT_LENGTH]}")
        if not isinstance(response, dict) or "result" not in response:
            raise build_malformed_error("not a JSON-RPC response", response)
        return response["result"]
