"""The process-wide clock for retry delays, poll intervals and the timeouts of threads.

Tests replace it with `use_clock`. Timeouts of coroutines use the event loop's clock instead.
"""

import contextlib
import time
from collections.abc import Iterator


class Clock:
    """The system's monotonic clock."""

    def get_time(self) -> float:
        """Return the time in seconds since an arbitrary start."""
        return time.monotonic()

    def to_real_seconds(self, seconds: float) -> float:
        """Return how long to block for a delay of `seconds`."""
        return seconds


_clock = Clock()


@contextlib.contextmanager
def use_clock[C: Clock](clock: C) -> Iterator[C]:
    """Make all threads read `clock` during the block, and yield it."""
    global _clock
    previous, _clock = _clock, clock
    try:
        yield clock
    finally:
        _clock = previous


def get_time() -> float:
    """Return the current clock's time in seconds. Compute deadlines from this value."""
    return _clock.get_time()


def to_real_seconds(seconds: float) -> float:
    """Return how long to block for a delay of `seconds` on the current clock."""
    return _clock.to_real_seconds(seconds)


def iter_timeouts(deadline: float) -> Iterator[float]:
    """Yield the real timeout for a blocking call, until `get_time()` reaches `deadline`."""
    while (remaining_seconds := deadline - get_time()) > 0:
        yield to_real_seconds(remaining_seconds)
