"""What the plan, shard and merge steps of `responses` and `metric_scores` do."""

import os
from datetime import UTC, datetime

from eval_pipeline.defs import runs
from eval_pipeline.defs.execution import make_progress_logger, run_stage
from eval_pipeline.defs.resources import RunState
from eval_pipeline.defs.spec import MIN_CHUNKS_PER_SHARD, Stage
from eval_pipeline.defs.steps import Step
from eval_pipeline.engine import sharding
from eval_pipeline.engine.exporting import stream_exports
from eval_pipeline.engine.locking import hold_lock
from eval_pipeline.engine.stages import aggregate_results
from eval_pipeline.runtime.event_loop import run_in_thread

_NO_PLAN = "none"


def plan_shards(step: Step, stage: Stage) -> int:
    """Claim the run's evaluation, store a plan, and return its shard count.

    Returns 0 if `stage` cannot be split. The merge step then computes it alone.
    """
    collect = stage == "responses"
    metrics = None if collect else step.selected_metrics
    state = step.prepare_collection() if metrics is None else step.prepare_scoring(metrics)
    record, count = state.record, 1
    # Under `execute_in_process`, shards would run in turn, each with a part of the concurrency.
    if step.context.run.job_code_origin and not record.verdict:
        default_count = min(
            record.count_chunks() // MIN_CHUNKS_PER_SHARD, os.process_cpu_count() or 1
        )
        requested = state.current.suite.controls.shards or default_count
        count = sharding.count_shards(record, requested, collect=collect)

    async def store_plan() -> str:
        async with hold_lock(record):
            score = not collect or is_scored_with_collection(step)
            return await sharding.plan_shards(
                record, count, collect=collect, score=score, metrics=metrics
            )

    plan_id = run_in_thread(store_plan()) if count > 1 else _NO_PLAN
    step.add_run_tags({step.spec.get_plan_tag(stage): plan_id})
    return count if count > 1 else 0


def run_shard(step: Step, stage: Stage, index: int) -> None:
    """Run shard `index` of the plan of `stage`."""
    plan_id, progress = _get_plan_id(step, stage), make_progress_logger(step)
    record = step.open_shard_evaluation(plan_id, calls_agents=stage == "responses")
    with stream_exports(record, chunk_indexes=sharding.read_chunk_indexes(record, plan_id, index)):
        run_in_thread(sharding.run_shard(step.store.location, record.id, plan_id, index, progress))


def merge_shards(step: Step, stage: Stage) -> RunState | None:
    """Conclude the plan of `stage`, even if a shard did not finish. Return None if it has none."""
    if (plan_id := _get_plan_id(step, stage)) == _NO_PLAN:
        return None
    state = step.reopen_evaluation(calls_agents=stage == "responses")
    record, all_metrics = state.record, set(state.record.suite.get_metric_ids())
    run_stage(record, sharding.merge_shards(record, plan_id, _get_reexecution_time(step)))
    # These count as scored even if a shard failed, since its cases could also crash a later step.
    if stage == "metric_scores":
        state.scored |= set(step.selected_metrics)
    elif is_scored_with_collection(step):
        state.scored |= all_metrics
    if state.scored >= all_metrics:
        aggregate_results(record)  # only this process knows which chunks the shards aggregated
        step.record_aggregated(record)
    return state


def _get_plan_id(step: Step, stage: Stage) -> str:
    return step.find_inherited_tag(step.spec.get_plan_tag(stage)) or _NO_PLAN


def _get_reexecution_time(step: Step) -> datetime | None:
    """Return when this run started, if it re-executes another run whose plan it may inherit."""
    if not step.run.parent_run_id:
        return None
    run_record = step.context.instance.get_run_record_by_id(step.run.run_id)
    start_time = run_record.start_time if run_record else None
    return datetime.fromtimestamp(start_time, UTC) if start_time else datetime.now(UTC)


def is_scored_with_collection(step: Step) -> bool:
    """In the suite's job, which has no `metric_scores` step, `responses` also scores."""

    def is_selected(stage: Stage) -> bool:
        return runs.is_stage_selected(step.context.instance, step.run, step.spec, stage)

    return is_selected("judge_aggregate") and not is_selected("metric_scores")
