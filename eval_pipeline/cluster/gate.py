"""The release gate: whether a suite has passed for the current deployment.

Missing or ambiguous data gives `inconclusive`, never `passed`.
"""

import logging
import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

from eval_pipeline.cluster.api import ClusterError, KubernetesApi, get_field
from eval_pipeline.cluster.bucket import ReportsBucket
from eval_pipeline.cluster.requests import EvalRequest
from eval_pipeline.cluster.resolution import iter_pending_reasons
from eval_pipeline.cluster.result import MAX_CLOCK_SKEW
from eval_pipeline.cluster.scoring_config import split_fingerprint
from eval_pipeline.cluster.status import (
    RUNNABLE_CONDITION,
    SCORING_CONFIG,
    get_condition,
    get_scoring_digest,
    get_stored_result,
)
from eval_pipeline.cluster.target import Target
from eval_pipeline.model import InputError
from eval_pipeline.model.verdict import Outcome

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 1.0


@dataclass(frozen=True)
class Decision:
    verdict: Outcome
    reason: str
    evaluation: str | None = None


def check_status(
    api: KubernetesApi, suite: tuple[str, str], max_age: timedelta, reports_bucket: str | None
) -> Decision:
    """Return the gate's decision on the latest result in the suite's status.

    The fingerprint is recomputed here, so the decision does not depend on the Dagster daemon.

    Raises:
        InputError: The suite does not exist, or its manifest cannot be located.
        ClusterError: A Kubernetes API request failed.
    """
    target = Target.read(api, *suite, all_namespaces=False)
    if target is None:
        raise InputError(f"there is no EvalSuite {suite[1]!r} in {suite[0]}")
    result, blocking_reason = get_stored_result(target.suite), _find_blocking_reason(target)
    if result is None:
        return Decision(
            "inconclusive", "it has no result yet" + (blocking_reason and f": {blocking_reason}")
        )
    decision = _make_decision(result.reason, result.message, result.evaluation)
    if not result.fingerprint:
        return decision
    tested_fingerprint, scoring_digest = split_fingerprint(result.fingerprint)
    if not target.matches_resources(result.fingerprint):
        changed_part = "the suite, its annotations, fleet or route"
    elif scoring_digest != get_scoring_digest(target.suite):
        changed_part = SCORING_CONFIG
    elif tested_fingerprint != target.compute_fingerprint(_read_manifest(target, reports_bucket)):
        changed_part = "the manifest"
    elif decision.verdict == "passed" and blocking_reason:
        return replace(decision, verdict="inconclusive", reason=f"it passed, but {blocking_reason}")
    else:
        return _apply_max_age(decision, result.collected_at, max_age)
    return Decision(
        "inconclusive", f"{changed_part} changed since the last run", decision.evaluation
    )


def wait_for_decision(
    api: KubernetesApi, request: EvalRequest, timeout: timedelta, max_age: timedelta
) -> Decision:
    """Poll `request` until it is closed or `timeout` expires, and return the decision on its run.

    The publisher has already checked the fingerprint. Raises InputError if the request is refused.
    """
    deadline, state = time.monotonic() + timeout.total_seconds(), "nothing has picked it up"
    while request.is_open:
        if time.monotonic() >= deadline:
            return Decision("inconclusive", f"no answer within {timeout}: {state}")
        time.sleep(POLL_INTERVAL_SECONDS)
        try:
            latest = EvalRequest.read(api, request.key)
        except ClusterError as error:
            state = str(error)
            continue
        if latest is None:
            return Decision("inconclusive", "the request was deleted")
        request = latest
        if request.status.get("message", state) != state:
            log.info("%s", state := request.status["message"])
    status = request.status
    if status["phase"] == "Refused":
        raise InputError(f"the request was refused: {status['message']}")
    decision = _make_decision(status["phase"], status["message"], status.get("evaluation"))
    if decision.verdict != "passed":
        return decision
    return _apply_max_age(decision, datetime.fromisoformat(status["collectedAt"]), max_age)


def _find_blocking_reason(target: Target) -> str:
    """Return why the suite cannot run now, or "".

    Only the deployment can check the operator's rules, so their result is read from the status.
    """
    runnable = get_condition(target.suite, RUNNABLE_CONDITION)
    validation_error = runnable["message"] if runnable and runnable["reason"] == "Invalid" else ""
    return next(iter_pending_reasons(target), str(validation_error))


def _make_decision(reason: str, message: str, evaluation: str | None) -> Decision:
    if reason in ("Passed", "Failed"):
        return Decision("passed" if reason == "Passed" else "failed", message, evaluation or None)
    message = message if reason == "Inconclusive" else f"{reason}: {message}"
    return Decision("inconclusive", message, evaluation or None)


def _apply_max_age(decision: Decision, collected_at: datetime, max_age: timedelta) -> Decision:
    """Make a pass inconclusive if it is older than `max_age` or dated in the future."""
    age = datetime.now(UTC) - collected_at
    if decision.verdict != "passed" or -MAX_CLOCK_SKEW <= age <= max_age:
        return decision
    age_text = f"{timedelta(seconds=int(age.total_seconds()))} ago, which is more than {max_age}"
    reason = f"it passed {age_text if age > max_age else 'at a time in the future'}"
    return replace(decision, verdict="inconclusive", reason=reason)


def _read_manifest(target: Target, bucket: str | None) -> bytes | None:
    if not target.manifest_name:
        return None
    bucket = bucket or urlsplit(get_field(target.suite, "status", "lastReportUrl") or "").netloc
    if not bucket:
        raise InputError("the suite has a manifest; name its bucket with --reports-bucket")
    return ReportsBucket.from_name(bucket).read_manifest(target)
