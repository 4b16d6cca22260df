"""The interface through which a run loads its suite, from files or from a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

import dagster as dg

from eval_pipeline.defs.spec import SuiteSpec
from eval_pipeline.model import Suite


@dataclass(frozen=True)
class LoadedSuite:
    """The current suite, with the origin and labels for an evaluation created from it."""

    suite: Suite
    origin: str = "dagster"
    labels: Mapping[str, str] = field(default_factory=dict)
    deployment: str | None = None  # the fingerprint of the cluster's resources
    has_stable_urls: bool = True  # False if each process serves the agents on its own port


class SuiteSource(ABC):
    @abstractmethod
    def load_suite(
        self, spec: SuiteSpec, context: dg.AssetExecutionContext, *, calls_agents: bool
    ) -> LoadedSuite:
        """Read the suite, once in each run. `calls_agents` is False if the run only scores.

        An InputError fails the run, and Dagster does not retry it.
        """

    def prepare_shard(self, spec: SuiteSpec) -> bool:
        """Load the suite's plugins and variables, but no case. False: call `load_suite` instead."""
        return False

    def get_run_tags(self, spec: SuiteSpec) -> Mapping[str, str]:
        """Return additional tags for the suite's runs."""
        return {}

    def get_pool(self, spec: SuiteSpec) -> str | None:
        """Return the concurrency pool of the step that calls the agents."""
        return None

    def find_skip_reason(
        self, spec: SuiteSpec, context: dg.ScheduleEvaluationContext
    ) -> str | None:
        """Return why a due tick should not launch a run, or None if it should."""
        return None
