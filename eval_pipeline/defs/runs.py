"""Queries of the Dagster instance about a suite's runs and materializations."""

import dagster as dg

from eval_pipeline.defs.spec import Stage, SuiteSpec, get_node_name

SUITE_TAG = "eval-pipeline/suite"
CANDIDATE_TAG = "eval-pipeline/candidate"
RUN_LABEL = "dagster_run"
"""The evaluation label whose value is the id of the run that created it."""
BAD_INPUT_KEY = "bad_input"
"""The metadata key that marks a step failure as an input error, to show to the suite's owner."""
ERROR_TYPE_KEY = "error_type"
"""The key, in the metadata of such a failure, of the exception's class name."""

BACKFILL_TAG = "dagster/backfill"
PARENT_BACKFILL_TAG = "dagster/parent_backfill_id"
MAX_RETRIES_TAG = "dagster/max_retries"
ACTIVE_STATUSES = (
    dg.DagsterRunStatus.QUEUED,
    dg.DagsterRunStatus.NOT_STARTED,
    dg.DagsterRunStatus.STARTING,
    dg.DagsterRunStatus.STARTED,
    dg.DagsterRunStatus.CANCELING,
)
UNSUCCESSFUL_STATUSES = dg.DagsterRunStatus.FAILURE, dg.DagsterRunStatus.CANCELED
FINISHED_STATUSES = dg.DagsterRunStatus.SUCCESS, *UNSUCCESSFUL_STATUSES
RETRY_TIMEOUT_SECONDS = 600  # how long to wait for Dagster to launch an automatic retry
MATERIALIZATION_LIMIT = 25  # how many are searched for an evaluation that no active run is using


def update_run_tags(instance: dg.DagsterInstance, run_id: str, tags: dict[str, str]) -> None:
    """Set `tags` on the run, unless it has them. A write can undo another step's concurrent one."""
    run = instance.get_run_by_id(run_id)
    if run is None or not tags.items() <= run.tags.items():
        instance.add_run_tags(run_id, tags)


def is_retried(run: dg.DagsterRun) -> bool:
    return "dagster/auto_retry_run_id" in run.tags


def is_active(instance: dg.DagsterInstance, record: dg.RunRecord, now: float) -> bool:
    """Return whether the run is unfinished, or failed and awaits an automatic retry."""
    run = record.dagster_run
    if not run.is_finished:
        return True
    if run.status != dg.DagsterRunStatus.FAILURE or is_retried(run):
        return False
    # Dagster sets `will_retry` shortly after it marks the run as failed.
    is_retry_expected = (
        instance.run_retries_enabled and run.tags.get("dagster/will_retry") != "false"
    )
    return is_retry_expected and now - get_end_time(record) < RETRY_TIMEOUT_SECONDS


def get_end_time(record: dg.RunRecord) -> float:
    return record.end_time or record.create_timestamp.timestamp()


def list_active_runs(instance: dg.DagsterInstance, spec: SuiteSpec) -> list[dg.DagsterRun]:
    """Return the unfinished runs that include the suite's `responses` step."""
    return [
        run
        for run in instance.get_runs(dg.RunsFilter(statuses=ACTIVE_STATUSES))
        if (
            spec.get_asset_key("responses") in run.asset_selection
            if run.asset_selection
            else run.job_name == spec.job_name
        )
    ]


def list_evaluation_runs(
    instance: dg.DagsterInstance, spec: SuiteSpec, id: str
) -> list[dg.DagsterRun]:
    """Return the unfinished runs that are tagged with evaluation `id`, oldest first."""
    runs_filter = dg.RunsFilter(statuses=ACTIVE_STATUSES, tags={spec.evaluation_tag: id})
    return list(instance.get_runs(runs_filter, ascending=True))


