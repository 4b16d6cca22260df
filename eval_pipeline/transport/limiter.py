"""Limits on the concurrency and the request rate of calls to one endpoint."""

import asyncio
import math
import statistics
import threading
from collections import deque
from collections.abc import Iterable

INITIAL_CONCURRENCY = 32
MAX_CONCURRENCY = 256  # only judges reach it: agents have fewer open conversations
UNQUEUED_LATENCY_RATIO = 1.5  # a queued call would take at least twice the first latency
LATENCY_SAMPLE_SIZE = 24
MAX_LATENCY_RATIO = 2.0
LATENCY_NOISE_SECONDS = 0.1  # in seconds; a smaller increase is noise, whatever its ratio


class ConcurrencyLimiter:
    """An adaptive limit on the number of calls in flight.

    The limit doubles each round trip until the endpoint is overloaded, then grows slowly. It
    quadruples while latency stays near the first call's, which shows that the server queues
    nothing. A rate-limit response lowers it to below the number in flight. Timeouts and rising
    latency halve it.
    """

    def __init__(self, max_limit: int, initial_limit: int = INITIAL_CONCURRENCY) -> None:
        self.max_limit = max_limit
        self.limit = float(min(initial_limit, max_limit))
        self.in_flight = 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._success_streak: int | None = (
            None  # successes since the limit was last lowered, if it was
        )
        self._halved_at = 0.0
        self._latencies: list[float] = []
        self._first_latency: float | None = None
        self._baseline_latency: float | None = None
        self._before_halving: tuple[float, float] | None = None  # the limit and the median latency

    async def acquire(self) -> None:
        """Wait until fewer than `limit` calls are in flight. Pair each call with `release`."""
        if not self._waiting and self.in_flight < int(self.limit):
            self.in_flight += 1
            return
        waiter = asyncio.get_running_loop().create_future()
        self._waiting.append(waiter)
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                self.release()
            raise

    def release(self) -> None:
        self.in_flight -= 1
        while self._waiting and self.in_flight < int(self.limit):
            waiter = self._waiting.popleft()
            if not waiter.done():
                self.in_flight += 1
                waiter.set_result(None)

    def record_success(self, started_at: float, latency: float) -> None:
        """Adjust the limit after a call that succeeded in `latency` seconds."""
        self._first_latency = self._first_latency or latency
        if self._success_streak is None and latency < UNQUEUED_LATENCY_RATIO * self._first_latency:
            step = 3.0
        elif self._success_streak is None or self._success_streak > 2 * self.limit:
            step = 1.0
        else:
            step = min(1.0, max(0.05, 3 / self.limit))
        if self._success_streak is not None:
            self._success_streak += 1
        # A rate-limited call is delayed, and would finish last if the queue is short.
        is_stable = self._success_streak is None or self._success_streak > 8 * self.limit
        if self._waiting and (is_stable or len(self._waiting) >= 2 * self.limit):
            self.limit = min(self.max_limit, self.limit + step)
        if started_at >= self._halved_at:
            self._record_latency(latency)

    def record_rate_limit(self) -> None:
        """Lower the limit after a 429, 503 or 529 response."""
        self.limit = max(1.0, min(self.limit, self.in_flight) - 1)
        self._success_streak = 0

    def record_timeout(self, started_at: float) -> None:
        """Halve the limit, unless the call started before it was last halved."""
        if started_at >= self._halved_at:
            self._halve_limit()

    def _halve_limit(self) -> None:
        self.limit = max(1.0, min(self.limit, self.in_flight) / 2)
        self._success_streak = 0
        self._halved_at = asyncio.get_running_loop().time()
        self._latencies.clear()

    def _record_latency(self, latency: float) -> None:
        self._latencies.append(latency)
        if len(self._latencies) < LATENCY_SAMPLE_SIZE:
            return
        median = statistics.median(self._latencies)
        self._latencies.clear()
        baseline, before = self._baseline_latency or median, self._before_halving
        self._before_halving = None
        if median <= baseline * MAX_LATENCY_RATIO + LATENCY_NOISE_SECONDS:
            self._baseline_latency = min(baseline, median)
        elif before and median > 0.85 * before[1]:
            # Halving did not lower the latency, so the client's load is not the cause.
            self.limit, self._baseline_latency, self._success_streak = before[0], median, None
        else:
            self._before_halving = self.limit, median
            self._halve_limit()


class RateLimiter:
    """Allows `per_minute` calls in any sliding minute. Safe to share between event loops.

    With `used_up_at`, all the calls of a minute count as made at that time.
    """

    def __init__(self, per_minute: float, used_up_at: float | None = None) -> None:
        call_count = max(1, int(per_minute))
        self._period = max(60, 60 / per_minute)
        self._start_times: deque[float] = deque(maxlen=call_count)
        self._lock = threading.Lock()
        self._blocked_until = -math.inf if used_up_at is None else used_up_at + self._period

    def get_start_times(self) -> list[float]:
        """Return the times of the latest calls, in ascending order."""
        with self._lock:
            return list(self._start_times)

    def add_start_times(self, start_times: Iterable[float]) -> None:
        """Count calls that were made elsewhere at `start_times`."""
        with self._lock:
            merged_times = sorted([*self._start_times, *start_times])
            self._start_times = deque(merged_times, self._start_times.maxlen)

    def try_acquire(self, now: float) -> float:
        """Count a call at time `now` and return 0, or return the seconds until one is allowed."""
        if now < self._blocked_until:
            return self._blocked_until - now
        with self._lock:
            if (
                len(self._start_times) == self._start_times.maxlen
                and self._start_times[0] + self._period > now
            ):
                return self._start_times[0] + self._period - now
            self._start_times.append(now)
            return 0.0
