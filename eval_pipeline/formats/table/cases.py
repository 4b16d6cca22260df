"""Converts rows into cases: one per row, or one per conversation."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

from ahocorasick_rs import AhoCorasick, Implementation
from msgspec.structs import replace

from eval_pipeline.formats.table.readers.rows import Table
from eval_pipeline.formats.table.row_groups import ParsedRow, RowGroups
from eval_pipeline.formats.table.schema.checks import CASE_METRICS, TurnBuilder
from eval_pipeline.formats.table.schema.explicit_checks import add_checks, list_forbidden_strings
from eval_pipeline.formats.table.tries import TurnRow, merge_tries
from eval_pipeline.formats.validation import ErrorCollector
from eval_pipeline.model import Case, Check, Json, Simulation, Turn
from eval_pipeline.model.case import DEFAULT_MAX_TURNS
from eval_pipeline.model.forbidden import find_forbidden
from eval_pipeline.model.suite import compute_digest
from eval_pipeline.model.text import sanitize_line

MAX_ID_LENGTH = 60
MIN_ROW_COUNTER_LENGTH = 5  # fewer expected answers could be 1, 2, 3 by chance
_STRUCTURE_FIELDS = "messages", "goal", "repeat", "tool_calls", "state", "latency_ms"
_CASE_LEVEL_KEYS = frozenset({"metadata", "required", "extra_tags", "case_checks", "case_values"})


def iter_cases(
    table: Table, groups: RowGroups, turn_builder: TurnBuilder
) -> Iterator[tuple[Case, list[int]]]:
    """Yield each case with the row number of each turn.

    Raises:
        InputError: Some rows are invalid. It is raised after the last case.
    """
    errors = ErrorCollector(groups.cell_errors)
    generate_id, first_rows = _make_id_generator(groups.forbidden_strings), dict[str, int]()
    has_only_text_rows = groups.fields.isdisjoint(_STRUCTURE_FIELDS)  # a faster path
    may_be_row_counter = "number" in table.columns and "tolerance" not in table.columns
    case_count = 0
    for case_count, group in enumerate(groups, 1):
        number, first_values = group[0]
        if may_be_row_counter:
            may_be_row_counter = str(first_values.get("number")) == str(case_count)
        if has_only_text_rows and len(group) == 1 and "turn" not in table.columns:
            turn_rows = [TurnRow._make((number, first_values, (), {}))]
        elif has_only_text_rows:
            turn_rows = [TurnRow(*row, (), {}) for row in _sort_by_turn(table, group, errors)]
        elif not (turn_rows := _merge_group(table, groups, group, errors)):
            continue
        id = (
            first_values.get("conversation")
            or first_values.get("id")
            or generate_id(
                first_values.get("description")
                or first_values.get("goal")
                or first_values.get("input")
                or turn_rows[0].values["input"],
                group,
            )
        )
        if groups.is_live and len(turn_rows) > 1:
            message = "is a whole conversation, so its case must have one row"
            errors += [
                table.format_error(r.number, "goal", message)
                for r in turn_rows
                if "goal" in r.values
            ]
        if first_rows.setdefault(id, number) != number:
            errors.append(
                table.format_error(number, "id", f"{id!r} also names row {first_rows[id]}")
            )
        if not errors:
            case = _build_case(id, turn_rows, turn_builder, groups.repeat_count)
            if groups.is_live and "goal" in (values := turn_rows[0].values):
                max_turns = values.get("max_turns", DEFAULT_MAX_TURNS)
                simulation = Simulation(values["goal"], values.get("persona", ""), max_turns)
                case = replace(case, simulation=simulation)
            case = turn_builder.apply_flags(case)
            if "masked_fields" in groups.fields:
                case = _invalidate_masked_checks(case, turn_rows)
            if metric_id := turn_builder.find_unrecorded_check(case):
                message = (
                    f"{metric_id} needs the calls, but there is no tool_calls or messages column"
                )
                errors.append(table.format_error(number, None, message))
                continue
            yield case, [row.number for row in turn_rows]
    if may_be_row_counter and case_count >= MIN_ROW_COUNTER_LENGTH:
        header = table.columns["number"]
        errors.append(
            f"{table.source}: the column {header!r} counts from 1 to {case_count:,}, but would be "
            "checked as each reply's last number; to ignore it, pass --column number=, or to "
            "check it, add a tolerance column"
        )
    errors.raise_if_any()


def _invalidate_masked_checks(case: Case, rows: list[TurnRow]) -> Case:
    """Make every check of `case` an ERROR if a row has `masked_fields`: it could pass falsely."""
    if not (fields := [field for row in rows for field in row.values.get("masked_fields", ())]):
        return case
    problem = f"{', '.join(fields)} has a masked value; restore it and delete masked_fields"

    def invalidate_checks(checks: Sequence[Check]) -> tuple[Check, ...]:
        return tuple(replace(check, problem=problem) for check in checks)

    turns = [replace(turn, checks=invalidate_checks(turn.checks)) for turn in case.turns]
    if not case.is_planned:
        turns[0] = replace(turns[0], checks=invalidate_checks([Check("assert:answered")]))
    return replace(case, turns=tuple(turns), checks=invalidate_checks(case.checks))


def _merge_group(
    table: Table, groups: RowGroups, group: list[ParsedRow], errors: ErrorCollector
) -> list[TurnRow]:
    """Return the turns of `group`, or an empty list if its error was added to `errors`."""
    tries = {
        repeat: _sort_by_turn(table, rows, errors)
        for repeat, rows in groups.split_tries(group).items()
    }
    with errors:
        return merge_tries(table, tries, groups.is_live)
    return []


def _build_case(id: str, rows: list[TurnRow], turn_builder: TurnBuilder, repeat_count: int) -> Case:
    values = rows[0].values
    if len(rows) == 1 and _CASE_LEVEL_KEYS.isdisjoint(values):  # a faster path
        turn = _build_turn("1", rows[0], turn_builder, repeat_count)
        own_tags = tuple(dict.fromkeys(values["tag"])) if "tag" in values else ()
        return Case(id, (turn,), turn_builder.conversation_checks, own_tags)
    turns = [_build_turn(str(n), row, turn_builder, repeat_count) for n, row in enumerate(rows, 1)]
    checks, required = turn_builder.conversation_checks, False
    explicit_checks: list[Check] = []
    metadata: Json = {}
    tags: list[str] = []
    for row in rows:
        metadata = row.values.get("metadata", {}) | metadata
        required |= row.values.get("required", False)
        tags += *row.values.get("tag", ()), *row.values.get("extra_tags", ())
        if "case_checks" in row.values:
            explicit_checks += turn_builder.select_case_checks(row.values["case_checks"])
        if case_values := row.values.get("case_values"):
            probe_turn = turn_builder.build_turn("", case_values | {"input": ""})
            checks += tuple(
                _allow_turn_calls(c, rows) for c in probe_turn.checks if c.metric in CASE_METRICS
            )
    if explicit_checks:
        checks = tuple(add_checks(checks, explicit_checks))
    unique_tags = tuple(dict.fromkeys(tags))
    return Case(id, tuple(turns), checks, unique_tags, metadata=metadata, required=required)


def _allow_turn_calls(check: Check, rows: list[TurnRow]) -> Check:
    """Add the calls that the turns expect to those that a case's `write_tools` check allows."""
    if check.metric != "assert:write_tools":
        return check
    case_calls = check.options.get("calls", [])
    turn_calls = (call for row in rows for call in row.values.get("expected_tool_calls", ()))
    added_calls = [call for call in turn_calls if call not in case_calls]
    calls = {"calls": [*case_calls, *added_calls]} if added_calls else {}
    return replace(check, options=check.options | calls)


