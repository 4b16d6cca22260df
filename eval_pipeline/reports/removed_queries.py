"""Read the queries of removed cases from the earlier evaluation, to make their titles."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from eval_pipeline.model import InputError, StoreError
from eval_pipeline.reports.masking import Mask
from eval_pipeline.reports.report import Report
from eval_pipeline.store.record import load_record

log = logging.getLogger(__name__)


def read_removed_queries(report: Report, case_ids: Sequence[str]) -> list[tuple[str, str]]:
    """Return the id and first query of each of `case_ids`, masked for both evaluations.

    An earlier evaluation that cannot be read is logged, and gives an empty list.
    """
    try:
        return list(_iter_queries(report, case_ids)) if case_ids else []
    except (InputError, StoreError, UnicodeError, msgspec.DecodeError) as error:
        log.warning("the report omits the queries of removed cases: %s", error)
        return []


def _iter_queries(report: Report, case_ids: Sequence[str]) -> Iterator[tuple[str, str]]:
    history, selected_ids = report.history, set(case_ids)
    if history.saved_report:
        for saved in history.saved_report.iter_trials():
            if saved.trial.case in selected_ids and saved.turns:
                yield saved.trial.case, report.mask.text(next(iter(saved.turns.values())).query)
        return
    assert history.outcomes
    chunk_indexes: dict[str, set[int]] = defaultdict(set)  # by evaluation id
    for evaluation_id, chunk_index in map(history.outcomes.find_location, case_ids):
        chunk_indexes[evaluation_id].add(chunk_index)
    for evaluation_id, indexes in chunk_indexes.items():
        if earlier := load_record(report.record.files, evaluation_id):
            mask = Mask(report.record.suite, earlier.suite)
            for chunk in map(earlier.get_chunk, sorted(indexes)):
                for case in chunk.suite.cases:
                    if case.id in selected_ids:
                        yield case.id, mask.text(case.turns[0].query)
