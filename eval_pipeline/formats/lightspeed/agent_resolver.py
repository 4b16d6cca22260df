"""Resolves which agents run on which conversations, and their settings."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace as replace_dataclass
from typing import Any, get_args

from msgspec.structs import replace

from eval_pipeline.agents import find_driver
from eval_pipeline.formats.documents import Document
from eval_pipeline.formats.lightspeed.agent_sections import (
    AGENT_MODELS_BY_TYPE,
    AgentDefinition,
    Agents,
    Api,
    CustomAgent,
    EndpointType,
    HttpAgent,
)
from eval_pipeline.formats.lightspeed.agents import build_agent, merge_agent_layers
from eval_pipeline.formats.lightspeed.dataset import Dataset
from eval_pipeline.formats.settings import Settings
from eval_pipeline.formats.validation import ErrorCollector, format_suggestion, validate
from eval_pipeline.model import Agent, Case, InputError, Json
from eval_pipeline.model.suite import RECORDED_DRIVER

LEGACY_AGENT_NAME = "http_api"
_BUILT_IN_KEYS = {key for kind in AGENT_MODELS_BY_TYPE.values() for key in kind.model_fields} - {
    "type"
}


class AgentResolver:
    """The system config's agents. If none is defined or they are disabled, the run is offline."""

    def __init__(self, system: Document) -> None:
        self._system = system
        self._definitions: dict[str, Document] = {}
        self._model_classes: dict[str, type[AgentDefinition]] = {}
        self._shared_config: Document | None = None
        self._default_names: list[str] = []
        self.live, self.repeats = False, 1
        self._section: Agents | None = None
        if system.data.get("agents") is not None:
            self._read_agents(system.get_subdocument("agents"))
        elif system.data.get("api") is not None:
            self.live = validate(system.get_subdocument("api"), Api).enabled
            self._definitions[LEGACY_AGENT_NAME], self._model_classes[LEGACY_AGENT_NAME] = (
                system.get_subdocument("api"),
                Api,
            )
            self._default_names = [LEGACY_AGENT_NAME]
        self._overrides: dict[str, dict[str, Document]] = {name: {} for name in self._default_names}
        self._used_names: set[str] = set()
        self._case_errors = ErrorCollector()

    def assign_agents(self, dataset: Dataset, cases: Mapping[int, Case]) -> None:
        """Record the agents and overrides of `cases`, which are keyed by index in `dataset`."""
        for index, case in cases.items() if self.live else ():
            with self._case_errors:
                names = self._get_agent_names(case, dataset.document, index)
                self._used_names.update(names if case.is_planned else ())
                for name in names:
                    self._overrides.setdefault(name, {})
                if dataset.conversations[index].agent_config:
                    config = dataset.document.get_subdocument(index, "agent_config")
                    for name, layer in self._split_config(config, names).items():
                        self._overrides[name][case.id] = layer

    def resolve_agents(self, settings: Settings) -> tuple[Agent, ...]:
        """Return the default agents, then the others that `assign_agents` found, if in use.

        Raises:
            InputError: An agent is undefined or its settings are invalid.
        """
        if not self.live:
            return (Agent(RECORDED_DRIVER, RECORDED_DRIVER),)
        errors, agents = ErrorCollector(self._case_errors), []
        for name in filter(self._used_names.__contains__, self._overrides):
            with errors:
                agents.append(self._build_agent(name, self._overrides[name], settings))
        errors.raise_if_any()
        return tuple(agents)

    def dump_sections(self) -> Json:
        """Return the `api` and `agents` sections, with defaults applied and secrets concealed."""
        definitions = {
            name: merge_agent_layers(
                self._model_classes[name], self._get_base_layers(name)
            ).model_dump(warnings=False)
            for name in self._definitions
        }
        default = (
            self._section.default.model_dump(exclude={"agent_config"}) if self._section else {}
        )
        legacy = None if self._section else definitions.get(LEGACY_AGENT_NAME)
        return {
            "api": legacy or HttpAgent().model_dump() | {"enabled": self.live},
            "agents": {
                "enabled": self.live,
                "default": default | {"agent": self._default_names},
                "agents": definitions,
            },
        }

    def _read_agents(self, document: Document) -> None:
        self._section = section = validate(document, Agents)
        errors = ErrorCollector()
        inline_paths = [(name,) for name in section.model_extra or ()]
        for key_path in [*inline_paths, *(("agents", name) for name in section.agents)]:
            with errors:
                self._add_definition(key_path[-1], document.get_subdocument(*key_path))
        errors.raise_if_any()
        names = list(self._definitions)
        self._default_names = section.default.agent or (names if len(names) == 1 else [])
        if section.enabled and not names and "enabled" in section.model_fields_set:
            message = "is true, but no agent is defined; define one, or set it to false"
            raise InputError(document.format_error(["enabled"], message))
        if section.enabled:
            self._require_defined(self._default_names, document, ["default", "agent"])
        if section.default.agent_config:
            self._shared_config = document.get_subdocument("default", "agent_config")
            self._split_config(self._shared_config, names)
        self.live = section.enabled and bool(names)
        self.repeats = section.default.repeat if self.live else 1

    def _add_definition(self, name: str, document: Document) -> None:
        kind = document.data.get("type") if isinstance(document.data, dict) else None
        if name in self._definitions:
            raise InputError(document.format_error((), "this agent is defined twice"))
        if not isinstance(kind, str):
            hint = format_suggestion(name, Agents.model_fields) or ", such as `type: http_api`"
            raise InputError(document.format_error((), f"an agent must have a type{hint}"))
        if kind in (*get_args(EndpointType), RECORDED_DRIVER):
            replacement = (
                "enabled: false"
                if kind == RECORDED_DRIVER
                else f"http_api with endpoint_type: {kind}"
            )
            raise InputError(
                document.format_error(["type"], f"is not an agent type; write {replacement}")
            )
        validate(document, AGENT_MODELS_BY_TYPE.get(kind, CustomAgent))
        self._definitions[name], self._model_classes[name] = (
            document,
            AGENT_MODELS_BY_TYPE.get(kind, CustomAgent),
        )

    def _get_agent_names(self, case: Case, data: Document, index: int) -> Sequence[str]:
        if not (case.agents or self._default_names) and case.is_planned:
            message = f"names no agent, and {self._system.source} has no agents.default.agent"
            raise InputError(data.format_error([index], message))
        self._require_defined(case.agents or (), data, [index, "agent"])
        return case.agents or self._default_names

    def _require_defined(self, names: Iterable[str], document: Document, key_path: Any) -> None:
        ErrorCollector(
            document.format_error(
                key_path, f"no agent is named {n!r}{format_suggestion(n, self._definitions)}"
            )
            for n in names
            if n not in self._definitions
        ).raise_if_any()

    def _split_config(self, config: Document, names: Sequence[str]) -> dict[str, Document]:
        """Split an `agent_config`, flat or keyed by agent, into a layer for each of `names`."""
        data = config.data
        if all(key in self._definitions and isinstance(data[key], dict | None) for key in data):
            return {name: config.get_subdocument(name) for name in names if data.get(name)}
        if not any(self._model_classes[name] is CustomAgent for name in names):
            known_keys = [*_BUILT_IN_KEYS, *self._definitions]
            ErrorCollector(
                config.format_error([key], "settings cannot be mixed with agent names")
                if key in self._definitions
                else config.format_error([key], f"unknown key{format_suggestion(key, known_keys)}")
                for key in data
                if key not in _BUILT_IN_KEYS
            ).raise_if_any()
        layers = {}
        for name in names:
            kind = self._model_classes[name]
            keys = data if kind is CustomAgent else kind.model_fields
            layers[name] = replace_dataclass(config, data={k: data[k] for k in data if k in keys})
        return layers

    def _get_base_layers(self, name: str) -> list[Document]:
        shared = (
            self._split_config(self._shared_config, list(self._definitions))
            if self._shared_config
            else {}
        )
        return [layer for layer in (shared.get(name), self._definitions[name]) if layer]

    def _build_agent(
        self, name: str, overrides: Mapping[str, Document], settings: Settings
    ) -> Agent:
        kind, layers, errors = (
            self._model_classes[name],
            self._get_base_layers(name),
            ErrorCollector(),
        )
        if kind is CustomAgent:
            self._require_driver(self._definitions[name])
        agent, variants = build_agent(name, kind, layers, settings), {}
        for case, layer in overrides.items():
            with errors:
                variants[case] = build_agent(name, kind, [*layers, layer], settings)
        errors.raise_if_any()
        return replace(agent, default=name in self._default_names, variants=variants)

    def _require_driver(self, definition: Document) -> None:
        kind = definition.data["type"]
        try:
            find_driver(kind)
        except InputError:
            hint = (
                format_suggestion(kind, AGENT_MODELS_BY_TYPE)
                or "; load your own driver with --plugin"
            )
            raise InputError(
                definition.format_error(["type"], f"unknown type {kind!r}{hint}")
            ) from None