def _build_turn(id: str, row: TurnRow, turn_builder: TurnBuilder, repeat_count: int) -> Turn:
    turn = turn_builder.build_turn(id, row.values)
    if not (row.replies or row.history):
        return turn
    if repeat_count > 1:
        replies = {str(repeat): reply for repeat, reply in row.replies.items()}
        return replace(turn, history=row.history, supplied=None, supplied_by_repeat=replies)
    return replace(turn, history=row.history, supplied=row.replies.get(1))


def _sort_by_turn(table: Table, group: list[ParsedRow], errors: ErrorCollector) -> list[ParsedRow]:
    if "turn" not in table.columns:
        return group
    turn_numbers = [row.values.get("turn", "").removesuffix(".0") for row in group]
    if not all(turn_number.isdecimal() and len(turn_number) < 10 for turn_number in turn_numbers):
        return group
    if "conversation" not in group[0].values and int(turn_numbers[0]) > 1:
        message = f"is {turn_numbers[0]}, but the row names no conversation"
        errors.append(table.format_error(group[0].number, "turn", message))
    by_turn: dict[int, ParsedRow] = {}
    for turn_number, row in zip(turn_numbers, group, strict=True):
        if (earlier := by_turn.setdefault(int(turn_number), row)) is not row:
            message = f"row {earlier.number} is already turn {turn_number} of this conversation"
            errors.append(table.format_error(row.number, "turn", message))
    return [by_turn[turn] for turn in sorted(by_turn)]


def _make_id_generator(forbidden: Collection[str]) -> Callable[[str, Sequence[ParsedRow]], str]:
    """Return a function that derives a case id from its question, so ids survive reordering."""
    # The default implementation takes minutes to build for a long run of one character.
    implementation = Implementation.ContiguousNFA
    finder = AhoCorasick(list(forbidden), implementation=implementation) if forbidden else None
    counts = Counter[str]()

    def generate_id(question: str, group: Sequence[ParsedRow]) -> str:
        name = " ".join(sanitize_line(question).split())
        values = [value for row in group for value in list_forbidden_strings(row.values)]
        has_forbidden = finder and (
            finder.find_matches_as_indexes(question) or find_forbidden(question, values)
        )
        if not name or has_forbidden:
            name = compute_digest(question)[:8]  # reports mask forbidden strings, but not in ids
        elif len(name) > MAX_ID_LENGTH:
            name = f"{name[: MAX_ID_LENGTH - 10]}... {compute_digest(question)[:6]}"
        counts[name] += 1
        return name if counts[name] == 1 else f"{name} ({counts[name]})"

    return generate_id
