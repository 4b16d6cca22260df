"""Reading and writing an EvalSuite's status, which other controllers also write."""

import re
from datetime import UTC, datetime

from eval_pipeline.cluster.api import (
    SUITES,
    KubernetesApi,
    format_timestamp,
    get_field,
    get_list_field,
)
from eval_pipeline.cluster.resolution import PendingError, validate_target
from eval_pipeline.cluster.result import Reason, RunResult, sanitize_message
from eval_pipeline.cluster.scoring_config import split_fingerprint
from eval_pipeline.cluster.settings import OperatorConfig
from eval_pipeline.cluster.target import Target
from eval_pipeline.model import InputError, Json

PASSED_CONDITION = "EvalPassed"
"""The condition that holds the latest result. No other status field can open the gate."""
RUNNABLE_CONDITION = "EvalRunnable"
"""The condition that says why a suite cannot run."""
SCORING_CONFIG = "the operator's judges, metrics or prices"
_READINESS_MESSAGES = {
    "Ready": "ready to run",
    "Untested": "ready to run; this version has no verdict",
    "ManifestChanged": "ready to run; the manifest has changed since the last verdict",
    "ScoringChanged": f"ready to run; {SCORING_CONFIG} changed since the last verdict",
}
_SCORING_SUFFIX_PATTERN = re.compile(r" \[scoring=(\w+)\]\Z")


def get_condition(suite: Json, condition_type: str) -> Json | None:
    return next(
        (c for c in get_list_field(suite, "status", "conditions") if c["type"] == condition_type),
        None,
    )


def get_stored_result(suite: Json) -> RunResult | None:
    """Return the result in the suite's EvalPassed condition, if it is valid."""
    return RunResult.from_condition(get_condition(suite, PASSED_CONDITION))


def get_scoring_digest(suite: Json) -> str:
    """Return the digest that the deployment last published, for readers without its config."""
    suffix = _SCORING_SUFFIX_PATTERN.search(
        get_field(get_condition(suite, RUNNABLE_CONDITION), "message") or ""
    )
    return suffix[1] if suffix else ""


def find_validation_error(target: Target, operator: OperatorConfig) -> InputError | None:
    """Return the error that prevents `target` from running, if any."""
    try:
        validate_target(target, operator)
    except InputError as error:
        return error
    return None


def classify_error(error: InputError) -> Reason:
    """Return the condition reason for a validation error."""
    return "Pending" if isinstance(error, PendingError) else "Invalid"


def write_status(
    api: KubernetesApi,
    target: Target,
    operator: OperatorConfig,
    result: RunResult | None = None,
    deployed: str | None = None,
) -> None:
    """Update the suite's status with at most one request.

    Nothing is written unless EvalPassed or EvalRunnable changes, which prevents an update loop with
    another controller. `deployed` is the current fingerprint, if the caller has read the manifest.

    Raises:
        ConflictError: The suite was modified after `target` was read.
    """
    suite, stored_result = target.suite, get_stored_result(target.suite)
    if result and not result.should_replace(stored_result):
        result = None
    latest = result or stored_result
    runnable = _build_runnable_condition(
        target, operator, _compute_readiness(target, operator, latest, deployed)
    )
    conditions = [runnable]
    if result:
        conditions.append(
            _build_condition(
                suite,
                PASSED_CONDITION,
                result.reason == "Passed",
                result.reason,
                result.condition_message,
            )
        )
    elif runnable == get_condition(suite, RUNNABLE_CONDITION):
        return

    types = {changed["type"] for changed in conditions}
    other_conditions = [
        c for c in get_list_field(suite, "status", "conditions") if c["type"] not in types
    ]
    status: Json = {"conditions": [*other_conditions, *conditions]}
    if not operator.variables.shadow and not (
        result and _has_newer_score(suite, stored_result, result)
    ):
        status["phase"] = _compute_phase(suite, runnable, latest)
        if result:
            status["lastScore"], status["lastReportUrl"] = result.score, result.report_url
            status["lastRunAt"] = format_timestamp(result.ended_at)
    api.patch_status(SUITES, suite, status)


def _compute_readiness(
    target: Target, operator: OperatorConfig, latest: RunResult | None, deployed: str | None
) -> str:
    if not latest or not target.matches_resources(latest.fingerprint):
        return "Untested"
    tested_fingerprint, scoring_digest = split_fingerprint(latest.fingerprint)
    if scoring_digest != operator.scoring_digest:
        return "ScoringChanged"
    if deployed is None:  # the manifest was not read, so keep the last comparison
        is_same = (
            get_field(get_condition(target.suite, RUNNABLE_CONDITION), "reason")
            != "ManifestChanged"
        )
    else:
        is_same = deployed == tested_fingerprint
    return "Ready" if is_same else "ManifestChanged"


def _build_runnable_condition(target: Target, operator: OperatorConfig, readiness: str) -> Json:
    suffix = operator.scoring_digest and f" [scoring={operator.scoring_digest}]"
    if error := find_validation_error(target, operator):
        message = sanitize_message(str(error)) + suffix
        return _build_condition(
            target.suite, RUNNABLE_CONDITION, False, classify_error(error), message
        )
    notes = [_READINESS_MESSAGES[readiness]]
    if (minutes := operator.settings.min_interval_minutes) > 1:
        notes.append(f"ticks within {minutes} minutes of the last one are skipped")
    if operator.variables.shadow:
        notes.append("in shadow mode, so the phase and score are another runner's")
    return _build_condition(
        target.suite, RUNNABLE_CONDITION, True, readiness, "; ".join(notes) + suffix
    )


def _compute_phase(suite: Json, runnable: Json, latest: RunResult | None) -> str:
    if runnable["status"] == "False":
        return "Pending" if runnable["reason"] == "Pending" else "Failed"
    if latest:
        is_current = runnable["reason"] == "Ready"
        return "Failed" if latest.reason != "Passed" else "Passed" if is_current else "Provisioning"
    current_phase = get_field(suite, "status", "phase")
    is_inherited = current_phase in ("Passed", "Failed") and not get_condition(
        suite, RUNNABLE_CONDITION
    )
    # an inherited phase was written by the previous runner
    return str(current_phase) if is_inherited else "Provisioning"


def _has_newer_score(suite: Json, stored_result: RunResult | None, result: RunResult) -> bool:
    """Return whether another controller has written the score of a later run."""
    last_run_at = get_field(suite, "status", "lastRunAt")
    if not last_run_at or (
        stored_result and last_run_at == format_timestamp(stored_result.ended_at)
    ):
        return False
    return result.ended_at < datetime.fromisoformat(last_run_at.upper()) <= datetime.now(UTC)


def _build_condition(
    suite: Json, condition_type: str, is_true: bool, reason: str, message: str
) -> Json:
    previous = get_condition(suite, condition_type) or {}
    is_unchanged = previous.get("status") == str(is_true)
    return {
        "type": condition_type,
        "status": str(is_true),
        "reason": reason,
        "message": message,
        "observedGeneration": suite["metadata"]["generation"],
        "lastTransitionTime": previous["lastTransitionTime"]
        if is_unchanged
        else format_timestamp(datetime.now(UTC)),
    }
