"""The connections, endpoint clients, prices and budget that one evaluation's calls share."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import msgspec

from eval_pipeline.model import Endpoint, Suite
from eval_pipeline.model.text import parse_json
from eval_pipeline.runtime.open_files import raise_connection_limit
from eval_pipeline.transport.budget import Budget
from eval_pipeline.transport.endpoint_client import EndpointClient
from eval_pipeline.transport.errors import CallError, build_encoding_error, build_malformed_error
from eval_pipeline.transport.prices import Prices
from eval_pipeline.transport.secrets import MIN_LENGTH_IN_REPLIES, export_environment, scrub_secrets
from eval_pipeline.transport.sources import SourceVersions

if TYPE_CHECKING:
    from eval_pipeline.transport.http import Connection


class CallSession:
    """Makes one evaluation's calls. A driver receives it as `request.calls`.

    Each of `shard_count` sessions gets an equal part of the adaptive concurrency limits.
    """

    def __init__(self, suite: Suite, shard_count: int = 1) -> None:
        self.shard_count = shard_count
        export_environment(suite.environment)
        self.prices = Prices(suite.prices)
        self.budget = Budget(suite.controls.max_cost)
        self.sources = SourceVersions()
        # Closes resources that drivers keep between calls.
        self.exit_stack = contextlib.AsyncExitStack()
        self._concurrency = suite.controls.concurrency
        agents, panel = {agent.endpoint for agent in suite.agents} - {None}, suite.panel
        pool_count = len(agents) + len(panel.judges) + bool(panel.embedding)
        self._max_connections = max(1, raise_connection_limit() // (pool_count or 1))
        # For endpoints that reject the default name.
        self.reasoning_endpoints: set[Endpoint] = set()  # these need the higher token limit
        self.token_limit_names: dict[Endpoint, str] = {}
        self.responses_endpoints: set[Endpoint] = set()  # these rejected a chat completion
        self._clients: dict[tuple[str, str], EndpointClient] = {}
        self._locks: dict[str, asyncio.Lock] = {}
        self._connections: dict[Endpoint, Connection] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.exit_stack.aclose()
        for connection in self._connections.values():
            await connection.close()

    def get_lock(self, name: str) -> asyncio.Lock:
        """Return this evaluation's lock for the resource `name`."""
        return self._locks.setdefault(name, asyncio.Lock())

    def get_client(self, endpoint: Endpoint) -> EndpointClient:
        """Return the client that all calls to `endpoint` share."""
        key = endpoint.url, endpoint.name
        if key not in self._clients:
            label = " at ".join(filter(None, (endpoint.name, endpoint.url)))
            self._clients[key] = EndpointClient(
                label, self._concurrency, self._max_connections, self.shard_count
            )
        return self._clients[key]

    async def run[T](
        self,
        endpoint: Endpoint,
        attempt: Callable[[], Awaitable[T]],
        *,
        ceiling: float | None = None,
    ) -> tuple[T, float]:
        """Run `attempt` under the endpoint's rate limits, timeout and retries.

        Args:
            endpoint: The settings for the call.
            attempt: Makes one attempt. It is retried if it raises CallError with a `symptom` other
                than "rejected".
            ceiling: The case's latency ceiling in seconds. An attempt that fails after it is not
                retried.

        Returns:
            The value of the successful attempt, and its latency in seconds.

        Raises:
            CallError: The last attempt failed, the circuit is open, or the cost cap is reached.
        """
        return await self.get_client(endpoint).call_with_retries(endpoint, attempt, ceiling)

    async def send_once(
        self, endpoint: Endpoint, path: str, body: object, headers: Mapping[str, str]
    ) -> Any:
        """POST `body`, or GET if it is None, and return the JSON reply. Raises CallError.

        It applies no limit, timeout or retry, so call it from an `attempt` that is passed to `run`.
        """
        content = None if body is None else msgspec.json.encode(body)
        return await self._get_connection(endpoint).send_request(path, content, headers, _read_json)

    def _get_connection(self, endpoint: Endpoint) -> "Connection":  # noqa: UP037
        if endpoint not in self._connections:
            from eval_pipeline.transport.http import Connection

            self._connections[endpoint] = Connection(endpoint)
        return self._connections[endpoint]

    async def post_streaming[T](
        self,
        endpoint: Endpoint,
        path: str,
        body: object,
        create_reader: Callable[[], Callable[[AsyncIterator[bytes]], Awaitable[T]]],
        *,
        headers: Mapping[str, str] | None = None,
        ceiling: float | None = None,
        recover: Callable[[CallError], T] | None = None,
    ) -> tuple[T, float]:
        """Like `post`, but parse the reply's chunks with a custom reader.

        `create_reader` is called as each attempt is sent, and returns that attempt's reader.
        """
        connection, content = self._get_connection(endpoint), msgspec.json.encode(body)

        async def send_attempt() -> T:
            try:
                return await connection.send_request(path, content, headers or {}, create_reader())
            except CallError as error:
                if not recover:
                    raise
                return recover(error)

        return await self.run(endpoint, send_attempt, ceiling=ceiling)

    async def post(
        self,
        endpoint: Endpoint,
        path: str,
        body: object,
        *,
        headers: Mapping[str, str] | None = None,
        ceiling: float | None = None,
        recover: Callable[[CallError], Any] | None = None,
    ) -> tuple[Any, float]:
        """POST JSON under the endpoint's rate limits, timeout and retries.

        Args:
            endpoint: The URL, credentials and settings for the call.
            path: Appended to the endpoint's URL.
            body: The value to send as JSON.
            headers: Additional request headers.
            ceiling: The case's latency ceiling in seconds. An attempt that fails after it is not
                retried.
            recover: Converts an attempt's error to a reply, or raises it again.

        Returns:
            The parsed JSON reply, and the successful attempt's latency in seconds.

        Raises:
            CallError: The last attempt failed, the reply is not JSON, the circuit is open, or the
                cost cap is reached.
        """
        return await self.post_streaming(
            endpoint,
            path,
            body,
            lambda: _read_json,
            headers=headers,
            ceiling=ceiling,
            recover=recover,
        )


async def _read_json(chunks: AsyncIterator[bytes]) -> Any:
    body = b"".join([chunk async for chunk in chunks])
    try:
        text = scrub_secrets(body.decode("utf-8-sig"), MIN_LENGTH_IN_REPLIES)
    except UnicodeDecodeError as error:
        raise build_encoding_error(error) from None
    try:
        return parse_json(text)
    except ValueError:
        raise build_malformed_error("the reply is not JSON", scrub_secrets(text)) from None
