"""An event loop with a virtual clock, for tests of timeouts, backoff and latency."""

import asyncio
import selectors

from eval_pipeline import aevaluate
from eval_pipeline_tests.support.server import StubServer

IO_WAIT_SECONDS = 0.001  # real time for the kernel to deliver loopback data


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """Its clock stands still until no socket is ready and no executor job is running.

    It then jumps to the next timer, so computation takes no time and sleeping costs none.
    """

    def __init__(self):
        self.now = 1000.0
        self.jobs = set()
        super().__init__(VirtualTimeSelector(self))

    def time(self):
        return self.now

    async def shutdown_default_executor(self, timeout=None):
        await super().shutdown_default_executor()  # a virtual timeout would expire at once

    def run_in_executor(self, executor, function, *arguments):
        job = super().run_in_executor(executor, function, *arguments)
        self.jobs.add(job)
        job.add_done_callback(self.jobs.discard)
        return job


class VirtualTimeSelector(selectors.DefaultSelector):
    def __init__(self, loop):
        super().__init__()
        self.loop = loop

    def select(self, timeout=None):
        if not timeout:
            return super().select(timeout)
        events = super().select(IO_WAIT_SECONDS)
        if not events and not self.loop.jobs:
            self.loop.now += timeout
        return events


class VirtualTimeServer(StubServer):
    """A stub server that shares a VirtualTimeLoop with the evaluations that call it."""

    def __enter__(self):
        self.runner = asyncio.Runner(loop_factory=VirtualTimeLoop)
        self.runner.run(self._start_site())
        return self

    def __exit__(self, *_):
        with self.runner:
            self.runner.run(self._runner.cleanup())

    def get_time(self):
        return self.runner.get_loop().time()

    def evaluate(self, *sources, **options):
        return self.runner.run(aevaluate(*sources, **options))
