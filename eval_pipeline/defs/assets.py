"""One suite's assets: manifest -> responses -> metric_scores -> judge_aggregate -> score."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import dagster as dg

from eval_pipeline.defs import metadata, runs, shard_steps
from eval_pipeline.defs.execution import (
    make_progress_logger,
    run_exports,
    run_stage,
)
from eval_pipeline.defs.executors import SERIAL_STEP_TAG
from eval_pipeline.defs.partitions import add_evaluation_partition, build_evaluation_partitions
from eval_pipeline.defs.resources import RunState
from eval_pipeline.defs.shard_graph import build_sharded_asset
from eval_pipeline.defs.source import SuiteSource
from eval_pipeline.defs.spec import CHECK_NAME, Stage, SuiteSpec
from eval_pipeline.defs.staleness import find_stale_reason
from eval_pipeline.defs.steps import Step
from eval_pipeline.engine.confirmation import confirm_regressions, needs_confirmation
from eval_pipeline.engine.pipeline import run_evaluation
from eval_pipeline.engine.rescore import create_rescore
from eval_pipeline.engine.stages import (
    aggregate_results,
    collect_responses,
    finalize_evaluation,
    score_metrics,
)
from eval_pipeline.model.evaluation import CANDIDATE_LABEL
from eval_pipeline.reports import Report
from eval_pipeline.reports.markdown import escape_markdown
from eval_pipeline.reports.masking import Mask
from eval_pipeline.runtime.event_loop import run_in_thread
from eval_pipeline.runtime.interpreter import configure_dedicated_process, relax_gc
from eval_pipeline.store import Record

MAX_LOGGED_WARNINGS = 20
Events = Iterator[dg.MaterializeResult[Any] | dg.AssetMaterialization | dg.AssetCheckEvaluation]


def materialize_manifest(step: Step) -> Events:
    """A new evaluation with a snapshot of the suite's cases, agents, judges and threshold."""
    record = step.start_evaluation().record
    if warnings := record.suite.warnings[:MAX_LOGGED_WARNINGS]:
        step.context.log.warning(Mask(record.suite).text("\n".join(warnings)))
    yield dg.MaterializeResult(metadata=metadata.describe_manifest(record))


def materialize_responses(step: Step) -> Events:
    """Each agent's transcript for each case. This is the only step that calls an agent."""
    state = step.prepare_collection()
    record = state.record
    if not record.verdict:
        score, progress = shard_steps.is_scored_with_collection(step), make_progress_logger(step)
        run_stage(record, collect_responses(record, score=score, progress=progress))
        if score:
            state.scored |= set(record.suite.get_metric_ids())
    yield dg.MaterializeResult(metadata=metadata.describe_responses(record))


def materialize_metric_scores(step: Step) -> Events:
    """Each rule's and judge's scores, by metric. Rerun a partition to score it again."""
    state = step.prepare_scoring(step.selected_metrics)
    _score_metrics(state, set(step.selected_metrics))
    yield from _materialize_selected_metrics(step, state)


def materialize_judge_aggregate(step: Step) -> Events:
    """One result for each planned check, with the panel's votes combined."""
    state = step.prepare_verdict("judge_aggregate")
    yield from _aggregate_results(step, state)
    yield dg.MaterializeResult(metadata=metadata.describe_results(state.record))


def materialize_score(step: Step) -> Events:
    """The verdict and reports. The score is the lowest pass rate among the agents."""
    state, key = step.prepare_verdict("score"), step.spec.get_asset_key("judge_aggregate")
    record = state.record
    if not record.verdict and record.id not in runs.fetch_recent_verdicts(
        step.context.instance, key
    ):
        yield from _aggregate_results(step, state)
        yield dg.AssetMaterialization(key, metadata=metadata.describe_results(record))
    asset_metadata = _finalize_and_export(step, record)
    check = dg.AssetCheckResult(**_evaluate_check(step, state))
    yield dg.MaterializeResult(metadata=asset_metadata, check_results=[check])


