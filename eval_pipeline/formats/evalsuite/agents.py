"""Resolves a suite's agents from its AgentFleet and gateway routes. Flags take precedence."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from eval_pipeline.formats.documents import Document
from eval_pipeline.formats.evalsuite.annotations import PREFIX
from eval_pipeline.formats.evalsuite.resources import (
    AgentFleet,
    EvalSuite,
    FleetAgent,
    ModelGateway,
    RouteSpec,
)
from eval_pipeline.formats.inputs import API_KEY_VARIABLE, Inputs
from eval_pipeline.formats.settings import Settings
from eval_pipeline.formats.validation import (
    ErrorCollector,
    find_duplicates,
    validate,
    validate_http_url,
)
from eval_pipeline.model import Agent, Credential, Endpoint, InputError

DRIVERS_BY_API = {
    "openai": "openai",
    "anthropic": "anthropic",
    "responses": "openai_responses",
    "a2a": "a2a",
}


class FleetResolver:
    """Resolves one suite's agents from the resources in `related_documents`."""

    def __init__(
        self,
        source: Document,
        resource: EvalSuite,
        related_documents: Sequence[Document],
        inputs: Inputs,
    ) -> None:
        self._source, self._resource, self._inputs = source, resource, inputs
        namespace = resource.metadata.namespace
        self._related_documents = [
            document
            for document in related_documents
            if not namespace
            or get_nested_value(document, "metadata", "namespace") in (None, namespace)
        ]
        self.warnings: list[str] = []

    def resolve_agents(self, names: Sequence[str], settings: Settings) -> tuple[Agent, ...]:
        """Return the fleet's agents in `names`, or all of them if `names` is empty.

        Raises:
            InputError: An agent, fleet or route is missing or invalid.
        """
        fleet, gateway = self._read_fleet_agents(), self._read_gateway()
        if unknown := [name for name in names if name not in [agent.name for agent in fleet]]:
            key_path = "metadata", "annotations", PREFIX + "agents"
            message = (
                f"the fleet has no agent {unknown[0]!r}, only {', '.join(a.name for a in fleet)}"
            )
            raise InputError(self._source.format_error(key_path, message))
        errors, agents = ErrorCollector(), []
        for agent in fleet:
            if not names or agent.name in names:
                with errors:
                    agents.append(self._build_agent(agent, gateway, settings))
        errors.raise_if_any()
        return tuple(agents)

    def _read_fleet_agents(self) -> list[FleetAgent]:
        spec, route = self._resource.spec, self._inputs.route
        name = spec.agentFleetRef.name
        document = self._find_unique("AgentFleet", ("metadata", "name"), name)
        if document is None:
            other_fleets = [
                d for d in self._related_documents if get_nested_value(d, "kind") == "AgentFleet"
            ]
            if other_fleets or not (route or self._inputs.no_agent_calls):
                hint = "" if other_fleets else "; add its file, or name a route with --route"
                raise self._make_error("agentFleetRef", f"no AgentFleet {name!r} was given{hint}")
            self.warnings.append(f"no AgentFleet {name!r} was given, so no system prompt is sent")
            return [FleetAgent(name=route or name, systemPrompt="", modelRoute=route or name)]
        fleet = validate(document, AgentFleet).spec
        if fleet.platformRef.name != spec.platformRef.name:
            message = f"the fleet {name!r} belongs to the Platform {fleet.platformRef.name!r}"
            raise self._make_error("platformRef", message)
        ErrorCollector(
            find_duplicates(document.get_subdocument("spec", "agents"), "name")
        ).raise_if_any()
        return fleet.agents

    def _read_gateway(self) -> ModelGateway | None:
        platform = self._resource.spec.platformRef.name
        document = self._find_unique("ModelGateway", ("spec", "platformRef", "name"), platform)
        return validate(document, ModelGateway) if document else None

    def _build_agent(
        self, agent: FleetAgent, gateway: ModelGateway | None, settings: Settings
    ) -> Agent:
        inputs = self._inputs
        route = inputs.route or agent.modelRoute
        specs = {spec.name: spec for spec in gateway.spec.routes} if gateway else {}
        statuses = (
            {r.name: r for r in gateway.status.routes or ()} if gateway and gateway.status else {}
        )
        spec, status = specs.get(route) or RouteSpec(name=route), statuses.get(route)
        url = inputs.endpoint or (status and status.baseURL)
        api = inputs.api or (status and status.api) or spec.api
        if not url and statuses:
            message = f"the gateway serves no route {route!r}, only {', '.join(statuses)}"
            raise self._make_error("agentFleetRef", message)
        if not (url and api):
            flags = [("--endpoint URL", url), ("--api OpenAI|Anthropic", api)]
            missing_flags = " and ".join(flag for flag, value in flags if not value)
            message = (
                f"no ModelGateway status says how to reach route {route!r}; pass {missing_flags}"
            )
            if not inputs.no_agent_calls:
                raise self._make_error("agentFleetRef", message)
            self.warnings.append(message)
        rate_limit = spec.rateLimit and spec.rateLimit * settings.rate_limit_share
        return build_chat_agent(
            agent.name,
            api or "OpenAI",
            Endpoint(url or "", route, settings.timeout, settings.retries, rate_limit or None),
            inputs,
            settings,
            system_prompt=agent.systemPrompt or None,
            model=spec.crossRegionProfile or spec.modelId or route,
        )

    def _find_unique(self, kind: str, key_path: Sequence[str], value: str) -> Document | None:
        """Return the `kind` resource with `value` at `key_path`. Raises InputError if several
        match.
        """
        matches = [
            d
            for d in self._related_documents
            if get_nested_value(d, "kind") == kind and get_nested_value(d, *key_path) == value
        ]
        if len(matches) > 1:
            raise InputError(
                matches[1].format_error(key_path, f"another {kind} also has {value!r} at this key")
            )
        return matches[0] if matches else None

    def _make_error(self, key: str, message: str) -> InputError:
        return InputError(self._source.format_error(("spec", key), message))


