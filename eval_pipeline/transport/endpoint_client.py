"""Calls to one endpoint, with rate limits, timeouts, retries and a circuit breaker.

All times come from the running event loop's clock. `runtime.clock` scales the backoff delays.
"""

import asyncio
import contextlib
import logging
import random
from collections.abc import Awaitable, Callable

from eval_pipeline.model import Endpoint
from eval_pipeline.runtime import clock
from eval_pipeline.transport.budget import reserve_attempt, track_attempt
from eval_pipeline.transport.circuit_breaker import MAX_RETRY_AFTER_SECONDS, CircuitBreaker
from eval_pipeline.transport.errors import CallError, Stopped
from eval_pipeline.transport.limiter import (
    INITIAL_CONCURRENCY,
    MAX_CONCURRENCY,
    ConcurrencyLimiter,
)
from eval_pipeline.transport.rate_quota import get_rate_quota
from eval_pipeline.transport.retrying import retry_call

log = logging.getLogger(__name__)

MAX_UNCOUNTED_RETRIES = 30
REORDER_WINDOW_SECONDS = 0.5  # requests sent this close together may arrive in any order
SHUTDOWN_GRACE_SECONDS = 1.0  # left to the calls in flight when the circuit opens
NO_REPLY_WARNING_SECONDS = 15.0