def materialize_rescored(step: Step) -> Events:
    """Past evaluations rescored with the current judges and rubrics. No agent is called."""
    current = step.load_suite(calls_agents=False)
    for id in step.context.partition_keys:
        record = step.find_latest_revision(id)
        if record is None:
            step.context.log.warning(f"Evaluation {id} is no longer in the store.")
            continue
        if not step.has_created(record):
            record = create_rescore(
                step.store, record, current.suite, current.origin, dict(current.labels)
            )
        with run_exports(step, record):
            run_in_thread(run_evaluation(record))
        asset_metadata = metadata.describe_verdict(Report.from_record(record), step.resource)
        step.context.add_asset_metadata(asset_metadata, partition_key=id)
    yield dg.MaterializeResult()


def merge_response_shards(step: Step) -> Events:
    if state := shard_steps.merge_shards(step, "responses"):
        yield dg.MaterializeResult(metadata=metadata.describe_responses(state.record))
    else:
        yield from materialize_responses(step)


def merge_scoring_shards(step: Step) -> Events:
    state = shard_steps.merge_shards(step, "metric_scores")
    yield from (
        _materialize_selected_metrics(step, state) if state else materialize_metric_scores(step)
    )


MERGE_FUNCTIONS: dict[Stage, Callable[[Step], Events]] = {
    "responses": merge_response_shards,
    "metric_scores": merge_scoring_shards,
}


def build_suite_assets(
    spec: SuiteSpec, source: SuiteSource, store_key: str
) -> list[dg.AssetsDefinition]:
    """Define the five assets in STAGE_ORDER and the `rescored` asset for `spec`.

    `store_key` is the key of their `EvalStore` resource.
    """

    @contextlib.contextmanager
    def open_step(context: dg.AssetExecutionContext) -> Iterator[Step]:
        # set unless the run is in-process, as with `materialize`
        if context.run.job_code_origin:
            configure_dedicated_process()
        step = Step(context, spec, source, getattr(context.resources, store_key))
        with relax_gc(), step.convert_errors():
            yield step

    def define_asset(
        compute: Callable[[Step], Events],
        stage: Stage,
        upstream: Sequence[Stage] = (),
        partitions: dg.PartitionsDefinition[str] | None = None,
        group: str = spec.slug,
        **options: Any,
    ) -> dg.AssetsDefinition:
        asset_spec = dg.AssetSpec(
            spec.get_asset_key(stage),
            deps=map(spec.get_asset_key, upstream),
            description=compute.__doc__,
            group_name=group,
            partitions_def=partitions,
        )
        name = spec.get_step_name(stage)
        if spec.is_sharded and stage in MERGE_FUNCTIONS:
            return build_sharded_asset(
                name, stage, asset_spec, MERGE_FUNCTIONS[stage], open_step, store_key, **options
            )

        # Only a multi-asset can have a step name that differs from its asset key.
        @dg.multi_asset(
            name=name,
            specs=[asset_spec],
            backfill_policy=dg.BackfillPolicy.single_run() if partitions else None,
            required_resource_keys={store_key},
            op_tags={SERIAL_STEP_TAG: "true"},
            **options,
        )
        def execute_step(context: dg.AssetExecutionContext) -> Any:
            with open_step(context) as step:
                yield from compute(step)

        return execute_step

    check_spec = dg.AssetCheckSpec(
        CHECK_NAME,
        asset=spec.get_asset_key("score"),
        description="Passes only if the verdict is `passed`, and not out of date.",
        blocking=True,
    )
    metrics = dg.StaticPartitionsDefinition(spec.partitions)
    # A separate group, so that materializing the suite's group rescores nothing.
    rescored_group = f"past_evaluations/{spec.slug}"
    return [
        define_asset(materialize_manifest, "manifest"),
        define_asset(materialize_responses, "responses", ["manifest"], pool=source.get_pool(spec)),
        define_asset(materialize_metric_scores, "metric_scores", ["responses"], metrics),
        # The suite's job has no `metric_scores` step, so `responses` is a direct dependency too.
        define_asset(
            materialize_judge_aggregate, "judge_aggregate", ["responses", "metric_scores"]
        ),
        define_asset(materialize_score, "score", ["judge_aggregate"], check_specs=[check_spec]),
        define_asset(
            materialize_rescored,
            "rescored",
            ["responses"],
            build_evaluation_partitions(spec),
            rescored_group,
        ),
    ]


