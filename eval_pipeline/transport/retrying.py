"""Retries with tenacity that cost nothing until an attempt fails."""

from collections.abc import Awaitable, Callable
from typing import Any

from eval_pipeline.transport.errors import CallError


async def retry_call[T](
    attempt: Callable[[], Awaitable[T]],
    should_retry: Callable[[BaseException], bool],
    max_attempts: int | None = None,
    **options: Any,
) -> T:
    """Run `attempt`, and again for as long as `should_retry` accepts its CallError.

    The first attempt bypasses tenacity, which would take a tenth of a run's CPU time.
    `options` are passed to `tenacity.AsyncRetrying`. Raises the last attempt's error.
    """
    try:
        return await attempt()
    except CallError as error:
        first_errors = [error]
    import tenacity

    async def run_attempt() -> T:
        if first_errors:
            raise first_errors.pop()
        return await attempt()

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(should_retry),
        stop=tenacity.stop_after_attempt(max_attempts) if max_attempts else tenacity.stop_never,
        reraise=True,
        **options,
    )
    return await retrying(run_attempt)
