"""The daily assets of production traces: responses -> judge_aggregate -> score."""

import warnings
from collections.abc import Callable
from typing import Any

import dagster as dg

from eval_pipeline.defs import metadata, runs
from eval_pipeline.defs.execution import run_exports, run_stage
from eval_pipeline.defs.executors import SERIAL_STEP_TAG
from eval_pipeline.defs.spec import CHECK_NAME, Stage
from eval_pipeline.defs.staleness import has_scoring_changed
from eval_pipeline.defs.steps import Step
from eval_pipeline.defs.trace_source import DAY_LABEL, TraceSource, TraceSpec
from eval_pipeline.engine.stages import (
    aggregate_results,
    collect_responses,
    create_evaluations,
    finalize_evaluation,
    score_metrics,
)
from eval_pipeline.formats.load import load_trace_settings
from eval_pipeline.formats.traces.suite import NoConversationsError
from eval_pipeline.model import InputError, Suite
from eval_pipeline.reports.markdown import escape_markdown
from eval_pipeline.reports.masking import Mask
from eval_pipeline.runtime.interpreter import configure_dedicated_process, relax_gc
from eval_pipeline.store import Record

TRACE_STAGES: tuple[Stage, ...] = "responses", "judge_aggregate", "score"
NO_EVALUATION = "none"  # in place of the evaluation id of a day without conversations
_EMPTY_DAY: metadata.Metadata = {"evaluation": NO_EVALUATION, "conversations": 0}
_EMPTY_DAY_REASON = "the day has no conversation, so nothing shows that the agent works"


def materialize_conversations(step: Step, source: TraceSource) -> dg.MaterializeResult[Any]:
    """The day's conversations, read from the traces and saved in the store."""
    try:
        with step.record_start_errors():
            suite = step.load_suite(calls_agents=True).suite
    except NoConversationsError as error:
        step.context.log.warning(str(error))
        step.add_run_tags({step.spec.evaluation_tag: f"{step.run.run_id}:{NO_EVALUATION}"})
        return dg.MaterializeResult(metadata=_EMPTY_DAY)
    if suite.warnings:
        step.context.log.warning(Mask(suite).text("\n".join(suite.warnings)))
    record = _create_evaluation(step, suite)
    return dg.MaterializeResult(
        metadata=metadata.describe_responses(record)
        | {"conversations": len(suite.cases), "source": "\n".join(suite.notes)}
    )


def materialize_results(step: Step, source: TraceSource) -> dg.MaterializeResult[Any]:
    """The current checks' results for the day's stored conversations. No trace is read."""
    if (record := _score_day(step, source, "responses")) is None:
        return dg.MaterializeResult(metadata=_EMPTY_DAY)
    descriptions = metadata.describe_metrics(record, record.suite.get_metric_ids())
    pass_rates = {
        f"pass_rate {metric}": description["pass_rate"]
        for metric, description in descriptions.items()
        if "pass_rate" in description
    }
    return dg.MaterializeResult(metadata=metadata.describe_results(record) | pass_rates)


def materialize_score(step: Step, source: TraceSource) -> dg.MaterializeResult[Any]:
    """The day's verdict and reports. A day without conversations is inconclusive."""
    if record := _score_day(step, source, "judge_aggregate"):
        with run_exports(step, record) as on_results:
            report = finalize_evaluation(record, on_results)
        check_metadata, reason = (
            metadata.describe_check(record, report.verdict),
            report.verdict.reason,
        )
        asset_metadata = metadata.describe_verdict(report, step.resource)
        asset_metadata["conversations"] = len(record.suite.cases)
    else:
        check_metadata, reason = _EMPTY_DAY | {"verdict": "inconclusive"}, _EMPTY_DAY_REASON
        asset_metadata = check_metadata | {"reason": reason}
    if not (passed := check_metadata["verdict"] == "passed"):
        step.record_failed_check()
    check = dg.AssetCheckResult(
        passed=passed, description=escape_markdown(reason), metadata=check_metadata
    )
    return dg.MaterializeResult(metadata=asset_metadata, check_results=[check])


