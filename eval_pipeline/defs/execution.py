"""Running the engine's stages inside a Dagster step."""

import contextlib
import time
from collections.abc import Awaitable, Iterator

from eval_pipeline.defs.steps import Step
from eval_pipeline.engine.exporting import stream_exports
from eval_pipeline.engine.pipeline import preload_libraries, write_reports_on_cancel
from eval_pipeline.engine.stage_context import ProgressCallback
from eval_pipeline.engine.stages import ResultsCallback
from eval_pipeline.runtime.event_loop import run_in_thread
from eval_pipeline.store import Record
from eval_pipeline.store.revisions import get_latest_attempt

LOG_INTERVAL_SECONDS = 20


def run_stage(record: Record, stage: Awaitable[object]) -> None:
    """Run `stage` on a worker thread. An event loop on the main thread could suppress SIGTERM."""

    async def run_and_report() -> None:
        preload_libraries(record.suite)
        with write_reports_on_cancel(record):
            await stage

    with stream_exports(record):
        run_in_thread(run_and_report())


@contextlib.contextmanager
def run_exports(step: Step, record: Record) -> Iterator[ResultsCallback | None]:
    """Run the suite's exports. A failed export is logged and does not fail the run."""
    if record.verdict and get_latest_attempt(record) is not record:
        yield None  # its ERROR rows must not overwrite the results of a later resume
        return
    with stream_exports(record) as outcome:
        yield outcome.on_results
    for failure in outcome.failures:
        step.context.log.error(failure)


def make_progress_logger(step: Step) -> ProgressCallback:
    """Return a progress callback that logs periodically, since each event costs milliseconds."""
    last_log_time = time.monotonic()

    def log_progress(done: int, total: int) -> None:
        nonlocal last_log_time
        if time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            step.context.log.info(f"{done:,} of {total:,} tries are done.")

    return log_progress
