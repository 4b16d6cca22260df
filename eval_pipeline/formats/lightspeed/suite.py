"""Builds a Suite from a system config and an evaluation data file."""

from collections.abc import Iterator

from msgspec.structs import replace

from eval_pipeline.formats.chunking import collect_cases
from eval_pipeline.formats.documents import Document, read_document
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.lightspeed.agent_resolver import AgentResolver
from eval_pipeline.formats.lightspeed.cases import CaseReader
from eval_pipeline.formats.lightspeed.dataset_stream import DatasetStream
from eval_pipeline.formats.lightspeed.environment import configure_logging, export_environment
from eval_pipeline.formats.lightspeed.fields import ID_TYPO_SIMILARITY, format_typo_hint
from eval_pipeline.formats.lightspeed.judge_sections import Llm
from eval_pipeline.formats.lightspeed.metric_resolver import MetricResolver
from eval_pipeline.formats.lightspeed.outputs import build_outputs, dump_agent_configs
from eval_pipeline.formats.lightspeed.panel import apply_core_settings, build_panel
from eval_pipeline.formats.lightspeed.selection import Selection
from eval_pipeline.formats.lightspeed.storage import read_storage
from eval_pipeline.formats.lightspeed.system import (
    EMPTY_SYSTEM_CONFIG,
    SystemConfig,
    iter_system_warnings,
    read_system,
)
from eval_pipeline.formats.naming import derive_suite_name
from eval_pipeline.formats.refusal_judges import assign_refusal_judges
from eval_pipeline.formats.settings import read_settings
from eval_pipeline.formats.validation import ErrorCollector
from eval_pipeline.metrics import find_metric
from eval_pipeline.metrics.registry import list_metric_ids
from eval_pipeline.model import Case, Controls, InputError, Json, Suite

_DRIVERS_WITHOUT_ATTACHMENTS = (
    "infer",
    "responses",
    "openai",
    "anthropic",
    "openai_responses",
    "a2a",
    "agentic_run",
    "function",
)


def read_lightspeed(inputs: Inputs) -> Suite:
    """Return the suite for `inputs.eval_data`, and export the system config's `environment`.

    Raises:
        InputError: A file is invalid. It lists every error found.
    """
    assert inputs.eval_data
    errors, document = ErrorCollector(), EMPTY_SYSTEM_CONFIG
    with errors:
        document = (
            read_document(inputs.system_config) if inputs.system_config else EMPTY_SYSTEM_CONFIG
        )
        system = read_system(document)
        environment = export_environment(document, system)
        metric_resolver = MetricResolver(document, system, inputs.metrics)
    if isinstance(document.data, dict):
        with errors:
            settings = read_settings(document)
        with errors:
            agent_resolver = AgentResolver(document)
        with errors:
            storage = read_storage(document)
    source = str(inputs.eval_data)
    stream, selection = DatasetStream(source), Selection(source, inputs)
    if errors:  # report the data file's errors with those of the system config
        with errors:
            for dataset in stream.iter_batches():
                selection.select_indexes(dataset)
            selection.require_conversations()
        errors.raise_if_any()

    reader = CaseReader(source, metric_resolver, system.core, live=agent_resolver.live)
    agent_configs: Json = {}

    def iter_cases() -> Iterator[Case]:
        for dataset in stream.iter_batches():
            cases = reader.read_cases(dataset, selection.select_indexes(dataset))
            agent_resolver.assign_agents(dataset, cases)
            agent_configs.update(dump_agent_configs(dataset))
            yield from cases.values()

    suite = Suite("", collect_cases(iter_cases()), ())
    selection.require_conversations()
    errors += reader.fatal_errors + (reader.data_errors if system.core.fail_on_invalid_data else [])
    if not reader.fatal_errors:
        with errors:
            selection.require_metrics(suite.summary, system.metrics_metadata.ids)
    with errors:
        suite = suite.replace_settings(agents=agent_resolver.resolve_agents(settings))
    with errors:
        suite = _attach_panel(suite, document, system)
    with errors:
        outputs = build_outputs(
            system, agent_resolver, storage, source, stream.metadata, agent_configs
        )
    errors.raise_if_any()

    if system.logging:
        configure_logging(system.logging)
    agents = [agent.name for agent in suite.agents] if agent_resolver.live else []
    offline_notes = (
        [] if agent_resolver.live else ["offline    the responses are taken from the data file"]
    )
    return suite.replace_settings(
        name=derive_suite_name(inputs.eval_data, agents, inputs),
        repeats=agent_resolver.repeats,
        prices=settings.build_price_table(),
        controls=apply_core_settings(Controls(settings.concurrency, settings.max_cost), system),
        environment=environment,
        outputs=outputs,
        omissions=selection.omitted.build_omissions(
            has_omitted_checks=metric_resolver.has_omitted_metrics
        ),
        warnings=(
            *iter_system_warnings(document, system),
            *suite.warnings,
            *selection.warnings,
            *reader.iter_warnings(),
            *(dict.fromkeys(_iter_attachment_warnings(suite)) if agent_resolver.live else ()),
        ),
        notes=(*offline_notes, *selection.notes),
    )


def _attach_panel(suite: Suite, document: Document, system: SystemConfig) -> Suite:
    """Return `suite` with its judges. Invalid judge settings only warn if no metric needs one."""
    active_ids = suite.get_metric_ids()
    try:
        panel = build_panel(document, system, default_llm=Llm())
    except InputError as error:
        if any(metric.judged or metric.variant for id in active_ids if (metric := find_metric(id))):
            raise
        return suite.replace_settings(warnings=tuple(error.problems))
    known_ids = {*active_ids, *list_metric_ids(), *system.metrics_metadata.ids}
    enabled_ids = system.judge_panel and system.judge_panel.enabled_metrics
    ErrorCollector(
        document.format_error(["judge_panel", "enabled_metrics", index], f"unknown metric{hint}")
        for index, id in enumerate(enabled_ids or ())
        if id not in known_ids
        and not find_metric(id)
        and (hint := format_typo_hint(id, active_ids, ID_TYPO_SIMILARITY))
    ).raise_if_any()
    return assign_refusal_judges(suite.replace_settings(panel=panel), build_panel(document, system))


def _iter_attachment_warnings(suite: Suite) -> Iterator[str]:
    agents = [a for agent in suite.agents for a in (agent, *agent.variants.values())]
    if not any(agent.driver in _DRIVERS_WITHOUT_ATTACHMENTS for agent in agents):
        return
    cases = collect_cases(case for case in suite.cases if any(t.attachments for t in case.turns))
    for agent in replace(suite, cases=cases).get_agents_in_use():
        if agent.driver in _DRIVERS_WITHOUT_ATTACHMENTS:
            yield f"agent {agent.name} is sent no attachments: {agent.driver} does not support them"
