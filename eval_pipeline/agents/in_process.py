"""Running a callable in this process without delaying the evaluation or the exit."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from eval_pipeline.agents.worker.calling import needs_event_loop

_LOOP_PROBE_SECONDS = 0.5  # an event loop that does not respond within this time is blocked

_callers_loop: contextvars.ContextVar[asyncio.AbstractEventLoop | None] = contextvars.ContextVar(
    "callers_loop", default=None
)


class UserFunctionError(Exception):
    """Wraps the user function's exception, which may be SystemExit or CancelledError."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


@contextlib.contextmanager
def use_running_loop() -> Iterator[None]:
    """Await async functions on the running loop, to which the caller's clients may be bound."""
    token = _callers_loop.set(asyncio.get_running_loop())
    try:
        yield
    finally:
        _callers_loop.reset(token)


async def call_with_timeout(timeout: float, function: functools.partial[Any]) -> Any:
    """Return the result of `function`. A call that times out keeps running in its thread.

    Raises:
        UserFunctionError: The function raised.
        TimeoutError: It took longer than `timeout` seconds.
    """
    if needs_event_loop(function.func):
        return await _await_on_loop(timeout, function)
    started_at = time.monotonic()
    async with asyncio.timeout(timeout):
        value = await asyncio.wrap_future(
            _start_thread(functools.partial(_call_user_function, function))
        )
    if not inspect.isawaitable(value):
        return value
    return await _await_on_loop(
        timeout - (time.monotonic() - started_at), lambda: value, can_repeat=False
    )


def _call_user_function(function: functools.partial[Any]) -> Any:
    with _wrap_user_errors():
        value = function()
        return asyncio.run(value) if inspect.iscoroutinefunction(function) else value


async def _await_user_function(create_awaitable: Callable[[], Awaitable[Any]]) -> Any:
    with _wrap_user_errors(cancellable=asyncio.current_task()):
        return await create_awaitable()


@contextlib.contextmanager
def _wrap_user_errors(cancellable: asyncio.Task[Any] | None = None) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if cancellable and (cancellable.cancelling() or isinstance(error, GeneratorExit)):
            raise asyncio.CancelledError from None
        raise UserFunctionError(error) from None


def _start_thread(function: Callable[[], Any]) -> Future[Any]:
    """Run `function` in a daemon thread: hung calls would exhaust a pool and block the exit."""
    future: Future[Any] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return future


class _DaemonThreadExecutor(ThreadPoolExecutor):
    """Serves the agent's `asyncio.to_thread` calls. A loop requires a ThreadPoolExecutor."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return _start_thread(functools.partial(fn, *args, **kwargs))


@functools.cache
def _get_background_loop() -> asyncio.AbstractEventLoop:
    """Return the loop for all async calls, since a module's clients and locks bind to one loop."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DaemonThreadExecutor())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


async def _await_on_loop(
    timeout: float, create_awaitable: Callable[[], Awaitable[Any]], can_repeat: bool = True
) -> Any:
    loop = _callers_loop.get() or _get_background_loop()
    coroutine = _await_user_function(create_awaitable)
    try:
        async with asyncio.timeout(timeout):
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, loop))
    except TimeoutError:
        blocking_task = asyncio.current_task(loop)
        if blocking_task is None or not await _is_loop_blocked(loop):
            raise
        if loop is _get_background_loop():
            _get_background_loop.cache_clear()
        if blocking_task.get_coro() is coroutine or not can_repeat:
            raise
    # Another call blocked the loop, so this one is repeated on a new loop.
    return await _await_on_loop(timeout, create_awaitable)


async def _is_loop_blocked(loop: asyncio.AbstractEventLoop) -> bool:
    responded = threading.Event()
    loop.call_soon_threadsafe(responded.set)
    await asyncio.sleep(_LOOP_PROBE_SECONDS)
    return not responded.is_set()