def _materialize_selected_metrics(step: Step, state: RunState) -> Events:
    context, key = step.context, step.spec.get_asset_key("metric_scores")
    descriptions = metadata.describe_metrics(state.record, step.selected_metrics)
    for metric, asset_metadata in descriptions.items():
        if step.has_partitions:
            context.add_asset_metadata(asset_metadata, partition_key=metric)
        else:
            yield dg.AssetMaterialization(key, metadata=asset_metadata, partition=metric)
    yield dg.MaterializeResult()

    if not runs.is_stage_selected(context.instance, step.run, step.spec, "score"):
        yield from _refresh_score(step, state)


def _score_metrics(state: RunState, metrics: set[str]) -> None:
    if metrics and not state.record.verdict:
        run_stage(state.record, score_metrics(state.record, metrics))
    state.scored |= metrics


def _aggregate_results(step: Step, state: RunState) -> Events:
    """Score the remaining metrics, materialize them unless their own step does, and aggregate."""
    spec, record = step.spec, state.record
    # A run may select only some partitions, and a suite may have gained a metric since it loaded.
    _score_metrics(state, set(record.suite.get_metric_ids()) - state.scored)
    if not runs.is_stage_selected(step.context.instance, step.run, spec, "metric_scores"):
        for metric, asset_metadata in metadata.describe_metrics(record, spec.partitions).items():
            yield dg.AssetMaterialization(
                spec.get_asset_key("metric_scores"), metadata=asset_metadata, partition=metric
            )
    aggregate_results(record)
    if needs_confirmation(record):
        if record.evaluation.purpose != "rescore":
            step.load_suite(calls_agents=True)  # registers the agents' secrets in this process
        run_stage(record, confirm_regressions(record))


def _finalize_and_export(step: Step, record: Record) -> metadata.Metadata:
    with run_exports(step, record) as on_results:
        report = finalize_evaluation(record, on_results)
    add_evaluation_partition(step.context.instance, step.spec, record.id)
    return metadata.describe_verdict(report, step.resource)


def _evaluate_check(step: Step, state: RunState) -> dict[str, Any]:
    """Return the fields of the threshold check's result, and tag the run if the check fails."""
    record = state.record
    verdict = record.verdict or finalize_evaluation(record).verdict
    passed, reason = verdict.outcome == "passed", verdict.reason
    # A candidate that passes in the suite's job, which has no downstream asset, fails no run.
    is_candidate = (
        CANDIDATE_LABEL in record.evaluation.labels and step.run.job_name == step.spec.job_name
    )
    severity = (
        dg.AssetCheckSeverity.WARN if passed and is_candidate else dg.AssetCheckSeverity.ERROR
    )
    if passed and (cause := _find_stale_pass_reason(step, state)):
        passed, reason = False, f"this evaluation passed, but {cause}"
    if not passed:
        step.record_failed_check()
    return {
        "passed": passed,
        "severity": severity,
        "description": escape_markdown(reason),
        "metadata": metadata.describe_check(record, verdict),
    }


def _find_stale_pass_reason(step: Step, state: RunState) -> str | None:
    if reason := find_stale_reason(state.record, state.current):
        return reason
    # An old run may be re-executed, or may finish after a newer one.
    later_id = runs.find_later_non_pass(step.context.instance, step.spec, state.record.id)
    return later_id and f"the later evaluation {later_id} did not"


def _refresh_score(step: Step, state: RunState) -> Events:
    """Aggregate and produce a verdict after a run that selected only `metric_scores`."""
    spec, record = step.spec, state.record
    yield from _aggregate_results(step, state)
    yield dg.AssetMaterialization(
        spec.get_asset_key("judge_aggregate"), metadata=metadata.describe_results(record)
    )
    asset_metadata = _finalize_and_export(step, record)
    # Emit the check first, or the new score would briefly appear with the old passed check.
    yield dg.AssetCheckEvaluation(
        spec.get_asset_key("score"), CHECK_NAME, blocking=True, **_evaluate_check(step, state)
    )
    yield dg.AssetMaterialization(spec.get_asset_key("score"), metadata=asset_metadata)
