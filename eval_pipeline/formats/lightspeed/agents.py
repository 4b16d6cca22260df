"""Builds an Agent from its layered settings: shared, per-agent and per-conversation."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from eval_pipeline.agents import loading
from eval_pipeline.formats.documents import Document
from eval_pipeline.formats.lightspeed.agent_sections import (
    AgentDefinition,
    ConnectionSection,
    CustomAgent,
    FunctionAgent,
    HttpAgent,
    ProposalAgent,
)
from eval_pipeline.formats.lightspeed.fields import (
    conceal_settings,
    resolve_certificate,
    validate_api_base,
)
from eval_pipeline.formats.settings import Settings
from eval_pipeline.formats.validation import validate
from eval_pipeline.formats.yaml_tree import resolve_scalar_types
from eval_pipeline.model import Agent, Credential, Endpoint, InputError, Json

KEY_VARIABLE = "API_KEY"
_CHAT_DRIVERS = "openai", "anthropic", "openai_responses"


def merge_agent_layers[D: AgentDefinition](model_class: type[D], layers: Sequence[Document]) -> D:
    """Merge `layers` into one `model_class` instance, concealing secrets. Later layers win.

    Raises:
        InputError: A layer is invalid.
    """
    values: Json = {}
    for layer in layers:
        section = validate(layer, model_class)
        explicit = {
            key: resolve_scalar_types(value)
            for key, value in section
            if key in section.model_fields_set
        }
        if "cleanup_openshift_agentic_runs" in explicit:
            explicit["cleanup_proposals"] = explicit["cleanup_openshift_agentic_runs"]
        elif "cleanup_proposals" in explicit:
            explicit["cleanup_openshift_agentic_runs"] = explicit["cleanup_proposals"]
        free_form_keys = explicit.keys() & {"extra_request_params", *(section.model_extra or ())}
        values |= explicit | conceal_settings(
            {key: explicit[key] for key in free_form_keys}, layer, ()
        )
    return model_class.model_construct(**values)  # type: ignore[return-value]


def build_agent(
    name: str, model_class: type[AgentDefinition], layers: Sequence[Document], settings: Settings
) -> Agent:
    """Build the agent that `layers` define. Raises InputError if its settings are invalid."""
    spec = merge_agent_layers(model_class, layers)
    if isinstance(spec, ProposalAgent):
        return _build_proposal_agent(name, spec, layers)
    if isinstance(spec, FunctionAgent):
        return _build_function_agent(name, spec, layers)
    if isinstance(spec, HttpAgent):
        return _build_http_agent(name, spec, layers, settings)
    return _build_custom_agent(name, spec, layers)


def _build_http_agent(
    name: str, spec: HttpAgent, layers: Sequence[Document], operator_settings: Settings
) -> Agent:
    driver, params = spec.endpoint_type, spec.extra_request_params or {}
    if spec.no_tools is not None:
        params = params | {"no_tools": spec.no_tools}
    settings: Json = {"model": spec.model, "request_params": params}
    if driver in _CHAT_DRIVERS:
        if not spec.model:
            message = f"{driver} needs a `model`"
            raise InputError(
                _find_defining_layer(layers, "endpoint_type").format_error(
                    ["endpoint_type"], message
                )
            )
        settings["max_tokens"] = operator_settings.max_tokens
    elif driver == "a2a":
        if params or spec.system_prompt:
            message = "a2a cannot send `system_prompt`, `no_tools` or `extra_request_params`"
            layer = _find_defining_layer(layers, "endpoint_type")
            raise InputError(layer.format_error(["endpoint_type"], message))
    else:
        servers = spec.mcp_headers.servers if spec.mcp_headers and spec.mcp_headers.enabled else {}
        mcp = {name: server.model_dump() for name, server in servers.items()}
        settings |= {"version": spec.version, "provider": spec.provider, "mcp_headers": mcp}
    endpoint = _build_endpoint(spec, layers, driver)
    if driver in _CHAT_DRIVERS and "max_tokens" not in operator_settings.model_fields_set:
        endpoint = replace(endpoint, has_default_token_limit=True)
    return Agent(name, driver, endpoint, spec.system_prompt, spec.model, settings)


def _build_proposal_agent(name: str, spec: ProposalAgent, layers: Sequence[Document]) -> Agent:
    if not spec.namespace:
        raise InputError(
            _find_defining_layer(layers, "type").format_error(["namespace"], "is required")
        )
    keys = "namespace", "auto_approve", "timeout", "cli_timeout", "poll_interval", "agent_ref"
    settings = {key: getattr(spec, key) for key in keys} | {"cleanup": spec.cleanup_proposals}
    return Agent(name, "agentic_run", settings=settings)


def _build_function_agent(name: str, spec: FunctionAgent, layers: Sequence[Document]) -> Agent:
    layer, reference = _find_defining_layer(layers, "function"), spec.function or ""
    if not loading.FUNCTION_REFERENCE.fullmatch(reference):
        raise InputError(
            layer.format_error(["function"], "must be FILE.py:FUNCTION or MODULE:FUNCTION")
        )
    if ".py:" in reference:
        reference = _resolve_path(reference, layer)
    try:
        settings = loading.describe_function(reference)
    except InputError as error:
        raise InputError(layer.format_error(["function"], str(error))) from None
    if spec.python:
        path = _resolve_path(spec.python, _find_defining_layer(layers, "python"))
        is_path = os.sep in spec.python or os.path.isdir(path)
        settings["python"] = loading.resolve_interpreter(path if is_path else spec.python)
    endpoint = Endpoint("", name, spec.timeout, 0)
    return Agent(name, "function", endpoint, model=spec.model, settings=settings)


def _resolve_path(path: str, document: Document) -> str:
    return os.path.join(os.path.dirname(os.path.abspath(document.source)), os.path.expanduser(path))


def _build_custom_agent(name: str, spec: CustomAgent, layers: Sequence[Document]) -> Agent:
    explicit = {key: value for key, value in spec if key in spec.model_fields_set}
    settings = explicit | (spec.model_extra or {})
    endpoint = _build_endpoint(spec, layers, spec.type) if "api_base" in explicit else None
    return Agent(name, settings.pop("type"), endpoint, spec.system_prompt, spec.model, settings)


def _build_endpoint(spec: ConnectionSection, layers: Sequence[Document], driver: str) -> Endpoint:
    variable = spec.api_key_env or (os.environ.get(KEY_VARIABLE, "").strip() and KEY_VARIABLE)
    credentials = [Credential(env=variable)] if variable else []
    if variable and driver == "anthropic":
        credentials.append(Credential("x-api-key", "", variable))
    return Endpoint(
        validate_api_base(spec.api_base, _find_defining_layer(layers, "api_base"), ()),
        spec.model or "",
        spec.timeout,
        spec.num_retries,
        verify_tls=spec.ssl_verify,
        ca_file=resolve_certificate(
            spec.ssl_cert_file, _find_defining_layer(layers, "ssl_cert_file"), ()
        ),
        credentials=tuple(credentials),
    )


def _find_defining_layer(layers: Sequence[Document], key: str) -> Document:
    """Return the last layer that sets `key`, or the last layer if none does."""
    return next((layer for layer in reversed(layers) if key in layer.data), layers[-1])
