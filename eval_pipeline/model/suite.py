"""A suite: its cases, the agents under test, the judges and the pass threshold."""

import hashlib
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal

import msgspec
from msgspec.structs import force_setattr, replace

from eval_pipeline.model.base import Frozen, Json
from eval_pipeline.model.case import Case
from eval_pipeline.model.case_summary import AgentNames, CaseSummary, summarize_cases
from eval_pipeline.model.chunked_cases import CaseHasher, ChunkedCases
from eval_pipeline.model.endpoint import Endpoint, Price
from eval_pipeline.model.requirements import Omissions
from eval_pipeline.model.transcript import Trial

DEFAULT_THRESHOLD = "0.85"
DEFAULT_CONCURRENCY = 128
RECORDED_DRIVER = "recorded"
"""The driver that takes replies from the cases and calls nothing."""

Strategy = Literal["max", "average", "majority_vote"]


class Agent(Frozen, frozen=True):
    name: str
    driver: str
    endpoint: Endpoint | None = None
    system_prompt: str | None = None
    model: str | None = None  # priced when the reply's own model id has no price
    settings: Json = {}  # specific to the driver
    default: bool = True  # False: tested only on the cases that name it
    variants: dict[str, Agent] = {}  # by case id, where a case overrides the above
    state_function: Json | None = None  # reads the final state; like a function agent's settings

    def is_selected_by(self, agent_names: AgentNames | None) -> bool:
        """Return whether a case whose `agents` is `agent_names` is tested on this agent."""
        return self.name in agent_names if agent_names else self.default


class Judge(Frozen, frozen=True):
    """A chat or embedding model. An empty `endpoint.url` means the provider's default URL."""

    id: str
    provider: str
    model: str
    endpoint: Endpoint = Endpoint("", timeout=300.0)
    parameters: Json = {}


class Panel(Frozen, frozen=True):
    """The judges of a suite, and the `strategy` that combines their scores."""

    judges: tuple[Judge, ...] = ()  # the first is the primary
    strategy: Strategy = "max"
    metrics: tuple[str, ...] | None = None  # None: the whole panel scores every judged metric
    embedding: Judge | None = None
    judged_variants: tuple[str, ...] = ()  # ids of rule metrics that the judges score instead

    def get_judges(self, metric: str) -> tuple[Judge, ...]:
        return self.judges if self.metrics is None or metric in self.metrics else self.judges[:1]


class Controls(Frozen, frozen=True):
    """Execution settings. These may change when an evaluation is resumed."""

    concurrency: int | None = None
    max_cost: Decimal | None = None
    stop_early: bool = False
    seed: int | None = None  # of the order in which `stop_early` samples; None: a new one
    reuse_judgements: bool = True  # False: call the judges again
    keep_judgements: bool = True  # False: do not cache new judgements for later evaluations
    shards: int | None = None  # of a Dagster run; None: it follows the suite's size
    workers: int | None = None  # local processes, each with one shard; None: this process alone


