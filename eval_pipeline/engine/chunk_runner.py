"""Running a stage's schedulers on one chunk after another."""

import asyncio
import contextlib
import functools
import gc
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence

from eval_pipeline.engine.attempt import Attempt
from eval_pipeline.engine.locking import hold_chunk_lock
from eval_pipeline.engine.metric_scheduler import MetricScheduler
from eval_pipeline.engine.planner import PlannedTrial
from eval_pipeline.engine.reducer import compute_results
from eval_pipeline.engine.sampling_runner import SamplingRunner, SamplingStep
from eval_pipeline.engine.stage_context import StageContext, StageSession
from eval_pipeline.engine.trial_scheduler import TrialScheduler, has_scripts
from eval_pipeline.metrics import find_metric
from eval_pipeline.model import Trial
from eval_pipeline.model.suite import RECORDED_DRIVER
from eval_pipeline.store import ChunkRecord, Record
from eval_pipeline.store.layout import SHARDS_DIRECTORY

MAX_OPEN_CHUNKS = 2
# Trials run in this order over all chunks. Incomplete ones could open the circuit again before
# the others have run, and scripted ones change the environment.
_UNSTARTED, _INCOMPLETE, _SCRIPTED = range(3)

_ProcessChunk = Callable[[int, Callable[[], None]], Awaitable[None]]
"""Processes the chunk at an index, and calls its second argument once the next may start."""


