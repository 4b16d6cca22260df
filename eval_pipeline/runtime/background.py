"""Background threads that overlap imports and file writes with other work."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

# One thread, because libraries that import each other deadlock when imported concurrently.
IMPORT_EXECUTOR = ThreadPoolExecutor(1, "prepare")
IDLE_CHECK_SECONDS = 0.005


def call_when_idle(function: Callable[..., object], *arguments: object) -> None:
    """Call `function` once the running event loop is 75% idle for `IDLE_CHECK_SECONDS`."""
    loop, start_cpu_time = asyncio.get_running_loop(), time.thread_time()

    def check_idle() -> None:
        if time.thread_time() - start_cpu_time < IDLE_CHECK_SECONDS / 4:
            function(*arguments)
        else:
            call_when_idle(function, *arguments)

    loop.call_later(IDLE_CHECK_SECONDS, check_idle)


@contextlib.contextmanager
def open_serial_executor() -> Iterator[Callable[..., None]]:
    """Yield `submit(function, *arguments)`, which runs calls one at a time on another thread.

    `submit` first waits for the previous call and raises its exception, if any. So calls run in
    order, and only one call's arguments are kept in memory.
    """
    pending: list[Future[object]] = []

    def submit(function: Callable[..., object], *arguments: object) -> None:
        if pending:
            pending.pop().result()
        pending.append(executor.submit(function, *arguments))

    with ThreadPoolExecutor(1) as executor:
        yield submit
        if pending:
            pending.pop().result()
