"""Builds `Suite.outputs`: the configuration that exports need, as JSON with secrets redacted."""

from eval_pipeline.formats.lightspeed.agent_resolver import AgentResolver
from eval_pipeline.formats.lightspeed.dataset import Dataset, DatasetMetadata
from eval_pipeline.formats.lightspeed.judge_sections import Llm
from eval_pipeline.formats.lightspeed.system import Logging, SystemConfig
from eval_pipeline.formats.yaml_tree import resolve_scalar_types
from eval_pipeline.model import Json
from eval_pipeline.transport.secrets import redact_secrets

_EXPORTED_SECTIONS = {
    "core",
    "llm_pool",
    "judge_panel",
    "embedding",
    "quality_score",
    "visualization",
}


def build_outputs(
    system: SystemConfig,
    agent_resolver: AgentResolver,
    storage: list[Json],
    data_file: str,
    metadata: DatasetMetadata | None,
    agent_configs: Json,
) -> Json:
    """Return the suite's `outputs`. `agent_configs` is the union of each `dump_agent_configs`."""
    sections = system.model_dump(include=_EXPORTED_SECTIONS) | {
        "llm": (system.llm or Llm()).model_dump(),
        "logging": (system.logging or Logging()).model_dump(),
        "metrics_metadata": resolve_scalar_types(dict(system.metrics_metadata)),
        "storage": storage,
        **agent_resolver.dump_sections(),
    }
    return {
        "storage": storage,
        "visualization": sections["visualization"],
        "quality_score": sections["quality_score"],
        "configuration": redact_secrets(sections),
        "data_file": data_file,
        "dataset_metadata": metadata and redact_secrets(metadata.model_dump()),
        "agent_configs": agent_configs,
        "live": agent_resolver.live,
    }


def dump_agent_configs(dataset: Dataset) -> Json:
    """Return each `agent_config` in `dataset` by conversation id, with secrets redacted."""
    return {
        spec.conversation_group_id: redact_secrets(resolve_scalar_types(spec.agent_config))
        for spec in dataset.conversations.values()
        if spec.agent_config
    }
