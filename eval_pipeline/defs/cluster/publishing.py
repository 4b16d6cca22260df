"""The sensor that publishes every finished run, whatever its status.

A run keeps its `unpublished` tag until all its results are written, so the sensor needs no cursor.
"""

import functools
from datetime import UTC, datetime, timedelta

import dagster as dg

# Private: `get_backfills` filters by this enum, which Dagster does not export.
from dagster._core.execution.backfill import BulkActionStatus

from eval_pipeline.cluster.api import KubernetesApi
from eval_pipeline.cluster.publishing import Publisher
from eval_pipeline.cluster.settings import OperatorConfig
from eval_pipeline.defs.clock import Clock
from eval_pipeline.defs.cluster import runs
from eval_pipeline.defs.cluster.catalog import Catalog
from eval_pipeline.defs.cluster.expected_verdicts import list_expected_verdicts
from eval_pipeline.defs.cluster.ticks import process_items
from eval_pipeline.defs.runs import (
    BACKFILL_TAG,
    FINISHED_STATUSES,
    UNSUCCESSFUL_STATUSES,
    get_end_time,
    is_active,
    is_retried,
)
from eval_pipeline.store import Store

# An earlier pass stays valid for this long while a newer result cannot be published.
PUBLISH_TIMEOUT_SECONDS = 300
LOOKBACK_LIMIT, LOOKBACK_PERIOD = (
    100,
    timedelta(days=2),
)  # The search window for runs that were never tagged.

open_store = functools.cache(Store)


def build_publishing_sensor(
    api: KubernetesApi, operator: OperatorConfig, catalog: Catalog, clock: Clock
) -> dg.SensorDefinition:
    @dg.sensor(
        name="publish_results",
        minimum_interval_seconds=5,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def publish_results(context: dg.SensorEvaluationContext) -> dg.SkipReason:
        """Uploads each finished evaluation's reports, then writes its suite's status."""
        instance, publisher = context.instance, Publisher(api, operator)
        _tag_unstarted_runs(instance, operator.variables.shard, catalog)
        _tag_cancelled_backfills(instance, operator.variables.shard, catalog)
        unpublished_filter = dg.RunsFilter(
            statuses=FINISHED_STATUSES, tags={runs.UNPUBLISHED_TAG: operator.variables.shard}
        )
        finished_runs = [
            r
            for r in instance.get_run_records(unpublished_filter)
            if not is_active(instance, r, clock.time())
        ]
        published = []

        def publish_and_tag(record: dg.RunRecord) -> None:
            run = record.dagster_run
            if not is_retried(run):  # otherwise its retry is published instead
                _publish_run(instance, record, publisher, operator, clock)
            instance.add_run_tags(
                run.run_id, {runs.UNPUBLISHED_TAG: runs.format_published_value(run)}
            )
            published.append(record)

        if errors := process_items(finished_runs, publish_and_tag):
            raise dg.Failure("\n".join(dict.fromkeys(errors)))
        return dg.SkipReason(f"Published {len(published)} of {len(finished_runs)} runs.")

    return publish_results


def _tag_unstarted_runs(instance: dg.DagsterInstance, shard: str, catalog: Catalog) -> None:
    """Tag the runs that ended before their first step as unpublished.

    A re-execution, or a launch from the asset graph, is otherwise tagged by its first step.
    """
    recent = dg.RunsFilter(
        statuses=UNSUCCESSFUL_STATUSES, updated_after=datetime.now(UTC) - LOOKBACK_PERIOD
    )
    for run in instance.get_runs(recent, limit=LOOKBACK_LIMIT):
        is_known = run.tags.get(runs.UNPUBLISHED_TAG) in (shard, runs.format_published_value(run))
        if not is_known and any(spec.title in catalog for spec in runs.list_run_suites(run)):
            instance.add_run_tags(run.run_id, {runs.UNPUBLISHED_TAG: shard})


def _tag_cancelled_backfills(instance: dg.DagsterInstance, shard: str, catalog: Catalog) -> None:
    """Tag a cancelled backfill's runs as unpublished: it may have been cancelled between runs."""
    min_timestamp = (datetime.now(UTC) - LOOKBACK_PERIOD).timestamp()
    for backfill in instance.get_backfills(status=BulkActionStatus.CANCELED, limit=LOOKBACK_LIMIT):
        if backfill.backfill_timestamp < min_timestamp:
            continue
        tags = {BACKFILL_TAG: backfill.backfill_id}
        for run in instance.get_runs(
            dg.RunsFilter(statuses=[dg.DagsterRunStatus.SUCCESS], tags=tags)
        ):
            is_tagged = run.tags.get(runs.CANCELLED_BACKFILL_TAG) == run.run_id
            if not is_tagged and any(spec.title in catalog for spec in runs.list_run_suites(run)):
                new_tags = {runs.CANCELLED_BACKFILL_TAG: run.run_id, runs.UNPUBLISHED_TAG: shard}
                instance.add_run_tags(run.run_id, new_tags)


def _publish_run(
    instance: dg.DagsterInstance,
    record: dg.RunRecord,
    publisher: Publisher,
    operator: OperatorConfig,
    clock: Clock,
) -> None:
    run = record.dagster_run
    try:
        ids = _list_evaluation_ids(instance, run)
        records = open_store(operator.variables.store).iter_records(ids) if ids else ()
        finished = [evaluation for evaluation in records if evaluation.verdict]
        for evaluation in finished:
            publisher.publish_evaluation(evaluation, run.tags.get(runs.REQUEST_TAG))
    except Exception:
        if clock.time() - get_end_time(record) > PUBLISH_TIMEOUT_SECONDS:
            for expected in list_expected_verdicts(instance, record):
                message = "its result cannot be read or uploaded; this is being retried"
                expected.publish_failure(publisher, "Unpublished", message)
        raise
    finished_ids = {evaluation.id for evaluation in finished}
    for expected in list_expected_verdicts(instance, record):
        if expected.evaluation_id not in finished_ids:
            expected.publish_failure(publisher, *expected.classify_failure())


def _list_evaluation_ids(instance: dg.DagsterInstance, run: dg.DagsterRun) -> list[str]:
    ids = {id for tag, id in run.tags.items() if tag.startswith("evaluation/")}
    if not ids or run.asset_selection:  # `rescored` creates several evaluations and tags none
        events = instance.all_logs(run.run_id, of_type=dg.DagsterEventType.ASSET_MATERIALIZATION)
        materializations = (event.asset_materialization for event in events)
        ids |= {
            str(m.metadata["evaluation"].value)
            for m in materializations
            if m and "evaluation" in m.metadata
        }
    return sorted(ids)
