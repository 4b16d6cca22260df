"""Deleting old evaluations. No other module deletes one."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

from eval_pipeline.model.evaluation import CANDIDATE_LABEL, get_original_id
from eval_pipeline.model.regressions import has_regressed
from eval_pipeline.store.journal import MAX_PARALLEL_REQUESTS
from eval_pipeline.store.layout import get_header_key
from eval_pipeline.store.record import Record
from eval_pipeline.store.store import Store, format_id_prefix

_PassKind = tuple[str, str, bool, bool]


def find_prunable_records(store: Store, before: datetime, keep: int) -> list[Record]:
    """Return the evaluations created before `before` that may be deleted, oldest first.

    Each suite retains its newest `keep` evaluations, its last verdict and its last passes.
    """
    cutoff_id = format_id_prefix(before)
    old_records = list(store.iter_records([id for id in store.list_ids() if id < cutoff_id]))
    suites: dict[tuple[str | None, str], list[Record]] = {}
    for record in reversed(old_records):
        suites.setdefault((record.evaluation.platform, record.evaluation.suite), []).append(record)
    retained_ids = [record.id for record in old_records if record.evaluation.created_at >= before]
    for suite, suite_records in suites.items():
        recent_ids = [id for id in reversed(store.list_suite_ids(*suite)) if id >= cutoff_id]
        retained_ids += _iter_retained_ids(
            itertools.chain(store.iter_records(recent_ids), suite_records), suite_records, keep
        )
    # All revisions are retained together, because each depends on the earlier ones.
    original_ids = set(map(get_original_id, retained_ids))
    return [record for record in old_records if get_original_id(record.id) not in original_ids]


def _iter_retained_ids(
    history: Iterator[Record], old_records: Sequence[Record], keep: int
) -> Iterator[str]:
    """Yield the ids to retain, reading `history` only while `old_records` may have more."""
    kinds, has_verdict = set(filter(None, map(_get_pass_kind, old_records))), False
    for index, record in enumerate(history):
        kind = _get_pass_kind(record)
        # Without its last verdict, a suite would appear to have its last pass as its status.
        if index < keep or kind in kinds or (record.verdict and not has_verdict):
            yield record.id
        kinds -= {kind}
        has_verdict |= bool(record.verdict)
        if index + 1 >= keep and has_verdict and not kinds:
            return


def _get_pass_kind(record: Record) -> _PassKind | None:
    """Group passes by what decides their eligibility. Each group's last may be a baseline."""
    header, verdict = record.evaluation, record.verdict
    if not verdict or verdict.outcome != "passed" or verdict.estimate:
        return None
    is_regressed = bool(verdict.baseline and has_regressed(verdict.baseline))
    return header.origin, header.purpose, CANDIDATE_LABEL in header.labels, is_regressed


def delete_records(records: Sequence[Record]) -> Iterator[Record]:
    """Delete `records` in parallel, and yield each once it is deleted."""
    with ThreadPoolExecutor(MAX_PARALLEL_REQUESTS) as executor:
        yield from executor.map(_delete_record, records)


def _delete_record(record: Record) -> Record:
    """Delete the verdict first and the header last, so an interrupted deletion can be repeated."""
    files = record.files
    files.delete(f"{record.prefix}/verdict.json")
    files.delete_prefix(record.prefix)
    files.delete(get_header_key(record.id))
    return record
