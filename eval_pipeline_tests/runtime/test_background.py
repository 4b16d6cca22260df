import asyncio
import gc
import time

import pytest

from eval_pipeline.runtime.background import call_when_idle, open_serial_executor
from eval_pipeline.runtime.interpreter import pause_gc


def test_idle_callback_runs_after_busy_loop_becomes_idle():
    async def record_events():
        events, called = [], asyncio.Event()
        call_when_idle(lambda word: (events.append(word), called.set()), "idle")
        for _ in range(10):
            until = time.thread_time() + 0.005
            while time.thread_time() < until:
                pass
            events.append("busy")
            await asyncio.sleep(0)
        await called.wait()
        return events

    assert asyncio.run(record_events()) == ["busy"] * 10 + ["idle"]


def test_gc_pause_racing_with_end_of_another_leaves_gc_enabled(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(
            gc, "isenabled", lambda: False
        )  # a stale value from before the other pause ended
        with pause_gc():
            pass
    assert gc.isenabled()


@pytest.mark.parametrize("failing_index", [1, 3])
def test_background_jobs_run_in_order_and_stop_at_an_error(failing_index):
    completed = []

    def run_job(n):
        if n == failing_index:
            raise OSError
        completed.append(n)

    with pytest.raises(OSError), open_serial_executor() as submit:
        for n in range(4):
            submit(run_job, n)
    assert completed == list(range(failing_index))
