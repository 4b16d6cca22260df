"""Validates judges' configuration without calling them, and preloads their libraries."""

import difflib
import importlib.util
import ssl
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

from eval_pipeline.judges.providers import PROVIDERS
from eval_pipeline.judges.routes import Route, get_first_variable, resolve_route
from eval_pipeline.model import InputError, Judge, Usage
from eval_pipeline.model.errors import format_install_hint
from eval_pipeline.transport.prices import Prices
from eval_pipeline.transport.secrets import resolve_credential

_EXTRAS = {
    "litellm": ("providers", ("litellm",)),
    "local": ("local", ("onnxruntime", "tokenizers", "huggingface_hub")),
}
_CREDENTIAL_OPTIONS = {
    "vertex_ai": "the parameter vertex_credentials",
    "bedrock": "api_key_env or the parameter aws_profile_name",
}
# LiteLLM reads these itself, and boto3 does not.
_BEDROCK_VARIABLES = "AWS_BEARER_TOKEN_BEDROCK", "AWS_PROFILE_NAME", "AWS_ROLE_NAME"


def validate_judges(judges: Iterable[Judge], embedding: Judge | None) -> Iterator[str]:
    """Yield a message for each configuration error of `judges` and the `embedding` model."""
    for judge in judges:
        yield from (f"judge {judge.id}: {message}" for message in _validate_judge(judge, False))
    if embedding:
        yield from (f"embedding model: {message}" for message in _validate_judge(embedding, True))


def prepare_judges(judges: Iterable[Judge], embedding: Judge | None) -> None:
    """Import the libraries and load the local models that would block the event loop later."""
    routes = [resolve_route(judge) for judge in judges]
    routes += [resolve_route(embedding, embedding=True)] if embedding else []
    for route in routes:
        if route.provider.protocol == "litellm":
            from eval_pipeline.judges.litellm_adapter import load_litellm

            load_litellm()
        elif route.provider.protocol == "local":
            from eval_pipeline.judges.local import embed

            embed(route.model, [])


def is_priced(judge: Judge, prices: Prices, *, embedding: bool = False) -> bool:
    """Return whether a cost cap can count the calls of `judge`. A local model's are free."""
    route = resolve_route(judge, embedding=embedding)
    return route.provider.protocol == "local" or route.compute_cost(prices, Usage()) is not None


def _validate_judge(judge: Judge, embedding: bool) -> Iterator[str]:
    try:
        route = resolve_route(judge, embedding=embedding)
        protocol = route.provider.protocol
        if protocol == ("anthropic" if embedding else "local"):
            yield f"provider {judge.provider} has no {'embedding' if embedding else 'chat'} models"
        elif missing := _check_extra_installed(route):
            yield missing
        elif protocol != "local":
            yield from _validate_endpoint(route)
            yield from (
                _validate_litellm_settings(route) if protocol == "litellm" else _validate_key(route)
            )
            for credential in route.endpoint.credentials:
                resolve_credential(credential)
    except InputError as error:
        yield from error.problems
    except ValueError as error:
        yield f"its URL is not valid ({error})"


def _check_extra_installed(route: Route) -> str | None:
    extra, modules = _EXTRAS.get(route.provider.protocol, ("", ()))
    if all(importlib.util.find_spec(module) for module in modules):
        return None
    install = format_install_hint(extra)
    return (
        f"provider {route.judge.provider!r} needs {modules[0]}; {install}{_suggest_provider(route)}"
    )


def _validate_endpoint(route: Route) -> Iterator[str]:
    provider, endpoint = route.provider, route.endpoint
    if endpoint.url:
        parts = urlsplit(endpoint.url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            yield "its URL must start with http:// or https://"
        elif parts.username or parts.query:
            yield "its URL must not contain a user name, password or query; set the key separately"
    elif provider.protocol != "litellm" or provider.name == "watsonx":
        yield f"no URL: set {provider.url_variables[0]}, or api_base on the model"
    if endpoint.verify_tls and endpoint.ca_file:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(endpoint.ca_file)
        except OSError as error:
            yield f"{endpoint.ca_file} is not a readable PEM certificate file ({error.strerror})"


def _validate_key(route: Route) -> Iterator[str]:
    provider = route.provider
    # A model with a configured URL may be behind a server that requires no key.
    is_key_optional = (
        route.is_third_party or route.judge.endpoint.url
    ) and provider.name != "azure"
    if provider.needs_key and not (is_key_optional or route.headers or route.endpoint.credentials):
        variables = " or ".join(provider.key_variables)
        yield (
            _describe_key_scope(route)
            if route.is_third_party
            else f"no key: set {variables}, or api_key_path on the model"
        )


def _describe_key_scope(route: Route) -> str:
    provider = route.provider
    option = _CREDENTIAL_OPTIONS.get(provider.name, "api_key_env or api_key_path")
    return (
        f"no key: the environment's credentials for {provider.name} are not sent to its api_base; "
        f"set {provider.url_variables[0]} to that URL, or {option} on the model"
    )


def _validate_litellm_settings(route: Route) -> Iterator[str]:
    name, parameters = route.provider.name, route.parameters
    has_key = route.key or route.endpoint.credentials
    if route.is_anonymous and name in PROVIDERS:
        yield _describe_key_scope(route)
    elif name == "vertex_ai":
        variable = "GOOGLE_APPLICATION_CREDENTIALS"
        if parameters.get("vertex_credentials") or get_first_variable("VERTEXAI_CREDENTIALS"):
            return
        if not get_first_variable(variable):
            yield f"no credentials: set {variable} to the path of a credentials file"
        elif not Path(get_first_variable(variable)).is_file():
            yield f"{variable} does not name a file"
    elif name == "watsonx":
        if not (has_key or get_first_variable("WATSONX_TOKEN", "WATSONX_ZENAPIKEY")):
            yield "no key: set WATSONX_API_KEY, or api_key_path on the model"
        scopes = parameters.keys() & {"project_id", "space_id"}
        if not (scopes or get_first_variable("WATSONX_PROJECT_ID", "WATSONX_SPACE_ID")):
            yield "no project: set WATSONX_PROJECT_ID"
    elif name == "bedrock":
        aws_parameters = parameters.keys() & {
            "aws_access_key_id",
            "aws_profile_name",
            "aws_role_name",
        }
        if not (has_key or aws_parameters or get_first_variable(*_BEDROCK_VARIABLES)):
            yield from _validate_aws_credentials()
    elif name not in PROVIDERS:
        from eval_pipeline.judges.litellm_adapter import load_litellm

        litellm = load_litellm()
        if name not in litellm.provider_list:
            yield f"unknown provider {route.judge.provider!r}{_suggest_provider(route)}"
        elif not (has_key or route.endpoint.url):
            missing = litellm.validate_environment(f"{name}/{route.model}")["missing_keys"]
            if keys := [variable for variable in missing if variable.endswith("_API_KEY")]:
                yield f"no key: set {keys[0]}, or api_key_path on the model"


def _validate_aws_credentials() -> Iterator[str]:
    import boto3
    from botocore.exceptions import BotoCoreError

    try:
        if boto3.Session().get_credentials() is None:
            yield "no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
    except BotoCoreError as error:
        yield f"its AWS credentials cannot be used: {error}"


def _suggest_provider(route: Route) -> str:
    name = route.provider.name
    matches = [] if name in PROVIDERS else difflib.get_close_matches(name, PROVIDERS, n=1)
    return f"; did you mean {matches[0]!r}?" if matches else ""
