import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eval_pipeline import evaluate
from eval_pipeline.reports import parquet
from eval_pipeline.reports.arrow import build_arrow_array
from eval_pipeline.transport.reply_body import MAX_REPLY_BYTES
from eval_pipeline_tests.reports.helpers import build_report, make_case, make_suite

TEXT, NUMBER = st.none() | st.text(), st.none() | st.floats(allow_nan=False)
COUNT = st.none() | st.integers(-(2**63), 2**63 - 1)
COLUMNS = {
    "response": TEXT,
    "score": NUMBER,
    "required": st.none() | st.booleans(),
    "input_tokens": COUNT,
    "finished_at": COUNT,
    "tags": st.none() | st.lists(st.text()),
    "judges": st.lists(st.tuples(TEXT, NUMBER, TEXT)),
}


@pytest.mark.parametrize("column", COLUMNS)
@given(data=st.data())
def test_array_equals_pyarrow_array(column, data):
    values, type = data.draw(st.lists(COLUMNS[column])), parquet.SCHEMA.field(column).type
    built = build_arrow_array(values, type)
    built.validate(full=True)
    assert built.equals(pa.array(values, type))


def test_maximum_size_replies_are_preserved_in_bounded_row_groups():
    reply = "yes".ljust(MAX_REPLY_BYTES, ".")
    report = build_report(make_suite([make_case(str(n)) for n in range(3)]), lambda *_: reply)
    file = pq.ParquetFile(io.BytesIO(report.record.reports.read_file("results.parquet")))
    rows = file.read().to_pylist()
    assert [row["response"] == reply for row in rows] == [True] * 3
    assert (file.num_row_groups, rows[0]["finished_at"]) == (3, report.verdict.finished_at)


def test_case_and_reply_columns_are_complete_and_masked():
    call = {"id": "a", "type": "function", "function": {"name": "pay", "arguments": '{"n": 1}'}}
    messages = [
        {"role": "user", "content": "Pay"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "bad key 90210", "is_error": True},
        {"role": "assistant", "content": "Failed"},
    ]
    reply = {"response": "4", "contexts": ["key 90210"], "state": {"key": 90210}}
    cases = [
        {"id": "plain", "input": "2+2?", "expected": "4", "required": True, **reply},
        {"id": "chat", "messages": messages, "contains": ["Failed"], "not_contains": ["90210"]},
        {"id": "turns", "turns": [{"input": n, "response": n, "expected": n} for n in "ab"]},
    ]
    rows = pq.read_table(evaluate(cases).results_path).to_pylist()
    assert "90210" not in str(rows)
    plain, chat, _, first_turn, second_turn = rows
    assert (plain["contexts"], plain["state"]) == (["key [masked]"], '{"key":"[masked]"}')
    assert (plain["expected"], plain["required"], plain["messages"]) == (["4"], True, None)
    assert (json.loads(chat["check_options"]), chat["required"]) == ({"values": ["Failed"]}, False)
    assert json.loads(chat["tool_calls"])[0]["error"] == "bad key [masked]"
    assert json.loads(chat["messages"])[2] == messages[2] | {"content": "bad key [masked]"}
    assert [m["content"] for m in json.loads(first_turn["messages"])] == ["a", "a", "b", "b"]
    assert second_turn["messages"] is None
