"""Splitting a stage into shards, which run in separate processes and share only the store."""

import asyncio
import functools
import logging
import secrets
from collections.abc import Collection, Sequence
from datetime import UTC, datetime

from msgspec.structs import replace

from eval_pipeline.agents import find_driver
from eval_pipeline.engine.agent_sources import find_mixed_sources, track_sources
from eval_pipeline.engine.attempt import Attempt, plan_attempt
from eval_pipeline.engine.chunk_runner import ChunkRunner
from eval_pipeline.engine.cost_lease import CostLease, grant_leases
from eval_pipeline.engine.freshness import FreshnessCheck, begin_freshness_check, mark_stale
from eval_pipeline.engine.locking import hold_lock
from eval_pipeline.engine.shard_limits import count_shards
from eval_pipeline.engine.stage_context import ProgressCallback, StageSession, open_stage
from eval_pipeline.engine.stages import score_metrics
from eval_pipeline.engine.trial_scheduler import run_and_score_trials
from eval_pipeline.metrics import find_metric
from eval_pipeline.model import Failure, Frozen, InputError, StoreError, Suite
from eval_pipeline.model.stop_reason import StopReason
from eval_pipeline.store import Record, Store
from eval_pipeline.store.layout import SHARDS_DIRECTORY
from eval_pipeline.store.work_log import WorkLog
from eval_pipeline.transport.rate_quota import CallTimes, RateQuota, get_rate_quota, use_rate_quota
from eval_pipeline.transport.secrets import export_secrets

log = logging.getLogger(__name__)

__all__ = [
    "count_shards",
    "merge_shards",
    "needs_suite_files",
    "plan_shards",
    "read_chunk_indexes",
    "run_shard",
]


class ShardPlan(Frozen, frozen=True):
    """What the shards of one stage do. Shard i has the chunks i, i + `shard_count`, and so on."""

    shard_count: int
    settings: Suite  # without cases; a resume may have changed them since they were stored
    attempt: Attempt | None  # None: the shards call no agent
    score: bool
    created_at: datetime
    metrics: tuple[str, ...] | None = None  # without an attempt; None: all metrics
    needs_new_replies: bool = False
    leases: list[CostLease] = []  # by shard index; empty without a cost cap
    has_secrets: bool = False  # the stored suite may refer to secrets that only its files have
    call_times: CallTimes = {}  # earlier calls that count toward the request rates


class ShardSummary(Frozen, frozen=True):
    """Stored when a shard has finished."""

    stop_reason: StopReason | None = None
    aggregated_indexes: frozenset[int] = frozenset()
    has_remainder: bool = False  # its cost lease may have prevented calls
    call_times: CallTimes = {}


async def plan_shards(
    record: Record,
    shard_count: int,
    *,
    collect: bool,
    score: bool,
    metrics: Collection[str] | None = None,
) -> str:
    """Store a plan for `run_shard`, and return its id. Hold the evaluation's lock for this.

    Args:
        record: The evaluation, with the settings that the shards are to use.
        shard_count: A result of `count_shards`.
        collect: Whether the shards run the pending trials. Otherwise they only score.
        score: With `collect`, whether they also score, as they always do on a resume.
        metrics: Without `collect`, the metrics to score. None means all.

    Raises:
        StoreError: The store cannot be read or written.
    """
    plan_id = secrets.token_hex(6)
    leases = await grant_leases(record, plan_id, shard_count)
    attempt = plan_attempt(record) if collect else None
    plan = ShardPlan(
        shard_count,
        replace(record.suite, cases=()),
        attempt,
        score or attempt is None or attempt.has_stored_replies,
        datetime.now(UTC),
        None if metrics is None else tuple(metrics),
        attempt is not None and begin_freshness_check(record, attempt),
        leases,
        bool(export_secrets()[1]),
        get_rate_quota().export_call_times(asyncio.get_running_loop().time()),
    )
    record.write_json(_get_file_name(plan_id, "plan"), plan)
    return plan_id


