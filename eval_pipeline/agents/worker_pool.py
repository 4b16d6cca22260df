"""Assigning a function agent's calls to worker processes.

Calls share one worker, as threads or tasks. A call runs alone in a worker if its latency is
checked, or if it was in a shared worker that died or stalled.
"""

import asyncio
import contextlib
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Hashable

from eval_pipeline.agents.worker_connection import CallResult, WorkerConnection
from eval_pipeline.agents.worker_process import WorkerProcess
from eval_pipeline.model import InputError, Json
from eval_pipeline.transport.errors import CallError
from eval_pipeline.transport.sources import SourceVersions

MAX_WORKERS = 8
CPU_BOUND_SHARE = 0.2  # of a call's latency or ceiling, whichever is lower
MIN_CPU_BOUND_SECONDS = 0.01
CPU_SAMPLE_SIZE = 4  # recent calls only: the first call in a worker often imports libraries


class WorkerPool:
    """One evaluation's workers for one function.

    Attributes:
        conversations: The worker that holds the module state of each unfinished conversation.
    """

    def __init__(
        self,
        settings: Json,
        sources: SourceVersions,
        process: WorkerProcess | None = None,
    ) -> None:
        """`process` is a worker that has already imported the function in `settings`."""
        self.conversations: dict[Hashable, WorkerConnection] = {}
        self._settings, self._sources = settings, sources
        self._workers = [WorkerConnection(process, sources)] if process else []
        self._max_workers = MAX_WORKERS
        self._released = asyncio.Event()
        self._timed_call_count = 0
        self._cpu_bound_samples: deque[bool] = deque(maxlen=CPU_SAMPLE_SIZE)

    @contextlib.asynccontextmanager
    async def lease_worker(
        self, preferred: WorkerConnection | None, *, exclusive: bool, timed: bool
    ) -> AsyncIterator[WorkerConnection]:
        """Wait for a worker that has imported the function.

        Args:
            preferred: The worker to use unless it has died.
            exclusive: Whether no other call may run in the worker meanwhile.
            timed: Whether to wait for a free CPU too, if the function may be CPU-bound.

        Raises:
            CallError: No worker can import the function.
        """
        while True:
            worker = None
            if not timed or self._timed_call_count < self._get_max_timed_calls():
                worker = self._select_worker(preferred, exclusive)
            if worker is None:
                await self._released.wait()
                continue
            worker.lease_count += 1
            worker.is_exclusive = exclusive
            self._timed_call_count += timed
            try:
                if not (error := await asyncio.shield(worker.started)):
                    yield worker
                    return
                other_count = sum(other.is_alive for other in self._workers)
                if not other_count:
                    raise CallError("Function", str(error), symptom="unreachable")
                # The import may need a port or a lock that another worker holds.
                self._max_workers = other_count
            finally:
                self._timed_call_count -= timed
                self._release_worker(worker)

    def record_cpu_usage(self, result: CallResult, ceiling: float | None) -> None:
        """Note whether a timed call was CPU-bound, which limits how many run at once."""
        seconds = min(result.latency, ceiling or result.latency)
        threshold = max(MIN_CPU_BOUND_SECONDS, CPU_BOUND_SHARE * seconds)
        self._cpu_bound_samples.append(result.cpu_seconds > threshold)

    async def aclose(self) -> None:
        """End every worker. Those with no abandoned call may run their exit handlers first."""
        try:
            healthy = [w for w in self._workers if w.started.done() and not w.is_retired]
            for process, deadline in [(w.process, w.process.request_exit()) for w in healthy]:
                while process.is_running() and time.monotonic() < deadline:
                    await asyncio.sleep(0.002)
        finally:
            for worker in self._workers:
                worker.kill_worker()
        for worker in self._workers:
            await worker.wait_until_closed()

    def _get_max_timed_calls(self) -> int:
        if self._cpu_bound_samples and not any(self._cpu_bound_samples):
            return MAX_WORKERS
        return max(1, (os.process_cpu_count() or 1) // 2)  # two hardware threads may share a core

    def _select_worker(
        self, preferred: WorkerConnection | None, exclusive: bool
    ) -> WorkerConnection | None:
        def is_available(worker: WorkerConnection) -> bool:
            return not worker.lease_count or not (exclusive or worker.is_exclusive)

        if preferred and preferred.is_alive:
            return preferred if is_available(preferred) else None
        self._workers = [worker for worker in self._workers if worker.is_alive]
        available = [w for w in self._workers if not w.is_retired and is_available(w)]
        for worker in available:
            if not exclusive or worker not in self.conversations.values():
                return worker
        if len(self._workers) >= self._max_workers:
            if available:
                return available[0]
            idle = next((worker for worker in self._workers if not worker.lease_count), None)
            if idle is None:
                return None
            idle.kill_worker()
        try:
            self._workers.append(WorkerConnection(WorkerProcess(self._settings), self._sources))
        except InputError as error:
            raise CallError("Function", str(error), symptom="unreachable") from None
        return self._workers[-1]

    def _release_worker(self, worker: WorkerConnection) -> None:
        worker.lease_count -= 1
        is_unused = not worker.lease_count and worker not in self.conversations.values()
        if worker.is_retired and is_unused:
            worker.kill_worker()
        self._released.set()
        self._released = asyncio.Event()