class EndpointClient:
    """The state that all calls to one endpoint share.

    Attributes:
        label: The endpoint's name and URL, for messages.
        open_reason: Why the circuit is open; None while it is closed.
        has_succeeded: Whether any call has succeeded.
    """

    def __init__(
        self, label: str, concurrency: int | None, max_connections: int, shard_count: int = 1
    ) -> None:
        self.label = label
        max_limit = min(concurrency or max(1, MAX_CONCURRENCY // shard_count), max_connections)
        initial_limit = concurrency or max(1, INITIAL_CONCURRENCY // shard_count)
        self.limiter = ConcurrencyLimiter(max_limit, initial_limit)
        self.open_reason: str | None = None
        self.has_succeeded = False
        self._is_adaptive = not concurrency
        self._no_reply_warning: asyncio.TimerHandle | None = None
        self._breaker = CircuitBreaker()
        self._circuit_opened = asyncio.Event()
        self._pending: dict[asyncio.Timeout, float] = {}  # start times, oldest first
        self._paused_until = 0.0

    @property
    def reply_count(self) -> int:
        """The number of attempts that the endpoint has answered, usably or not."""
        return self._breaker.reply_count

    @property
    def is_idle(self) -> bool:
        """Whether no attempt is in flight."""
        return not self._pending

    async def call_with_retries[T](
        self, endpoint: Endpoint, attempt: Callable[[], Awaitable[T]], ceiling: float | None = None
    ) -> tuple[T, float]:
        """Run `attempt` until it succeeds; return its value and that attempt's latency in seconds.

        An attempt that fails after more than `ceiling` seconds is not retried, because a faster
        retry would pass the case's latency check.

        Raises:
            CallError: The error of the last attempt, or Stopped if the circuit is open.
        """
        policy = _RetryPolicy(self, endpoint)
        return await retry_call(
            lambda: self._run_attempt(endpoint, attempt, policy, ceiling),
            policy.should_retry,
            wait=lambda _: policy.delay_seconds,
            sleep=policy.wait_for_retry,
        )

    def open_circuit(self, reason: str) -> None:
        """Fail all later calls with `reason`, and shorten the timeouts of those in flight."""
        self.open_reason = self.open_reason or reason
        self._circuit_opened.set()
        cutoff = _get_time() + SHUTDOWN_GRACE_SECONDS
        for deadline in self._pending:
            if not deadline.expired():
                deadline.reschedule(min(cutoff, deadline.when() or cutoff))

    async def sleep_while_closed(self, seconds: float) -> None:
        """Sleep for `seconds`, or until the circuit opens."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._circuit_opened.wait()

    async def _run_attempt[T](
        self,
        endpoint: Endpoint,
        attempt: Callable[[], Awaitable[T]],
        call_id: object,
        ceiling: float | None,
    ) -> tuple[T, float]:
        await reserve_attempt()
        await self.limiter.acquire()
        try:
            await self._wait_for_rate_limit(endpoint)
            started_at = _get_time()
            try:
                value = await self._run_with_timeout(attempt, endpoint.timeout, started_at)
            except CallError as error:
                self._record_failure(call_id, error, started_at)
                elapsed = _get_time() - started_at
                if ceiling and elapsed > ceiling and error.symptom not in (None, "unreachable"):
                    message = f"{error.failure.message}, past the latency ceiling"
                    raise CallError(error.failure.kind, message, unusable=True) from error
                raise
            latency = _get_time() - started_at
            self.has_succeeded = True
            self._breaker.record_reply()
            self.limiter.record_success(started_at, latency)
            if self._is_adaptive and not ceiling and latency > endpoint.timeout / 4:
                self._restart_later_timeouts(started_at, endpoint.timeout)
            return value, latency
        finally:
            self.limiter.release()

    def _restart_later_timeouts(self, started_at: float, timeout: float) -> None:
        """Restart the timeouts of attempts sent after `started_at`: the server may queue them."""
        expires_at = _get_time() + timeout
        for deadline, sent_at in self._pending.items():
            is_later = sent_at >= started_at - REORDER_WINDOW_SECONDS
            if is_later and not deadline.expired() and not self.open_reason:
                deadline.reschedule(expires_at)

    async def _wait_for_rate_limit(self, endpoint: Endpoint) -> None:
        while not self.open_reason:
            now = _get_time()
            delay = self._paused_until - now
            if delay <= 0 and endpoint.requests_per_minute:
                delay = get_rate_quota().try_acquire(self.label, endpoint.requests_per_minute, now)
            if delay <= 0:
                return
            await self.sleep_while_closed(delay)
        raise Stopped(self.open_reason)

    async def _run_with_timeout[T](
        self, attempt: Callable[[], Awaitable[T]], timeout: float, started_at: float
    ) -> T:
        deadline = asyncio.timeout(timeout)
        self._no_reply_warning = self._no_reply_warning or self._schedule_warning(timeout)
        try:
            async with deadline:
                self._pending[deadline] = started_at
                with track_attempt():
                    return await attempt()
        except TimeoutError:
            if self.open_reason:
                raise Stopped(self.open_reason) from None
            raise CallError("Network", f"no reply in {timeout:g} s", symptom="timeout") from None
        finally:
            del self._pending[deadline]
            self._no_reply_warning.cancel()

    def _schedule_warning(self, timeout: float) -> asyncio.TimerHandle:
        """Warn if the first reply is slow, so that the user need not wait for `timeout`."""
        suffix = f"; each attempt may take {timeout:g} s" if timeout < float("inf") else ""
        delay = NO_REPLY_WARNING_SECONDS
        message = f"{self.label} has not replied in its first {delay:g} s{suffix}"
        return asyncio.get_running_loop().call_later(delay, log.warning, "%s", message)

    def _record_failure(self, call_id: object, error: CallError, started_at: float) -> None:
        if error.symptom is None:
            if error.failure.unusable:
                self._breaker.record_reply()
            return
        now = _get_time()
        if error.symptom == "timeout":
            self.limiter.record_timeout(started_at)
        elif _is_rate_limited(error):
            self.limiter.record_rate_limit()
        oldest_started_at = next(iter(self._pending.values()), None)
        self._breaker.record_failure(call_id, error, now)
        if self._breaker.should_open(error, now, oldest_started_at):
            verb = "rejects our credentials" if error.symptom == "rejected" else "is not answering"
            self.open_circuit(f"{self.label} {verb} ({error})")
        elif (error.retry_after or 0) > MAX_RETRY_AFTER_SECONDS:
            return  # only this call fails: the endpoint may still serve the others
        elif self.is_idle and (error.retry_after or error.symptom == "throttled"):
            # No other attempt is being served, so the delay applies to every call.
            delay = error.retry_after or _compute_backoff(self._breaker.failed_call_count - 1)
            self._paused_until = now + delay


class _RetryPolicy:
    """Decides whether and when one call is retried.

    A 429, 503 or 529 response does not count toward `endpoint.retries` while other requests to the
    endpoint succeed, because the client's concurrency caused it. That is known only after the
    delay, so `wait_for_retry` does the counting.
    """

    def __init__(self, client: EndpointClient, endpoint: Endpoint) -> None:
        self.delay_seconds = 0.0
        self._client, self._endpoint = client, endpoint
        self._retry_count = self._uncounted_retry_count = 0
        self._reply_count = client.reply_count  # before the latest attempt

    def should_retry(self, error: BaseException) -> bool:
        """Return whether to retry after `error`; if so, set `delay_seconds`."""
        if not isinstance(error, CallError) or self._client.open_reason:
            return False
        if error.failure.unusable or error.symptom in (None, "rejected"):
            return False
        if self._endpoint.stateful and _is_possibly_processed(error):
            return False
        self._error = error
        self.delay_seconds = error.retry_after or _compute_backoff(self._retry_count)
        if self.delay_seconds > MAX_RETRY_AFTER_SECONDS:
            return False
        if self._retry_count < self._endpoint.retries:
            return True
        return _is_rate_limited(error) and (self._has_new_replies() or not self._client.is_idle)

    async def wait_for_retry(self, seconds: float) -> None:
        """Sleep for `seconds` and count the retry. Raises the last error if none is left."""
        await self._client.sleep_while_closed(seconds)
        if _is_rate_limited(self._error) and self._has_new_replies():
            self._uncounted_retry_count += 1
        else:
            self._retry_count += 1
        is_exhausted = self._retry_count > self._endpoint.retries
        if is_exhausted or self._uncounted_retry_count > MAX_UNCOUNTED_RETRIES:
            raise self._error
        self._reply_count = self._client.reply_count

    def _has_new_replies(self) -> bool:
        return self._client.reply_count > self._reply_count


def _get_time() -> float:
    return asyncio.get_running_loop().time()


def _is_rate_limited(error: CallError) -> bool:
    return error.symptom in ("throttled", "overloaded")


def _is_possibly_processed(error: CallError) -> bool:
    return error.symptom in ("timeout", "broken") and error.status not in (502, 504)


def _compute_backoff(retry_count: int) -> float:
    return clock.to_real_seconds(0.5 * 2.0 ** min(retry_count, 5) * random.uniform(0.8, 1.2))
