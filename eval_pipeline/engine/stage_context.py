"""The resources that a stage uses while it makes paid calls."""

import asyncio
import contextlib
import copy
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from eval_pipeline.engine.cost_lease import CostLease, hold_lease, revoke_leases
from eval_pipeline.engine.cost_ledger import open_ledger, reconcile_ledger
from eval_pipeline.engine.locking import hold_lock
from eval_pipeline.engine.metric_executor import MetricExecutor
from eval_pipeline.model import Suite
from eval_pipeline.model.stop_reason import StopReason
from eval_pipeline.model.suite import DEFAULT_CONCURRENCY
from eval_pipeline.store import Record
from eval_pipeline.store.work_log import WorkLog
from eval_pipeline.transport.errors import Stopped
from eval_pipeline.transport.session import CallSession

if TYPE_CHECKING:
    from eval_pipeline.simulators.user import UserSimulator

ProgressCallback = Callable[[int, int], None]
"""Receives the number of finished trials and the total number of trials."""

POLL_INTERVAL_SECONDS = 0.1


def _ignore_progress(finished_count: int, total_count: int) -> None:
    pass


class StageSession:
    """What all chunks of a stage share in one process.

    Attributes:
        conversation_slots: Limits the open conversations while two chunks overlap.
        scoring_slots: Limits the transcripts with asynchronous metrics in progress, likewise.
            `MetricScheduler` creates it.
        trial_stop_reason: Why no further trial may start, apart from the cost cap.
    """

    def __init__(
        self,
        record: Record,
        calls: CallSession,
        executor: MetricExecutor,
        progress: ProgressCallback | None,
    ) -> None:
        self.calls, self.executor, self.lock = calls, executor, record.lock
        default_concurrency = max(1, DEFAULT_CONCURRENCY // calls.shard_count)
        concurrency = record.suite.controls.concurrency or default_concurrency
        self.conversation_slots = asyncio.Semaphore(concurrency)
        self.scoring_slots: asyncio.Semaphore | None = None
        self.trial_stop_reason: StopReason | None = None
        self._report_progress = progress or _ignore_progress
        self._finished_count = self._total_count = 0
        self.simulator_model = record.suite.get_simulator()
        self._simulator: UserSimulator | None = None

    @property
    def stop_reason(self) -> StopReason | None:
        return self.get_cost_cap_reason() or self.trial_stop_reason

    def get_simulator(self) -> UserSimulator | None:
        """Return the session's simulated user, or None if the suite has none."""
        if self.simulator_model and not self._simulator:
            from eval_pipeline.judges import prepare_judges
            from eval_pipeline.simulators.user import UserSimulator

            prepare_judges([self.simulator_model], None)
            self._simulator = UserSimulator(self.simulator_model, self.calls)
        return self._simulator

    def get_cost_cap_reason(self) -> StopReason | None:
        """Return a stop reason if the cost cap has rejected a call."""
        message = self.calls.budget.reached
        return StopReason("cost_cap", message) if message else None

    def detach_progress(self) -> StageSession:
        """Return a session with the same calls, no progress reports and its own stop reason."""
        session = copy.copy(self)
        session.trial_stop_reason, session._report_progress = None, _ignore_progress
        return session

    def start_progress(self, finished_count: int, total_count: int) -> None:
        self._finished_count, self._total_count = finished_count, total_count
        self._report_progress(finished_count, total_count)

    def add_progress(self, trial_count: int) -> None:
        """Count `trial_count` more trials as finished, and report the progress."""
        self._finished_count += trial_count
        self._report_progress(self._finished_count, self._total_count)


@dataclass(frozen=True)
class StageContext:
    """What the trial and metric schedulers need of one chunk."""

    session: StageSession
    suite: Suite  # with the chunk's cases
    work_log: WorkLog

    async def wait_until_writable(self) -> None:
        """Wait while the work log cannot be saved, so that no further call is paid for.

        Raises Stopped once the store's outage has timed out, or the lock is lost.
        """
        journal = self.work_log.journal
        while journal.is_blocked:
            if error := journal.get_timeout_error():
                raise Stopped(str(error))
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
        if self.session.lock.is_lost:
            raise Stopped("another process took over the evaluation")


@contextlib.asynccontextmanager
async def open_stage(
    record: Record,
    *,
    exclusive: bool = False,
    progress: ProgressCallback | None = None,
    shard_count: int = 1,
    lease: CostLease | None = None,
) -> AsyncIterator[StageSession]:
    """Yield a stage's session, and save its cost ledger in the background.

    The stage holds the evaluation's lock if it is `exclusive` or has a cost cap, which parallel
    stages would otherwise each spend in full. A shard spends only its `lease` instead.
    Raises StoreError.
    """
    async with contextlib.AsyncExitStack() as stack:
        has_cap = record.suite.controls.max_cost is not None and lease is None
        if exclusive or has_cap or record.lock.is_held:
            await stack.enter_async_context(hold_lock(record))
        calls = await stack.enter_async_context(CallSession(record.suite, shard_count))
        if lease:
            await stack.enter_async_context(hold_lease(record, lease, calls.budget))
        elif has_cap:
            await revoke_leases(record)
            ledger = open_ledger(record)
            calls.budget.attach_ledger(reconcile_ledger(record, ledger), ledger.append)
            stack.enter_context(ledger.flush_in_background())
        cache_stack = stack.enter_context(contextlib.ExitStack())
        executor = MetricExecutor(record.suite, calls, record.files, cache_stack)
        session = StageSession(record, calls, executor, progress)
        yield session
    if has_cap and (reason := session.get_cost_cap_reason()):
        record.save_stop_reason(reason)