def build_chat_agent(
    name: str,
    api: str,
    endpoint: Endpoint,
    inputs: Inputs,
    settings: Settings,
    system_prompt: str | None = None,
    model: str | None = None,
) -> Agent:
    """Build an agent for a chat endpoint, with the configured API key and token limit.

    Raises:
        InputError: `api` is unsupported or the endpoint's URL is invalid.
    """
    driver = DRIVERS_BY_API.get(api.lower())
    if not driver:
        raise InputError(f"--api must be OpenAI, Anthropic, Responses or A2A, not {api!r}")
    try:
        url = endpoint.url and validate_http_url(endpoint.url).rstrip("/")
    except ValueError as error:
        raise InputError(f"the agent's endpoint {error}") from None
    variable = inputs.api_key_env
    if variable is None and os.environ.get(API_KEY_VARIABLE):
        variable = API_KEY_VARIABLE
    credentials = [Credential(env=variable)] if variable else []
    if variable and driver == "anthropic":
        credentials.append(Credential("x-api-key", "", variable))
    elif variable and "?api-version=" in url:  # Azure's deployments read a key from this header
        credentials.append(Credential("api-key", "", variable))
    is_default_limit = not (inputs.max_tokens or "max_tokens" in settings.model_fields_set)
    endpoint = replace(
        endpoint, url=url, credentials=tuple(credentials), has_default_token_limit=is_default_limit
    )
    max_tokens = inputs.max_tokens or settings.max_tokens
    return Agent(name, driver, endpoint, system_prompt, model, {"max_tokens": max_tokens})


def get_nested_value(document: Document, *key_path: str) -> object:
    """Return the value at `key_path`, or None if it does not exist."""
    node = document.data
    for key in key_path:
        node = node.get(key) if isinstance(node, dict) else None
    return node