class ChunkRunner:
    """Collects or scores the chunks of `record` at `indexes`. Methods raise StoreError.

    The next chunk starts once every trial of the current one has started, so that it does not wait
    for the slowest call.
    """

    def __init__(self, record: Record, session: StageSession, indexes: Sequence[int]) -> None:
        self._record, self._session, self._indexes = record, session, indexes
        self._suite = record.suite
        # A shard can outlive the process that holds the evaluation's lock.
        self._has_shards = record.count_chunks() > 1 and bool(
            record.files.list_names(f"{record.prefix}/{SHARDS_DIRECTORY}")
        )
        case_counts = (summary.case_count for summary in self._suite.chunk_summaries)
        self._case_offsets = [0, *itertools.accumulate(case_counts)]
        self._deferred_indexes: dict[int, set[int]] = {_INCOMPLETE: set(), _SCRIPTED: set()}

    async def collect_responses(self, attempt: Attempt, *, score: bool) -> None:
        """Run the pending trials of `attempt`. With `score`, also score every transcript."""
        suite = self._suite
        total_count = sum(map(suite.count_trials, self._indexes))
        self._session.start_progress(attempt.count_final_trials(self._indexes), total_count)
        if suite.controls.stop_early:
            return await self._sample_chunks(attempt)
        is_live = any(agent.driver != RECORDED_DRIVER for agent in suite.agents)
        may_overlap = not suite.is_timed and (is_live or (score and self._has_async_metrics()))
        collect_chunk = functools.partial(self._collect_chunk, attempt, score)
        await _process_chunks(
            self._indexes, functools.partial(collect_chunk, _UNSTARTED), may_overlap
        )
        for phase, indexes in self._deferred_indexes.items():
            await _process_chunks(sorted(indexes), functools.partial(collect_chunk, phase), False)

    async def score_metrics(self, metrics: Collection[str] | None) -> None:
        """Obtain the missing judgements of `metrics`, or of all metrics."""

        async def score_chunk(index: int, allow_next: Callable[[], None]) -> None:
            async with self._open_chunk(index) as (chunk, context):
                async with MetricScheduler(context, metrics).start_workers() as scheduler:
                    await scheduler.submit_stored()
                    allow_next()
            if metrics is None:
                self._aggregate_chunk(chunk)

        await _process_chunks(self._indexes, score_chunk, self._has_async_metrics())

    async def _sample_chunks(self, attempt: Attempt) -> None:
        """Run the mandatory cases of all chunks, then sample until the verdict is settled."""
        sampling = SamplingRunner(self._record, self._session)

        async def run_step(step: SamplingStep, index: int, _: Callable[[], None]) -> None:
            async with self._open_chunk(index) as (chunk, context):
                pending = attempt.find_pending_trials(chunk)
                async with MetricScheduler(context).start_workers() as metric_scheduler:
                    offset = self._case_offsets[index]
                    await step(chunk, TrialScheduler(context, metric_scheduler, pending, offset))

        for step in sampling.run_mandatory_cases, sampling.run_rounds:
            await _process_chunks(self._indexes, functools.partial(run_step, step), False)

    async def _collect_chunk(
        self, attempt: Attempt, score: bool, phase: int, index: int, allow_next: Callable[[], None]
    ) -> None:
        async with self._open_chunk(index) as (chunk, context):
            selected, deferred = self._select_trials(chunk, attempt, phase)
            async with MetricScheduler(context).start_workers() as metric_scheduler:
                scheduler = TrialScheduler(
                    context, metric_scheduler, selected, self._case_offsets[index]
                )
                if phase == _UNSTARTED:
                    await scheduler.run_all(score=score, excluded=deferred, on_started=allow_next)
                else:  # the first phase has submitted the chunk's other transcripts
                    others = set(map(_get_trial, chunk.suite.get_trials()))
                    others.difference_update(map(_get_trial, selected))
                    await scheduler.run_all(score=score, excluded=others)
        if score and not deferred:
            self._aggregate_chunk(chunk)

    def _select_trials(
        self, chunk: ChunkRecord, attempt: Attempt, phase: int
    ) -> tuple[list[PlannedTrial], set[Trial]]:
        """Return the pending trials of `phase`, and those that are deferred to a later one."""
        pending = attempt.find_pending_trials(chunk)
        if self._record.count_chunks() == 1:  # the scheduler keeps the same order
            return pending, set()
        selected, deferred = [], set()
        for planned in pending:
            trial_phase = _INCOMPLETE if chunk.work_log.has_transcript(planned[0]) else _UNSTARTED
            if self._suite.summary.has_scripts and has_scripts(planned):
                trial_phase = _SCRIPTED
            if trial_phase == phase:
                selected.append(planned)
            elif trial_phase > phase:
                deferred.add(planned[0])
                self._deferred_indexes[trial_phase].add(chunk.index)
        return selected, deferred

    @contextlib.asynccontextmanager
    async def _open_chunk(self, index: int) -> AsyncIterator[tuple[ChunkRecord, StageContext]]:
        self._record.aggregated_indexes.discard(index)
        chunk = self._record.get_chunk(index)
        async with contextlib.AsyncExitStack() as stack:
            if self._has_shards:
                await stack.enter_async_context(hold_chunk_lock(self._record, chunk))
            stack.enter_context(chunk.work_log.journal.flush_in_background())
            yield chunk, StageContext(self._session, chunk.suite, chunk.work_log)

    def _aggregate_chunk(self, chunk: ChunkRecord) -> None:
        """Save the results while the chunk is in memory, unless they depend on the stop reason."""
        record = self._record
        if record.count_chunks() == 1 or record.verdict or record.lock.is_lost:
            return
        if chunk.work_log.count_transcripts() == self._suite.count_trials(chunk.index):
            chunk.save_results(compute_results(chunk, None))
            record.aggregated_indexes.add(chunk.index)

    def _has_async_metrics(self) -> bool:
        metrics = (find_metric(id, self._suite.panel) for id in self._suite.get_metric_ids())
        return any(metric and metric.is_async for metric in metrics)


def _get_trial(planned: PlannedTrial) -> Trial:
    return planned[0]


async def _process_chunks(
    indexes: Sequence[int], process_chunk: _ProcessChunk, may_overlap: bool
) -> None:
    if len(indexes) == 1:
        return await process_chunk(indexes[0], lambda: None)
    open_slots = asyncio.Semaphore(MAX_OPEN_CHUNKS if may_overlap else 1)

    async def run_chunk(index: int, may_continue: asyncio.Event) -> None:
        await process_chunk(index, may_continue.set)
        may_continue.set()
        open_slots.release()

    try:
        async with asyncio.TaskGroup() as tasks:
            for index in indexes:
                await open_slots.acquire()
                gc.collect()  # finished tasks keep their chunk in reference cycles
                may_continue = asyncio.Event()
                tasks.create_task(run_chunk(index, may_continue))
                await may_continue.wait()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None  # callers handle StoreError by its type
