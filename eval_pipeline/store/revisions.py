"""Navigation between the revisions of an evaluation: its resumes and rescores."""

from collections.abc import Iterator
from typing import Literal

from eval_pipeline.model.evaluation import get_original_id
from eval_pipeline.store.layout import get_suite_prefix
from eval_pipeline.store.record import Record, load_record


def iter_revisions(
    record: Record, *, through: Literal["resume", "rescore"] | None = None
) -> Iterator[Record]:
    """Yield `record`, then the revision that it revises, and so on back to the original.

    With `through`, the walk ends after the first revision that has another purpose. It also ends
    at a revision whose parent has been deleted. Raises StoreError.
    """
    revision: Record | None = record
    while revision:
        yield revision
        header = revision.evaluation
        if not header.revises or through not in (None, header.purpose):
            return
        revision = load_record(record.files, header.revises)


def get_latest_attempt(record: Record) -> Record:
    """Return the last of the consecutive resumes of `record`, or `record` if there is none.

    Continuing from an earlier one would repeat paid calls and retry failed cases.
    """
    header, base_id = record.evaluation, get_original_id(record.id)
    for id in record.files.list_names(get_suite_prefix(header.platform, header.suite)):
        if id.startswith(base_id) and id > record.id and (later := load_record(record.files, id)):
            if later.evaluation.revises == record.id and later.evaluation.purpose == "resume":
                record = later
    return record
