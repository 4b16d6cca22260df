"""Builds each `--agent`: a function, a chat endpoint, a JSON API's config file, or none."""

import re
from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from eval_pipeline.agents import loading
from eval_pipeline.formats.agent_specs import AgentSpec, parse_agent_specs, parse_named_values
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.settings import Settings
from eval_pipeline.formats.table.agents.agent_flags import resolve_agent_inputs
from eval_pipeline.formats.validation import ErrorCollector
from eval_pipeline.model import Agent, Endpoint, InputError
from eval_pipeline.model.suite import RECORDED_DRIVER

DEFAULT_MODEL = "default"
AGENT_FORMS = "a URL, FILE.py:FUNCTION, MODULE:FUNCTION or FILE.yaml"
# Paths that the driver appends, and that a user may have included in the URL.
_OPERATION_PATTERNS = {
    "anthropic": "(/v1(/messages)?)?",
    "responses": "(/responses)?",
    "lightspeed": "(/v1(/query)?)?",
    "a2a": r"(/\.well-known/agent-card\.json)?",
}
_CHAT_FLAGS = {
    "api": "--api",
    "route": "--model",
    "api_key_env": "--api-key-env",
    "max_tokens": "--max-tokens",
}


def read_agents(inputs: Inputs, settings: Settings, has_conversations: bool) -> tuple[Agent, ...]:
    """Return the agents in `inputs.agent`, or the recorded agent if it is None.

    Raises:
        InputError: An agent is invalid, two have the same name, or a chat flag is set although no
            agent is a URL.
    """
    specs, errors, agents = parse_agent_specs(inputs.agent), ErrorCollector(), []
    if not any(spec.is_url for spec in specs):
        flags = [flag for name, flag in _CHAT_FLAGS.items() if getattr(inputs, name)]
        errors += [f"{flag} applies only to --agent URL" for flag in flags]
    for spec, own_inputs in zip(specs, resolve_agent_inputs(specs, inputs), strict=True):
        with errors:
            agent = _read_agent(spec, own_inputs, settings, has_conversations)
            agents.append(_name_agent(agent, spec))
    errors += [
        f"--agent: {count} agents are named {name!r}; give each its own name, as NAME=SPEC"
        for name, count in Counter(agent.name for agent in agents).items()
        if count > 1
    ]
    errors.raise_if_any()
    return tuple(agents) or (Agent(RECORDED_DRIVER, RECORDED_DRIVER),)


def may_use_retrieval(api_option: str | None) -> bool:
    """Return whether `--api` gives any agent a protocol that can report retrieved contexts."""
    apis = [api for _, api in parse_named_values(api_option or "")] or [api_option or ""]
    return any(api.lower() in ("responses", "lightspeed") for api in apis)


def _name_agent(agent: Agent, spec: AgentSpec) -> Agent:
    if not spec.name:
        return agent
    if agent.driver == "function" and agent.endpoint:  # its name selects the circuit breaker
        agent = replace(agent, endpoint=replace(agent.endpoint, name=spec.name))
    return replace(agent, name=spec.name)


def _read_agent(
    spec: AgentSpec, inputs: Inputs, settings: Settings, has_conversations: bool
) -> Agent:
    agent_spec = spec.target
    if spec.is_url:
        return _build_url_agent(str(agent_spec), inputs, settings)
    if callable(agent_spec):
        name = getattr(
            getattr(agent_spec, "func", agent_spec), "__name__", type(agent_spec).__name__
        ).strip("<>")
    elif isinstance(agent_spec, str) and loading.FUNCTION_REFERENCE.fullmatch(agent_spec):
        name = agent_spec.rpartition(":")[2]
    elif isinstance(agent_spec, str) and Path(agent_spec).suffix.lower() in (
        ".yaml",
        ".yml",
        ".json",
    ):
        from eval_pipeline.formats.table.agents.http_agent import read_http_agent

        return read_http_agent(agent_spec, settings, has_conversations)
    else:
        raise InputError(f"--agent must be {AGENT_FORMS}, not {agent_spec!r}")
    driver_settings = loading.describe_function(agent_spec) | {"conversations": has_conversations}
    return Agent(
        name, "function", Endpoint("", name, settings.timeout, 0), settings=driver_settings
    )


def _build_url_agent(url: str, inputs: Inputs, settings: Settings) -> Agent:
    from eval_pipeline.formats.evalsuite.agents import build_chat_agent

    api, model = inputs.api or "OpenAI", inputs.route or DEFAULT_MODEL
    if api.lower() not in ("openai", *_OPERATION_PATTERNS):
        apis = "OpenAI, Anthropic, Responses, A2A or Lightspeed"
        raise InputError(f"--api must be {apis}, not {api!r}")
    if api.lower() in ("a2a", "lightspeed") and inputs.max_tokens:
        raise InputError(f"--max-tokens does not apply to --api {api}, which has no token limit")
    suffix_pattern = _OPERATION_PATTERNS.get(api.lower(), "(/chat/completions)?")
    url_without_query, separator, query = url.partition("?")
    base_url = re.sub(f"{suffix_pattern}/*$", "", url_without_query, count=1) + separator + query
    endpoint = Endpoint(base_url, model, settings.timeout, settings.retries)
    name = inputs.route or "agent"
    if api.lower() != "lightspeed":
        return build_chat_agent(name, api, endpoint, inputs, settings, model=inputs.route)
    provider, _, model = (inputs.route or "").partition("/")
    if provider and not model:
        raise InputError(f"with --api Lightspeed, --model must be PROVIDER/MODEL, not {provider!r}")
    agent = build_chat_agent(name, "OpenAI", endpoint, inputs, settings, model=model or None)
    return replace(
        agent,
        driver="query",
        endpoint=agent.endpoint and replace(agent.endpoint, has_default_token_limit=False),
        settings={"provider": provider or None, "model": model or None},
    )
