"""The fields of a suite that its Dagster definitions need, and the names derived from them."""

import re
from collections.abc import Sequence
from typing import Literal, Self

import dagster as dg

from eval_pipeline.engine.shard_limits import find_single_shard_reason
from eval_pipeline.model import Frozen, Suite
from eval_pipeline.model.suite import compute_digest

Stage = Literal["manifest", "responses", "metric_scores", "judge_aggregate", "score", "rescored"]
STAGE_ORDER: Sequence[Stage] = "manifest", "responses", "metric_scores", "judge_aggregate", "score"
CHECK_NAME = "meets_threshold"
FAILED_CHECK_PREFIX = "failed-check/"
MERGE_OP = "merge"  # the last op in the graph of a sharded asset

MIN_CHUNKS_PER_SHARD = 2  # by default; a smaller shard saves less time than its process costs
MAX_SLUG_LENGTH = 50  # used in tag keys and Kubernetes labels, which allow 63 characters
_PLAIN_NAME = re.compile(r"[A-Za-z0-9]+([_-][A-Za-z0-9]+)*")
_KEY_PART = re.compile(r"[A-Za-z0-9_.-]+")


def build_slug(path: Sequence[str]) -> str:
    """Join `path` into a Dagster name, which may contain only `[A-Za-z0-9_]`."""
    slug = "__".join(re.sub(r"[^A-Za-z0-9]", "_", part) for part in path)
    if len(slug) <= MAX_SLUG_LENGTH and all(map(_PLAIN_NAME.fullmatch, path)):
        return slug
    # No plain name produces three underscores, so this cannot collide with another slug.
    return f"{slug[: MAX_SLUG_LENGTH - 19]}___{compute_digest(path)[:16]}"


def _is_sharded(suite: Suite) -> bool:
    if suite.controls.shards is not None:
        return suite.controls.shards > 1
    is_large = suite.chunk_count // MIN_CHUNKS_PER_SHARD > 1
    return is_large and not find_single_shard_reason(suite, collect=True)


def get_node_name(step_key: str) -> str:
    """Return the `SuiteSpec.get_step_name` of the asset that the step `step_key` belongs to."""
    return step_key.partition(".")[0]


class SuiteSpec(Frozen, frozen=True):
    """Contains no cases, so it is small enough for the state that every run embeds."""

    name: str
    metrics: tuple[str, ...]  # the partitions of `metric_scores`
    namespace: str | None = None
    platform: str | None = None
    schedule: str | None = None
    is_sharded: bool = False  # whether `responses` and `metric_scores` fan out

    @classmethod
    def from_suite(cls, suite: Suite) -> Self:
        metrics = tuple(suite.get_metric_ids())
        is_sharded = _is_sharded(suite)
        return cls(suite.name, metrics, suite.namespace, suite.platform, suite.schedule, is_sharded)

    def matches_suite(self, suite: Suite) -> bool:
        return (suite.platform, suite.name) == (self.platform, self.name)

    @property
    def path(self) -> tuple[str, ...]:
        scope = self.namespace or self.platform
        return (scope, self.name) if scope else (self.name,)

    @property
    def title(self) -> str:
        return "/".join(self.path)

    @property
    def slug(self) -> str:
        """The base of the job and group names."""
        return build_slug(self.path)

    @property
    def job_name(self) -> str:
        return f"{self.slug}_job"

    @property
    def partitions(self) -> list[str]:
        return sorted(set(self.metrics)) or ["assert:answered"]

    @property
    def evaluation_tag(self) -> str:
        """The run tag that holds the evaluation's id. One run can cover several suites."""
        return f"evaluation/{self.slug}"

    @property
    def failed_check_tag(self) -> str:
        """The run tag that holds the id of the run in which the threshold check failed."""
        return FAILED_CHECK_PREFIX + self.slug

    @property
    def aggregated_tag(self) -> str:
        """The run tag that holds the run and the evaluation whose results a merge step stored."""
        return f"aggregated/{self.slug}"

    def get_plan_tag(self, stage: Stage) -> str:
        """Return the key of the run tag that holds the id of the shard plan of `stage`."""
        return f"{'collect' if stage == 'responses' else 'score'}-plan/{self.slug}"

    def get_asset_key(self, stage: Stage) -> dg.AssetKey:
        is_valid_key = all(map(_KEY_PART.fullmatch, self.path))
        return dg.AssetKey([*self.path, stage] if is_valid_key else [self.slug, stage])

    def get_step_name(self, stage: Stage) -> str:
        return f"{self.slug}__{stage}"
