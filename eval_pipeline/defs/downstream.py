"""Helpers for user-defined assets that must run only after a suite has passed."""

import re
from typing import Any

import dagster as dg

from eval_pipeline.defs.runs import fetch_recent_verdicts
from eval_pipeline.defs.spec import CHECK_NAME

_DAY = re.compile(r"\d{4}-\d\d-\d\d")


def when_passed() -> dg.AutomationCondition[Any]:
    """Create an automation condition for an asset that depends on a suite's `score`.

    Returns:
        A condition that requests the asset after an upstream asset is materialized, if every check
            of every upstream asset has passed.
    """
    condition = dg.AutomationCondition
    passed = condition.all_deps_match(condition.all_checks_match(condition.check_passed()))
    # If a suite fails to load, its `score` has no checks, so `passed` alone would be true.
    has_passed_check = condition.all_deps_match(
        condition.any_checks_match(condition.check_passed())
    )
    # For an unpartitioned asset, `passed` is true if any one day of daily traces has passed.
    has_failure = condition.any_deps_match(condition.any_checks_match(condition.check_failed()))
    scores = dg.AssetSelection.from_string('key:"*/score"')
    label = "when the evaluation has passed"
    is_passing = passed & has_passed_check.allow(scores) & ~has_failure
    return (condition.eager() & is_passing).with_label(label)


def require_passed(context: dg.AssetExecutionContext, score: dg.AssetKey) -> str:
    """Fail the step unless the suite's latest evaluation has passed.

    The threshold check blocks only its own run, so an asset in another run needs this call. For
    daily traces, it checks the caller's own day if it has one, and else the latest evaluated day.

    Args:
        context: The context of the calling asset.
        score: The key of the suite's `score` asset.

    Returns:
        The id of the evaluation that passed.

    Raises:
        dagster.Failure: The verdict is missing or is not `passed`, a later evaluation has started,
            or the check did not pass in the suite's latest run. Dagster does not retry the step.
    """
    instance = context.instance
    if days := instance.get_materialized_partitions(score):
        return _require_passed_day(context, score, days)
    evaluation_id, verdict = next(iter(fetch_recent_verdicts(instance, score).items()), ("", None))
    latest_started_id = max(
        fetch_recent_verdicts(instance, dg.AssetKey([*score.path[:-1], "manifest"])), default=""
    )
    check = instance.get_latest_asset_check_evaluation_record(dg.AssetCheckKey(score, CHECK_NAME))
    if verdict != "passed":
        reason = f"is {verdict or 'missing'}"
    elif latest_started_id > evaluation_id:
        reason = f"is out of date: evaluation {latest_started_id} began after {evaluation_id}"
    elif not check or check.status.value != "SUCCEEDED":
        reason = "is out of date: its check has not passed in the suite's latest run"
    else:
        return evaluation_id
    raise dg.Failure(f"the verdict of {score.to_user_string()} {reason}", allow_retries=False)


def _require_passed_day(
    context: dg.AssetExecutionContext, score: dg.AssetKey, days: set[str]
) -> str:
    """A backfill materializes old days last, so the latest event may not be the latest day's."""
    day = max(days)
    if context.has_partition_key and _DAY.fullmatch(context.partition_key):
        day = context.partition_key
    verdicts = fetch_recent_verdicts(context.instance, score, day)
    evaluation_id, verdict = next(iter(verdicts.items()), ("", None))
    if verdict != "passed":
        message = f"the verdict of {score.to_user_string()} for {day} is {verdict or 'missing'}"
        raise dg.Failure(message, allow_retries=False)
    return evaluation_id
