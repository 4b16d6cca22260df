"""Running stages 2 to 5 in one process, as the CLI and the Python API do."""

import asyncio
import contextlib
from collections.abc import Iterator

from eval_pipeline.engine.confirmation import confirm_regressions, needs_confirmation
from eval_pipeline.engine.exporting import load_exporters
from eval_pipeline.engine.locking import hold_lock
from eval_pipeline.engine.stage_context import ProgressCallback
from eval_pipeline.engine.stages import (
    ResultsCallback,
    aggregate_results,
    collect_responses,
    finalize_evaluation,
    score_metrics,
    write_partial_reports,
)
from eval_pipeline.engine.worker_jobs import prestart_worker
from eval_pipeline.model import StoreError, Suite
from eval_pipeline.model.evaluation import REVIEW_LABEL
from eval_pipeline.model.suite import RECORDED_DRIVER
from eval_pipeline.reports import Report, load_writers
from eval_pipeline.runtime.background import IMPORT_EXECUTOR, call_when_idle
from eval_pipeline.runtime.interpreter import pause_gc, relax_gc
from eval_pipeline.store import Record
from eval_pipeline.transport.prices import load_price_list

MAX_TRIALS_IN_PARTIAL_REPORT = 5000  # a larger report would delay the exit after Ctrl-C


async def run_evaluation(
    record: Record,
    progress: ProgressCallback | None = None,
    on_results: ResultsCallback | None = None,
) -> Report:
    """Run whatever the evaluation lacks, and return its report, which has the verdict.

    Cancellation keeps the finished transcripts and judgements. Raises StoreError.
    """
    if record.verdict:
        return Report.from_record(record)
    if REVIEW_LABEL in record.evaluation.labels:  # it was created with its results
        async with hold_lock(record):
            return finalize_evaluation(record, on_results)
    prestart_worker([record.suite])
    preload_libraries(record.suite)
    async with hold_lock(record):
        with relax_gc():
            with write_reports_on_cancel(record):
                await _collect_and_score(record, progress)
            with pause_gc():
                aggregate_results(record)
                should_confirm = needs_confirmation(record)
            if should_confirm:
                with write_reports_on_cancel(record):
                    await confirm_regressions(record)
            with pause_gc():
                return finalize_evaluation(record, on_results)


async def _collect_and_score(record: Record, progress: ProgressCallback | None) -> None:
    collect = record.evaluation.purpose != "rescore"
    if (record.suite.controls.workers or 1) > 1:
        from eval_pipeline.engine.local_shards import count_workers, run_local_shards

        if (worker_count := count_workers(record, collect=collect)) > 1:
            return await run_local_shards(record, worker_count, collect=collect, progress=progress)
    if collect:
        await collect_responses(record, score=True, progress=progress)
    else:
        await score_metrics(record)


@contextlib.contextmanager
def write_reports_on_cancel(record: Record) -> Iterator[None]:
    """Write partial reports if the block is cancelled and the suite is small enough."""
    try:
        yield
    except asyncio.CancelledError:
        if len(record.suite.cases) * record.suite.repeats <= MAX_TRIALS_IN_PARTIAL_REPORT:
            with contextlib.suppress(StoreError):
                write_partial_reports(record)
        raise


def preload_libraries(suite: Suite) -> None:
    """Import slow libraries while the first calls are in flight, unless calls are timed."""
    if not suite.is_timed:
        call_when_idle(IMPORT_EXECUTOR.submit, _load_libraries, suite)


@pause_gc()
def _load_libraries(suite: Suite) -> None:
    if any(agent.driver != RECORDED_DRIVER for agent in suite.agents):
        load_price_list()
    load_writers()
    load_exporters(suite)
