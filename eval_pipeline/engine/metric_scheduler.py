"""Finding the judgements that transcripts lack, and obtaining them concurrently."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from typing import Self

from eval_pipeline.engine.metric_executor import is_synchronous_rule
from eval_pipeline.engine.reducer import Reducer, get_voters, is_scorable
from eval_pipeline.engine.stage_context import StageContext
from eval_pipeline.engine.worker_jobs import Batch, group_samples, is_built_in, score_batch
from eval_pipeline.metrics import Metric, Sample, find_metric
from eval_pipeline.model import Case, Check, Judge, Judgement, Score, Transcript, Trial
from eval_pipeline.model.panel import aggregate_judgements
from eval_pipeline.model.suite import DEFAULT_CONCURRENCY
from eval_pipeline.runtime.worker import Job, map_with_worker, start_worker
from eval_pipeline.transport.errors import Stopped
from eval_pipeline.transport.limiter import MAX_CONCURRENCY

MAX_BATCH_CHARACTERS = 100_000
MAX_BATCH_CASES = 100
MIN_PARALLEL_BATCHES = 50  # for fewer, starting a second process costs more time than it saves


class MetricScheduler:
    """Scores submitted transcripts, and adds the judgements to the work log."""

    def __init__(self, context: StageContext, metric_ids: Collection[str] | None = None) -> None:
        self._context, self._suite, self._work_log = context, context.suite, context.work_log
        self._panel = context.suite.panel
        self._reducer = Reducer(context.suite, context.work_log)
        self._executor = context.session.executor
        ids = [id for id in self._suite.get_metric_ids() if metric_ids is None or id in metric_ids]
        self._metrics = {id: metric for id in ids if (metric := find_metric(id, self._panel))}
        self._metrics_to_load = {id: m for id, m in self._metrics.items() if m.prepare or m.judged}
        self._queue: asyncio.Queue[tuple[Case, Transcript] | None] = asyncio.Queue()
        self._scored_turns: set[tuple[str, int | None]] = set()

    @contextlib.asynccontextmanager
    async def start_workers(self) -> AsyncIterator[Self]:
        """Run the worker tasks during the block. Leaving it waits until the queue is empty."""
        async_metrics = [metric for metric in self._metrics.values() if metric.is_async]
        is_rate_limited = all(metric.judged for metric in async_metrics)  # by the judges' limiters
        default_count = MAX_CONCURRENCY if is_rate_limited else DEFAULT_CONCURRENCY
        session = self._context.session
        default_count = max(1, default_count // session.calls.shard_count)
        worker_count = (self._suite.controls.concurrency or default_count) if async_metrics else 1
        if async_metrics and not session.scoring_slots:
            session.scoring_slots = asyncio.Semaphore(worker_count)
        async with asyncio.TaskGroup() as workers:
            for _ in range(worker_count):
                workers.create_task(self._run_worker())
            yield self
            for _ in range(worker_count):
                self._queue.put_nowait(None)

    def preload_metrics(self) -> None:
        """Start the metrics' slow imports before the first sample needs them."""
        if not self._metrics_to_load:
            return
        checks = (check for case in self._suite.cases for _, check in case.iter_checks())
        required_ids = {check.metric for check in checks if check.on_missing_contexts != "omit"}
        for id, metric in self._metrics_to_load.items():
            if id in required_ids:
                self._executor.start_loading(metric, id)

    def submit_transcript(self, case: Case, transcript: Transcript) -> None:
        self._queue.put_nowait((case, transcript))

    async def submit_stored(self, excluded_trials: Collection[Trial] = ()) -> None:
        """Submit the work log's transcripts, after computing CPU-bound metrics in batches."""
        stored = [
            (case, transcript)
            for trial, _, case in self._suite.get_trials()
            if trial not in excluded_trials and (transcript := self._work_log.get_transcript(trial))
        ]
        batched_ids = {
            id for id, m in self._metrics.items() if m.cpu_bound and is_synchronous_rule(m)
        }
        if batched_ids and stored:
            await self._precompute_batches(batched_ids, stored)
        is_all_batched = batched_ids == self._metrics.keys()
        for case, transcript in stored:
            if not is_all_batched or any(turn.expected.responses[1:] for turn in case.turns):
                self.submit_transcript(case, transcript)

    async def wait_until_idle(self) -> None:
        """Wait until every submitted transcript is scored."""
        await self._queue.join()

    async def score_turn(self, case: Case, transcript: Transcript, turn_index: int) -> bool:
        """Score one turn immediately, which can call judges. Return False on FAIL or ERROR."""
        checks = case.turns[turn_index].checks
        await self._score_checks(case, transcript, [(turn_index, check) for check in checks])
        self._scored_turns.add((transcript.id, turn_index))
        results = (self._reducer.reduce_check(case, transcript, turn_index, c) for c in checks)
        return not any(result.status in ("FAIL", "ERROR") for result in results)

    async def _precompute_batches(self, metric_ids: set[str], stored: Batch) -> None:
        """Store the judgements against each first reference, where `_score_check` finds them."""
        for id in metric_ids & self._metrics_to_load.keys():
            await self._executor.wait_until_loaded(self._metrics[id], id)
        batches = list(_split_batches(stored))
        shared_ids: set[str] = set()
        if len(batches) >= MIN_PARALLEL_BATCHES:
            shared_ids = {id for id in metric_ids if is_built_in(self._metrics[id])}
        if shared_ids:
            start_worker(score_batch.__module__)
            compute_batch = functools.partial(self._compute_batch, shared_ids)
            submit_job = functools.partial(Job, score_batch, sorted(shared_ids))
            await self._store_judgements(map_with_worker(compute_batch, submit_job, batches))
        if local_ids := metric_ids - shared_ids:
            await self._store_judgements(self._compute_batch(local_ids, b) for b in batches)

    async def _store_judgements(self, batches: Iterable[list[Judgement]]) -> None:
        """Add the judgements that have no stored score. The worker also scores the others."""
        for judgements in batches:
            for j in judgements:
                stored = self._work_log.get_judgement((j.transcript, j.turn, j.metric, 0, None))
                if not (stored and isinstance(stored.outcome, Score)):
                    self._work_log.add_row(j)
            await asyncio.sleep(0)

    def _compute_batch(self, metric_ids: set[str], batch: Batch) -> list[Judgement]:
        metrics = {id: self._metrics[id] for id in metric_ids}
        judgements: list[Judgement] = []
        for id, samples in group_samples(metrics, batch).items():
            if unscored := [s for s in samples if not self._find_stored_score(s, 0, None)]:
                judgements += self._executor.execute_batch(metrics[id], unscored, 0)
        return judgements

    async def _run_worker(self) -> None:
        while item := await self._queue.get():
            case, transcript = item
            checks = [
                (index, check)
                for index, check in case.iter_applicable_checks(transcript)
                if is_scorable(transcript, index)
                and (transcript.id, index) not in self._scored_turns
            ]
            async with self._context.session.scoring_slots or contextlib.nullcontext():
                await self._score_checks(case, transcript, checks)
            self._queue.task_done()
            if not self._queue.qsize() % 16:
                await asyncio.sleep(0)  # rules never suspend, and would starve the agent calls

    async def _score_checks(
        self, case: Case, transcript: Transcript, checks: list[tuple[int | None, Check]]
    ) -> None:
        """Score rules in order, which avoids a task for each, then the others concurrently."""
        concurrent_checks = []
        for index, check in checks:
            if check.problem or not (metric := self._metrics.get(check.metric)):
                continue
            if check.metric in self._metrics_to_load:
                await self._executor.wait_until_loaded(metric, check.metric)
            if is_synchronous_rule(metric):
                await self._score_check(metric, case, transcript, index, check)
            else:
                concurrent_checks.append((metric, case, transcript, index, check))
        if concurrent_checks:
            try:
                await self._context.wait_until_writable()
            except Stopped:
                return  # the results stay unknown, for a resume to score
            await asyncio.gather(*(self._score_check(*args) for args in concurrent_checks))

    async def _score_check(
        self, metric: Metric, case: Case, transcript: Transcript, index: int | None, check: Check
    ) -> None:
        """Obtain each voter's judgement against each reference, up to the first that passes."""
        judges = get_voters(self._panel, metric, check)
        references = metric.get_references(check, case.get_turn(index))
        for reference_index, reference in enumerate(references):
            sample = Sample(case, transcript, index, check, reference)
            calls = [
                self._get_or_create_judgement(metric, sample, reference_index, j) for j in judges
            ]
            judgements = [await calls[0]] if len(calls) == 1 else await asyncio.gather(*calls)
            if reference_index + 1 < len(references):
                outcome = aggregate_judgements(
                    judgements, len(judges), self._panel.strategy, check.passing_score
                )
                if outcome.status == "PASS":
                    return

    async def _get_or_create_judgement(
        self, metric: Metric, sample: Sample, reference_index: int, judge: Judge | None
    ) -> Judgement:
        judgement = self._find_stored_score(sample, reference_index, judge.id if judge else None)
        if not judgement:
            judgement = await self._executor.execute_metric(metric, sample, reference_index, judge)
            self._work_log.add_row(judgement)
        return judgement

    def _find_stored_score(
        self, sample: Sample, reference_index: int, judge_id: str | None
    ) -> Judgement | None:
        """Return the stored judgement if it has a score. One that failed is retried."""
        key = sample.transcript.id, sample.turn_id, sample.check.metric, reference_index, judge_id
        judgement = self._work_log.get_judgement(key)
        return judgement if judgement and isinstance(judgement.outcome, Score) else None


def _split_batches(stored: Batch) -> Iterator[Batch]:
    start = char_count = 0
    for end, (_, transcript) in enumerate(stored, 1):
        char_count += sum([len(reply.text) for reply in transcript.replies])
        is_full = char_count >= MAX_BATCH_CHARACTERS or end - start == MAX_BATCH_CASES
        if is_full or end == len(stored):
            yield stored[start:end]
            start, char_count = end, 0
