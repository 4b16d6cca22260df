"""Format 2's rows: transcripts as events, in compressed journal segments."""

import json
from compression import zstd
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eval_pipeline.model import Cost, Failure, Reply, StoreError, ToolCall, Transcript, Trial, Usage
from eval_pipeline.model import events as model_events
from eval_pipeline.model.conversation import build_conversation_reply
from eval_pipeline.store.events import (
    AssistantMessage,
    StoredTranscript,
    convert_from_events,
    convert_to_events,
)
from eval_pipeline.store.journal import Journal
from eval_pipeline.store.object_store import LocalObjectStore
from eval_pipeline.store.work_log import WorkLog


def make_tuples(elements):
    return st.lists(elements, max_size=3).map(tuple)


texts = st.text(max_size=8) | st.just("<think>hm</think>yes")
values = st.none() | texts | st.dictionaries(texts, st.integers(-9, 9), max_size=2)
seconds = st.none() | st.floats(0, 1e6)
failures = st.builds(Failure, texts, texts, st.booleans())
times = st.none() | st.datetimes()
ids = st.none() | texts
tool_calls = make_tuples(st.builds(ToolCall, texts, values, values, values, ids, ids, times, times))
events = make_tuples(
    st.builds(model_events.SystemMessage, texts)
    | st.builds(model_events.UserMessage, texts)
    | st.builds(model_events.AssistantMessage, texts, texts, ids, ids, seconds)
    | st.builds(model_events.Reasoning, texts)
    | st.builds(model_events.ToolCalls, tool_calls)
    | st.builds(model_events.Retrieval, make_tuples(texts))
)
REPLY_FIELDS = {
    "text": texts,
    "contexts": st.none() | make_tuples(texts),
    "tool_calls": st.none() | make_tuples(tool_calls),
    "conversation_id": st.none() | texts,
    "model": st.none() | texts,
    "usage": st.none() | st.builds(Usage, st.integers(0, 99), st.integers(0, 99)),
    "cost": st.none() | st.builds(Cost, st.decimals(0, 9, places=4), texts),
    "stop_reason": st.none() | texts,
    "refusal_signal": st.none() | texts,
    "latency": seconds,
    "time_to_first_token": seconds,
    "streaming_duration": seconds,
    "tokens_per_second": seconds,
    "recorded": st.booleans(),
    "details": st.dictionaries(texts, values, max_size=2),
    "reasoning": texts,
    "raw_text": texts,
    "state": st.none() | st.dictionaries(texts, values, max_size=2),
    "trace_id": ids,
    "events": events,
    "end_reason": ids,
    "failure": st.none(),  # a transcript holds it in place of the reply
}
transcripts = st.builds(
    Transcript,
    texts,
    st.builds(Trial, texts, st.integers(1, 9), texts),
    st.datetimes(),
    make_tuples(st.builds(Reply, **REPLY_FIELDS) | events.map(build_conversation_reply)),
    st.none() | failures,
    st.none() | texts,
    st.dictionaries(texts, st.integers(0, 9) | failures, max_size=2),
)


def test_the_round_trip_covers_every_field():
    assert tuple(REPLY_FIELDS) == Reply.__struct_fields__
    assert ToolCall.__struct_fields__ == (
        "name",
        "arguments",
        "result",
        "error",
        "id",
        "parent_id",
        "started_at",
        "finished_at",
    )
    assert set(Transcript.__struct_fields__) ^ set(StoredTranscript.__struct_fields__) == {
        "replies",
        "events",
    }


@given(transcripts)
def test_a_transcript_round_trips_through_events(transcript):
    files = LocalObjectStore(Path("store"))
    files.delete_prefix("work")
    work_log = WorkLog(files, "work")
    work_log.add_row(transcript)
    work_log.journal.flush()
    assert list(WorkLog(files, "work").iter_transcripts()) == [transcript]


def test_later_event_fields_and_state_are_accepted():
    events = [
        {"type": "user_message", "text": "hello", "persona": "terse"},
        {"type": "tool_call", "name": "find", "id": "2", "parent_id": "1", "span": "abc"},
        {"type": "assistant_message", "text": "hi", "speaker": "triage"},
        {"type": "state", "value": {"orders": 1}},
    ]
    row = {
        "id": "a",
        "trial": ["x", 1, "c"],
        "started_at": "2027-01-01T00:00:00Z",
        "events": events,
    }
    stored = msgspec.json.decode(json.dumps(row), type=StoredTranscript)
    assert stored.events[2] == AssistantMessage("hi")
    calls = ((ToolCall("find", id="2", parent_id="1"),),)
    assert convert_from_events(stored).replies == (Reply("hi", None, calls, state={"orders": 1}),)


def test_a_conversation_is_summarised_and_stores_each_text_once():
    reply = build_conversation_reply([
        model_events.UserMessage("Cancel it"),
        model_events.AssistantMessage("<think>pondering</think>Cancelled"),
        model_events.ToolCalls((ToolCall("cancel_order"),)),
        model_events.AssistantMessage(""),
    ])  # fmt: skip
    assert (reply.text, reply.reasoning) == ("Cancelled", "pondering")
    assert reply.tool_calls == ((ToolCall("cancel_order"),),)
    transcript = Transcript("a", Trial("x", 1, "c"), datetime.now(UTC), (reply,))
    stored = msgspec.json.encode(convert_to_events(transcript))
    assert stored.count(b'"Cancelled"') == stored.count(b"cancel_order") == 1


@pytest.fixture
def segment():
    journal = Journal(LocalObjectStore(Path("store")), "rows", str, compress=True)
    for index in range(20):
        journal.append(f"row {index} " * 9)
    journal.flush()
    [path] = Path("store/rows").iterdir()
    return path


def read_rows():
    return list(Journal(LocalObjectStore(Path("store")), "rows", str).read())


def test_a_truncated_segment_keeps_its_complete_rows(segment):
    content, expected_rows, row_counts = segment.read_bytes(), read_rows(), []
    assert zstd.decompress(content).count(b"\n") == len(expected_rows) == 20
    for size in range(len(content) + 1):
        segment.write_bytes(content[:size])
        rows = read_rows()
        assert rows == expected_rows[: len(rows)]
        row_counts.append(len(rows))
    assert row_counts == sorted(row_counts) and set(row_counts) == set(range(21))


def test_an_altered_segment_is_reported(segment):
    segment.write_bytes(segment.read_bytes().replace(b"row 0", b"ROW 0"))
    with pytest.raises(StoreError, match=f"{segment.name} is damaged"):
        read_rows()
