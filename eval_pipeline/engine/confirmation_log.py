"""An evaluation's stored confirmation trials: their results, and their reuse in revisions."""

from collections import defaultdict
from collections.abc import Callable, Collection

from eval_pipeline.engine.reducer import Reducer
from eval_pipeline.model import Case, Judgement, Result, Transcript
from eval_pipeline.store import ChunkRecord, Record


def compute_confirmation_results(chunk: ChunkRecord) -> list[Result]:
    """Return the results of the confirmation trials that `chunk` has stored."""
    work_log = chunk.confirmation_log
    if not work_log.count_transcripts():
        return []
    reducer, cases = Reducer(chunk.suite, work_log), {case.id: case for case in chunk.suite.cases}
    trials = (transcript.trial for transcript in work_log.iter_transcripts())
    return [result for t in trials for result in reducer.reduce_trial(t, cases[t.case])]


def copy_confirmation_trials(
    parent: Record,
    revision: Record,
    get_inputs: Callable[[Case], object] = lambda case: case.id,
    outdated_metrics: Collection[str] = (),
) -> None:
    """Copy the confirmation trials of `parent` to `revision`, so that none is paid for twice.

    A trial is copied if `get_inputs` is equal for its case in both. Only a resume keeps the
    judgements, except those of `outdated_metrics`. Raises StoreError.
    """
    chunk_indexes: dict[str, int] = {}  # of `revision`, by case id
    for old_chunk in parent.iter_chunks() if parent.suite.baseline else ():
        old_log = old_chunk.confirmation_log
        if not old_log.count_transcripts():
            continue
        chunk_indexes = chunk_indexes or {
            case.id: chunk.index for chunk in revision.iter_chunks() for case in chunk.suite.cases
        }
        judgements: dict[str, list[Judgement]] = defaultdict(list)
        for row in old_log.iter_judgements() if revision.evaluation.purpose == "resume" else ():
            if row.metric not in outdated_metrics:
                judgements[row.transcript].append(row)
        transcripts: dict[int, list[Transcript]] = defaultdict(list)
        for transcript in old_log.iter_transcripts():
            if transcript.trial.case in chunk_indexes:
                transcripts[chunk_indexes[transcript.trial.case]].append(transcript)
        old_cases = {case.id: case for case in old_chunk.suite.cases}
        for index, chunk_transcripts in transcripts.items():
            chunk = revision.get_chunk(index)
            cases = {case.id: case for case in chunk.suite.cases}
            for transcript in chunk_transcripts:
                case_id = transcript.trial.case
                if get_inputs(old_cases[case_id]) == get_inputs(cases[case_id]):
                    chunk.confirmation_log.add_row(transcript)
                    for judgement in judgements[transcript.id]:
                        chunk.confirmation_log.add_row(judgement)
            chunk.confirmation_log.journal.flush()
