"""Running a stage's shards in local worker processes, as `--workers` does."""

import asyncio
import contextlib
import logging
import multiprocessing
import sys
import types
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import tenacity

from eval_pipeline.engine.shard_worker import (
    FINISHED_COUNT,
    IS_CANCELLED,
    POLL_INTERVAL_SECONDS,
    RUN_PATH_MODULE,
    WorkerJob,
    execute_job,
    get_function_names,
    initialize_worker,
)
from eval_pipeline.engine.sharding import count_shards, merge_shards, plan_shards
from eval_pipeline.engine.stage_context import ProgressCallback
from eval_pipeline.formats.plugins import list_loaded_plugins
from eval_pipeline.store import Record
from eval_pipeline.transport.secrets import export_secrets

log = logging.getLogger(__name__)

MAX_SHARD_ATTEMPTS = 3
_SPAWN = multiprocessing.get_context("spawn")


def count_workers(record: Record, *, collect: bool) -> int:
    """Return how many worker processes the evaluation can use. 1 means this process alone."""
    for module_name, name in get_function_names(record.suite, collect=collect):
        is_imported = module_name == RUN_PATH_MODULE or module_name.startswith("eval_pipeline.")
        if not is_imported and (module_name == "__main__" or "<locals>" in name):
            log.warning(
                "%s: runs as one shard, because a worker cannot import %s; move it to a plugin",
                record.suite.name,
                name,
            )
            return 1
    return count_shards(record, record.suite.controls.workers or 1, collect=collect)


async def run_local_shards(
    record: Record, shard_count: int, *, collect: bool, progress: ProgressCallback | None = None
) -> None:
    """Score the evaluation, and with `collect` run its trials, in `shard_count` processes.

    The caller holds the evaluation's lock. Cancellation waits for the workers to store their
    finished rows. Raises StoreError.
    """
    plan_id = await plan_shards(record, shard_count, collect=collect, score=True)
    job = WorkerJob(
        record.store_location,
        record.id,
        plan_id,
        list_loaded_plugins(),
        get_function_names(record.suite, collect=collect),
        export_secrets(),
        log.getEffectiveLevel(),
        collect,
    )
    statuses = [_SPAWN.RawArray("q", 2) for _ in range(shard_count)]
    total_count = record.suite.count_trials()
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(_run_with_retries(job, *item)) for item in enumerate(statuses)]
        while progress and collect and not all(task.done() for task in tasks):
            await asyncio.wait(tasks, timeout=POLL_INTERVAL_SECONDS)
            progress(sum(status[FINISHED_COUNT] for status in statuses), total_count)
    await merge_shards(record, plan_id)


async def _run_with_retries(job: WorkerJob, shard_index: int, status: Any) -> None:
    await tenacity.AsyncRetrying(
        retry=tenacity.retry_if_result(lambda has_finished: not has_finished),
        stop=tenacity.stop_after_attempt(MAX_SHARD_ATTEMPTS),
        retry_error_callback=lambda _: False,  # `merge_shards` finds that it did not finish
    )(_run_in_process, job, shard_index, status)


async def _run_in_process(job: WorkerJob, shard_index: int, status: Any) -> bool:
    """Return whether the shard finished. It has its own pool, which its death would break."""
    status[IS_CANCELLED] = 0
    executor = ProcessPoolExecutor(1, _SPAWN, initialize_worker, (status,))
    try:
        with _hide_main_module():
            future = executor.submit(execute_job, job, shard_index)
        error_message = await asyncio.wrap_future(future)
    except BrokenProcessPool:
        error_message = "its process was killed or exited"
    finally:
        status[IS_CANCELLED] = 1
        await asyncio.to_thread(executor.shutdown)
    if error_message is not None:
        log.warning("shard %d of %s failed: %s", shard_index, job.evaluation_id, error_message)
    return error_message is None


@contextlib.contextmanager
def _hide_main_module() -> Iterator[None]:
    """A spawned process would run the caller's script again, including its evaluations."""
    main_module, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module
