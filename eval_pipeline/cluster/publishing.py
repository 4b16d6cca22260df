"""Publishing a finished run: its reports, then the suite's status, then the request's status."""

from dataclasses import dataclass, replace
from typing import cast

import tenacity

from eval_pipeline.cluster.api import ConflictError, KubernetesApi
from eval_pipeline.cluster.bucket import ReportsBucket, fetch_deployed_fingerprint
from eval_pipeline.cluster.requests import EvalRequest
from eval_pipeline.cluster.resolution import Candidate
from eval_pipeline.cluster.result import Reason, RunResult
from eval_pipeline.cluster.scoring_config import join_fingerprint
from eval_pipeline.cluster.settings import OperatorConfig
from eval_pipeline.cluster.status import (
    classify_error,
    find_validation_error,
    get_stored_result,
    write_status,
)
from eval_pipeline.cluster.target import Target
from eval_pipeline.model.evaluation import CANDIDATE_LABEL
from eval_pipeline.reports.masking import Mask
from eval_pipeline.stats.formatting import describe_statistics
from eval_pipeline.store import Record

ORIGIN = "cluster"
CONFLICT_RETRIES = 5


def build_labels(target: Target, fingerprint: str, candidate: Candidate | None) -> dict[str, str]:
    """Return the labels that link an evaluation to the EvalSuite that it was created from."""
    labels = {"namespace": target.namespace, "version": target.version, "deployed": fingerprint}
    if candidate:
        return labels | {CANDIDATE_LABEL: candidate.endpoint}
    return labels | {"gateway": target.gateway_version}


@dataclass(frozen=True)
class ResultDestination:
    """The EvalSuite and the EvalRequest that a result is written to."""

    namespace: str
    name: str
    version: str | None  # the suite's version when the run read it
    updates_suite: bool  # False for a candidate's run, which updates only its request
    request: str | None = None
    gateway_version: str | None = (
        None  # the gateway's version at the start of the run, if it was called
    )


class Publisher:
    """Every method is idempotent. Call it again after a ClusterError or StoreError."""

    def __init__(self, api: KubernetesApi, operator: OperatorConfig) -> None:
        self._api, self._operator = api, operator
        self._bucket = operator.variables.reports_bucket

    def publish_evaluation(self, record: Record, request: str | None = None) -> None:
        """Upload the reports of a finished evaluation, and write its result.

        For a rescore, an estimate or a run outside the cluster, only the reports are uploaded.
        """
        evaluation, verdict = record.evaluation, record.verdict
        assert verdict
        labels = evaluation.labels
        is_fresh = (
            evaluation.origin == ORIGIN and evaluation.purpose == "run" and not verdict.estimate
        )
        updates_suite = is_fresh and CANDIDATE_LABEL not in labels
        extra_fields = {
            "purpose": "candidate" if CANDIDATE_LABEL in labels else evaluation.purpose,
            "fingerprint": labels.get("deployed"),
        }
        url = ReportsBucket.from_name(self._bucket).upload_reports(record, extra_fields)
        if not is_fresh:
            return
        message = "; ".join([verdict.reason, *describe_statistics(verdict)])
        result = RunResult(
            cast(Reason, verdict.outcome.capitalize()),
            Mask(record.suite).text(message),
            verdict.collected_at or evaluation.created_at,
            verdict.finished_at,
            evaluation.id,
            labels["deployed"],
            verdict.score_text,
            url,
        )
        suite = labels["namespace"], evaluation.suite, labels["version"]
        self.write_result(
            result, ResultDestination(*suite, updates_suite, request, labels.get("gateway"))
        )

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(ConflictError),
        stop=tenacity.stop_after_attempt(CONFLICT_RETRIES + 1),
        reraise=True,
    )
    def write_result(self, result: RunResult, destination: ResultDestination) -> None:
        """Write `result` to the suite's status and the request's, unless it is out of date."""
        target = Target.read(self._api, destination.namespace, destination.name)
        is_current = False
        if target and _matches_version(target, destination.version):
            deployed = (
                fetch_deployed_fingerprint(target, self._bucket) if result.fingerprint else None
            )
            scoring_digest = self._operator.scoring_digest
            is_current = deployed is None or result.fingerprint == join_fingerprint(
                deployed, scoring_digest
            )
            if (
                result.reason == "Passed"
                and destination.gateway_version
                and target.has_possible_rollback(destination.gateway_version)
            ):
                is_current = False  # some replies may have come from another model
            if destination.updates_suite and (
                is_current or _is_contradiction(result, get_stored_result(target.suite))
            ):
                write_status(self._api, target, self._operator, result, deployed)
        request = EvalRequest.read(self._api, destination.request) if destination.request else None
        if request and request.suite == (destination.namespace, destination.name):
            request.write_result(
                self._api, self._build_request_result(result, target if is_current else None)
            )

    def _build_request_result(self, result: RunResult, target: Target | None) -> RunResult:
        """Return the result for the request. `target` is None if it changed during the run."""
        if result.fingerprint and not target:
            message = "the suite, its fleet, route, manifest or judges changed while it ran"
            return replace(result, reason="Superseded", message=message, score="")
        if (
            result.reason == "Passed"
            and target
            and (error := find_validation_error(target, self._operator))
        ):
            return replace(result, reason=classify_error(error), message=f"it passed, but {error}")
        return result


def _matches_version(target: Target, version: str | None) -> bool:
    """Return whether a run that read `version` of the suite applies to `target`.

    A run that never read the suite (`version` is None) can only replace an existing result.
    """
    return target.version == version if version else bool(get_stored_result(target.suite))


def _is_contradiction(result: RunResult, stored_result: RunResult | None) -> bool:
    """Return whether `result` is a non-pass with the fingerprint of `stored_result`.

    It is written even if the deployment has changed since. Otherwise a rollback to that fingerprint
    would restore the earlier pass.
    """
    has_same_fingerprint = (
        stored_result is not None and stored_result.fingerprint == result.fingerprint
    )
    return has_same_fingerprint and result.reason != "Passed"
