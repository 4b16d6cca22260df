"""Reads our own `results.parquet`, which has a row for each result, as cases with their replies."""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from eval_pipeline.formats.table.readers.cells import Grid, RawRow, UnreadableCell, format_cell
from eval_pipeline.formats.table.readers.header import ColumnSpec
from eval_pipeline.formats.table.schema.checks import TOOL_METRICS
from eval_pipeline.metrics import find_metric
from eval_pipeline.metrics.sample import AGENT_FIELDS, FIELD_PREDICATES
from eval_pipeline.metrics.validation import validate_check
from eval_pipeline.model import Check, InputError, Json, Turn
from eval_pipeline.model.forbidden import MASK
from eval_pipeline.model.transcript import CREDENTIAL_MARK

_IDENTIFYING_HEADERS = frozenset(
    {"evaluation", "agent", "repeat", "case", "turn", "metric", "case_outcome", "query", "response"}
)
_REPLY_COLUMNS = "response", "contexts", "tool_calls", "state", "latency_ms"
_SIMULATION_COLUMNS = "goal", "persona", "max_turns"
_SOURCE_COLUMNS = (
    *_IDENTIFYING_HEADERS, *_REPLY_COLUMNS, *_SIMULATION_COLUMNS, "threshold", "check_options",
    "tags", "required", "metadata", "expected", "messages", "status",
)  # fmt: skip
_COLUMNS = "conversation", "query", "expected", "tags", "required", "checks", "history"
_MASKED_REPLY = "results.parquet has masked text for this case; use rescore, which has the original"
_UNSTORED_FIELDS = frozenset(FIELD_PREDICATES).difference(AGENT_FIELDS, ["expected_response"])
_PROBE_TURN = Turn("1", "")


def is_results_grid(grid: Grid) -> bool:
    """Return whether `grid` has the columns of `results.parquet`."""
    return any(
        _IDENTIFYING_HEADERS.issubset(map(format_cell, names))
        for _, names in grid.header_candidates[:1]
    )


def translate_results(
    source: str, grid: Grid, spec: ColumnSpec, has_agent: bool
) -> tuple[Grid, ColumnSpec]:
    """Return a grid with a row for each turn of each try in `grid`, and the spec of its columns.

    With `has_agent`, only the first try of each case is read. The rows raise InputError if the
    replies are from several agents or evaluations, or if a question to send is masked.
    """
    columns = (
        [*_COLUMNS, *_SIMULATION_COLUMNS, "response"]
        if has_agent
        else [*_COLUMNS, *_REPLY_COLUMNS, "repeat", "messages", "failure"]
    )

    def iter_rows(_: RawRow, column_indexes: Sequence[int]) -> Iterator[RawRow]:
        names = [columns[index] for index in column_indexes]
        for results, is_first_try in _iter_trials(source, grid, has_agent):
            number = results[0]["number"]
            try:
                for row in _build_rows(results, has_agent, is_first_try):
                    yield number, [row.get(name) for name in names]
            except (ValueError, TypeError, KeyError) as error:
                raise InputError(f"{source}: row {number}: {error}") from None

    overrides = {"assert": "checks", "input_messages": "history"}
    overrides |= {} if has_agent else {"failure": "failure"}
    spec = dataclasses.replace(spec, overrides=overrides | dict(spec.overrides))
    return Grid("an evaluation's results", [(0, columns)], iter_rows), spec


def _iter_trials(source: str, grid: Grid, has_agent: bool) -> Iterator[tuple[list[Json], bool]]:
    """Yield the results of each trial, which are adjacent, and whether its case is new."""
    header = grid.header_candidates[0]
    names = [name for name in dict.fromkeys(_SOURCE_COLUMNS) if name in header[1]]
    results = (
        dict(zip(names, values, strict=True), number=number)
        for number, values in grid.iter_rows(header, list(map(header[1].index, names)))
    )

    def get_trial_key(result: Json) -> list[str]:
        return [format_cell(result[name]) for name in ("evaluation", "agent", "case", "repeat")]

    repeats_by_case: dict[str, tuple[str, ...]] = {}
    first_origin = None
    for (*origin, case_id, repeat), group in itertools.groupby(results, get_trial_key):
        trial_results, first_origin = list(group), first_origin or origin
        repeats, location = repeats_by_case.get(case_id, ()), f"row {trial_results[0]['number']}"
        if origin != first_origin and not has_agent:
            raise InputError(
                f"{source}: {location}: the replies are from both {'/'.join(first_origin)} and "
                f"{'/'.join(origin)}; keep the rows of one evaluation and agent, or use rescore"
            )
        if origin == first_origin and repeat in repeats:
            raise InputError(
                f"{source}: {location}: the rows of case {case_id!r} are not adjacent; "
                "sort the rows by case and repeat"
            )
        repeats_by_case[case_id] = (*repeats, repeat)
        if not (has_agent and repeats):
            yield trial_results, not repeats


