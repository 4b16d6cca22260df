"""Resolves a judge's configuration and the environment into a URL, model and credentials."""

import importlib.util
import os
from dataclasses import dataclass
from decimal import Decimal
from urllib.parse import quote, urlsplit

from msgspec.structs import replace

from eval_pipeline.judges.key_scope import is_provider_url
from eval_pipeline.judges.providers import PROVIDERS, Provider, find_provider
from eval_pipeline.model import Credential, Endpoint, Json, Judge, Usage
from eval_pipeline.transport.chat_requests import TOKEN_LIMITS
from eval_pipeline.transport.model_families import requires_default_temperature
from eval_pipeline.transport.prices import Prices
from eval_pipeline.transport.secrets import register_secret, reveal

AZURE_API_VERSION = "2025-02-01-preview"
OLLAMA_PORT = 11434
RESPONSES_PREFIX = "responses/"  # of a model's name, as in LiteLLM

# LiteLLM client options. Configuration files contain them, but no server accepts them.
_CLIENT_OPTIONS = (
    "additional_drop_params allowed_openai_params custom_llm_provider drop_params max_retries "
    "stream use_api"
)
# LiteLLM's parameters that name a credential other than `api_key`.
_IDENTITY_PARAMETERS = frozenset(
    {
        "vertex_credentials",
        "aws_access_key_id",
        "aws_profile_name",
        "aws_role_name",
        "token",
        "zen_api_key",
    }
)


@dataclass(frozen=True)
class Route:
    """Where and how a judge or an embedding model is called."""

    judge: Judge
    provider: Provider
    model: str  # the name sent in the request
    endpoint: Endpoint
    parameters: Json  # for the request's body, without the token limit
    token_limit: int | None = None
    key: str | None = None  # the `api_key` parameter; other keys are in `endpoint.credentials`
    extra_headers: Json | None = None
    query: str = ""
    is_third_party: bool = False  # the config's URL may not receive the environment's keys
    uses_responses_api: bool = False

    @property
    def headers(self) -> dict[str, str]:
        header, prefix = self.provider.key_header
        extra = {name.lower(): str(value) for name, value in (self.extra_headers or {}).items()}
        return extra | ({header.lower(): prefix + self.key} if self.key else {})

    @property
    def is_anonymous(self) -> bool:
        """Whether its URL is a third party's and the config names no credential for it."""
        is_named = (
            self.key or self.endpoint.credentials or self.parameters.keys() & _IDENTITY_PARAMETERS
        )
        return self.is_third_party and not is_named

    def compute_cost(
        self, prices: Prices, usage: Usage | None, model: str | None = None
    ) -> Decimal | None:
        """Return the cost of `usage`, or None if unpriced. `model` is the name in the reply."""
        price_list = self.provider.price_list or self.provider.name
        cost = prices.compute_cost(usage, model, self.model, self.judge.model, provider=price_list)
        return cost.usd if cost else None


def resolve_route(judge: Judge, *, embedding: bool = False) -> Route:
    """Return the Route of `judge`. Raises InputError if a secret parameter is unavailable."""
    parameters = {k: v for k, v in reveal(judge.parameters).items() if v is not None}
    for option in _CLIENT_OPTIONS.split():
        parameters.pop(option, None)
    configured_urls = [
        judge.endpoint.url,
        parameters.pop("api_base", ""),
        parameters.pop("base_url", ""),
    ]
    configured_urls.append(parameters.pop("aws_bedrock_runtime_endpoint", ""))
    configured_url = next(filter(None, configured_urls), "")
    provider, model = _resolve_provider_and_model(judge, configured_url, embedding)
    uses_responses_api = provider.protocol == "openai" and model.startswith(RESPONSES_PREFIX)
    model = model.removeprefix(RESPONSES_PREFIX) if uses_responses_api else model
    full_url = configured_url or get_first_variable(*provider.url_variables) or provider.url
    base_url, _, url_version = full_url.partition("?api-version=")
    url = _normalize_base_url(provider, base_url)
    is_third_party = bool(configured_url) and not _is_in_key_scope(provider, model, url)

    query = f"?api-version={quote(url_version)}" if url_version else ""
    if provider.name == "ollama" and embedding:
        url += "/v1"
    elif provider.name == "azure":
        version = (
            parameters.pop("api_version", None)
            or url_version
            or get_first_variable("AZURE_API_VERSION")
        )
        model = model if embedding else get_first_variable("AZURE_DEPLOYMENT_NAME") or model
        if uses_responses_api:  # a deployment's URL does not serve it
            url, version = url.partition("/openai/deployments/")[0], "v1"
        url, query = _build_azure_url(url, model, str(version or AZURE_API_VERSION))

    key = parameters.pop("api_key", None)
    key_variable = parameters.pop("api_key_env", None)
    configured = (
        (Credential(env=str(key_variable)),) if key_variable else judge.endpoint.credentials
    )
    credentials = () if key else _select_credentials(configured, provider, is_third_party)
    limits = [parameters.pop(name) for name in TOKEN_LIMITS if name in parameters]
    is_reasoning_off = parameters.get("reasoning_effort") == "none"
    if (
        parameters.get("temperature") == 0
        and requires_default_temperature(model)
        and not is_reasoning_off
    ):
        del parameters["temperature"]  # 0 is the default of a system config
    headers = parameters.pop("extra_headers", None)
    if provider.protocol != "litellm":
        parameters |= parameters.pop("extra_body", {})
    # A distinct name gives it a separate limiter from other judges and from agents on that model.
    name = f"embedding model {model}" if embedding else f"judge {judge.id}"
    return Route(
        judge,
        provider,
        model,
        replace(judge.endpoint, url=url, name=name, credentials=credentials),
        parameters,
        limits[0] if limits else None,
        register_secret(str(key)) if key else None,
        headers,
        query,
        is_third_party,
        uses_responses_api,
    )


