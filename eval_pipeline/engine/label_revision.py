"""Creating a revision in which human labels override the judges. It calls no agent or judge."""

import functools
import logging
from collections.abc import Iterator
from typing import Any

from eval_pipeline.analysis.label_binding import verify_reviewed_replies, verify_unbound_labels
from eval_pipeline.analysis.labels import ResultLabels, read_labels, resolve_labels
from eval_pipeline.formats.validation import ErrorCollector
from eval_pipeline.model import InputError, Judgement, Transcript
from eval_pipeline.model.evaluation import REVIEW_LABEL
from eval_pipeline.model.labels import apply_label, build_label_row
from eval_pipeline.reports import Report
from eval_pipeline.store import ChunkRecord, Record, Store
from eval_pipeline.store.work_log import get_judgement_key

log = logging.getLogger(__name__)


def create_label_revision(store: Store, parent: Record, source: Any, origin: str) -> Record:
    """Return a revision of `parent` whose stored results have the labels in `source` applied.

    Args:
        store: The store of `parent`.
        parent: A finished evaluation. Its own labels are kept, unless `source` replaces them.
        source: A table file or DataFrame of labels.
        origin: The revision's `Evaluation.origin`.

    Raises:
        InputError: `parent` is unfinished, or a label is invalid or is not for its reply.
        StoreError: The store cannot be read or written.
    """
    Report.from_record(parent)
    label_set = read_labels(source, parent.id, parent.iter_results())
    message = "no judge scored this result, and a label cannot override a rule"
    ErrorCollector(
        label_set.format_error(number, "label", message) for number in label_set.rule_conflicts
    ).raise_if_any()
    if not label_set.labels:
        message = f"{label_set.table.source}: no row labels a judged result of {parent.id}"
        raise InputError("; ".join([message, *label_set.notes]))
    verify_reviewed_replies(store, parent, label_set, check_criteria=True)
    verify_unbound_labels(store, parent, label_set, source)
    result_labels = resolve_labels(label_set)
    for note in label_set.notes:
        log.warning("%s", note)
    # The unsampled cases of an estimate would count as failures.
    sample_size = 0 if parent.verdict and parent.verdict.estimate else label_set.sample_size
    revision = store.create_revision(
        parent,
        parent.suite,
        functools.partial(_populate_chunk, parent, result_labels),
        "rescore",
        origin,
        {REVIEW_LABEL: str(sample_size)},
    )
    # Labels invalidate the sequential test behind an estimate, so that stop reason is dropped.
    if parent.stop_reason and parent.stop_reason.kind != "settled":
        revision.save_stop_reason(parent.stop_reason)
    return revision


def _populate_chunk(
    parent: Record, labels: ResultLabels, chunk: ChunkRecord
) -> Iterator[Transcript | Judgement]:
    """Store the results and confirmation trials of `chunk`, and yield the rows of its work log."""
    parent_chunk = parent.get_chunk(chunk.index)
    results, label_rows = list(parent_chunk.results), {}
    for index, result in enumerate(results):
        passed = labels.get((result.trial, result.turn, result.metric))
        if passed is not None and (
            transcript := parent_chunk.work_log.get_transcript(result.trial)
        ):
            results[index] = apply_label(result, passed)
            label_row = build_label_row(transcript, result, passed)
            label_rows[get_judgement_key(label_row)] = label_row
    chunk.save_results(results)
    for row in parent_chunk.confirmation_log.iter_rows():
        chunk.confirmation_log.add_row(row)
    chunk.confirmation_log.journal.flush()
    for row in parent_chunk.work_log.iter_rows():
        if isinstance(row, Transcript) or get_judgement_key(row) not in label_rows:
            yield row
    yield from label_rows.values()