def _build_rows(results: list[Json], has_agent: bool, is_first_try: bool) -> list[Json]:
    """Return a row for each turn. Only the first try has the checks, which all tries share."""
    first = results[0]
    results_by_turn: dict[str, list[Json]] = {}
    for result in results:
        results_by_turn.setdefault(format_cell(result["turn"]), []).append(result)
    case_results = results_by_turn.pop("", [])
    rows = [
        dict(turn_results[0], results=turn_results) for turn_results in results_by_turn.values()
    ]
    for row in rows:
        row.pop("messages", None)
    text = next((cell for r in results if (cell := format_cell(r.get("messages")))), "[]")
    rows = _apply_messages(rows, json.loads(text), has_agent)
    sent_columns = "query", "history", "expected", *_SIMULATION_COLUMNS
    if has_agent and any(_is_masked(row.get(name)) for row in rows for name in sent_columns):
        raise ValueError(f"case {first['case']!r} has masked text; run its original file instead")
    scored_columns = *sent_columns, *_REPLY_COLUMNS, "messages", "metadata"
    is_masked = any(_is_masked(row.get(name)) for row in rows for name in scored_columns)
    for index, row in enumerate(rows):
        row |= {name: first.get(name) for name in ("repeat", "tags", "required")}
        row |= {"conversation": first["case"], "failure": _MASKED_REPLY if is_masked else None}
        if row.get("response") and not format_cell(row.get("tool_calls")):
            if any(map(_has_scored_calls, [*row.get("results", ()), *case_results])):
                row["tool_calls"] = []
        if has_agent and _is_masked(row.get("response")):  # it may be mapped to `expected`
            row["response"] = UnreadableCell("has masked text")
        if is_first_try:
            checks = [_build_check(result, has_agent) for result in row.get("results", ())]
            row["checks"] = {"checks": checks, "has_all_checks": True}
            if metadata := format_cell(first.get("metadata")):
                row["checks"]["metadata"] = json.loads(metadata)
            if case_results and not index:
                row["checks"]["case_checks"] = [_build_check(r, has_agent) for r in case_results]
    return rows


def _has_scored_calls(result: Json) -> bool:
    """Whether `result` shows that a reply without `tool_calls` made none, and is not unrecorded."""
    is_tool_check = result["metric"].partition("#")[0] in (*TOOL_METRICS, "assert:tools")
    return is_tool_check and result.get("status") in ("PASS", "FAIL")


def _apply_messages(rows: list[Json], messages: list[Json], has_agent: bool) -> list[Json]:
    """Return `rows` with their history, their whole conversation or the turns without results."""
    user_indexes = [index for index, item in enumerate(messages) if item["role"] == "user"]
    questions = [messages[index]["content"] for index in user_indexes]
    if not questions:
        if not rows:
            raise ValueError("has no query")
        return rows
    if len(rows) == 1 and not _has_other_turns(rows[0], questions, messages):
        row = rows[0]
        if row.get("goal") and has_agent:
            return rows
        is_last_question = not row.get("goal") and row["query"] == questions[-1]
        if has_agent or (is_last_question and len(questions) > 1):
            return [row | {"query": None, "history": messages[: user_indexes[-1] + 1]}]
        return [row | dict.fromkeys(("query", "response", "tool_calls")) | {"messages": messages}]
    turns, pending = list[Json](), rows[::-1]
    for start, end in itertools.pairwise([*user_indexes, len(messages)]):
        if pending and _is_turn_at(pending[-1], messages[start]["content"], len(turns) + 1):
            turns.append(pending.pop())
        else:
            turns.append(_build_unchecked_turn(messages[start:end]))
    return turns + pending[::-1]


def _get_last_answer(messages: list[Json]) -> str | None:
    texts = (item["content"] for item in reversed(messages) if item["role"] == "assistant")
    return next(filter(None, texts), None)


def _build_unchecked_turn(messages: list[Json]) -> Json:
    """Return the row of one exchange. With no calls, it is not known whether any were reported."""
    requests = (call for item in messages for call in item.get("tool_calls") or ())
    results = (item for item in messages if item["role"] == "tool")
    calls = [
        call | {"result": result["content"], "is_error": result.get("is_error")}
        for call, result in zip(requests, results, strict=True)
    ]
    response = _get_last_answer(messages)
    return {"query": messages[0]["content"], "response": response, "tool_calls": calls or None}


def _has_other_turns(row: Json, questions: list[str], messages: list[Json]) -> bool:
    """Whether `row` is one of several turns, as opposed to a conversation or a query with history.

    The reply of either of those is the last answer in `messages`.
    """
    if len(questions) == 1 or row.get("goal"):
        return False
    is_first_of_several = row["query"] == questions[0] and (
        row["response"] != _get_last_answer(messages)
        and bool(row["response"] or row["query"] != questions[-1])
    )
    return is_first_of_several or format_cell(row["turn"]) != "1"


def _is_turn_at(row: Json, question: str, number: int) -> bool:
    turn_id = format_cell(row["turn"])
    return row["query"] == question and not (turn_id.isdecimal() and int(turn_id) > number)


def _build_check(result: Json, has_agent: bool) -> Any:
    """Return the check that gave `result`. One that cannot be restored makes its case unknown."""
    text = format_cell(result.get("check_options"))
    threshold = format_cell(result.get("threshold"))
    check = msgspec.convert(
        {
            "metric": result["metric"],
            "threshold": float(threshold) if threshold else None,
            "options": json.loads(text or "{}"),
        },
        Check,
    )
    metric = find_metric(check.metric)
    turn = None if metric and metric.level == "conversation" else _PROBE_TURN
    if _is_masked(text):
        problem = "its strings are masked in results.parquet"
    elif check.metric.startswith("assert:cost") and not has_agent:
        problem = "the cost is not read from results.parquet"
    elif metric and (fields := _UNSTORED_FIELDS.intersection(metric.get_required_fields(check))):
        problem = f"results.parquet does not have {min(fields)}"
    else:
        problem = next(validate_check(check, turn, live=True, needs=False), "") if metric else ""
    if problem:
        message = f"{problem}; use rescore, or select the other checks with --metrics"
        check = Check(check.metric, check.threshold, problem=message)
    return msgspec.to_builtins(check)


def _is_masked(value: Any) -> bool:
    text = format_cell(value)
    return MASK in text or CREDENTIAL_MARK in text
