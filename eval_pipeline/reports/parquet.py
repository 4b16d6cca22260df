"""Write `results.parquet`, with one row per result."""

from collections.abc import Sequence
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from itertools import zip_longest
from typing import IO, Any

import msgspec
import pyarrow as pa
import pyarrow.parquet

from eval_pipeline.model import Case, Check, Reply, Turn
from eval_pipeline.model.conversation import convert_to_chat_messages, iter_turn_events
from eval_pipeline.model.events import Event, ToolCalls, UserMessage
from eval_pipeline.reports.arrow import build_arrow_array
from eval_pipeline.reports.overview import Overview
from eval_pipeline.reports.report import Report, TrialReport, unpack_judgement
from eval_pipeline.reports.saved_report import PANEL_METADATA_KEY
from eval_pipeline.reports.trial_entry import TrialEntry
from eval_pipeline.runtime.background import open_serial_executor
from eval_pipeline.stats.comparison_side import summarize_panel

ROWS_PER_GROUP, CHARACTERS_PER_GROUP = 4000, 6_000_000
_TEXT, _COUNT, _NUMBER = pa.string(), pa.int64(), pa.float64()
_VOTE = pa.struct({"judge": _TEXT, "score": _NUMBER, "reason": _TEXT})
SCHEMA = pa.schema(
    {
        "evaluation": _TEXT,
        "suite": _TEXT,
        "agent": _TEXT,
        "repeat": _COUNT,
        "case": _TEXT,
        "turn": _TEXT,
        "metric": _TEXT,
        "status": _TEXT,
        "score": _NUMBER,
        "threshold": _NUMBER,
        "reason": _TEXT,
        "case_outcome": _TEXT,
        "tags": pa.list_(_TEXT),
        "query": _TEXT,
        "response": _TEXT,
        "reasoning": _TEXT,
        "tool_calls": _TEXT,
        "model": _TEXT,
        "stop_reason": _TEXT,
        "latency_ms": _COUNT,
        "input_tokens": _COUNT,
        "output_tokens": _COUNT,
        "cost_usd": _NUMBER,
        "judges": pa.list_(_VOTE),
        "judge_input_tokens": _COUNT,
        "judge_output_tokens": _COUNT,
        "judge_cost_usd": _NUMBER,
        "finished_at": pa.timestamp("us", "UTC"),
        "check_options": _TEXT,
        "required": pa.bool_(),
        "metadata": _TEXT,
        "goal": _TEXT,
        "persona": _TEXT,
        "max_turns": _COUNT,
        "expected": pa.list_(_TEXT),
        "contexts": pa.list_(_TEXT),
        "state": _TEXT,
        "trace_id": _TEXT,
        "messages": _TEXT,
        "human_label": _TEXT,
        "judge_status": _TEXT,
    }
)


type _TurnColumns = tuple[tuple[Any, ...], tuple[Any, ...], int]
"""The columns from `query`, the columns from `expected`, and the length of their text."""

_NO_TURN: _TurnColumns = (None,) * 10, (None,) * 4, 0
_EPOCH = datetime.fromtimestamp(0, UTC)

Row = tuple[object, ...]
"""Column values, in the order of `SCHEMA`."""


