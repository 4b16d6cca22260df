"""A replacement for the process-wide clock, so that tests run with the real timing constants."""

from eval_pipeline.runtime.clock import Clock


class ManualClock(Clock):
    """Delays are `speedup` times shorter, and timeouts expire only through `advance_time`."""

    def __init__(self, speedup=50):
        self._speedup, self._time = speedup, 0.0

    def get_time(self):
        return self._time

    def to_real_seconds(self, seconds):
        return seconds / self._speedup

    def advance_time(self, seconds):
        self._time += seconds
