"""The system config's model, and validation across its sections."""

import logging
import re
from collections.abc import Collection, Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, SkipValidation

from eval_pipeline.formats.documents import Document
from eval_pipeline.formats.lightspeed.agent_sections import Agents, Api
from eval_pipeline.formats.lightspeed.fields import MetricId, PositiveInt, Seconds, Section
from eval_pipeline.formats.lightspeed.judge_sections import Embedding, JudgePanel, Llm, Pool
from eval_pipeline.formats.lightspeed.metric_options import (
    MetricOptions,
    list_metric_aliases,
    list_option_warnings,
)
from eval_pipeline.formats.lightspeed.storage import Backend, FileBackend
from eval_pipeline.formats.settings import SETTINGS_SECTION, Settings
from eval_pipeline.formats.validation import (
    ErrorCollector,
    LenientModel,
    format_suggestion,
    validate,
)
from eval_pipeline.model import InputError

EMPTY_SYSTEM_CONFIG = Document("system config", {})


def _validate_log_format(text: str) -> str:
    try:
        logging.Formatter(text).format(logging.makeLogRecord({"levelno": logging.INFO}))
    except TypeError as error:
        raise ValueError(error) from None
    return text


Level = Annotated[
    Literal["NOTSET", "DEBUG", "INFO", "WARN", "WARNING", "ERROR", "FATAL", "CRITICAL"],
    BeforeValidator(lambda level: str(level).upper()),
]
Graph = Literal["pass_rates", "score_distribution", "conversation_heatmap", "status_breakdown"]


class Core(Section):
    max_threads: Annotated[PositiveInt, Field(le=4096)] | None = None
    fail_on_invalid_data: bool = True
    skip_on_failure: bool = False
    cache_enabled: bool = True
    cache_base_dir: str = ".caches"


class QualityScore(Section):
    metrics: Annotated[list[MetricId], Field(min_length=1)]
    default: bool = False


class Visualization(Section):
    figsize: Annotated[list[Seconds], Field(min_length=2, max_length=2)] = [12, 8]
    dpi: Annotated[int, Field(ge=50)] = 300
    enabled_graphs: list[Graph] = []


class Logging(Section):
    source_level: Level = "INFO"
    package_level: Level = "WARNING"
    log_format: Annotated[str, AfterValidator(_validate_log_format)] = (
        "%(asctime)s - %(name)s - %(levelname)s - %(message)s"
    )
    show_timestamps: bool = True
    package_overrides: dict[str, Level] = {}


class _DefaultFlag(LenientModel):
    default: bool | None = None


class MetricsMetadata(Section):
    """Each metric's threshold and options. An entry is checked only if the run uses it."""

    turn_level: dict[str, SkipValidation[MetricOptions | None]] = {}
    conversation_level: dict[str, SkipValidation[MetricOptions | None]] = {}

    @property
    def ids(self) -> set[str]:
        return {*self.turn_level, *self.conversation_level}


class SystemConfig(Section):
    """How to evaluate: the agents, the judges, the metrics' settings and the exports."""

    model_config = ConfigDict(extra="ignore", title="System config")

    core: Core = Field(default_factory=Core)
    llm: Llm | None = None
    llm_pool: Pool | None = None
    judge_panel: JudgePanel | None = None
    embedding: Embedding = Field(default_factory=Embedding)
    metrics_metadata: MetricsMetadata = Field(default_factory=MetricsMetadata)
    quality_score: QualityScore | None = None
    visualization: Visualization = Field(default_factory=Visualization)
    logging: Logging | None = None
    environment: dict[str, str | None] = {}
    # Other modules validate these sections, choosing a model by their content.
    agents: SkipValidation[Agents | None] = None
    api: SkipValidation[Api | None] = None
    storage: SkipValidation[list[Backend] | None] = None
    output: SkipValidation[FileBackend | None] = None
    eval_pipeline: SkipValidation[Settings | None] = None