class Suite(Frozen, frozen=True, dict=True, gc=True):
    """A suite. `cases` is a tuple, or `ChunkedCases` if it is too large to hold in memory."""

    name: str
    cases: Sequence[Case]
    agents: tuple[Agent, ...]
    platform: str | None = None  # the store is partitioned by Platform
    namespace: str | None = None
    threshold: str = DEFAULT_THRESHOLD
    schedule: str | None = None
    repeats: int = 1
    panel: Panel = Panel()
    prices: dict[str, Price] = {}
    baseline: str | None = None  # an evaluation id, or `last-passed`
    margin: float | None = None  # the largest acceptable drop from the baseline
    controls: Controls = Controls()
    environment: Json = {}  # variables for judges and scripts, with secrets replaced
    outputs: Json = {}  # export settings, and the configuration that exports include
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # how the input was read, for `validate` to show
    simulator: Judge | None = None  # plays simulated users; None: the first judge
    tag_thresholds: dict[str, str] = {}  # the fraction of trials that must pass, by tag
    max_regressions: int | None = None  # replaces the baseline's significance tests
    # If set, `baseline` is this location too, until it is resolved to the id of its evaluation.
    # Only flags and project files set it, so a tenant cannot name a directory.
    baseline_directory: str | None = None
    omissions: Omissions = Omissions()

    def __post_init__(self) -> None:
        if isinstance(self.cases, list):  # msgspec decodes a Sequence as a list
            force_setattr(self, "cases", tuple(self.cases))

    @cached_property
    def summary(self) -> CaseSummary:
        """Aggregates of `cases`. For a suite from `get_chunk`, they cover that chunk alone."""
        if isinstance(self.cases, ChunkedCases):
            return self.cases.summary
        return summarize_cases(self.cases)

    @property
    def chunk_summaries(self) -> tuple[CaseSummary, ...]:
        """The summary of each chunk, in order."""
        if isinstance(self.cases, ChunkedCases):
            return self.cases.chunk_summaries
        return (self.summary,)

    @property
    def chunk_count(self) -> int:
        return len(self.cases.chunk_summaries) if isinstance(self.cases, ChunkedCases) else 1

    def replace_settings(self, **changes: Any) -> Suite:
        """Return a copy with `changes` to fields other than `cases`, which shares `summary`."""
        copy = replace(self, cases=self.cases, **changes)
        copy.__dict__["summary"] = self.summary
        return copy

    def get_chunk(self, index: int) -> Suite:
        """Return this suite with only the cases of chunk `index`, as a tuple.

        Each call decodes the chunk again. A suite whose cases are in memory is its own chunk 0.
        """
        if not isinstance(self.cases, ChunkedCases):
            return (self,)[index]
        chunk = replace(self, cases=self.cases.load_chunk(index))
        chunk.__dict__["summary"] = self.cases.chunk_summaries[index]
        return chunk

    def iter_chunks(self) -> Iterator[Suite]:
        """Yield `get_chunk(index)` for each chunk, in case order."""
        return map(self.get_chunk, range(self.chunk_count))

    def get_trials(self) -> Sequence[tuple[Trial, Agent, Case]]:
        """Return every planned trial with its agent and case, by agent, repeat and case.

        The result holds all cases in memory, so call this on the suites from `iter_chunks`.
        """
        return self._trials

    def count_trials(self, chunk_index: int | None = None) -> int:
        """Return the number of planned trials, in all or in one chunk, without reading cases."""
        summary = self.summary if chunk_index is None else self.chunk_summaries[chunk_index]
        return self.repeats * sum(
            case_count
            for agent_names, case_count in summary.planned_counts
            for agent in self.agents
            if agent.is_selected_by(agent_names)
        )

    def get_agents_in_use(self) -> list[Agent]:
        """Return each agent and agent variant that has a planned trial, in the order of `agents`.

        Cases are read only if an agent has variants, and then only once.
        """
        return list(self._agents_in_use)

    def get_simulator(self) -> Judge | None:
        """Return the model that plays simulated users, or None if none is needed or configured."""
        if not self.summary.has_simulations:
            return None
        return self.simulator or next(iter(self.panel.judges), None)

    def get_metric_ids(self) -> list[str]:
        return sorted(self.summary.check_counts)

    @cached_property
    def _trials(self) -> Sequence[tuple[Trial, Agent, Case]]:
        planned = [case for case in self.cases if case.is_planned]
        return [
            (Trial(agent.name, repeat, case.id), agent.variants.get(case.id, agent), case)
            for agent in self.agents
            for repeat in range(1, self.repeats + 1)
            for case in planned
            if (agent.name in case.agents if case.agents else agent.default)
        ]

    @cached_property
    def _agents_in_use(self) -> list[Agent]:
        if not any(agent.variants for agent in self.agents):
            selections = [agent_names for agent_names, _ in self.summary.planned_counts]
            return [agent for agent in self.agents if any(map(agent.is_selected_by, selections))]
        variants_by_agent: list[dict[int, Agent]] = [{} for _ in self.agents]
        for case in self.cases:
            for agent, variants in zip(self.agents, variants_by_agent, strict=True):
                if case.is_planned and agent.is_selected_by(case.agents):
                    variant = agent.variants.get(case.id, agent)
                    variants[id(variant)] = variant
        return [variant for variants in variants_by_agent for variant in variants.values()]

    @property
    def is_timed(self) -> bool:
        return self.summary.is_timed

    def compute_fingerprint(self) -> str:
        """Hash what is tested and how it is scored, excluding timeouts, retries and limits."""

        def strip_call_settings(endpoint: Endpoint | None) -> Endpoint | None:
            return endpoint and Endpoint(endpoint.url, endpoint.name)

        agents = [
            replace(agent, endpoint=strip_call_settings(agent.endpoint)) for agent in self.agents
        ]
        judges = [
            replace(judge, endpoint=strip_call_settings(judge.endpoint))
            for judge in self.panel.judges
        ]
        # `judged_variants` follows from the cases and judges, and older fingerprints lack it.
        panel = replace(self.panel, judges=tuple(judges), judged_variants=())
        if isinstance(self.cases, ChunkedCases):
            hasher = self.cases.get_hasher()
        else:
            hasher = CaseHasher()
            hasher.add_cases(self.cases)
        settings: list[object] = [agents, panel, self.threshold, self.repeats, self.prices]
        if model := self.get_simulator():
            settings.append(replace(model, endpoint=strip_call_settings(model.endpoint)))
        if self.tag_thresholds:  # fingerprints without them stay as earlier releases stored them
            settings.append(self.tag_thresholds)
        return hasher.compute_digest(settings)


def compute_digest(value: object) -> str:
    """Return a stable 32-digit hash of any JSON-encodable `value`."""
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()[:32]
