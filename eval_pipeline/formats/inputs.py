"""The options of an evaluation. Each field is both a CLI flag and a Python API argument."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from eval_pipeline.formats.agent_specs import AgentOption

API_KEY_VARIABLE = "EVAL_PIPELINE_API_KEY"


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The sources and options of an evaluation, as every interface passes them to `load_suites`."""

    files: Sequence[str] = ()
    system_config: str | None = None
    plugin: Sequence[str] = ()  # Python files or modules that register metrics and drivers

    # EvalSuite documents
    suite: str | None = None
    manifest: str | None = None
    endpoint: str | None = None
    api: str | None = None
    route: str | None = None
    api_key_env: str | None = None
    max_tokens: int | None = None

    # Lightspeed files
    eval_data: str | None = None
    tags: Sequence[str] = ()
    conv_ids: Sequence[str] = ()
    metrics: Sequence[str] = ()
    cache_warmup: bool = False

    # Tables
    frame: Any = None  # a pandas DataFrame, instead of a file
    agent: AgentOption | None = None
    judge: Sequence[str] = ()
    column: Mapping[str, str] = field(default_factory=dict)  # field name -> column header
    sheet: str | None = None

    # Traces
    traces: Sequence[str] = ()  # like `files`, but Dagster evaluates them day by day
    day: str | None = None
    sample: int | None = None
    start_date: str | None = None  # used by Dagster

    # Checks for every case
    rubric: str | None = None
    write_tools: Sequence[str] = ()
    forbidden_tools: Sequence[str] = ()
    max_tool_calls: int | None = None
    max_latency_ms: int | None = None
    max_cost_usd: str | float | Decimal | None = None

    # Any format
    name: str | None = None
    agent_python: str | None = None  # the interpreter of function agents
    simulator: str | None = None  # PROVIDER/MODEL or a judge's id
    state: str | Callable[..., Any] | None = None  # returns a conversation's final state
    only_failed: str | None = None  # an evaluation id
    pass_threshold: str | float | None = None
    concurrency: int | None = None
    workers: int | None = None
    shards: int | None = None  # used by Dagster
    timeout: float | None = None
    schedule: str | None = None
    repeat: int | None = None
    tag_threshold: Sequence[str] = ()  # each is TAG=X
    baseline: str | None = None
    margin: float | None = None
    max_regressions: int | None = None
    stop_early: bool = False
    seed: int | None = None
    max_cost: str | float | Decimal | None = None

    added_metrics: Sequence[str] = ()  # set by the Python API: the ids of callable metrics
    no_agent_calls: bool = False  # set by validate and rescore, which need no agent URL
    has_agent_replies: bool = False  # set by rescore, if the stored replies are an agent's

    @property
    def has_source(self) -> bool:
        paths = self.files, self.manifest, self.eval_data, self.traces
        return any(paths) or self.frame is not None
