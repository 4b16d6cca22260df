"""The dataset items and experiment spans of a Langfuse export that has a `dataset_name`."""

from collections.abc import Iterator

from eval_pipeline.exports.rows import Conversation, Row, Run, join_expected_responses, replace_nul
from eval_pipeline.model import Json
from eval_pipeline.model.suite import compute_digest
from eval_pipeline.model.text import truncate_text

MAX_TEXT_LENGTH = 8000


def iter_turn_rows(conversation: Conversation) -> Iterator[Row]:
    """Yield one row for each turn with results, and one for conversation-level results."""
    yield from {row.turn_id: row for row in conversation.rows}.values()


def make_turn_ids(run: Run, row: Row) -> tuple[str, str]:
    """Return the trace id and span id of the row's turn in `run`."""
    trace_id = compute_digest([run.id, row.conversation_group_id, row.turn_id])
    return trace_id, trace_id[:16]


def build_item(dataset_name: str, row: Row, conversation: Conversation) -> Json:
    """Return the fields of the turn's dataset item, whose id is the same in every evaluation."""
    return {
        "id": compute_digest([dataset_name, row.conversation_group_id, row.turn_id]),
        "dataset_name": dataset_name,
        "input": _sanitize_text(row.query),
        "expected_output": _sanitize_text(join_expected_responses(row, conversation)),
        "metadata": {
            "conversation_group_id": _sanitize_text(row.conversation_group_id),
            "turn_id": _sanitize_text(row.turn_id),
        },
    }


def build_item_span(run: Run, run_name: str, dataset_id: str, item: Json, row: Row) -> Json:
    """Return the span that adds the turn to the experiment, as Langfuse calls a dataset's run."""
    trace_id, span_id = make_turn_ids(run, row)
    name = "/".join(filter(None, item["metadata"].values()))
    attributes = {
        "langfuse.observation.input": item["input"],
        "langfuse.observation.output": _sanitize_text(row.response),
        "langfuse.experiment.id": compute_digest([run.id, dataset_id]),
        "langfuse.experiment.name": f"{run_name}__{run.id[:8]}",
        "langfuse.experiment.dataset.id": dataset_id,
        "langfuse.experiment.item.id": item["id"],
        "langfuse.experiment.item.expected_output": item["expected_output"],
        "langfuse.experiment.item.root_observation_id": span_id,
    }
    return build_span(run, trace_id, span_id, name, attributes, row.agent_latency)


def build_span(
    run: Run, trace_id: str, span_id: str, name: str, attributes: Json, duration_seconds: float = 0
) -> Json:
    """Return a root span in OTLP JSON. It starts with `run`, so that sending again replaces it."""
    name, start_nanoseconds = truncate_text(name, 256), int(run.began_at.timestamp() * 1e9)
    attributes = {"langfuse.trace.name": name, "langfuse.observation.type": "span"} | attributes
    return {
        "traceId": trace_id,
        "spanId": span_id,
        "name": name,
        "kind": 1,
        "startTimeUnixNano": str(start_nanoseconds),
        "endTimeUnixNano": str(start_nanoseconds + int(duration_seconds * 1e9)),
        "attributes": [{"key": k, "value": {"stringValue": v}} for k, v in attributes.items()],
    }


def _sanitize_text(text: str | None) -> str:
    return replace_nul(truncate_text(text or "", MAX_TEXT_LENGTH))
