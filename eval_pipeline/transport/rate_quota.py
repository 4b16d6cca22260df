"""A process's or a shard's part of each endpoint's request rate limit."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar

from eval_pipeline.transport.limiter import RateLimiter

CallTimes = dict[str, dict[float, list[float]]]
"""Unix times of recent calls in ascending order, by endpoint label and then by rate limit."""


class RateQuota:
    """Allows one of `shard_count` equal parts of each endpoint's requests per minute.

    Args:
        shard_count: The number of quotas that share each limit.
        is_used_up: Count the current minute as full, because its earlier calls are unknown.
    """

    def __init__(self, shard_count: int = 1, *, is_used_up: bool = False) -> None:
        self._shard_count, self._is_used_up = shard_count, is_used_up
        self._limiters: dict[tuple[str, float], RateLimiter] = {}

    def try_acquire(self, label: str, per_minute: float, now: float) -> float:
        """Count a call at time `now` and return 0, or return the seconds until one is allowed."""
        return self._get_limiter(label, per_minute, now).try_acquire(now)

    def export_call_times(self, now: float, since: float = float("-inf")) -> CallTimes:
        """Return the counted calls after the time `since`, which is on the clock of `now`."""
        offset = time.time() - now
        call_times: CallTimes = {}
        for (label, per_minute), limiter in list(self._limiters.items()):
            times = [start + offset for start in limiter.get_start_times() if start >= since]
            call_times.setdefault(label, {})[per_minute] = times
        return call_times

    def import_call_times(
        self,
        call_times: Mapping[str, Mapping[float, Sequence[float]]],
        now: float,
        shard_index: int = 0,
    ) -> None:
        """Count this shard's part of the calls that another quota has exported."""
        offset = time.time() - now
        for label, times_by_rate in call_times.items():
            for per_minute, times in times_by_rate.items():
                own_times = times[shard_index :: self._shard_count]
                limiter = self._get_limiter(label, per_minute, now)
                limiter.add_start_times([min(now, start - offset) for start in own_times])

    def _get_limiter(self, label: str, per_minute: float, now: float) -> RateLimiter:
        if limiter := self._limiters.get((label, per_minute)):
            return limiter
        limiter = RateLimiter(per_minute / self._shard_count, now if self._is_used_up else None)
        return self._limiters.setdefault((label, per_minute), limiter)


_PROCESS_QUOTA = RateQuota()  # so that consecutive suites share each limit
_CURRENT_QUOTA = ContextVar("rate_quota", default=_PROCESS_QUOTA)


def get_rate_quota() -> RateQuota:
    """Return the current shard's quota, or outside a shard the process's."""
    return _CURRENT_QUOTA.get()


@contextlib.contextmanager
def use_rate_quota(quota: RateQuota) -> Iterator[None]:
    """Count the calls of the block, and of the tasks that it starts, against `quota`."""
    token = _CURRENT_QUOTA.set(quota)
    try:
        yield
    finally:
        _CURRENT_QUOTA.reset(token)
