import time

import pytest

from eval_pipeline.runtime.clock import get_time, iter_timeouts, to_real_seconds, use_clock
from eval_pipeline_tests.support.manual_clock import ManualClock


def test_system_clock_is_restored_after_an_exception():
    with pytest.raises(KeyError), use_clock(ManualClock(speedup=10)):
        assert (get_time(), to_real_seconds(30)) == (0, 3)
        raise KeyError
    assert time.monotonic() <= get_time() <= time.monotonic()
    assert to_real_seconds(30) == 30


def test_timeouts_end_when_the_clock_reaches_the_deadline():
    with use_clock(ManualClock(speedup=10)) as clock:
        timeouts = iter_timeouts(deadline=30)
        assert [next(timeouts), next(timeouts)] == [3, 3]
        clock.advance_time(20)
        assert next(timeouts) == 1
        clock.advance_time(10)
        assert list(timeouts) == []
