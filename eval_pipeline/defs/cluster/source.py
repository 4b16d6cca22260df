"""Loading an EvalSuite from the cluster at the start of a run."""

import math
from collections.abc import Mapping

import dagster as dg
import tenacity

from eval_pipeline.cluster.api import ClusterError, KubernetesApi
from eval_pipeline.cluster.publishing import ORIGIN, build_labels
from eval_pipeline.cluster.resolution import Candidate, PendingError, resolve_suite
from eval_pipeline.cluster.result import sanitize_message
from eval_pipeline.cluster.settings import OperatorConfig
from eval_pipeline.cluster.status import find_validation_error
from eval_pipeline.cluster.target import Target
from eval_pipeline.defs.clock import Clock
from eval_pipeline.defs.cluster import runs
from eval_pipeline.defs.cluster.catalog import Catalog
from eval_pipeline.defs.runs import update_run_tags
from eval_pipeline.defs.source import LoadedSuite, SuiteSource
from eval_pipeline.defs.spec import SuiteSpec
from eval_pipeline.model import InputError, StoreError
from eval_pipeline.model.suite import compute_digest
from eval_pipeline.store import Store

LOAD_TIMEOUT_SECONDS = 600  # how long a run occupies its queue slot while it cannot start
POLL_INTERVAL_SECONDS = 5


class ClusterSource(SuiteSource):
    def __init__(
        self, api: KubernetesApi, operator: OperatorConfig, catalog: Catalog, clock: Clock
    ) -> None:
        self._clock = clock
        self._api, self._operator, self._catalog = api, operator, catalog
        self._max_runtime_seconds = operator.variables.run_deadline.total_seconds()

    def get_run_tags(self, spec: SuiteSpec) -> Mapping[str, str]:
        entry = self._catalog[spec.title]
        return {
            runs.UNPUBLISHED_TAG: self._operator.variables.shard,
            runs.ROUTE_TAG: entry.route_group,
            runs.PLATFORM_TAG: spec.platform or "",
            runs.get_version_tag(spec): entry.version,
            "dagster/max_runtime": str(math.ceil(self._max_runtime_seconds)),
        }

    def get_pool(self, spec: SuiteSpec) -> str:
        """A run launched from the asset graph is queued with this pool, but without job tags."""
        return f"route_{compute_digest(self._catalog[spec.title].route_group)[:12]}"

    def find_skip_reason(
        self, spec: SuiteSpec, context: dg.ScheduleEvaluationContext
    ) -> str | None:
        latest = runs.get_latest_run(context.instance, spec, "schedule")
        if reason := runs.find_wait_reason(
            context.instance, self._operator, latest, self._clock.time()
        ):
            return reason
        try:
            validation_error = find_validation_error(self._read_target(spec), self._operator)
        except (ClusterError, InputError) as error:
            return str(error)
        return sanitize_message(str(validation_error)) if validation_error else None

    def load_suite(
        self, spec: SuiteSpec, context: dg.AssetExecutionContext, *, calls_agents: bool
    ) -> LoadedSuite:
        """Retry while a dependency is pending or unreachable, for up to LOAD_TIMEOUT_SECONDS."""
        deadline = min(self._set_deadline(context), self._clock.time() + LOAD_TIMEOUT_SECONDS)

        def log_retry(state: tenacity.RetryCallState) -> None:
            context.log.warning(
                sanitize_message(f"Waiting: {state.outcome and state.outcome.exception()}")
            )

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type((PendingError, ClusterError, StoreError)),
            stop=lambda _: self._clock.time() + POLL_INTERVAL_SECONDS > deadline,
            wait=tenacity.wait_fixed(POLL_INTERVAL_SECONDS),
            sleep=self._clock.sleep,
            before_sleep=log_retry,
            reraise=True,
        )
        return retrying(self._load_once, spec, context, calls_agents)

    def _load_once(
        self, spec: SuiteSpec, context: dg.AssetExecutionContext, calls_agents: bool
    ) -> LoadedSuite:
        target, tags = self._read_target(spec), context.run.tags
        _add_run_tags(context, {runs.get_version_tag(spec): target.version})
        candidate = None
        if runs.CANDIDATE_TAG in tags:
            candidate = Candidate(
                tags[runs.CANDIDATE_TAG], tags.get(runs.CANDIDATE_API_TAG) or None
            )
        # Open the store here, so that its outage is retried by `load_suite` and uses no run retry.
        Store(self._operator.variables.store)
        suite, fingerprint = resolve_suite(target, self._operator, candidate)
        if not calls_agents:
            return LoadedSuite(suite, deployment=fingerprint)
        return LoadedSuite(suite, ORIGIN, build_labels(target, fingerprint, candidate), fingerprint)

    def _read_target(self, spec: SuiteSpec) -> Target:
        target = Target.read(self._api, spec.namespace or "", spec.name)
        if target is None:
            raise InputError(f"the EvalSuite {spec.title} has been deleted")
        return target

    def _set_deadline(self, context: dg.AssetExecutionContext) -> float:
        """Automatic retries share the first attempt's deadline. Run monitoring enforces it."""
        record = context.instance.get_run_record_by_id(context.run.run_id)
        start_time, tags = (record and record.start_time) or self._clock.time(), context.run.tags
        is_retry = "dagster/retry_number" in tags and runs.DEADLINE_TAG in tags
        deadline = (
            float(tags[runs.DEADLINE_TAG]) if is_retry else start_time + self._max_runtime_seconds
        )
        remaining_seconds = str(max(1, math.ceil(deadline - start_time)))
        _add_run_tags(
            context, {runs.DEADLINE_TAG: str(deadline), "dagster/max_runtime": remaining_seconds}
        )
        if is_retry and self._clock.time() >= deadline:
            raise InputError("the run has passed its deadline")
        return deadline


def _add_run_tags(context: dg.AssetExecutionContext, tags: dict[str, str]) -> None:
    update_run_tags(context.instance, context.run.run_id, tags)
