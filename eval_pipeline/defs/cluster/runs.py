"""The tags of cluster runs, and queries that read them."""

from typing import Literal

import dagster as dg

from eval_pipeline.cluster.settings import OperatorConfig
from eval_pipeline.defs.runs import CANDIDATE_TAG as CANDIDATE_TAG
from eval_pipeline.defs.runs import SUITE_TAG, is_active
from eval_pipeline.defs.spec import SuiteSpec

UNPUBLISHED_TAG = "eval-pipeline/unpublished"  # the shard that must publish the run, then `done:ID`
ROUTE_TAG = "eval-pipeline/route"  # the run queue allows one concurrent run for each value
PLATFORM_TAG = "eval-pipeline/platform"  # the run queue limits concurrent runs for each value
DEADLINE_TAG = "eval-pipeline/deadline"
REQUEST_TAG = "eval-pipeline/request"
CANCELLED_BACKFILL_TAG = "eval-pipeline/cancelled-backfill"  # its value is the id of the tagged run
CANDIDATE_API_TAG = "eval-pipeline/candidate-api"

REQUEST_SENSOR = "run_requests"


def get_version_tag(spec: SuiteSpec) -> str:
    """Return the key of the tag for the suite's version. One run can cover several suites."""
    return f"version/{spec.slug}"


def format_published_value(run: dg.DagsterRun) -> str:
    """Return the tag value of a published run. It has the run id, as re-executions inherit tags."""
    return f"done:{run.run_id}"


def list_run_suites(run: dg.DagsterRun) -> list[SuiteSpec]:
    """Return the suites that `run` was launched for, including those that it never reached."""
    paths = {tuple(key.path[:-1]) for key in run.asset_selection or ()}
    paths = paths or {tuple(run.tags.get(SUITE_TAG, "").split("/"))}
    return [SuiteSpec(path[1], (), path[0]) for path in sorted(paths) if len(path) == 2]


def find_wait_reason(
    instance: dg.DagsterInstance, operator: OperatorConfig, latest: dg.RunRecord | None, now: float
) -> str | None:
    """Return why no run may follow `latest` at the Unix time `now`, or None if one may."""
    if latest is None:
        return None
    if is_active(instance, latest, now):
        return "an earlier run of the suite has not finished"
    # Compare whole minutes, so that a tick that is one second early is not skipped.
    elapsed_minutes = int(now // 60 - latest.create_timestamp.timestamp() // 60)
    min_interval = operator.settings.min_interval_minutes
    return (
        f"the operator allows one run in {min_interval} min"
        if elapsed_minutes < min_interval
        else None
    )


def get_latest_run(
    instance: dg.DagsterInstance, spec: SuiteSpec, trigger: Literal["schedule", "request"]
) -> dg.RunRecord | None:
    """Return the suite's latest run that `trigger` launched.

    Schedules and requests are rate-limited separately, so that neither starves the other.
    """
    tags = {SUITE_TAG: spec.title, "dagster/sensor_name": REQUEST_SENSOR}
    if trigger == "schedule":
        tags = {"dagster/schedule_name": f"{spec.slug}_schedule"}
    return next(iter(instance.get_run_records(dg.RunsFilter(tags=tags), limit=1)), None)
