"""Applies the reply size limit and the scope of keys to every request that LiteLLM sends.

LiteLLM builds its own clients for many providers, whatever `client` it is given, and falls back
to other providers' key variables. `send` of its two HTTP libraries is the only point that all
providers share, so it is wrapped. Outside `guard_requests` the wrappers change nothing.
"""

import contextlib
import functools
import re
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import httpx
import httpx2

from eval_pipeline.judges.key_scope import get_origin, is_provider_url
from eval_pipeline.judges.providers import PROVIDERS
from eval_pipeline.transport.errors import build_encoding_error
from eval_pipeline.transport.reply_body import aiter_body, read_body
from eval_pipeline.transport.secret_variables import iter_secret_variables

_CREDENTIAL_FIELD = re.compile(r"authorization$|(^|[-_])(api)?key$|[-_]token$", re.IGNORECASE)


@dataclass(frozen=True)
class RequestPolicy:
    """Which credentials one judge's requests may carry."""

    anonymous_url: str = ""  # requests to this origin carry no credential but `named_values`
    named_values: tuple[str, ...] = ()  # the key and headers that the config names


_policy: ContextVar[RequestPolicy | None] = ContextVar("litellm_request_policy", default=None)
_responses: ContextVar[list[Any]] = ContextVar("litellm_responses")


@contextlib.contextmanager
def guard_requests(policy: RequestPolicy) -> Iterator[list[Any]]:
    """Apply `policy` and the reply size limit to the requests of the current task.

    Yields a list that receives each HTTP response, with its body read.
    """
    _install_wrappers()
    responses: list[Any] = []
    with _policy.set(policy), _responses.set(responses):
        yield responses


@functools.cache
def _install_wrappers() -> None:
    for library in httpx, httpx2:  # OpenAI's SDK uses httpx2
        _wrap_send(library)


def _wrap_send(library: Any) -> None:
    send_async, send_sync = library.AsyncClient.send, library.Client.send
    # Following a redirect would read its whole body, with no size limit.
    overrides = {"stream": True, "follow_redirects": False}

    def build_response(request: Any, reply: Any, content: bytes) -> Any:
        reply.headers.pop("content-encoding", None)
        if reply.is_success and "json" in reply.headers.get("content-type", "json"):
            try:
                content.decode()  # some of LiteLLM's readers would replace invalid bytes
            except UnicodeDecodeError as error:
                raise build_encoding_error(error) from None
        response = library.Response(
            reply.status_code, headers=reply.headers, content=content, request=request
        )
        _responses.get().append(response)
        return response

    async def send_guarded_async(client: Any, request: Any, **options: Any) -> Any:
        if (policy := _policy.get()) is None:
            return await send_async(client, request, **options)
        _prepare_request(request, policy)
        reply = await send_async(client, request, **options | overrides)
        async with contextlib.aclosing(reply):
            content = b"".join(
                [chunk async for chunk in aiter_body(reply.aiter_raw(), reply.headers)]
            )
            return build_response(request, reply, content)

    def send_guarded_sync(client: Any, request: Any, **options: Any) -> Any:
        if (policy := _policy.get()) is None:
            return send_sync(client, request, **options)
        _prepare_request(request, policy)
        with contextlib.closing(send_sync(client, request, **options | overrides)) as reply:
            return build_response(request, reply, read_body(reply))

    library.AsyncClient.send, library.Client.send = send_guarded_async, send_guarded_sync


def _prepare_request(request: Any, policy: RequestPolicy) -> None:
    """Remove each header and query parameter that holds a credential out of its scope."""
    url = str(request.url)
    is_anonymous = get_origin(urlsplit(url)) == get_origin(urlsplit(policy.anonymous_url))
    forbidden_keys = _find_forbidden_keys(url, is_anonymous)

    def is_forbidden(name: str, value: str) -> bool:
        if any(named in (value, value.partition(" ")[2]) for named in policy.named_values):
            return False
        if is_anonymous and _CREDENTIAL_FIELD.search(name):
            return True
        return any(key in value for key in forbidden_keys)

    for name, value in list(request.headers.items()):
        if is_forbidden(name, value):
            del request.headers[name]
    for name, value in request.url.params.multi_items():
        if is_forbidden(name, value):
            request.url = request.url.copy_remove_param(name)
    request.headers["accept-encoding"] = "identity"


def _find_forbidden_keys(url: str, is_anonymous: bool) -> set[str]:
    variables = dict(iter_secret_variables())
    if is_anonymous:
        return set(variables.values())
    foreign_names = {
        name
        for provider in PROVIDERS.values()
        if provider.protocol != "litellm" and not is_provider_url(provider, url)
        for name in provider.key_variables
    }
    # A value that is also in another variable may have been read from that one.
    allowed_keys = {value for name, value in variables.items() if name not in foreign_names}
    return set(variables.values()) - allowed_keys
