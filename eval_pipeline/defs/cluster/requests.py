"""The sensor that run_requests a run for each EvalRequest, in order of creation."""

import contextlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import dagster as dg

from eval_pipeline.cluster.api import REQUESTS, SUITES, ConflictError, KubernetesApi
from eval_pipeline.cluster.discovery import ClusterSnapshot
from eval_pipeline.cluster.requests import REQUEST_RETENTION, EvalRequest
from eval_pipeline.cluster.resolution import PendingError, validate_candidate
from eval_pipeline.cluster.settings import OperatorConfig
from eval_pipeline.cluster.status import find_validation_error
from eval_pipeline.cluster.target import Target
from eval_pipeline.defs.clock import Clock
from eval_pipeline.defs.cluster import runs
from eval_pipeline.defs.cluster.catalog import Catalog
from eval_pipeline.defs.cluster.ticks import process_items
from eval_pipeline.model import InputError

# One message for both causes, so that a tenant cannot discover other tenants' suites.
_REFUSAL_MESSAGE = "there is no such EvalSuite, or it may not be requested from this namespace"


def build_request_sensor(
    api: KubernetesApi,
    operator: OperatorConfig,
    catalog: Catalog,
    jobs: Sequence[Any],
    clock: Clock,
) -> dg.SensorDefinition:
    @dg.sensor(
        name=runs.REQUEST_SENSOR,
        jobs=jobs or None,
        minimum_interval_seconds=5,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Launches the runs for EvalRequests: one at a time for each suite, oldest first."""
        now = clock.time()
        requests = [EvalRequest(resource) for resource in api.list(REQUESTS)]
        queues: dict[tuple[str, str], list[EvalRequest]] = {}
        for request in sorted(requests, key=lambda request: request.get_age(now), reverse=True):
            if request.is_open:
                queues.setdefault(request.suite, []).append(request)
        dispatcher = _RequestDispatcher(api, operator, catalog, context.instance, now)
        errors = (
            process_items(queues.values(), dispatcher.process_queue)
            if queues and dispatcher.snapshot
            else []
        )
        expired = [
            r
            for r in requests
            if r.get_age(now)
            > (REQUEST_RETENTION + r.start_timeout if r.is_open else REQUEST_RETENTION)
        ]
        errors += process_items(expired, lambda request: api.delete(REQUESTS, request.resource))
        if errors and not dispatcher.run_requests:
            raise dg.Failure("\n".join(dict.fromkeys(errors)))
        return dg.SensorResult(
            dispatcher.run_requests, None if dispatcher.run_requests else "Nothing to launch."
        )

    return sensor


class _RequestDispatcher:
    """Updates the open requests in one sensor tick, and collects the runs to launch."""

    def __init__(
        self,
        api: KubernetesApi,
        operator: OperatorConfig,
        catalog: Catalog,
        instance: dg.DagsterInstance,
        now: float,
    ) -> None:
        self._now = now
        self._api, self._operator, self._catalog, self._instance = api, operator, catalog, instance
        self.run_requests: list[dg.RunRequest] = []

    @cached_property
    def snapshot(self) -> ClusterSnapshot:
        return ClusterSnapshot(self._api, self._operator.variables)

    def process_queue(self, queue: Sequence[EvalRequest]) -> None:
        """Authorize and dispatch `queue`, which contains the open requests for one suite."""
        target = self.snapshot.targets.get(queue[0].suite)
        suite = target.suite if target else self._api.get(SUITES, *queue[0].suite)
        authorized = []
        for request in queue:
            if request.status.get("phase") == "Running":
                continue  # the publishing sensor closes it
            if not (suite and request.is_authorized_for(suite, self._operator.variables)):
                self._update_status(request, "Refused", _REFUSAL_MESSAGE)
            elif target:  # otherwise another shard serves the suite
                authorized.append(request)
        if target and authorized:
            self._dispatch_in_order(target, authorized)

    def _dispatch_in_order(self, target: Target, queue: Sequence[EvalRequest]) -> None:
        entry, error = (
            self._catalog.get(target.title),
            find_validation_error(target, self._operator),
        )
        latest = runs.get_latest_run(self._instance, entry.spec, "request") if entry else None
        wait_reason = runs.find_wait_reason(self._instance, self._operator, latest, self._now)
        if not entry or entry.version != target.version:
            wait_reason = "the suite is being loaded"
        for request in queue:
            if latest and latest.dagster_run.tags.get(runs.REQUEST_TAG) == request.key:
                self._update_status(
                    request, "Running", f"in Dagster run {latest.dagster_run.run_id}"
                )
            elif candidate_error := self._validate_candidate(request, target):
                self._update_status(request, "Refused", candidate_error)
            elif error and not isinstance(error, PendingError):
                self._update_status(request, "Invalid", str(error))
            elif request.get_age(self._now) > request.start_timeout:
                self._update_status(
                    request, "Expired", f"no run could be launched: {error or wait_reason}"
                )
            elif error or wait_reason or not entry:
                self._update_status(request, "Waiting", str(error or wait_reason))
            else:
                job = entry.spec.job_name
                self.run_requests.append(
                    dg.RunRequest(request.key, job_name=job, tags=_build_run_tags(request))
                )
                wait_reason = "an earlier request is being launched"

    def _validate_candidate(self, request: EvalRequest, target: Target) -> str | None:
        try:
            if request.candidate:
                validate_candidate(request.candidate, target, self._operator)
        except InputError as error:
            return str(error)
        return None

    def _update_status(self, request: EvalRequest, phase: str, message: str) -> None:
        with contextlib.suppress(ConflictError):
            request.update_status(self._api, phase, message)


def _build_run_tags(request: EvalRequest) -> dict[str, str]:
    tags = {runs.REQUEST_TAG: request.key}
    if candidate := request.candidate:
        tags |= {
            runs.CANDIDATE_TAG: candidate.endpoint,
            runs.CANDIDATE_API_TAG: candidate.api or "",
        }
    return tags