def get_first_variable(*variables: str) -> str:
    """Return the value of the first of the environment `variables` that is set, or ""."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in variables)), "")


def _resolve_provider_and_model(
    judge: Judge, configured_url: str, embedding: bool
) -> tuple[Provider, str]:
    provider = find_provider(judge.provider, embedding=embedding)
    prefix, _, rest = judge.model.partition("/")
    prefix_provider = PROVIDERS.get(prefix) if rest else None
    if prefix_provider is provider or (rest and prefix == provider.name):
        return provider, rest
    # For these providers LiteLLM routes by the prefix, but a gateway's model names can have one
    # too.
    follows_prefix = provider.name in ("openai", "vertex_ai")
    if (
        prefix_provider
        and follows_prefix
        and not (configured_url or get_first_variable(*provider.url_variables))
    ):
        return prefix_provider, rest
    return provider, judge.model


def _normalize_base_url(provider: Provider, url: str) -> str:
    url = url.strip().rstrip("/").removesuffix("/chat/completions").removesuffix("/responses")
    if provider.name == "anthropic":
        return url.removesuffix("/messages").removesuffix("/v1")
    if provider.name == "gemini" and url.endswith("/v1beta"):
        return f"{url}/openai"
    if provider.name == "ollama":
        return _build_ollama_url(url.removesuffix("/v1"))
    if provider.name == "hosted_vllm" and url and not urlsplit(url).path:
        return f"{url}/v1"
    return url


def _build_ollama_url(host: str) -> str:
    """Parse `host` as Ollama parses OLLAMA_HOST: scheme, host and port are all optional."""
    if "://" in host:
        return host
    parts = urlsplit(f"//{host}")
    authority = parts.netloc if parts.port else f"{parts.netloc}:{OLLAMA_PORT}"
    return f"http://{'' if parts.hostname else '127.0.0.1'}{authority}{parts.path}"


def _build_azure_url(url: str, deployment: str, version: str) -> tuple[str, str]:
    if not url:
        return "", ""
    resource = url.removesuffix("/openai/v1").removesuffix("/openai")
    if url.endswith("/openai/v1") or version in ("v1", "latest", "preview"):
        return f"{resource}/openai/v1", ""
    if "/openai/deployments/" not in url:
        url = f"{resource}/openai/deployments/{quote(deployment, safe='')}"
    return url, f"?api-version={quote(version)}"


def _is_in_key_scope(provider: Provider, model: str, url: str) -> bool:
    if provider.name in PROVIDERS:
        base_urls = [
            _normalize_base_url(provider, get_first_variable(name))
            for name in provider.url_variables
            if get_first_variable(name)
        ]
    elif importlib.util.find_spec("litellm"):
        from eval_pipeline.judges.litellm_adapter import get_default_url

        base_urls = [get_default_url(provider.name, model)]
    else:
        base_urls = []
    return is_provider_url(provider, url, *base_urls)


def _select_credentials(
    configured: tuple[Credential, ...], provider: Provider, is_third_party: bool
) -> tuple[Credential, ...]:
    header, prefix = provider.key_header
    variables = () if is_third_party else provider.key_variables
    from_environment = (Credential(env=name) for name in variables if get_first_variable(name))
    credential = next(iter(configured or from_environment), None)
    return (replace(credential, header=header, prefix=prefix),) if credential else ()
