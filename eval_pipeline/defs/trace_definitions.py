"""The assets, job and schedule of a project entry that has `traces:`."""

from datetime import UTC, timedelta

import dagster as dg

from eval_pipeline.defs.runs import SUITE_TAG
from eval_pipeline.defs.schedules import to_dagster_cron
from eval_pipeline.defs.trace_assets import TRACE_STAGES, build_trace_assets
from eval_pipeline.defs.trace_source import TraceSource, TraceSpec
from eval_pipeline.formats.cron import parse_schedule
from eval_pipeline.formats.traces.days import MAX_IDLE_NS

DEFAULT_SCHEDULE = "0 2 * * *"  # leaves an hour for late spans after the day is final
_FINAL_DELAY = timedelta(days=1, seconds=MAX_IDLE_NS / 1e9)  # from a day's start until it is final


def build_trace_definitions(spec: TraceSpec, source: TraceSource, store_key: str) -> dg.Definitions:
    """Build the definitions of `spec`, which use the `EvalStore` resource under `store_key`."""
    suite = spec.suite
    job = dg.define_asset_job(
        suite.job_name,
        selection=list(map(suite.get_asset_key, TRACE_STAGES)),
        description=f"Evaluates one day of the traces of {suite.title}.",
        run_tags={SUITE_TAG: suite.title},
        executor_def=dg.in_process_executor,
    )
    return dg.Definitions(
        assets=build_trace_assets(spec, source, store_key),
        jobs=[job],
        schedules=[_build_schedule(spec)],
    )


def _build_schedule(spec: TraceSpec) -> dg.ScheduleDefinition:
    text = spec.suite.schedule or DEFAULT_SCHEDULE
    schedule = parse_schedule(text)
    cron, zone = to_dagster_cron(schedule)

    def evaluate_tick(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        if not schedule.is_due(context.scheduled_execution_time):
            return dg.SkipReason(f"{text} is not due.")
        day = (context.scheduled_execution_time.astimezone(UTC) - _FINAL_DELAY).date()
        if day < spec.start_date:
            return dg.SkipReason(f"The first day, {spec.start_date}, has not ended.")
        return dg.RunRequest(partition_key=day.isoformat())

    return dg.ScheduleDefinition(
        name=f"{spec.suite.slug}_schedule",
        job_name=spec.suite.job_name,
        cron_schedule=cron,
        execution_timezone=zone,
        execution_fn=evaluate_tick,
        default_status=dg.DefaultScheduleStatus.RUNNING,
        description=f"Evaluates the last complete day of {spec.suite.title} at `{text}`.",
    )
