"""An optional worker process that takes a share of large CPU-bound work.

No result depends on it: a job that the worker fails or has not finished runs in this process.
Jobs must therefore be idempotent. Arguments and results cross as MessagePack, which encodes the
model's structs about seven times faster than pickle.
"""

import contextlib
import importlib
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, get_type_hints

from eval_pipeline.runtime import clock

log = logging.getLogger(__name__)

MAX_PENDING_JOBS = 4
STOP_TIMEOUT_SECONDS = 0.1

is_enabled = False
"""Off in a library user's process, because spawning imports the `__main__` module again."""
_executor: futures.ProcessPoolExecutor | None = None
_pending_jobs: set[futures.Future[bytes]] = set()


def start_worker(*module_names: str) -> None:
    """Start the worker if it is enabled and there are two CPUs. It imports `module_names`."""
    global _executor
    if not is_enabled or (os.process_cpu_count() or 1) < 2:
        return
    import multiprocessing

    # The worker inherits the blocked signals, so Ctrl-C on the process group does not reach it.
    signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    try:
        _executor = _executor or futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), initializer=_initialize_worker
        )
        _executor.submit(_import_modules, module_names)
    except Exception as error:  # such as a process limit, or no /dev/shm
        log.debug("the worker process did not start: %r", error)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)


def is_worker_running() -> bool:
    return _executor is not None


def stop_worker() -> None:
    """Kill the worker, if there is one. Its unfinished jobs fail."""
    global _executor
    executor, _executor = _executor, None
    if executor:
        # Killing the worker while it sends a result would block the executor's thread.
        futures.wait(_pending_jobs.copy(), STOP_TIMEOUT_SECONDS)
        executor.kill_workers()


class Job[T]:
    """`function(*arguments)` in the worker, if it is running.

    `function` must be importable, and annotated with types that msgspec can decode.
    """

    def __init__(self, function: Callable[..., T], *arguments: object) -> None:
        self._function = function
        self._future: futures.Future[bytes] | None = None
        if _executor is None:
            return
        import msgspec

        try:
            self._future = _executor.submit(_run_job, function, msgspec.msgpack.encode(arguments))
        except Exception as error:  # a broken pool, or an integer of more than 64 bits
            log.debug("the worker process did not accept %s: %r", function.__name__, error)
            return
        _pending_jobs.add(self._future)
        self._future.add_done_callback(_pending_jobs.discard)

    def get_result(self, timeout: float = 0) -> T | None:
        """Return the result, or None if the job failed or is unfinished after `timeout` seconds."""
        if self._future is None:
            return None
        for real_timeout in clock.iter_timeouts(clock.get_time() + timeout):
            if futures.wait([self._future], real_timeout).done:
                break
        if not self._future.done():
            return None
        import msgspec

        try:
            result_type = get_type_hints(self._function)["return"]
            result: T = msgspec.msgpack.decode(self._future.result(), type=result_type)
        except Exception as error:
            log.debug("%s failed in the worker process: %r", self._function.__name__, error)
            return None
        return result


def map_with_worker[I, T](
    run_locally: Callable[[I], T], submit_job: Callable[[I], Job[T | None]], items: Sequence[I]
) -> Iterator[T]:
    """Yield the result for each of `items` in order, without ever waiting for the worker.

    The worker takes items from the end through `submit_job`. This process starts at the beginning,
    and calls `run_locally` for each item that has no result from the worker.
    """
    jobs: dict[int, Job[T | None]] = {}
    next_job_index = len(items) - 1
    for index, item in enumerate(items):
        while _executor and next_job_index > index and len(_pending_jobs) < MAX_PENDING_JOBS:
            jobs[next_job_index] = submit_job(items[next_job_index])
            next_job_index -= 1
        result = jobs.pop(index).get_result() if index in jobs else None
        yield run_locally(item) if result is None else result


def _initialize_worker() -> None:
    import atexit
    import gc
    import multiprocessing

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    gc.disable()  # jobs allocate many objects and few cycles
    atexit.register(gc.freeze)


def _import_modules(module_names: Sequence[str]) -> None:
    for name in module_names:
        with contextlib.suppress(ImportError):  # the job that needs the module fails instead
            importlib.import_module(name)


def _run_job(function: Callable[..., object], encoded_arguments: bytes) -> bytes:
    import msgspec

    hints = get_type_hints(function)
    del hints["return"]
    arguments_type: Any = tuple.__class_getitem__(tuple(hints.values()))
    arguments = msgspec.msgpack.decode(encoded_arguments, type=arguments_type)
    return msgspec.msgpack.encode(function(*arguments))
