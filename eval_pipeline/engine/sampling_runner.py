"""Early stopping: running rounds of cases, one chunk at a time, until the verdict is settled."""

from collections.abc import Awaitable, Callable

from eval_pipeline.analysis.early_stopping import CaseSampler, ChunkSample
from eval_pipeline.engine.reducer import Reducer
from eval_pipeline.engine.stage_context import StageSession
from eval_pipeline.engine.trial_scheduler import TrialScheduler
from eval_pipeline.model.stop_reason import SETTLED
from eval_pipeline.stats.sampling import iter_rounds
from eval_pipeline.store import ChunkRecord, Record

SamplingStep = Callable[[ChunkRecord, TrialScheduler], Awaitable[None]]


class SamplingRunner:
    """Call `run_mandatory_cases` on every chunk, and then `run_rounds` on every chunk in order."""

    def __init__(self, record: Record, session: StageSession) -> None:
        self._suite, self._session, self._sampler = record.suite, session, CaseSampler(record)
        self._last_incomplete_index = -1  # of the chunks that have a trial without a transcript

    async def run_mandatory_cases(self, chunk: ChunkRecord, scheduler: TrialScheduler) -> None:
        """Run and score the cases of `chunk` that have a requirement."""
        sample = ChunkSample(chunk, self._sampler.seed)
        await scheduler.run_round(sample.get_trials(sample.list_mandatory_ids()))
        if self._has_unsent_trials(chunk):
            self._last_incomplete_index = chunk.index

    async def run_rounds(self, chunk: ChunkRecord, scheduler: TrialScheduler) -> None:
        """Sample from `chunk`. Once the session has a stop reason, only score what is stored.

        A round counts only once all of it is scored, so the sample is not biased to fast cases.
        """
        sampler, session = self._sampler, self._session
        sample, reducer = ChunkSample(chunk, sampler.seed), Reducer(chunk.suite, chunk.work_log)
        for case_slice in iter_rounds(len(sample.order), sampler.drawn_count):
            if session.stop_reason:
                return scheduler.submit_stored(sample.get_trials(sample.order[case_slice.start :]))
            await scheduler.run_round(sample.get_trials(sample.order[case_slice]))
            sampler.draw_cases(sample, reducer.compute_outcome, case_slice.stop)
            can_save_calls = (
                self._has_unsent_trials(chunk) or chunk.index < self._last_incomplete_index
            )
            if can_save_calls and not session.stop_reason and sampler.decide_outcome():
                session.trial_stop_reason = SETTLED

    def _has_unsent_trials(self, chunk: ChunkRecord) -> bool:
        return chunk.work_log.count_transcripts() < self._suite.count_trials(chunk.index)
