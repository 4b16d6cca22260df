"""Convert a run to the parameters, metrics, spans and table that are logged to MLflow."""

import json
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from eval_pipeline.exports.rows import Conversation, Row, join_expected_responses
from eval_pipeline.model import Json, Suite
from eval_pipeline.model.suite import RECORDED_DRIVER
from eval_pipeline.model.text import truncate_text
from eval_pipeline.stats.intervals import compute_mean

_TIMINGS = {
    "latency": "evaluation_latency",
    "execution_time": "execution_time",
    "agent_latency": "agent_latency",
    "time_to_first_token": "time_to_first_token",
    "streaming_duration": "streaming_duration",
    "tokens_per_second": "tokens_per_second",
}
_TOKENS = {
    "api_input": "api_input_tokens",
    "api_output": "api_output_tokens",
    "judge_input": "judge_llm_input_tokens",
    "judge_output": "judge_llm_output_tokens",
    "embedding": "embedding_tokens",
}
_MEASURES = *_TIMINGS.values(), *_TOKENS.values()
_INPUTS = (
    "conversation_group_id", "turn_id", "query", "response", "contexts", "tool_calls",
    "expected_response", "expected_intent", "expected_keywords", "expected_tool_calls",
)  # fmt: skip
_INVALID_KEY_CHARACTERS = re.compile(r"[^\w.\- ]|^\.+$")


def build_params(suite: Suite) -> Json:
    panel = suite.panel
    models = {"judge_model": next(iter(panel.judges), None), "embedding_model": panel.embedding}
    return {
        **{key: f"{model.provider}/{model.model}" for key, model in models.items() if model},
        "judge_panel": ", ".join(judge.id for judge in panel.judges),
        "judge_aggregation": panel.strategy,
        "agents_enabled": any(agent.driver != RECORDED_DRIVER for agent in suite.agents),
    }


def iter_metrics(conversations: Iterable[Conversation]) -> Iterator[tuple[str, float, int]]:
    """Yield (key, value, step) for each row's metrics, then for the aggregates."""
    aggregates, step = _Aggregates(), 0
    for conversation in conversations:
        aggregates.add_conversation(conversation)
        for row in conversation.rows:
            for kind, value in _iter_row_metrics(row):
                yield _make_key(kind, row.metric_identifier), value, step
            step += 1
    for key, value in aggregates.iter_values():
        yield f"aggregate/{key}"[:250], value, 0


def build_span_fields(row: Row, conversation: Conversation) -> tuple[str, Json]:
    """Return the name and attributes of the span for `row`."""
    fields = row._asdict() | {
        "expected_response": join_expected_responses(row, conversation) or None
    }
    ids = row.metric_identifier, row.conversation_group_id, row.turn_id
    attribute_keys = (
        "conversation_group_id",
        "turn_id",
        "metric_identifier",
        "metric_metadata",
        "threshold",
    )
    return " | ".join(filter(None, ids)), {
        "mlflow.spanType": "EVALUATOR",
        "mlflow.spanInputs": {key: fields[key] for key in _INPUTS},
        "mlflow.spanOutputs": {
            "result": row.result,
            "score": row.score,
            "threshold": row.threshold,
            "reason": truncate_text(row.reason, 4000),
            "judge_scores": json.loads(row.judge_scores or "null"),
        },
        **{key: fields[key] for key in (*attribute_keys, *_MEASURES) if fields[key] is not None},
    }


def iter_table_parts(conversations: Iterable[Conversation]) -> Iterator[bytes]:
    """Yield the results table as JSON in the `split` orientation of pandas. It has a row."""
    records = (
        {
            "conversation_group_id": row.conversation_group_id,
            "turn_id": row.turn_id,
            "metric": row.metric_identifier,
            "result": row.result,
            "score": row.score,
            "threshold": row.threshold,
            **{
                key: truncate_text(getattr(row, key) or "", 1000)
                for key in ("reason", "query", "response")
            },
            "expected_response": truncate_text(join_expected_responses(row, conversation), 1000),
            **{key: getattr(row, key) for key in _MEASURES},
            "judge_scores": row.judge_scores or "",
        }
        for conversation in conversations
        for row in conversation.rows
    )
    for index, record in enumerate(records):
        prefix = "," if index else f'{{"columns":{json.dumps(list(record))},"data":['
        yield (prefix + json.dumps(list(record.values()))).encode()
    yield b"]}"


def _iter_row_metrics(row: Row) -> Iterator[tuple[str, float]]:
    yield "pass", float(row.result == "PASS")
    if row.score is not None:
        yield "score", row.score
    for vote in json.loads(row.judge_scores or "[]"):
        if vote["score"] is not None:
            yield _make_key("judge", vote["judge_id"]), vote["score"]
    for kind, column in (_TIMINGS | {f"tokens/{k}": c for k, c in _TOKENS.items()}).items():
        if value := getattr(row, column):
            yield kind, value


class _Aggregates:
    """Accumulates a run's aggregate metrics. The groups' keys are metric key suffixes."""

    def __init__(self) -> None:
        self._latencies = array("d")
        self._passes = defaultdict[str, bytearray](bytearray)
        self._scores = defaultdict[str, array[float]](lambda: array("d"))
        self._token_totals = Counter(dict.fromkeys(_TOKENS, 0))

    def add_conversation(self, conversation: Conversation) -> None:
        for row in conversation.rows:
            self._latencies.append(row.evaluation_latency)
            for suffix in ("", _make_key("", row.metric_identifier)):
                self._passes[suffix].append(row.result == "PASS")
                if row.score is not None:
                    self._scores[suffix].append(row.score)
            for kind in ("judge_input", "judge_output", "embedding"):
                self._token_totals[kind] += getattr(row, _TOKENS[kind])
        for reply in conversation.report.replies:  # per turn, not per row
            if reply.usage:
                self._token_totals["api_input"] += reply.usage.prompt
                self._token_totals["api_output"] += reply.usage.output

    def iter_values(self) -> Iterator[tuple[str, float]]:
        yield "result_count", len(self._latencies)
        yield "mean_latency", compute_mean(self._latencies)
        for suffix, passes in self._passes.items():
            yield f"pass_rate{suffix}", compute_mean(passes)
            if scores := self._scores[suffix]:
                yield f"mean_score{suffix}", compute_mean(scores)
        for kind, total in self._token_totals.items():
            if total:
                yield f"total_{kind}_tokens", total


def _make_key(prefix: str, name: str) -> str:
    return f"{prefix}/{_INVALID_KEY_CHARACTERS.sub('_', name)}"[:250]
