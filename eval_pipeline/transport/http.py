"""One HTTP attempt, with TLS and proxy settings. Every failure becomes a CallError."""

import contextlib
import os
import re
import ssl
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

import aiohttp
import httpx
import yarl

from eval_pipeline.model import Endpoint
from eval_pipeline.transport.errors import CallError, build_status_error
from eval_pipeline.transport.reply_body import aiter_body
from eval_pipeline.transport.secrets import register_secret, resolve_credential, scrub_secrets
from eval_pipeline.transport.trace_context import build_trace_headers

type Reader[T] = Callable[[AsyncIterator[bytes]], Awaitable[T]]

MAX_ERROR_BYTES = 2**14
MAX_HEADER_BYTES = 2**16  # aiohttp's default of 8,190 is too small for some gateways' cookies
CONNECT_TIMEOUT_SECONDS = 5.0
_HEADERS = {
    "content-type": "application/json",
    "accept-encoding": "identity",
    "user-agent": "eval-pipeline",
}
_SSL_OBJECT = re.compile(r" ssl:(<[^>]*>|\w+)")  # aiohttp prints its context in every message
_TLS_HINT = "; trust its authority with SSL_CERT_FILE or ssl_cert_file, or set ssl_verify: false"
NO_KEY_HINT = "(no key was sent; name its variable with api_key_env or --api-key-env)"
_CONNECT_ERRORS = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,  # the proxy refused to open a tunnel
)


class Connection:
    """A pool of connections to one endpoint. Redirects are not followed."""

    def __init__(self, endpoint: Endpoint) -> None:
        url = httpx.URL(endpoint.url)
        self._tls_context = create_tls_context(endpoint) if url.scheme == "https" else True
        self._proxy = _find_proxy(url)
        secrets = {c.header.lower(): c.prefix + resolve_credential(c) for c in endpoint.credentials}
        self._headers = _HEADERS | secrets
        base, _, query = endpoint.url.partition("?")
        self._base, self._query = base.rstrip("/"), dict(httpx.QueryParams(query))
        self._urls = {"": yarl.URL(str(url), encoded=True)}
        self._session: aiohttp.ClientSession | None = None

    async def send_request[T](
        self, path: str, body: bytes | None, headers: Mapping[str, str], read: Reader[T]
    ) -> T:
        """POST `body` to `path` under the endpoint's URL; return the reply as parsed by `read`.

        If `body` is None, the method is GET.

        Raises:
            CallError: The connection failed, the status is not 2xx, or the body is too large.
        """
        url = self._urls.get(path) or self._urls.setdefault(path, self._build_url(path))
        headers = self._headers | {name.lower(): value for name, value in headers.items()}
        headers |= build_trace_headers(headers)
        self._session = self._session or _create_session()
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                url,
                data=body,
                headers=headers,
                allow_redirects=False,
                proxy=self._proxy,
                ssl=self._tls_context,
            ) as response:
                chunks = aiter_body(response.content.iter_any(), response.headers)
                if not 200 <= response.status < 300:
                    text = await _read_error_text(chunks)
                    if response.status == 401 and not _has_credential(headers):
                        text = f"{NO_KEY_HINT} {text}"
                    raise build_status_error(response.status, text, response.headers)
                return await read(chunks)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise _build_network_error(error) from None

    def _build_url(self, path: str) -> yarl.URL:
        url = httpx.URL(self._base + path)
        url = url.copy_merge_params(self._query) if self._query else url
        return yarl.URL(str(url), encoded=True)

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def _create_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
        cookie_jar=aiohttp.DummyCookieJar(),
        max_field_size=MAX_HEADER_BYTES,
        timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_SECONDS),
        auto_decompress=False,
    )


def create_tls_context(endpoint: Endpoint) -> ssl.SSLContext:
    """Return an SSL context that trusts both the public and the configured authorities."""
    context = httpx.create_ssl_context(verify=endpoint.verify_tls, trust_env=False)
    for file in filter(None, (os.environ.get("SSL_CERT_FILE"), endpoint.ca_file)):
        context.load_verify_locations(file)
    if directory := os.environ.get("SSL_CERT_DIR"):
        context.load_verify_locations(capath=directory)
    return context


def _has_credential(headers: Mapping[str, str]) -> bool:
    return any(name.endswith(("authorization", "key", "token")) for name in headers)


def _find_proxy(url: httpx.URL) -> str | None:
    proxy = urllib.request.getproxies().get(url.scheme)
    if not proxy or url.host in ("localhost", "127.0.0.1", "::1"):
        return None
    if urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    proxy_url = yarl.URL(proxy if "://" in proxy else f"http://{proxy}")
    if proxy_url.password:  # aiohttp quotes the proxy's URL in its errors
        register_secret(proxy_url.raw_password or "")
    return str(proxy_url)


async def _read_error_text(chunks: AsyncIterator[bytes]) -> str:
    body = b""
    with contextlib.suppress(CallError):  # an unreadable body does not change the status
        async for chunk in chunks:
            body += chunk
            if len(body) > MAX_ERROR_BYTES:
                break
    return scrub_secrets(body[:MAX_ERROR_BYTES].decode(errors="replace"))


def _build_network_error(error: Exception) -> CallError:
    message = scrub_secrets(_SSL_OBJECT.sub("", str(error)) or type(error).__name__)
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        message += _TLS_HINT
    is_connect_error = isinstance(error, _CONNECT_ERRORS)
    return CallError("Network", message, symptom="unreachable" if is_connect_error else "broken")
