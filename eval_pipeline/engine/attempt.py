"""What one attempt at an evaluation has to run, decided before it makes any call."""

from collections.abc import Iterable, Iterator
from datetime import datetime

from eval_pipeline.engine.planner import PlannedTrial
from eval_pipeline.engine.reducer import Reducer
from eval_pipeline.model import Frozen
from eval_pipeline.model.suite import RECORDED_DRIVER
from eval_pipeline.store import ChunkRecord, Record


class Attempt(Frozen, frozen=True):
    """The work that earlier attempts left. A trial that failed is not retried.

    Attributes:
        final_flags: By chunk index, one byte for each of the chunk's trials, which is 1 if an
            earlier attempt concluded the trial. A chunk without transcripts is absent.
        retried_ids: The ids of the incomplete transcripts whose trials run again.
        has_stored_replies: Whether a concluded trial called an agent.
    """

    final_flags: dict[int, bytes] = {}
    retried_ids: frozenset[str] = frozenset()
    has_stored_replies: bool = False

    def count_final_trials(self, chunk_indexes: Iterable[int]) -> int:
        return sum(self.final_flags.get(index, b"").count(1) for index in chunk_indexes)

    def iter_trials(self, chunk: ChunkRecord) -> Iterator[tuple[PlannedTrial, bool]]:
        """Yield each trial of `chunk`, and whether an earlier attempt concluded it."""
        trials = chunk.suite.get_trials()
        flags = self.final_flags.get(chunk.index, bytes(len(trials)))
        return zip(trials, map(bool, flags), strict=True)

    def find_pending_trials(self, chunk: ChunkRecord) -> list[PlannedTrial]:
        """Return the trials that never ran, then the incomplete ones of earlier attempts."""
        unstarted, incomplete = [], []
        for planned in chunk.suite.get_trials():
            transcript = chunk.work_log.get_transcript(planned[0])
            if transcript is None:
                unstarted.append(planned)
            elif transcript.id in self.retried_ids:
                incomplete.append(planned)
        return unstarted + incomplete


def plan_attempt(record: Record, before: datetime | None = None) -> Attempt:
    """Read what `record` has stored so far, or only the trials that started `before` a time.

    Raises StoreError.
    """
    final_flags, retried_ids, has_stored_replies = {}, set(), False
    for chunk in record.iter_chunks():
        if not chunk.work_log.count_transcripts():
            continue
        reducer, flags = Reducer(chunk.suite, chunk.work_log), bytearray()
        for trial, agent, case in chunk.suite.get_trials():
            transcript = chunk.work_log.get_transcript(trial)
            if transcript is None or (before and transcript.started_at >= before):
                flags.append(0)
            elif not transcript.complete and reducer.compute_outcome(trial, case) == "unknown":
                flags.append(0)
                retried_ids.add(transcript.id)
            else:
                flags.append(1)
                has_stored_replies |= agent.driver != RECORDED_DRIVER
        final_flags[chunk.index] = bytes(flags)
    return Attempt(final_flags, frozenset(retried_ids), has_stored_replies)
