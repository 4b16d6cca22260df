"""Running a coroutine from synchronous code."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def run_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Return the result of `coroutine`, using another thread if this one has a running loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return run_in_thread(coroutine)
    return asyncio.run(coroutine)


def run_in_thread[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on a new thread and loop. Cancel it if the wait is interrupted."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)
    try:
        with ThreadPoolExecutor(1) as executor:
            try:
                return executor.submit(loop.run_until_complete, task).result()
            except BaseException:  # whatever a signal handler raises in this thread
                loop.call_soon_threadsafe(task.cancel)
                raise
    finally:
        loop.close()
