"""Verifying that each label was made for the stored reply that it would apply to."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from eval_pipeline.analysis.labels import Label, LabelSet
from eval_pipeline.formats.validation import ErrorCollector
from eval_pipeline.model import InputError, Trial
from eval_pipeline.model.evaluation import get_original_id
from eval_pipeline.model.labels import get_reviewed_content
from eval_pipeline.store import Record, Store

type _Contents = Mapping[tuple[Trial, str | None, str], tuple[object, object]]

_MTIME_RESOLUTION_SECONDS = 2  # of the coarsest common file system


def verify_reviewed_replies(
    store: Store, record: Record, label_set: LabelSet, *, check_criteria: bool
) -> None:
    """Raise InputError if a label names a revision whose reply differs from that of `record`.

    With `check_criteria`, the expected answer and the metric's options must be equal too.
    """
    labels_by_revision: dict[str, list[Label]] = {}
    for label in label_set.labels:
        if label.evaluation not in (None, record.id):
            labels_by_revision.setdefault(label.evaluation or "", []).append(label)
    if not labels_by_revision:
        return
    errors, current = ErrorCollector(), _read_contents(record, label_set.labels)
    for revision_id, labels in labels_by_revision.items():
        revision = store.get(revision_id)
        if not (revision and revision.verdict):
            message = f"{revision_id} is not a finished evaluation in {store.location}"
            errors.append(label_set.format_error(labels[0].row_number, "evaluation", message))
            continue
        reviewed = _read_contents(revision, labels)
        for label in labels:
            if change := _describe_change(label, reviewed, current, check_criteria):
                message = (
                    f"{change} of case {label.results[0].trial.case!r} in {record.id} is not the "
                    f"one that was reviewed in {revision_id}; label it again or delete the row"
                )
                errors.append(label_set.format_error(label.row_number, None, message))
    errors.raise_if_any()


def verify_unbound_labels(store: Store, record: Record, label_set: LabelSet, source: Any) -> None:
    """Verify that each label without an evaluation id was made for the replies of `record`.

    Args:
        store: Searched for other evaluations of the suite.
        record: The evaluation that the labels are applied to.
        label_set: The labels.
        source: Where `label_set` was read from. A file's modification time is checked.

    Raises:
        InputError: The store has another reply to a labelled case, or the file `source` predates
            the replies.
    """
    labels = [label for label in label_set.labels if label.evaluation is None]
    if not labels:
        return
    header, original_id = record.evaluation, get_original_id(record.id)
    other_ids = [i for i in store.list_suite_ids(header.platform, header.suite) if i != record.id]
    started_at = (store.get(original_id) or record).evaluation.created_at
    if any(get_original_id(other_id) != original_id for other_id in other_ids):
        cause = f"the store has other runs of {header.suite}"
    elif isinstance(source, str | os.PathLike) and (
        os.stat(source).st_mtime < started_at.timestamp() - _MTIME_RESOLUTION_SECONDS
    ):
        cause = "the file is older than these replies"
    elif _has_other_content(record, store.iter_records(other_ids), labels):
        cause = "another revision has a different reply or expectation"
    else:
        return
    message = (
        f"does not say which replies were reviewed, and {cause}; add a column `evaluation` with "
        "the id of the evaluation that was reviewed"
    )
    raise InputError(label_set.format_error(labels[0].row_number, None, message))


def _has_other_content(
    record: Record, revisions: Iterable[Record], labels: Sequence[Label]
) -> bool:
    current = _read_contents(record, labels)
    return any(
        current[key] != content
        for revision in revisions
        for key, content in _read_contents(revision, labels).items()
    )


def _describe_change(
    label: Label, reviewed: _Contents, current: _Contents, check_criteria: bool
) -> str | None:
    for result in label.results:
        key = result.trial, result.turn, result.metric
        if key not in reviewed or reviewed[key][0] != current[key][0]:
            return "the reply"
        if check_criteria and reviewed[key][1] != current[key][1]:
            return f"the expectation for {result.metric}"
    return None


def _read_contents(record: Record, labels: Sequence[Label]) -> _Contents:
    """Return what `record` has for each result of `labels`, unless it lacks the transcript."""
    keys = {(r.trial, r.turn, r.metric) for label in labels for r in label.results}
    contents = {}
    for chunk in record.iter_chunks():
        cases = {case.id: case for case in chunk.suite.cases}
        if chunk_keys := [key for key in keys if key[0].case in cases]:
            transcripts = chunk.work_log.read_transcripts()
            for trial, turn_id, metric in chunk_keys:
                if transcript := transcripts.get(trial):
                    content = get_reviewed_content(cases[trial.case], transcript, turn_id, metric)
                    contents[trial, turn_id, metric] = content
    return contents