def build_trace_assets(
    spec: TraceSpec, source: TraceSource, store_key: str
) -> list[dg.AssetsDefinition]:
    """Define the assets in TRACE_STAGES, with one partition for each UTC day."""
    suite, days = spec.suite, dg.DailyPartitionsDefinition(spec.start_date.isoformat())

    def define_asset(
        compute: Callable[[Step, TraceSource], dg.MaterializeResult[Any]],
        index: int,
        **options: Any,
    ) -> dg.AssetsDefinition:
        asset_spec = dg.AssetSpec(
            suite.get_asset_key(TRACE_STAGES[index]),
            deps=map(suite.get_asset_key, TRACE_STAGES[:index][-1:]),
            description=compute.__doc__,
            group_name=suite.slug,
            partitions_def=days,
        )

        @dg.multi_asset(
            name=suite.get_step_name(TRACE_STAGES[index]),
            specs=[asset_spec],
            required_resource_keys={store_key},
            op_tags={SERIAL_STEP_TAG: "true"},
            **options,
        )
        def execute_step(context: dg.AssetExecutionContext) -> Any:
            if context.run.job_code_origin:
                configure_dedicated_process()
            step = Step(context, suite, source, getattr(context.resources, store_key))
            with relax_gc(), step.convert_errors():
                if not context.has_partition_key:
                    raise InputError(f"{suite.title} runs one day at a time; select a partition")
                yield compute(step, source)

        return execute_step

    with warnings.catch_warnings(action="ignore", category=dg.PreviewWarning):
        # Without partitions, one day's result would stand for all days.
        check_spec = dg.AssetCheckSpec(
            CHECK_NAME,
            asset=suite.get_asset_key("score"),
            description="Passes only if the day's verdict is `passed`.",
            blocking=True,
            partitions_def=days,
        )
    return [
        define_asset(materialize_conversations, 0),
        define_asset(materialize_results, 1),
        define_asset(materialize_score, 2, check_specs=[check_spec]),
    ]


def _create_evaluation(step: Step, suite: Suite) -> Record:
    """Store `suite` and its transcripts, and select the evaluation for the run's later steps."""
    labels = {DAY_LABEL: step.context.partition_key, runs.RUN_LABEL: step.run.run_id}
    with step.record_start_errors():
        [record] = create_evaluations(step.store, [suite], "dagster", labels)
    run_stage(record, collect_responses(record))
    step.add_run_tags({step.spec.evaluation_tag: f"{step.run.run_id}:{record.id}"})
    return record


def _score_day(step: Step, source: TraceSource, upstream: Stage) -> Record | None:
    """Return the day's scored evaluation, which is a new one if the entry's checks changed."""
    with step.record_start_errors():
        step.load_suite(calls_agents=False)
        if (record := _find_evaluation(step, upstream)) is None:
            return None
        current = load_trace_settings(source.find_inputs(step.spec), record.suite.cases)
    is_retry = "dagster/retry_number" in step.run.tags
    can_improve = record.verdict and record.verdict.outcome == "inconclusive" and not is_retry
    if has_scoring_changed(record.suite, current) or (can_improve and upstream == "responses"):
        record = _create_evaluation(step, current)
    aggregated_value = f"{step.run.run_id}:{record.id}"
    if not record.verdict:
        # A second attempt in one run would repeat every judge call that has just failed.
        if step.run.tags.get(step.spec.aggregated_tag) != aggregated_value:
            run_stage(record, score_metrics(record))
        aggregate_results(record)
        step.record_aggregated(record)
    return record


def _find_evaluation(step: Step, upstream: Stage) -> Record | None:
    """Return the evaluation of this run, else that of the day's latest `upstream` event."""
    day, instance = step.context.partition_key, step.context.instance
    # The tag includes the run id, because re-executions inherit tags.
    run_id, _, id = step.run.tags.get(step.spec.evaluation_tag, "").partition(":")
    if run_id != step.run.run_id:
        id = next(
            iter(runs.fetch_recent_verdicts(instance, step.spec.get_asset_key(upstream), day)), ""
        )
    if id == NO_EVALUATION:
        return None
    if not (record := id and step.store.get(id)):
        raise InputError(
            f"{step.spec.title} has no {upstream} for {day} in {step.store.location}; "
            "select the upstream assets too"
        )
    return record
