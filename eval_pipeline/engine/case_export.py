"""Writes an evaluation's cases in the case schema, masked like every other output."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from msgspec.structs import replace

from eval_pipeline.formats.table.writer.case_rows import build_row
from eval_pipeline.formats.table.writer.case_writer import (
    WRITABLE_SUFFIXES,
    get_cell_encoder,
    write_rows,
)
from eval_pipeline.formats.table.writer.check_fields import CellEncoder, Difference
from eval_pipeline.formats.table.writer.replay import convert_recorded_conversation
from eval_pipeline.model import Case, InputError, Json
from eval_pipeline.model.verdict import get_case_outcome
from eval_pipeline.reports.masking import Mask
from eval_pipeline.reports.report import Report, iter_results_by_case
from eval_pipeline.store import Record
from eval_pipeline.store.object_store import LocalObjectStore
from eval_pipeline.transport import secrets


@dataclass
class CaseExport:
    """What `export_cases` wrote."""

    case_count: int = 0
    unknown_count: int = 0  # cases that `only_failed` left out because their outcome is unknown
    masked_count: int = 0  # cases with `masked_fields`
    difference_counts: Counter[Difference] = field(default_factory=Counter)  # in cases
    first_case_ids: dict[Difference, str] = field(default_factory=dict)


def export_cases(
    record: Record,
    path: Path,
    *,
    only_failed: bool = False,
    overwrite: bool = False,
    include_forbidden: bool = False,
) -> CaseExport:
    """Write the cases of `record` to `path`, whose suffix selects the format.

    Args:
        record: The evaluation.
        path: The output file. It is written atomically.
        only_failed: Whether to write only the cases that failed in at least one trial.
        overwrite: Whether an existing file is replaced.
        include_forbidden: Whether forbidden strings are written unmasked. Credentials never are.

    Raises:
        InputError: The suffix is unknown, the file exists, or `only_failed` is set and the
            evaluation has not finished.
        StoreError: The store cannot be read, or the file cannot be written.
    """
    if (suffix := path.suffix.lower()) not in WRITABLE_SUFFIXES:
        raise InputError(f"{path}: the output must end in one of {', '.join(WRITABLE_SUFFIXES)}")
    if os.path.lexists(path) and not overwrite:
        raise InputError(f"{path}: already exists; pass --force to overwrite it")
    secrets.export_environment(record.suite.environment)
    export, encode_cell = CaseExport(), get_cell_encoder(suffix)
    mask = None if include_forbidden else Mask(record.suite)
    if only_failed:
        cases = _iter_failed_cases(Report.from_record(record), export)
    else:
        cases = ((case, _get_first_repeat(case)) for case in record.suite.cases)
    rows = (_build_masked_row(case, repeat, mask, encode_cell, export) for case, repeat in cases)
    with LocalObjectStore(path.parent).open_writer(path.name) as file:
        write_rows(file, suffix, filter(None, rows))
    return export


def _get_first_repeat(case: Case) -> int:
    return min(map(int, case.turns[0].supplied_by_repeat), default=1)


def _iter_failed_cases(report: Report, export: CaseExport) -> Iterator[tuple[Case, int]]:
    """Yield each case that failed, with the repeat of its first failed trial."""
    for chunk in report.record.iter_chunks():
        trials = iter_results_by_case(chunk.suite, chunk.results)
        for _, group in groupby(trials, lambda trial: trial[0].id):
            outcomes = [(get_case_outcome(results), case, results) for case, results in group]
            for outcome, case, results in outcomes:
                if outcome == "failed":
                    yield case, results[0].trial.repeat
                    break
            else:
                export.unknown_count += any(outcome == "unknown" for outcome, *_ in outcomes)


def _build_masked_row(
    case: Case, repeat: int, mask: Mask | None, encode_cell: CellEncoder, export: CaseExport
) -> Json:
    differences: list[Difference] = []
    case = convert_recorded_conversation(case, repeat, differences)
    turns = tuple(replace(turn, supplied=None, supplied_by_repeat={}) for turn in case.turns)
    case = replace(case, turns=turns)
    row, row_differences = build_row(case, encode_cell)
    differences = differences + row_differences if row else row_differences
    masked_case = secrets.scrub_struct(mask.value(case, case) if mask else case)
    if row and masked_case is not case:
        masked_row, _ = build_row(masked_case, encode_cell)
        masked_fields = [name for name, value in row.items() if masked_row.get(name) != value]
        row = masked_row | ({"masked_fields": masked_fields} if masked_fields else {})
        export.masked_count += bool(masked_fields)
    for difference in dict.fromkeys(differences):
        export.difference_counts[difference] += 1
        export.first_case_ids.setdefault(difference, case.id)
    if row and (omitted := {d.subject: None for d in differences if d.is_omitted}):
        row["omitted"] = list(omitted)
    export.case_count += bool(row)
    return row
