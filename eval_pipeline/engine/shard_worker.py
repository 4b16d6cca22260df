"""The side of a local shard that runs in its worker process."""

import asyncio
import contextlib
import importlib
import logging
import multiprocessing
import os
import signal
import sys
import traceback
from dataclasses import dataclass
from typing import Any

from eval_pipeline.agents import find_driver
from eval_pipeline.engine.shard_limits import get_metrics
from eval_pipeline.engine.sharding import run_shard
from eval_pipeline.formats.plugins import load_plugin
from eval_pipeline.model import EvalPipelineError, InputError, Suite
from eval_pipeline.runtime.interpreter import relax_gc
from eval_pipeline.store import Store
from eval_pipeline.transport.scrubbed_stream import scrub_standard_error
from eval_pipeline.transport.secrets import SecretState, import_secrets, scrub_secrets

POLL_INTERVAL_SECONDS = 0.1
FINISHED_COUNT, IS_CANCELLED = range(2)  # indexes into a worker's shared status array
RUN_PATH_MODULE = "<run_path>"  # the module name of a function that a plugin file defines

FunctionName = tuple[str, str]
"""A function's module and qualified name."""

_status: Any = None


@dataclass(frozen=True)
class WorkerJob:
    """Reaches a worker through a pipe, and is never stored, because it has secrets."""

    store_location: str
    evaluation_id: str
    plan_id: str
    plugins: list[str]
    function_names: list[FunctionName]
    secrets: SecretState
    log_level: int
    collect: bool


def get_function_names(suite: Suite, *, collect: bool) -> list[FunctionName]:
    """Return the names of the metrics, and with `collect` the drivers, that `suite` uses."""
    functions: list[object] = [metric.batch or metric.function for metric in get_metrics(suite)]
    if collect:
        functions += map(find_driver, sorted({a.driver for a in suite.get_agents_in_use()}))
    return [
        (getattr(f, "__module__", None) or "__main__", getattr(f, "__qualname__", "<locals>"))
        for f in functions
    ]


def initialize_worker(status: Any) -> None:
    """Keep the shared `status` array. Signals only set its flag, so that rows are flushed."""
    global _status
    _status = status
    os.dup2(2, 1)  # user code may print, and standard output is reserved for results
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: status.__setitem__(IS_CANCELLED, 1))


def execute_job(job: WorkerJob, shard_index: int) -> str | None:
    """Run a shard. Returns why it did not finish, without secrets, or None if it did."""
    with scrub_standard_error(), contextlib.redirect_stdout(sys.stderr):
        return _execute_shard(job, shard_index)


def _execute_shard(job: WorkerJob, shard_index: int) -> str | None:
    logging.basicConfig(format="%(levelname)s: %(message)s")
    logging.getLogger("eval_pipeline").setLevel(job.log_level)
    import_secrets(job.secrets)
    try:
        _load_functions(job)
        with relax_gc():
            asyncio.run(_run_until_cancelled(job, shard_index))
    except asyncio.CancelledError:
        return "it was interrupted"
    except EvalPipelineError as error:
        return scrub_secrets(str(error))
    except Exception:
        return scrub_secrets(traceback.format_exc())
    finally:
        if _is_orphan():
            os._exit(1)  # the executor's worker loop would wait for another job forever
    return None


def _load_functions(job: WorkerJob) -> None:
    for plugin in job.plugins:
        load_plugin(plugin)
    for module_name, _ in job.function_names:
        if module_name != RUN_PATH_MODULE:
            importlib.import_module(module_name)
    suite = Store(job.store_location).find(job.evaluation_id).suite
    if get_function_names(suite, collect=job.collect) != job.function_names:
        raise InputError("a metric or driver is not registered in the worker; use --plugin for it")


async def _run_until_cancelled(job: WorkerJob, shard_index: int) -> None:
    def store_progress(finished_count: int, total_count: int) -> None:
        _status[FINISHED_COUNT] = finished_count

    task = asyncio.create_task(
        run_shard(job.store_location, job.evaluation_id, job.plan_id, shard_index, store_progress)
    )
    while not (task.done() or _status[IS_CANCELLED] or _is_orphan()):
        await asyncio.wait([task], timeout=POLL_INTERVAL_SECONDS)
    task.cancel()
    await task


def _is_orphan() -> bool:
    parent = multiprocessing.parent_process()
    return parent is not None and not parent.is_alive()