def read_system(document: Document) -> SystemConfig:
    """Parse a system config. Raises InputError listing every error found."""
    data: Any = document.data
    if not isinstance(data, dict):
        raise InputError(document.format_error((), "a system config is a mapping of sections"))
    errors = ErrorCollector()
    for key in data:
        hint = key not in SystemConfig.model_fields and _suggest_section(key, data.keys())
        if hint and not format_suggestion(
            key, [SETTINGS_SECTION]
        ):  # read_settings reports that typo
            errors.append(document.format_error([key], f"unknown key{hint}"))
    with errors:
        system = validate(document, SystemConfig)
        errors.extend(_find_panel_errors(document, system))
        errors.extend(_find_quality_errors(document, system))
    errors.raise_if_any()
    return system


def list_default_metrics(document: Document, system: SystemConfig, level: str) -> list[str]:
    """Return the metric ids that run at `level` if the data lists none, in file order."""
    if not getattr(system.metrics_metadata, level):
        return []
    entries = validate(
        document.get_subdocument("metrics_metadata", level), dict[str, _DefaultFlag | None]
    )
    quality = system.quality_score
    forced_ids = quality.metrics if quality and quality.default else ()
    return [id for id, entry in entries.items() if id in forced_ids or (entry and entry.default)]


def iter_system_warnings(document: Document, system: SystemConfig) -> Iterator[str]:
    """Yield a warning for each section or key that is unknown, ignored or deprecated."""
    for key, value in document.data.items():
        if key not in SystemConfig.model_fields:
            yield document.format_error([key], "unknown section, ignored")
        elif (replacement := {"api": "agents", "output": "storage"}.get(key)) and value:
            if document.data.get(replacement) is not None:
                yield document.format_error(
                    [key], f"ignored, because there is also `{replacement}`"
                )
    if system.llm and system.llm.parameters and not system.judge_panel:
        yield document.format_error(
            ["llm", "parameters"], "ignored; set them on a model of llm_pool"
        )
    if system.llm and system.llm_pool and not system.judge_panel:
        yield document.format_error(
            ["llm_pool"], "ignored, because there is `llm` and no judge_panel"
        )
    for level in "turn_level", "conversation_level":
        if getattr(system.metrics_metadata, level):
            yield from list_option_warnings(document.get_subdocument("metrics_metadata", level))
    pool = system.llm_pool and system.llm_pool.defaults
    for name, section in ("llm", system.llm), ("llm_pool", pool), ("embedding", system.embedding):
        if section and section.model_fields_set & {"cache_enabled", "cache_dir"}:
            yield document.format_error(
                [name], "its cache keys are deprecated; use core.cache_enabled"
            )


def _suggest_section(key: str, present_keys: Collection[str]) -> str:
    """Suggest a section for `key`, unless it is a copy such as `storage_old` beside `storage`."""
    words = re.split(r"[-_.]", key)
    sections = [
        name for name in SystemConfig.model_fields if name not in present_keys or name not in words
    ]
    return format_suggestion(key, sections)


def _find_panel_errors(document: Document, system: SystemConfig) -> Iterator[str]:
    judges = system.judge_panel.judges if system.judge_panel else []
    models = system.llm_pool.models if system.llm_pool else {}
    for index, id in enumerate(judges):
        key_path = "judge_panel", "judges", index
        if id not in models:
            yield document.format_error(
                key_path, f"{id!r} is not in llm_pool{format_suggestion(id, models)}"
            )


def _find_quality_errors(document: Document, system: SystemConfig) -> Iterator[str]:
    ids = system.quality_score.metrics if system.quality_score else []
    declared = system.metrics_metadata.ids
    for index, id in enumerate(ids):
        key_path = "quality_score", "metrics", index
        if declared.isdisjoint(list_metric_aliases(id)):
            hint = format_suggestion(id, declared)
            yield document.format_error(key_path, f"{id} is not in metrics_metadata{hint}")
        elif id in ids[:index]:
            yield document.format_error(key_path, f"{id} is listed twice")
