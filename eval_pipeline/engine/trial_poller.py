"""Finding the trials of a running evaluation that can be exported."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import msgspec

from eval_pipeline.engine.reducer import Reducer
from eval_pipeline.reports.masking import Mask
from eval_pipeline.reports.report import TrialReport
from eval_pipeline.store import Record
from eval_pipeline.store.chunk_record import ChunkRecord


@dataclass
class _ChunkProgress:
    segment_count: int = 0
    finished_indexes: set[int] = field(default_factory=set)
    # By trial index. A trial with an unknown outcome can be retried, so its results can change.
    unknown_hashes: dict[int, int] = field(default_factory=dict)


class TrialPoller:
    """Yields each fully scored trial once, or again if its results have changed.

    A single chunk is polled in memory. Other chunks are read from the store when their journal
    grows, so this also sees the work of other processes.
    """

    def __init__(self, record: Record, chunk_indexes: Iterable[int]) -> None:
        self._record, self._mask = record, Mask(record.suite)
        self._pending_chunks = {index: _ChunkProgress() for index in chunk_indexes}
        self._is_in_memory = record.count_chunks() == 1
        if self._is_in_memory:
            record.get_chunk(0).work_log.load_rows()

    def iter_finished_trials(self, done: threading.Event) -> Iterator[TrialReport]:
        """Yield the trials that finished since the previous call. Raises StoreError.

        No further chunk is read once `done` is set.
        """
        for index, progress in list(self._pending_chunks.items()):
            if done.is_set():
                return
            chunk = self._record.get_chunk(index)
            if self._is_in_memory:
                yield from self._iter_chunk_trials(chunk, progress)
            elif (count := len(chunk.work_log.journal.list_segments())) > progress.segment_count:
                yield from self._iter_chunk_trials(chunk, progress)
                progress.segment_count = count

    def _iter_chunk_trials(
        self, chunk: ChunkRecord, progress: _ChunkProgress
    ) -> Iterator[TrialReport]:
        work_log, trials = chunk.work_log, chunk.suite.get_trials()
        if chunk.suite.is_timed and any(
            case.is_timed and not work_log.has_transcript(trial) for trial, _, case in trials
        ):
            return  # exporting would add to the latency of a timed case
        reducer = Reducer(chunk.suite, work_log)
        for index, (trial, _, case) in enumerate(trials):
            if index in progress.finished_indexes:
                continue
            transcript = work_log.get_transcript(trial)
            if not (transcript and reducer.is_fully_scored(case, transcript)):
                continue
            results = reducer.reduce_trial(trial, case)
            results_hash = hash(msgspec.json.encode(results))
            if not results:
                progress.finished_indexes.add(index)
            elif results_hash != progress.unknown_hashes.get(index):
                report = TrialReport.from_results(self._mask, case, transcript, results)
                if report.outcome == "unknown":
                    progress.unknown_hashes[index] = results_hash
                else:
                    progress.finished_indexes.add(index)
                yield report
        if len(progress.finished_indexes) == len(trials):
            del self._pending_chunks[chunk.index]