def list_sibling_runs(instance: dg.DagsterInstance, run: dg.DagsterRun) -> list[dg.DagsterRun]:
    """Return the other runs of `run`'s backfill, newest first."""
    if BACKFILL_TAG not in run.tags:
        return []
    runs = instance.get_runs(dg.RunsFilter(tags={BACKFILL_TAG: run.tags[BACKFILL_TAG]}))
    return [other for other in runs if other.run_id != run.run_id]


def list_ancestor_runs(instance: dg.DagsterInstance, run: dg.DagsterRun) -> list[dg.DagsterRun]:
    """Return the runs that `run` re-executes, newest first."""
    parent = instance.get_run_by_id(run.parent_run_id) if run.parent_run_id else None
    return [parent, *list_ancestor_runs(instance, parent)] if parent else []


def get_parent_backfill_runs(
    instance: dg.DagsterInstance, run: dg.DagsterRun, spec: SuiteSpec
) -> list[dg.DagsterRun]:
    """Return the runs of the interrupted backfills that `run`'s re-executes, newest first."""
    parent_runs: list[dg.DagsterRun] = []
    backfill = instance.get_backfill(run.tags[BACKFILL_TAG]) if BACKFILL_TAG in run.tags else None
    while backfill and (parent_id := backfill.tags.get(PARENT_BACKFILL_TAG)):
        backfill = instance.get_backfill(parent_id)
        members = instance.get_runs(dg.RunsFilter(tags={BACKFILL_TAG: parent_id}))
        is_successful = backfill and backfill.status.value == "COMPLETED_SUCCESS"
        if is_successful or any(has_failed_check(member, spec) for member in members):
            break
        parent_runs += members
    return parent_runs


def has_failed_check(run: dg.DagsterRun, spec: SuiteSpec) -> bool:
    """Return whether the suite's check failed in `run` itself. Re-executions inherit the tag."""
    return run.tags.get(spec.failed_check_tag) == run.run_id


def is_concluded(run: dg.DagsterRun, spec: SuiteSpec) -> bool:
    """Return whether `run` succeeded or failed the suite's check, and so was not interrupted."""
    return run.is_success or has_failed_check(run, spec)


def is_stage_selected(
    instance: dg.DagsterInstance, run: dg.DagsterRun, spec: SuiteSpec, stage: Stage
) -> bool:
    """Return whether `run`, or the backfill that it is part of, executes the step of `stage`."""
    backfill = instance.get_backfill(run.tags[BACKFILL_TAG]) if BACKFILL_TAG in run.tags else None
    if backfill and backfill.asset_selection:
        return spec.get_asset_key(stage) in backfill.asset_selection
    if run.step_keys_to_execute:
        return spec.get_step_name(stage) in map(get_node_name, run.step_keys_to_execute)
    if run.asset_selection:
        return spec.get_asset_key(stage) in run.asset_selection
    return run.job_name != spec.job_name or stage != "metric_scores"


def fetch_recent_verdicts(
    instance: dg.DagsterInstance, key: dg.AssetKey, partition: str | None = None
) -> dict[str, object]:
    """Map the evaluation ids of `key`'s recent materializations to verdicts, newest first.

    The verdict is None for an asset that has none. With `partition`, others are ignored.
    """
    verdicts_by_id: dict[str, object] = {}
    records_filter = dg.AssetRecordsFilter(key, [partition] if partition else None)
    for event in instance.fetch_materializations(
        records_filter, limit=MATERIALIZATION_LIMIT
    ).records:
        metadata = event.asset_materialization.metadata if event.asset_materialization else {}
        values = {name: value.value for name, value in metadata.items()}
        if "evaluation" in values:
            verdicts_by_id.setdefault(str(values["evaluation"]), values.get("verdict"))
    return verdicts_by_id


def find_later_non_pass(instance: dg.DagsterInstance, spec: SuiteSpec, id: str) -> str | None:
    """Return the id of the newest scored evaluation if it is later than `id` and did not pass."""
    verdicts = fetch_recent_verdicts(instance, spec.get_asset_key("score"))
    newest = max(verdicts, default=id)
    return newest if newest > id and verdicts[newest] != "passed" else None
