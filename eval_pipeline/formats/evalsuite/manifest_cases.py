"""Reads a manifest that uses the case schema, through the reader of tables.

The tenant controls the questions and checks. No field names a script, file, URL or variable, and
recorded replies are never scored.
"""

import json
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from eval_pipeline.formats.case_lists import CRD_CASE_KEYS
from eval_pipeline.formats.chunking import collect_cases
from eval_pipeline.formats.documents import Document
from eval_pipeline.formats.evalsuite.cases import ANSWERED_CHECK, CaseSpec, list_case_warnings
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.spool import SpooledList
from eval_pipeline.formats.table.cases import iter_cases
from eval_pipeline.formats.table.readers.cells import format_cell
from eval_pipeline.formats.table.readers.header import format_headers, normalize_header
from eval_pipeline.formats.table.readers.record_lists import build_record_grid
from eval_pipeline.formats.table.readers.rows import open_grids
from eval_pipeline.formats.table.row_groups import RowGroups
from eval_pipeline.formats.table.schema import columns
from eval_pipeline.formats.table.schema.checks import CORRECTNESS, TurnBuilder
from eval_pipeline.formats.table.schema.row_parser import FIELD_BY_HEADER
from eval_pipeline.formats.table.schema.structured_cells import load_cell_value
from eval_pipeline.formats.validation import (
    MAX_REPORTED_ERRORS,
    ErrorCollector,
    format_suggestion,
    validate_items,
)
from eval_pipeline.model import Case, Json, Suite

_CRD_CHECK_KEYS = CRD_CASE_KEYS - {"name", "input"}


def has_schema_fields(manifest: Document) -> bool:
    """Return whether any case in `manifest` has a field that the CRD lacks."""
    return any(
        normalize_header(key) in FIELD_BY_HEADER
        for item in manifest.data
        if isinstance(item, dict)
        for key in item.keys() - CRD_CASE_KEYS
    )


def attach_schema_cases(
    suite: Suite, manifest: Document, system: Document | None, inputs: Inputs
) -> Suite:
    """Return `suite` with the cases of `manifest`.

    Args:
        suite: The suite, without cases.
        manifest: A list of cases.
        system: The operator's config, which decides the judged metrics that a tenant may use.
        inputs: The options. With `--judge`, every judged metric is available.

    Raises:
        InputError: A case is invalid, or needs a metric that the operator does not offer.
    """
    offered_ids = None
    if system and not inputs.judge:
        from eval_pipeline.formats.lightspeed.tenant import list_tenant_metrics

        offered_ids = list_tenant_metrics(system)
    records = SpooledList(_iter_records(manifest))
    grid = build_record_grid(manifest.source, "a manifest", lambda: records)
    table, rows = open_grids(manifest.source, [grid], columns.build_column_spec({}), "")
    groups = RowGroups(table, rows, has_agent=True)
    has_judges = bool(inputs.judge) or CORRECTNESS in (offered_ids or ())
    turn_builder = TurnBuilder((), has_judges, True, groups.fields, may_report_contexts=False)
    errors = ErrorCollector()

    def iter_checked_cases() -> Iterator[Case]:
        for case, row_numbers in iter_cases(table, groups, turn_builder):
            for message in _find_forbidden_checks(case, offered_ids):
                errors.append(table.format_error(row_numbers[0], None, message))
            if not case.is_planned:
                first_turn = replace(case.turns[0], checks=(ANSWERED_CHECK,))
                case = replace(case, turns=(first_turn, *case.turns[1:]))
            yield case

    cases = collect_cases(iter_checked_cases())
    errors.raise_if_any()
    warnings = list_case_warnings(cases)
    if unused := [f for f in (*columns.RECORDED_FIELDS, "repeat") if f in groups.fields]:
        warnings.append(f"{manifest.source}: fields not used: {format_headers(unused)}")
    return replace(suite, cases=cases, warnings=tuple(warnings))


def _iter_records(manifest: Document) -> Iterator[Json]:
    """Yield the cases keyed by field. The CRD's keys keep their rules, and others are errors."""
    errors, verbatim_items = ErrorCollector(), manifest.load_verbatim_data()
    for index, item in enumerate(manifest.data):
        if len(errors) >= MAX_REPORTED_ERRORS:
            break
        if not isinstance(item, dict):
            errors.append(manifest.format_error([index], "must be a mapping"))
            continue
        crd_item = {"name": "case", "input": ""} | {
            key: value for key, value in item.items() if key in CRD_CASE_KEYS and key != "input"
        }
        if not (specs := validate_items(manifest, [(index, crd_item)], CaseSpec, errors)):
            continue
        record: Json = {}
        for key, value in verbatim_items[index].items():
            field = "id" if key == "name" else FIELD_BY_HEADER.get(normalize_header(key))
            if field is None:
                hint = format_suggestion(key, [*CRD_CASE_KEYS, *columns.HEADERS_BY_FIELD])
                errors.append(manifest.format_error((index, key), f"unknown key{hint}"))
            elif field == "extra_checks" or (field == "turns" and _has_extra_checks(value)):
                message = "a manifest cannot have extra_checks, whose options may name files"
                errors.append(manifest.format_error((index, key), message))
            elif field in record:
                errors.append(manifest.format_error((index, key), f"is a second value for {field}"))
            elif key not in _CRD_CHECK_KEYS or (value := getattr(specs[index], key)):
                record[field] = value
        if not any(record.get(field) not in (None, "") for field in columns.QUESTION_FIELDS):
            errors.append(manifest.format_error([index], "needs input, turns, messages or goal"))
        yield record
    errors.raise_if_any()


def _has_extra_checks(turns: object) -> bool:
    """Return whether an item of `turns`, which may be a list or its text, has `extra_checks`."""
    try:
        items = load_cell_value(format_cell(turns), list, "")
    except ValueError:  # `RowParser` reports it
        return False
    keys = (key for item in items if isinstance(item, dict) for key in item)
    return any(FIELD_BY_HEADER.get(normalize_header(str(key))) == "extra_checks" for key in keys)


def _find_forbidden_checks(case: Case, offered_ids: Collection[str] | None) -> Iterator[str]:
    for _, check in case.iter_checks():
        if offered_ids is not None and check.metric not in offered_ids:
            yield f"the operator does not offer {check.metric}, which this case needs"
        if '"$secret":' in json.dumps(check.options):  # a reference to an operator's secret
            yield f"{check.metric}: a manifest cannot use the key $secret"
