"""Convert masked trials to the rows that all exports use."""

import json
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from eval_pipeline.model import Check, Json, Judgement, Reply, Status, ToolCall, Turn, Usage
from eval_pipeline.model.suite import compute_digest
from eval_pipeline.reports.report import TrialReport, unpack_judgement
from eval_pipeline.transport.secrets import mask_references

ROW_BATCH_SIZE = 500  # small enough for a batch's cells to stay in the CPU cache
MAX_CACHED_TEXTS = 10_000
_NO_TURN, _NO_REPLY, _NO_USAGE = Turn("", ""), Reply(), Usage()


class Row(NamedTuple):
    """Lightspeed's columns. Lists and mappings are JSON text, or None if empty."""

    conversation_group_id: str
    tag: str
    turn_id: str | None
    metric_identifier: str
    metric_metadata: str | None
    result: Status
    score: float | None
    threshold: float | None
    reason: str
    execution_time: float
    evaluation_latency: float
    judge_llm_input_tokens: int
    judge_llm_output_tokens: int
    embedding_tokens: int
    judge_scores: str | None
    # The remaining fields are equal on all rows of a turn.
    api_input_tokens: int
    api_output_tokens: int
    agent_latency: float
    time_to_first_token: float | None
    streaming_duration: float | None
    tokens_per_second: float | None
    query: str | None
    response: str | None
    tool_calls: str | None
    contexts: str | None
    expected_response: str | None
    expected_intent: str | None
    expected_keywords: str | None
    expected_tool_calls: str | None


class Conversation(NamedTuple):
    report: TrialReport
    rows: list[Row]


@dataclass(frozen=True)
class Run:
    """One repeat of one agent. Resuming an evaluation continues its runs; rescoring creates new
    ones.
    """

    evaluation: str  # the id of the first evaluation in a chain of resumes
    began_at: datetime
    agent: str
    repeat: int

    @property
    def id(self) -> str:
        return str(uuid.UUID(compute_digest([self.evaluation, self.agent, self.repeat]), version=4))


class RowBuilder:
    """Builds rows, caching the JSON text of the tags and options that many rows share."""

    def __init__(self) -> None:
        self._tags: dict[tuple[str, ...], str] = {}
        self._options: dict[bytes, str] = {}

    def build_conversation(self, report: TrialReport) -> Conversation:
        case, rows = report.case, []
        if len(self._tags) + len(self._options) > MAX_CACHED_TEXTS:
            self._tags, self._options = {}, {}
        if case.tags not in self._tags:
            self._tags[case.tags] = encode_json_cell(sorted(case.tags)) or "[]"
        tags, replies = self._tags[case.tags], report.replies
        turns: dict[str | None, tuple[tuple[Any, ...], Sequence[Check]]] = {
            turn.id: (
                _build_turn_columns(turn, replies[n] if n < len(replies) else _NO_REPLY),
                turn.checks,
            )
            for n, turn in enumerate(case.turns)
        }
        if case.checks:
            turns[None] = _build_conversation_columns(replies), case.checks
        for result in report.results:
            turn_columns, checks = turns[result.turn]
            result_columns = (
                case.id,
                tags,
                result.turn,
                result.metric,
                self._encode_metadata(checks, result.metric),
                result.status,
                result.score,
                result.threshold,
                result.reason,
                result.seconds + turn_columns[2],
                result.seconds,
                result.usage.prompt,
                result.usage.output,
                result.embedding_tokens,
                encode_json_cell(list(map(_serialize_judgement, result.judgements)))
                if result.judgements
                else None,
            )
            rows.append(Row._make(result_columns + turn_columns))
        return Conversation(report, rows)

    def _encode_metadata(self, checks: Sequence[Check], metric: str) -> str | None:
        for check in checks:
            if check.metric == metric and check.options:
                if (key := msgspec.json.encode(check.options)) not in self._options:
                    self._options[key] = encode_json_cell(mask_references(json.loads(key))) or ""
                return self._options[key]
        return None


def flatten_rows(conversations: Iterable[Conversation]) -> list[Row]:
    return [row for conversation in conversations for row in conversation.rows]


def iter_run_batches(
    builder: RowBuilder, trials: Iterable[TrialReport]
) -> Iterator[tuple[tuple[str, int], list[Conversation]]]:
    """Yield ((agent, repeat), conversations), holding about `ROW_BATCH_SIZE` rows at a time."""
    batches: dict[tuple[str, int], list[Conversation]] = {}
    row_count = 0
    for report in trials:
        batches.setdefault(report.trial[:2], []).append(builder.build_conversation(report))
        row_count += len(report.results)
        if row_count >= ROW_BATCH_SIZE:
            yield from batches.items()
            batches, row_count = {}, 0
    yield from batches.items()


_encode = json.JSONEncoder(ensure_ascii=False, default=str).encode


def encode_json_cell(value: object) -> str | None:
    """Return `value` as JSON text, or None if it is empty."""
    return _encode(value) if value else None


def serialize_tool_calls(sequences: Sequence[Sequence[ToolCall]]) -> list[list[Json]]:
    is_nested = any(call.parent_id for sequence in sequences for call in sequence)
    return [[_serialize_call(call, is_nested) for call in sequence] for sequence in sequences]


def join_expected_responses(row: Row, conversation: Conversation) -> str:
    """Return the expected responses of the row's turn, separated by `---` lines."""
    turn, _ = conversation.report.get_exchange(row.turn_id)
    return "\n---\n".join(turn.expected.responses) if turn else ""


def replace_nul(text: str) -> str:
    """Replace NUL with U+FFFD: PostgreSQL rejects NUL, and many programs stop reading at it."""
    return text.replace("\0", "\ufffd")


def _build_turn_columns(turn: Turn, reply: Reply) -> tuple[Any, ...]:
    expected, usage = turn.expected, reply.usage or _NO_USAGE
    responses = expected.responses
    return (
        usage.prompt,
        usage.output,
        reply.latency or 0.0,
        reply.time_to_first_token,
        reply.streaming_duration,
        reply.tokens_per_second,
        turn.query or None,
        reply.text or None,
        encode_json_cell(serialize_tool_calls(reply.tool_calls)) if reply.tool_calls else None,
        encode_json_cell(reply.contexts),
        responses[0] if len(responses) == 1 else encode_json_cell(responses),
        expected.intent,
        encode_json_cell(expected.keywords),
        encode_json_cell(list(map(serialize_tool_calls, expected.tool_calls)))
        if expected.tool_calls
        else None,
    )


def _build_conversation_columns(replies: Sequence[Reply]) -> tuple[Any, ...]:
    usage = sum((reply.usage for reply in replies if reply.usage), _NO_USAGE)
    latency = sum((reply.latency or 0.0 for reply in replies), 0.0)
    return _build_turn_columns(_NO_TURN, Reply(usage=usage, latency=latency))


def _serialize_call(call: ToolCall, include_ids: bool) -> Json:
    outcome = {"result": call.result, "error": call.error}
    if include_ids:
        outcome |= {"span_id": call.id, "parent_span_id": call.parent_id}
    present = {key: value for key, value in outcome.items() if value is not None}
    return {"tool_name": call.name, "arguments": call.arguments, **present}


def _serialize_judgement(judgement: Judgement) -> Json:
    return dict(zip(("judge_id", "score", "reason"), unpack_judgement(judgement), strict=True)) | {
        "judge_input_tokens": judgement.usage.prompt,
        "judge_output_tokens": judgement.usage.output,
        "embedding_tokens": judgement.embedding_tokens,
    }
