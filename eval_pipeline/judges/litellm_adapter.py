"""Vertex, Bedrock, WatsonX and every other provider, through LiteLLM."""

import contextlib
import copy
import functools
import logging
import os
import warnings
from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx

from eval_pipeline.judges.litellm_guard import RequestPolicy, guard_requests
from eval_pipeline.judges.providers import PROVIDERS
from eval_pipeline.judges.routes import Route
from eval_pipeline.model import Json
from eval_pipeline.model.text import parse_json
from eval_pipeline.transport.chat_replies import is_unfinished_stop
from eval_pipeline.transport.errors import MAX_EXCERPT_LENGTH, CallError, build_status_error
from eval_pipeline.transport.http import create_tls_context
from eval_pipeline.transport.secrets import MIN_LENGTH_IN_REPLIES, resolve_credential, scrub_secrets
from eval_pipeline.transport.session import CallSession

_NO_RETRIES = {"max_retries": 0, "num_retries": 0}
_PLACEHOLDER_KEY = "none"  # without `api_key`, LiteLLM reads one from the environment
_get_tls_context = functools.cache(create_tls_context)


@functools.cache
def load_litellm() -> Any:
    """Import LiteLLM so that it fetches nothing, reads no `.env` file and prints nothing."""
    os.environ.update(
        LITELLM_MODE="PRODUCTION",
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
    )
    warnings.filterwarnings("ignore", ".* on TypedDict class .* `ReadOnly` qualifier")
    import litellm

    litellm.telemetry = False
    litellm.suppress_debug_info = True
    litellm.disable_hf_tokenizer_download = True
    logging.getLogger("LiteLLM").setLevel(logging.CRITICAL)
    return litellm


def get_default_url(provider: str, model: str) -> str:
    """Return the base URL that LiteLLM uses for `provider` without `api_base`, or ""."""
    litellm = load_litellm()
    if provider not in litellm.provider_list:
        return ""
    return str(litellm.get_llm_provider(f"{provider}/{model}")[3] or "")


async def post_litellm(
    calls: CallSession, route: Route, operation: str, body: Json
) -> tuple[Any, float]:
    """Send `body` through LiteLLM; return the OpenAI-format reply and its latency.

    LiteLLM's retries are disabled, so `calls` applies the rate limits, timeout and retries.
    """
    litellm, endpoint = load_litellm(), route.endpoint
    call = litellm.aembedding if operation == "embeddings" else litellm.acompletion
    key = route.key or next(map(resolve_credential, endpoint.credentials), None)
    named_values = tuple(map(str, filter(None, [key, *(route.extra_headers or {}).values()])))
    policy = RequestPolicy(endpoint.url if route.is_anonymous else "", named_values)
    if route.is_anonymous:
        key = _PLACEHOLDER_KEY
    overrides = {"api_base": endpoint.url, "api_key": key, "extra_headers": route.extra_headers}
    request = body | {name: value for name, value in overrides.items() if value}
    request |= {"model": f"{route.provider.name}/{route.model}", "timeout": endpoint.timeout}

    async def send_attempt() -> Any:
        async with _open_transport(route, request) as transport:
            try:
                # A copy, because LiteLLM changes the messages and schema that it is given.
                with guard_requests(policy) as http_responses:
                    response = await call(**copy.deepcopy(request), **transport, **_NO_RETRIES)
            except Exception as error:  # its errors share no base with those of Google and boto
                raise _build_call_error(error) from None
        reply = parse_json(
            scrub_secrets(response.model_dump_json(warnings=False), MIN_LENGTH_IN_REPLIES)
        )
        if route.provider.name == "bedrock" and http_responses:
            _restore_stop_reason(reply, http_responses[-1].json())
        return reply

    return await calls.run(endpoint, send_attempt)


def _restore_stop_reason(reply: Json, converse_body: Json) -> None:
    """LiteLLM reports a `stopReason` that it does not know as a normal ending."""
    if is_unfinished_stop(stop_reason := converse_body.get("stopReason")):
        reply["choices"][0]["finish_reason"] = stop_reason


@contextlib.asynccontextmanager
async def _open_transport(route: Route, request: Json) -> AsyncIterator[Json]:
    """Yield the LiteLLM arguments that apply the TLS settings of `route` to this call only."""
    import openai
    from litellm.llms.custom_httpx.http_handler import AsyncHTTPHandler

    litellm, endpoint = load_litellm(), route.endpoint
    if route.provider.name in PROVIDERS:
        async with httpx.AsyncClient(
            verify=_get_tls_context(endpoint), timeout=endpoint.timeout
        ) as client:
            yield {"client": AsyncHTTPHandler(client=client, follow_redirects=False)}
        return
    verify = {"ssl_verify": endpoint.verify_tls and (endpoint.ca_file or True)}
    _, _, key, url = litellm.get_llm_provider(
        request["model"], api_base=request.get("api_base"), api_key=request.get("api_key")
    )
    if not url or route.provider.name not in litellm.openai_compatible_providers:
        yield verify
        return
    # Many of these go through OpenAI's SDK, to which LiteLLM passes no TLS settings.
    http = openai.DefaultAsyncHttpxClient(verify=_get_tls_context(endpoint))
    async with openai.AsyncOpenAI(
        api_key=key or _PLACEHOLDER_KEY, base_url=url, http_client=http
    ) as sdk:
        yield verify | {"client": sdk, "allowed_openai_params": ["max_retries"]}


def _build_call_error(error: BaseException) -> CallError:
    message = scrub_secrets(str(error).partition("\nTraceback")[0])
    for cause in _iter_causes(error):
        if isinstance(cause, CallError):
            return cause
        if isinstance(cause, httpx.HTTPStatusError):
            reply = cause.response
            return build_status_error(reply.status_code, message, reply.headers)
        # Compared by name, because OpenAI's SDK raises the httpx2 classes.
        if type(cause).__name__ in ("ConnectError", "ConnectTimeout"):
            return CallError(
                "Network", scrub_secrets(f"{cause!r}")[:MAX_EXCERPT_LENGTH], symptom="unreachable"
            )
    headers = getattr(error, "litellm_response_headers", None)
    return build_status_error(getattr(error, "status_code", 500), message, httpx.Headers(headers))


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    visited_ids = set()
    while error and id(error) not in visited_ids:
        visited_ids.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
