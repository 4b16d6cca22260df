"""The run launcher that the Helm chart configures."""

from typing import Any

import dagster as dg

# Private: a launcher's health check must return these types, which Dagster does not export.
from dagster._core.launcher import CheckRunHealthResult, WorkerStatus
from dagster_k8s import K8sRunLauncher
from dagster_k8s.container_context import K8sContainerContext
from dagster_k8s.job import get_job_name_from_run_id

from eval_pipeline.defs.executors import SHARD_STEP_TAG, StepJobLauncher


class OutageTolerantRunLauncher(K8sRunLauncher, StepJobLauncher):
    """Reports a run as running while the Kubernetes API server is unreachable.

    K8sRunLauncher would fail the run although its pod is still running, and the run's retries would
    fail during the same outage.

    The pod of a sharded run executes no step and only creates their Jobs. It alone gets
    `coordinator_service_account_name`, so no pod that calls an agent can create a Job.
    """

    def __init__(
        self, *args: Any, coordinator_service_account_name: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._coordinator_account = coordinator_service_account_name

    @classmethod
    def config_type(cls) -> Any:
        account_field = dg.Field(str, is_required=False)
        return {**super().config_type(), "coordinator_service_account_name": account_field}

    def get_container_context_for_run(self, dagster_run: dg.DagsterRun) -> K8sContainerContext:
        context = super().get_container_context_for_run(dagster_run)
        if not self._has_shard_steps(dagster_run):
            return context
        return context.merge(K8sContainerContext(service_account_name=self._coordinator_account))

    def check_run_worker_health(self, run: dg.DagsterRun) -> Any:
        health = super().check_run_worker_health(run)
        if health.status == WorkerStatus.UNKNOWN and not self._is_job_deleted(run):
            return CheckRunHealthResult(WorkerStatus.RUNNING, health.msg)
        return health

    def _has_shard_steps(self, run: dg.DagsterRun) -> bool:
        """Read the execution plan, which unlike the run's tags cannot be set by its user."""
        snapshot_id = run.execution_plan_snapshot_id
        steps = self._instance.get_execution_plan_snapshot(snapshot_id).steps if snapshot_id else ()
        return any(SHARD_STEP_TAG in (step.tags or {}) for step in steps)

    def _is_job_deleted(self, run: dg.DagsterRun) -> bool:
        """Query the Job again, because UNKNOWN covers both a deleted Job and a failed request."""
        namespace = self.get_container_context_for_run(run).namespace
        # The base class has no public accessor for its client or for the attempt number.
        job_name = get_job_name_from_run_id(run.run_id, self._get_resume_attempt_number(run))
        try:
            return not self._api_client.get_job_status(job_name, namespace or "")
        except Exception:  # the same errors that the base class reports as UNKNOWN
            return False
