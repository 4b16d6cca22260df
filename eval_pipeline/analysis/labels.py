"""Reading human pass and fail labels, and matching them to results."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from eval_pipeline.formats.table.readers.header import ColumnSpec
from eval_pipeline.formats.table.readers.rows import Row, Table, read_rows
from eval_pipeline.formats.validation import ErrorCollector, format_suggestion
from eval_pipeline.model import InputError, Result, Trial
from eval_pipeline.model.evaluation import get_original_id
from eval_pipeline.reports.spreadsheet import escape_formula
from eval_pipeline.stats.random_sample import MIN_SAMPLE_SIZE

_COLUMNS = ColumnSpec(
    names={
        "case": ("case", "case id", "id", "name", "conversation_group_id", "conversation"),
        "label": ("label", "human label", "human", "human verdict", "verdict", "passed", "pass"),
        "agent": ("agent",),
        "repeat": ("repeat",),
        "turn": ("turn", "turn_id"),
        "metric": ("metric", "metric_identifier"),
        "evaluation": ("evaluation",),
        "random_sample": ("random_sample",),
    },
    required=("case", "label"),
)
_PASS_VALUES = "pass", "passed", "true", "yes", "y", "1", "1.0", "1,0"
_FAIL_VALUES = "fail", "failed", "false", "no", "n", "0", "0.0", "0,0"
_MAX_HINTS = 20  # finding a close name takes a pass over every case


type ResultLabels = Mapping[tuple[Trial, str | None, str], bool]
"""Whether a result should pass, by trial, turn id and metric id."""


class Label(NamedTuple):
    passed: bool
    results: tuple[Result, ...]  # of one trial; the label says whether all of them should pass
    row_number: int
    evaluation: str | None  # the revision that was reviewed, if the row names it


class LabelSet(NamedTuple):
    """The labels of one table."""

    table: Table
    labels: list[Label]
    notes: list[str]  # on the skipped rows
    sample_size: int  # of the random sample that the rows claim to be from, or 0
    rule_conflicts: list[int]  # the rows that label as failed what only rules scored and passed

    def format_error(self, row_number: int, field: str | None, message: str) -> str:
        return self.table.format_error(row_number, field, message)


def read_labels(source: Any, evaluation: str, results: Iterable[Result]) -> LabelSet:
    """Match the rows of a file or DataFrame to `results` of `evaluation`. Raises InputError."""
    table = read_rows(source, _COLUMNS)
    rows = list(table.rows)
    by_case = _index_results(results, {row.cells.get("case") for row in rows})

    errors, blank_count, unjudged_count, sample_size = ErrorCollector(), 0, 0, 0
    labels: dict[tuple[int, ...], Label] = {}
    rule_conflicts = []
    for row in rows:
        with errors:
            sample_size = max(sample_size, _parse_sample_size(table, row))
            if "label" not in row.cells:
                blank_count += 1
                continue
            _check_evaluation(table, row, evaluation)
            passed = _parse_label(table, row)
            matches = _find_results(table, row, by_case, hint=len(errors) < _MAX_HINTS)
            if not (judged := tuple(result for result in matches if result.judgements)):
                unjudged_count += 1
                if not passed and all(result.status == "PASS" for result in matches):
                    rule_conflicts.append(row.number)
                continue
            label = Label(passed, judged, row.number, row.cells.get("evaluation"))
            first = labels.setdefault(tuple(map(id, judged)), label)
            if first.passed != passed:
                message = f"contradicts row {first.row_number}"
                errors.append(table.format_error(row.number, "label", message))
    errors.raise_if_any()
    skipped_counts = {"with no label": blank_count, "that no judge scored": unjudged_count}
    notes = [
        f"rows {cause} are left out: {count}" for cause, count in skipped_counts.items() if count
    ]
    return LabelSet(table, [*labels.values()], table.warnings + notes, sample_size, rule_conflicts)


def resolve_labels(label_set: LabelSet) -> ResultLabels:
    """Return a label for each single result. Raises InputError if two rows contradict each other.

    `fail` for several results means that at least one fails. It applies to those that the judges
    failed, or else to all, except those that another row labels.
    """
    errors, resolved = ErrorCollector(), dict[tuple[Trial, str | None, str], Label]()
    for label in sorted(label_set.labels, key=lambda each: (not each.passed, len(each.results))):
        results = {(r.trial, r.turn, r.metric): r for r in label.results}
        remaining = [key for key in results if key not in resolved]
        if label.passed:
            resolved |= dict.fromkeys(remaining, label)
        elif any(not resolved[key].passed for key in results if key in resolved):
            continue
        elif remaining:
            failed = [key for key in remaining if results[key].judge_status == "FAIL"]
            resolved |= dict.fromkeys(failed or remaining, label)
        else:
            message = f"contradicts row {resolved[next(iter(results))].row_number}"
            errors.append(label_set.format_error(label.row_number, "label", message))
    errors.raise_if_any()
    return {key: label.passed for key, label in resolved.items()}


def _index_results(
    results: Iterable[Result], labeled_ids: set[str | None]
) -> dict[str, Sequence[Result]]:
    """Return the results of the cases in `labeled_ids`. Every other case id maps to `()`."""
    case_ids: dict[str, Sequence[Result]] = {}
    labeled: dict[str, list[Result]] = {}
    for result in results:
        case_id = result.trial.case
        case_ids[case_id] = ()
        if case_id in labeled_ids or escape_formula(case_id) in labeled_ids:
            labeled.setdefault(case_id, []).append(result)
    # An id from an exported CSV file may still have the apostrophe that escapes formulas.
    escaped = {escape_formula(case_id): group for case_id, group in labeled.items()}
    return {**escaped, **case_ids, **labeled}


def _check_evaluation(table: Table, row: Row, evaluation: str) -> None:
    """Revisions share their replies, so labels carry over to a rescore but not to a new run."""
    labeled_id = row.cells.get("evaluation", evaluation)
    if get_original_id(labeled_id) != get_original_id(evaluation):
        raise InputError(
            f"{table.source}: the `evaluation` column says that it labels the replies of "
            f"{labeled_id}, not those of {evaluation}"
        )


def _parse_label(table: Table, row: Row) -> bool:
    value = row.cells["label"]
    if value.lower() not in (*_PASS_VALUES, *_FAIL_VALUES):
        raise InputError(
            table.format_error(row.number, "label", f"must be pass or fail, not {value!r}")
        )
    return value.lower() in _PASS_VALUES


def _parse_sample_size(table: Table, row: Row) -> int:
    if not (cell := row.cells.get("random_sample")):
        return 0
    digits = cell.removesuffix(".0")  # pandas converts a column with blanks to floats
    if not (digits.isdecimal() and len(digits) < 10 and int(digits) >= MIN_SAMPLE_SIZE):
        message = f"must be the sample's size, {MIN_SAMPLE_SIZE} or more, not {cell!r}"
        raise InputError(table.format_error(row.number, "random_sample", message))
    return int(digits)


def _find_results(
    table: Table, row: Row, by_case: Mapping[str, Sequence[Result]], hint: bool
) -> Sequence[Result]:
    case = row.cells.get("case")
    if case is None:
        raise InputError(table.format_error(row.number, "case", "is empty"))
    if case not in by_case:
        suggestion = format_suggestion(case, by_case) if hint else ""
        raise InputError(
            table.format_error(row.number, "case", f"there is no case {case!r}{suggestion}")
        )
    matches = by_case[case]
    for field in ("agent", "repeat", "turn", "metric"):
        if cell := row.cells.get(field):
            matches = [
                r
                for r in matches
                if cell in (name := _get_field_text(r, field), escape_formula(name))
            ]
            if not matches:
                message = f"case {case!r} has no result for the {field} {cell!r}"
                raise InputError(table.format_error(row.number, field, message))
    if "turn" in table.columns and "turn" not in row.cells and "metric" in row.cells:
        # A metric may check both the conversation and its turns.
        matches = [result for result in matches if result.turn is None] or matches
    for field in ("agent", "repeat"):
        if len({_get_field_text(result, field) for result in matches}) > 1:
            message = f"case {case!r} has several {field}s; say which in a column `{field}`"
            raise InputError(table.format_error(row.number, None, message))
    return matches


def _get_field_text(result: Result, field: str) -> str:
    return str(getattr(result.trial if field in ("agent", "repeat") else result, field) or "")