def needs_suite_files(record: Record, plan_id: str) -> bool:
    """Return whether this process must read the suite's files before it runs a shard.

    It must if they have secrets, or if a metric or driver is not registered. Raises StoreError.
    """
    plan = _read_plan(record, plan_id)
    suite = replace(plan.settings, cases=record.suite.cases)
    try:
        for agent in suite.get_agents_in_use() if plan.attempt else ():
            find_driver(agent.driver)
    except InputError:
        return True
    return plan.has_secrets or not all(map(find_metric, suite.get_metric_ids()))


def read_chunk_indexes(record: Record, plan_id: str, shard_index: int) -> range:
    """Return the indexes of a shard's chunks. Raises StoreError."""
    return range(shard_index, record.count_chunks(), _read_plan(record, plan_id).shard_count)


async def run_shard(
    store_location: str,
    evaluation_id: str,
    plan_id: str,
    shard_index: int,
    progress: ProgressCallback | None = None,
) -> None:
    """Run one shard of a plan, in a process that has loaded the suite's plugins and secrets.

    It locks each chunk that it works on, but not the evaluation. A second call does only what the
    first one did not store.

    Args:
        store_location: The store's directory or URL.
        evaluation_id: The evaluation's id.
        plan_id: The result of `plan_shards`.
        shard_index: From 0 to the plan's shard count, exclusive.
        progress: Receives the finished and total numbers of this shard's trials.

    Raises:
        InputError: The evaluation does not exist.
        StoreError: The store cannot be read or written.
    """
    record = Store(store_location).find(evaluation_id)
    plan, summary_name = _read_plan(record, plan_id), _get_file_name(plan_id, shard_index)
    if record.verdict or record.read_json(summary_name, ShardSummary) is not None:
        return
    record.apply_settings(_divide_concurrency(plan, shard_index))
    indexes = range(shard_index, record.count_chunks(), plan.shard_count)
    marker_name = _get_file_name(plan_id, f"{shard_index}-started")
    is_retry = not record.files.create(f"{record.prefix}/{marker_name}", b"{}")
    get_time = asyncio.get_running_loop().time
    quota = RateQuota(plan.shard_count, is_used_up=is_retry)
    quota.import_call_times(plan.call_times, get_time(), shard_index)
    lease, started_at = plan.leases[shard_index] if plan.leases else None, get_time()
    with use_rate_quota(quota):
        async with open_stage(
            record, progress=progress, shard_count=plan.shard_count, lease=lease
        ) as session:
            await _run_chunks(record, session, plan, indexes)
    # An earlier attempt may have reached the lease, and this one skips the trials that it stopped.
    has_remainder = lease is not None and (is_retry or session.calls.budget.reached is not None)
    summary = ShardSummary(
        None if has_remainder else session.stop_reason,
        frozenset(record.aggregated_indexes),
        has_remainder,
        quota.export_call_times(get_time(), started_at),
    )
    record.write_json(summary_name, summary)


async def _run_chunks(
    record: Record, session: StageSession, plan: ShardPlan, indexes: Sequence[int]
) -> None:
    runner = ChunkRunner(record, session, indexes)
    if plan.attempt is None:
        await runner.score_metrics(plan.metrics)
    else:
        session.calls.exit_stack.enter_context(track_sources(record, session.calls.sources))
        await runner.collect_responses(plan.attempt, score=plan.score)


async def _run_remainder(
    record: Record, plan: ShardPlan, shard_indexes: Collection[int]
) -> StopReason | None:
    """Make the calls that the shards' leases prevented, under the whole cost cap."""
    log.info("%s: one process makes the calls that the shards' cost leases prevented", record.id)
    indexes = [i for i in range(record.count_chunks()) if i % plan.shard_count in shard_indexes]
    if plan.attempt is not None:
        work_logs = (record.get_chunk(index).work_log for index in indexes)
        stopped_ids = frozenset().union(*map(_find_stopped_ids, work_logs))
        attempt = replace(plan.attempt, retried_ids=plan.attempt.retried_ids | stopped_ids)
        plan = replace(plan, attempt=attempt)
    async with open_stage(record) as session:
        await _run_chunks(record, session, plan, indexes)
    return session.stop_reason


