"""The five stages of an evaluation. Each is idempotent, and does only what the store lacks."""

import functools
import logging
from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from eval_pipeline.analysis.baseline import save_baseline_snapshot
from eval_pipeline.engine.agent_sources import track_sources
from eval_pipeline.engine.attempt import plan_attempt
from eval_pipeline.engine.chunk_runner import ChunkRunner
from eval_pipeline.engine.cost_cap import get_concurrency_warnings
from eval_pipeline.engine.freshness import FreshnessCheck, begin_freshness_check
from eval_pipeline.engine.planner import Labels, prepare_suites
from eval_pipeline.engine.reducer import compute_results
from eval_pipeline.engine.stage_context import ProgressCallback, open_stage
from eval_pipeline.engine.trial_scheduler import run_and_score_trials
from eval_pipeline.engine.verdict import compute_verdict
from eval_pipeline.model import Suite
from eval_pipeline.model.stop_reason import INTERRUPTED, SETTLED
from eval_pipeline.reports import Report, load_writers
from eval_pipeline.store import Record, Store

log = logging.getLogger(__name__)

ResultsCallback = Callable[[Report], None]
"""Receives the final results before the report files are written, to start work in parallel."""


def create_evaluations(
    store: Store, suites: Sequence[Suite], origin: str, labels: Labels = None
) -> list[Record]:
    """Stage 1: validate `suites` and store each as a new evaluation.

    All are created before any runs, so that a resume also finds those that had not started.
    Raises InputError, and creates none, if any suite is invalid.
    """
    records = [store.create(s, origin, labels) for s in prepare_suites(store, suites, origin)]
    for record in records:
        save_baseline_snapshot(record)
    return records


async def collect_responses(
    record: Record, *, score: bool = False, progress: ProgressCallback | None = None
) -> None:
    """Stage 2: run every trial whose outcome is unknown, and store its transcript.

    With `score`, transcripts are scored while others are being collected. They always are with
    `stop_early` or on a resume, because the scores decide which calls follow.
    """
    suite = record.suite
    for warning in get_concurrency_warnings(suite):
        log.warning("%s: %s", suite.name, warning)
    async with open_stage(record, exclusive=True, progress=progress) as session:
        session.calls.exit_stack.enter_context(track_sources(record, session.calls.sources))
        attempt = plan_attempt(record)
        needs_new_replies = begin_freshness_check(record, attempt)
        runner = ChunkRunner(record, session, range(record.count_chunks()))
        await runner.collect_responses(attempt, score=score or attempt.has_stored_replies)
        if attempt.has_stored_replies:
            await FreshnessCheck(record, attempt, needs_new_replies).verify_agents(
                functools.partial(run_and_score_trials, session),
                is_settled=session.stop_reason == SETTLED,
            )
    record.save_stop_reason(session.stop_reason)


async def score_metrics(record: Record, metrics: Collection[str] | None = None) -> None:
    """Stage 3: obtain the missing judgements of `metrics`, or of all metrics. Calls no agent."""
    async with open_stage(record) as session:
        await ChunkRunner(record, session, range(record.count_chunks())).score_metrics(metrics)


def aggregate_results(record: Record) -> None:
    """Stage 4: store one result for each planned check, whether or not it ran."""
    if record.verdict is None:
        for index in range(record.count_chunks()):
            if index not in record.aggregated_indexes:
                chunk = record.get_chunk(index)
                chunk.save_results(compute_results(chunk, record.stop_reason))


def finalize_evaluation(record: Record, on_results: ResultsCallback | None = None) -> Report:
    """Stage 5: store the reports and the verdict, after which the evaluation never changes.

    Returns the report, whose masked trials callers can reuse. Raises StoreError.
    """
    if record.verdict:
        return Report.from_record(record)
    report = Report(record, compute_verdict(record))
    if on_results:
        on_results(report)
    load_writers()(report)
    record.save_verdict(report.verdict)
    return report if record.verdict is report.verdict else Report.from_record(record)


def write_partial_reports(record: Record) -> None:
    """Write the reports of an interrupted evaluation, which stays unfinished and resumable."""
    record.save_stop_reason(INTERRUPTED)
    results = [compute_results(chunk, record.stop_reason) for chunk in record.iter_chunks()]
    verdict = compute_verdict(record, lambda chunk: results[chunk.index])
    verdict = replace(verdict, outcome="inconclusive", reason="interrupted")
    load_writers()(Report(record, verdict, lambda chunk: results[chunk.index]))