class ParquetWriter:
    """Buffers one row group, and compresses the previous one on another thread."""

    def __init__(self, report: Report, file: IO[bytes], stack: ExitStack) -> None:
        panel = msgspec.json.encode(summarize_panel(report.record.suite.panel))
        schema = SCHEMA.with_metadata({PANEL_METADATA_KEY: panel})
        self._writer = stack.enter_context(
            pyarrow.parquet.ParquetWriter(file, schema, compression="zstd")
        )
        self._submit = stack.enter_context(open_serial_executor())
        self._suite_columns = report.evaluation.id, report.evaluation.suite
        self._finished_at = (report.verdict.finished_at - _EPOCH) // timedelta(microseconds=1)
        self._rows: list[Row] = []
        self._character_count = 0

    def add_entries(self, entries: Sequence[TrialEntry]) -> None:
        for entry in entries:
            self._add_trial(entry.report)

    def finish_file(self, overview: Overview) -> None:
        if self._rows:
            self._write_row_group()

    def _write_row_group(self) -> None:
        columns = zip(*self._rows, strict=True)
        arrays = list(map(build_arrow_array, columns, SCHEMA.types, strict=False))
        self._submit(self._writer.write_batch, pa.RecordBatch.from_arrays(arrays, schema=SCHEMA))
        self._rows, self._character_count = [], 0

    def _add_trial(self, trial_report: TrialReport) -> None:
        case, replies = trial_report.case, trial_report.replies
        trial_columns = *self._suite_columns, *trial_report.trial
        has_turn_result = any(result.turn is not None for result in trial_report.results)
        case_columns = _build_case_columns(case)
        messages = _encode_messages(case, replies, has_turn_result)
        turns: dict[str | None, _TurnColumns] = {}
        checks: dict[tuple[str | None, str], Check] = {(None, c.metric): c for c in case.checks}
        for index, turn in enumerate(case.turns):
            turns[turn.id] = _build_turn_columns(
                turn, replies[index] if index < len(replies) else None
            )
            for check in turn.checks:
                checks[turn.id, check.metric] = check
        case_length = len(case_columns[1] or "") + len(case_columns[2] or "")
        for result in trial_report.results:
            if len(self._rows) >= ROWS_PER_GROUP or self._character_count >= CHARACTERS_PER_GROUP:
                self._write_row_group()
            exchange_columns, detail_columns, turn_length = turns.get(result.turn, _NO_TURN)
            result_check = checks.get((result.turn, result.metric))
            options = _encode_json(result_check.options or None) if result_check else None
            self._character_count += len(result.reason) + turn_length + case_length
            self._character_count += len(options or "") + len(messages or "")
            self._rows.append(
                (
                    *trial_columns,
                    result.turn,
                    result.metric,
                    result.status,
                    result.score,
                    result.passing_score,
                    result.reason,
                    trial_report.outcome,
                    case.tags,
                    *exchange_columns,
                    result.judgements and list(map(unpack_judgement, result.judgements)),
                    result.usage.prompt,
                    result.usage.output,
                    None if result.cost is None else float(result.cost),
                    self._finished_at,
                    options,
                    *case_columns,
                    *detail_columns,
                    messages,
                    result.judge_result and result.status.lower(),
                    result.judge_status if result.judgements else None,
                )
            )
            if len(turns) > 1:  # on every row, the size would be quadratic in the turn count
                messages = None


def _encode_json(value: object) -> str | None:
    return None if value is None else msgspec.json.encode(value).decode()


def _build_case_columns(case: Case) -> tuple[Any, ...]:
    user = case.simulation
    simulation = (user.goal, user.persona or None, user.max_turns) if user else (None,) * 3
    return case.required, _encode_json(case.metadata or None), *simulation


def _build_turn_columns(turn: Turn, reply: Reply | None) -> _TurnColumns:
    expected = turn.expected.responses
    exchange = (turn.query, *(_build_reply_columns(reply) if reply else (None,) * 9))
    contexts, state = (reply.contexts, _encode_json(reply.state)) if reply else (None, None)
    texts = (*exchange[:4], *expected, *(contexts or ()), state)
    return (
        exchange,
        (expected or None, contexts, state, reply and reply.trace_id),
        sum(map(len, filter(None, texts))),
    )


def _encode_messages(case: Case, replies: Sequence[Reply], has_turn_result: bool) -> str | None:
    """Return the conversation as OpenAI chat messages, or None if a turn's row has all of it."""
    has_events = case.turns[0].history or (replies and replies[0].events)
    if len(case.turns) == 1 and has_turn_result and not has_events:
        return None
    events: list[Event] = []
    for turn, reply in zip_longest(case.turns, replies):
        events += turn.history
        if reply is not None:
            events += iter_turn_events(turn.query, reply)
        elif turn.query:
            events.append(UserMessage(turn.query))
    messages = convert_to_chat_messages(events)
    calls = (call for event in events if isinstance(event, ToolCalls) for call in event.calls)
    for call, message in zip(calls, (m for m in messages if m["role"] == "tool"), strict=True):
        if call.error is not None:
            message["is_error"] = True
    return _encode_json(messages)


def _encode_tool_calls(reply: Reply) -> str | None:
    """Return the calls of `reply` as one JSON array, or None if the agent reports no calls."""
    if reply.tool_calls is None:
        return None
    return msgspec.json.encode([call for calls in reply.tool_calls for call in calls]).decode()


def _build_reply_columns(reply: Reply) -> tuple[Any, ...]:
    usage = reply.usage
    return (
        reply.text,
        reply.reasoning or None,
        _encode_tool_calls(reply),
        reply.model,
        reply.stop_reason,
        None if reply.latency is None else int(reply.latency * 1000),
        usage.prompt if usage else None,
        usage.output if usage else None,
        float(reply.cost.usd) if reply.cost else None,
    )