def _find_stopped_ids(work_log: WorkLog) -> set[str]:
    """Return the ids of the transcripts that ended early because a call was not made."""
    unjudged_ids = {
        judgement.transcript
        for judgement in work_log.iter_judgements()
        if isinstance(judgement.outcome, Failure) and judgement.outcome.kind == "Stopped"
    }
    return {
        transcript.id
        for transcript in work_log.iter_transcripts()
        if (transcript.failure and transcript.failure.kind == "Stopped")
        or (transcript.skipped and transcript.id in unjudged_ids)
    }


async def merge_shards(record: Record, plan_id: str, started_at: datetime | None = None) -> None:
    """Conclude a plan's stage: store its stop reason, and verify a resume's stored replies.

    It first makes the calls that did not fit in the shards' leases, if they fit under the cost cap.

    Call this once no shard is running, whether or not all have finished. One that has not
    prevents a pass while any case is unknown. `started_at` is when the caller's run began: if the
    plan is older, the replies from before then are verified as on a resume. Raises StoreError.
    """
    if record.verdict:
        return
    plan = _read_plan(record, plan_id)
    async with hold_lock(record):
        record.invalidate_cache()
        summaries = [
            record.read_json(_get_file_name(plan_id, index), ShardSummary)
            for index in range(plan.shard_count)
        ]
        stop_reason = None
        for summary in filter(None, summaries):
            record.aggregated_indexes |= summary.aggregated_indexes
            stop_reason = stop_reason or summary.stop_reason
            get_rate_quota().import_call_times(
                summary.call_times, asyncio.get_running_loop().time()
            )
        if shard_indexes := {i for i, s in enumerate(summaries) if s and s.has_remainder}:
            stop_reason = await _run_remainder(record, plan, shard_indexes) or stop_reason
        if failed_count := summaries.count(None):
            message = f"{failed_count} of {plan.shard_count} shards did not finish"
            stop_reason = StopReason("shard_failed", message)
        if stop_reason or plan.attempt is not None:
            record.save_stop_reason(stop_reason)
        if plan.attempt is None:
            return
        attempt, needs_new_replies = plan.attempt, plan.needs_new_replies
        if started_at and plan.created_at < started_at:
            attempt = plan_attempt(record, started_at)
            needs_new_replies |= begin_freshness_check(record, attempt)
            if attempt.has_stored_replies and not plan.score:
                await score_metrics(record)
        await _verify_replies(record, attempt, needs_new_replies)


async def _verify_replies(record: Record, attempt: Attempt, needs_new_replies: bool) -> None:
    if mixed_paths := find_mixed_sources(record):
        mark_stale(record, f"{mixed_paths[0]} changed during the evaluation")
    elif attempt.has_stored_replies:
        async with open_stage(record) as session:
            session.calls.exit_stack.enter_context(track_sources(record, session.calls.sources))
            await FreshnessCheck(record, attempt, needs_new_replies).verify_agents(
                functools.partial(run_and_score_trials, session), is_settled=False
            )


def _divide_concurrency(plan: ShardPlan, shard_index: int) -> Suite:
    """Return the plan's settings, with this shard's part of an explicit concurrency."""
    controls = plan.settings.controls
    if controls.concurrency is None:
        return plan.settings
    quotient, remainder = divmod(controls.concurrency, plan.shard_count)
    concurrency = max(1, quotient + (shard_index < remainder))
    return replace(plan.settings, controls=replace(controls, concurrency=concurrency))


def _read_plan(record: Record, plan_id: str) -> ShardPlan:
    plan = record.read_json(_get_file_name(plan_id, "plan"), ShardPlan)
    if plan is None:
        raise StoreError(f"evaluation {record.id} has no shard plan {plan_id!r}")
    return plan


def _get_file_name(plan_id: str, name: str | int) -> str:
    return f"{SHARDS_DIRECTORY}/{plan_id}/{name}.json"
