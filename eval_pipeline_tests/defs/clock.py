"""Clocks for tests of timeouts."""

import time


class FakeClock:
    """The system time plus an offset, because Dagster's run records use the system time."""

    def __init__(self, seconds_per_reading=0):
        self.offset_seconds = 0
        self._seconds_per_reading, self._monotonic_seconds = seconds_per_reading, 0

    def time(self):
        return time.time() + self.offset_seconds

    def monotonic(self):
        """Advance by `seconds_per_reading` only, whatever the machine's speed."""
        self._monotonic_seconds += self._seconds_per_reading
        return self._monotonic_seconds

    def sleep(self, seconds):
        """Advance `time()` without blocking."""
        self.offset_seconds += seconds
