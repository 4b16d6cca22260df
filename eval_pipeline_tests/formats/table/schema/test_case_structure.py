"""`turns`, `messages`, recorded parts, `repeat`, `required` and metadata."""

import csv
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from eval_pipeline import evaluate
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.load import load_suites
from eval_pipeline.formats.table.schema.messages import parse_messages
from eval_pipeline.model import InputError, ToolCall
from eval_pipeline.model.conversation import convert_to_chat_messages
from eval_pipeline.model.events import AssistantMessage, SystemMessage, ToolCalls, UserMessage

URL = "http://127.0.0.1:1/v1"
QUESTION = {"role": "user", "content": "Refund 7"}
ANSWER = {"role": "assistant", "content": "Done"}


def load_suite(rows, **options):
    [suite] = load_suites(Inputs(frame=rows, **options))
    return suite


def build_call(name, arguments, id="1"):
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def build_result(content, id="1", **fields):
    return {"role": "tool", "tool_call_id": id, "content": content} | fields


def test_messages_in_every_shape():
    custom = {"id": "1", "type": "custom", "custom": {"name": "sql", "input": "SELECT 1"}}
    parts = [{"type": "text", "text": "See "}, {"type": "image_url", "image_url": {"url": "x"}}]
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief"}]},
        {"role": "user", "content": parts},
        build_call("refund", '{"id": 7}'),
        build_result("Error: locked", is_error=True),
        build_call("refund", '{"id": '),
        build_result([{"type": "text", "text": "ok"}]),
        {"role": "assistant", "content": "Wait", "tool_calls": [custom, custom]},
        build_result("a"),
        build_result("", is_error=True),
        {"role": "assistant", "function_call": {"name": "old", "arguments": ""}},
        {"role": "function", "name": "old", "content": "b"},
        {"role": "assistant", "content": None, "refusal": "No"},
    ]
    assert parse_messages(json.dumps(messages)).events == [
        SystemMessage("Be brief"),
        UserMessage("See [image_url]"),
        ToolCalls((ToolCall("refund", {"id": 7}, error="Error: locked", id="1"),)),
        ToolCalls((ToolCall("refund", '{"id": ', "ok", id="1"),)),
        AssistantMessage("Wait"),
        ToolCalls(
            (
                ToolCall("sql", "SELECT 1", "a", id="1"),
                ToolCall("sql", "SELECT 1", None, "error", "1"),
            )
        ),
        ToolCalls((ToolCall("old", {}, "b"),)),
        AssistantMessage("No", refusal_signal="message.refusal"),
    ]


TEXTS = st.text(min_size=1, max_size=5)
CALLS = st.builds(
    ToolCall,
    st.sampled_from("ab"),
    st.dictionaries(TEXTS, st.integers() | TEXTS, max_size=2),
    TEXTS,
    id=st.sampled_from("12"),
)
EVENTS = st.one_of(
    *(st.builds(kind, TEXTS) for kind in (SystemMessage, UserMessage, AssistantMessage)),
    st.lists(CALLS, min_size=1, max_size=3).map(tuple).map(ToolCalls),
)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(EVENTS, min_size=1, max_size=6))
def test_messages_round_trip(events):
    assert parse_messages(json.dumps(convert_to_chat_messages(events))).events == events


KEYS = [
    "role",
    "content",
    "tool_calls",
    "tool_call_id",
    "function",
    "name",
    "type",
    "text",
    "is_error",
    "id",
    "arguments",
]
JSON_VALUES = st.recursive(
    st.sampled_from([None, True, 1, "", "user", "assistant", "tool", "text"]),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(st.sampled_from(KEYS), values),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sampled_from(["user", "assistant", "tool"]), st.sampled_from(KEYS), JSON_VALUES)
def test_malformed_message_raises_only_input_error(role, key, value):
    message = {"role": role, "content": "a", "tool_call_id": "1", key: value}
    rows = [{"messages": [QUESTION, build_call("a", "{}"), message], "contains": "a"}]
    try:
        [case] = load_suite(rows).cases
    except InputError as error:
        assert "row 1, column 'messages': message 3: " in str(error)
    else:
        assert case.turns[0].supplied.tool_calls[0][0].name == "a"


def test_messages_are_history_only_with_an_agent_or_response():
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Hello"},
        QUESTION,
    ]
    history = (UserMessage("Hi"), AssistantMessage("Hello"))
    rows = [{"messages": [*messages, ANSWER], "contains": "Hello"}]
    [live] = load_suite(rows, agent=URL).cases[0].turns
    assert (live.query, live.history, live.supplied) == ("Refund 7", history, None)
    [recorded] = load_suite(rows).cases[0].turns
    assert (recorded.query, recorded.history, recorded.supplied.text) == ("Hi", (), "Done")
    [turn] = load_suite([{"messages": messages, "response": "r", "contains": "r"}]).cases[0].turns
    assert (turn.query, turn.history, turn.supplied.events) == ("Refund 7", history, ())


def test_structured_fields_mean_the_same_in_every_container(tmp_path):
    rows = [
        {"id": "a", "messages": [QUESTION, build_call("r", "{}"), ANSWER], "tools": ["r"]},
        {"turns": [{"input": "no", "response": "1.10", "contains": "1.10"}], "required": True},
        {
            "input": "q", "response": "r", "state": {"n": 2**70, "ok": True, "id": "007"},
            "tool_calls": [], "latency_ms": 1.5, "max_tool_calls": 0,
        },
    ]  # fmt: skip
    expected = load_suite(rows).cases
    assert [case.required for case in expected] == [False, True, False]
    reply = expected[2].turns[0].supplied
    assert (reply.state, reply.tool_calls, reply.latency) == (rows[2]["state"], (), 0.0015)
    rows[2]["state"]["n"] = 7  # a YAML integer has at most 18 digits
    expected = load_suite(rows).cases
    (tmp_path / "a.json").write_text(json.dumps(rows))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(rows).replace("'no'", "no"))
    with open(tmp_path / "a.csv", "w") as file:
        writer = csv.DictWriter(file, list({key: 0 for row in rows for key in row}))
        writer.writeheader()
        for row in rows:
            writer.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()})
    for name in "a.json", "a.jsonl", "a.yaml", "a.csv":
        assert load_suites(Inputs(files=[str(tmp_path / name)]))[0].cases == expected, name


@pytest.mark.parametrize("cell", ["12.5", "1.25E+01", "1250e-2"])
def test_latency_notations(cell):
    [case] = load_suite([{"input": "q", "response": "r", "latency_ms": cell, "regex": "r"}]).cases
    assert case.turns[0].supplied.latency == 0.0125


def test_fields_beside_turns_apply_to_the_right_turns():
    row = {
        "turns": ["a", {"question": "b", "contains": "x"}],
        "contains": "y", "not_contains": "secret", "max_tool_calls": 2, "tag": "t",
    }  # fmt: skip
    [case] = load_suite([row], agent=URL).cases
    assert (case.id, case.tags) == ("a", ("t",))
    assert [(index, check.options) for index, check in case.iter_checks()] == [
        (0, {"values": ["secret"]}),
        (1, {"values": ["x", "y"]}),
        (1, {"values": ["secret"]}),
        (None, {"max_calls": 2}),
    ]


def test_missing_try_is_unknown(tmp_path):
    rows = [
        {"id": id, "repeat": repeat, "input": "q", "response": response, "expected": "yes"}
        for id, repeat, response in [("a", 1, "no"), ("b", 0, "yes"), ("a", 0, "yes")]
    ]
    suite = load_suite(rows)
    replies = suite.cases[0].turns[0].supplied_by_repeat
    assert (suite.repeats, replies["1"].text, replies["2"].text) == (2, "yes", "no")
    assert "fewer than 2 tries of 1 case;" in suite.warnings[0]
    result = evaluate(rows, store=tmp_path, pass_threshold="0.6")
    assert (result.verdict, result.score) == ("inconclusive", 0.5)


def test_unknown_fields_reach_only_a_plugin_metric(tmp_path):
    plugin = tmp_path / "city_metric.py"
    plugin.write_text(
        "from eval_pipeline import metric\n"
        "@metric('test:city')\n"
        "def score_city(sample):\n"
        "    return sample.case.metadata == {'expected_city': 'Rome', 'size': [1.5], 'zip': 7}\n"
    )
    row = {"input": "q", "response": "r", "size": [1.5], "metadata": {"zip": 7}, "note": None}
    assert load_suite([row | {"expected": "r"}]).cases[0].metadata == {}
    rows = [row | {"expected_city": "Rome"}]
    assert evaluate(rows, store=tmp_path, plugin=str(plugin), metrics="test:city").passed


RECORDED = {"id": "a", "input": "q", "response": "r", "repeat": 1}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"messages": "Hello"}], "row 1, column 'messages': must be a list"),
        ([{"messages": []}], "at least one message"),
        ([{"messages": [{"role": "bot"}]}], "message 1: role must be one of"),
        ([{"messages": [QUESTION, build_result("a")]}], "message 2: no earlier call with the id"),
        ([{"messages": [ANSWER | {"toolCalls": []}]}], "did you mean 'tool_calls'?"),
        ([{"messages": [ANSWER | {"content": [{"type": "tool_use"}]}]}], "type 'tool_use'"),
        ([{"messages": [QUESTION, ANSWER], "response": "r"}], "response must be empty"),
        ([{"messages": [build_call("a", ""), build_result("", is_error="no")]}], "true or false"),
        ([{"turns": ["a", {"input": "b", "contians": "c"}]}], "turn 2: unknown key 'contians'"),
        ([{"turns": [{"input": "b", "refusal": 7}]}], "turn 1, refusal: must be yes or no"),
        ([{"turns": ["a", ""]}], "turn 2, input: is empty"),
        ([{"turns": ["a"], "input": "b"}], "column 'input': cannot be combined with turns"),
        ([RECORDED | {"tool_calls": [{}], "tools": "a"}], "call 1: has no tool name"),
        ([RECORDED | {"state": [1], "expected_state": {"a": 1}}], "'state': must be a mapping"),
        ([RECORDED | {"latency_ms": -1, "max_latency_ms": 1}], "'latency_ms': must be a number"),
        ([RECORDED | {"repeat": 1.5}], "column 'repeat': must be a whole number"),
        ([RECORDED | {"required": "maybe"}], "column 'required': must be yes or no"),
        ([RECORDED, RECORDED], "row 2, column 'repeat': row 1 is already this try"),
        ([RECORDED, RECORDED | {"repeat": 2, "input": "x"}], "row 2, column 'input': differs"),
        ([{"messages": [ANSWER], "repeat": 1}], "column 'repeat': needs an id"),
    ],
)
def test_invalid_value_is_located(rows, message):
    with pytest.raises(InputError) as raised:
        load_suite([row | {"contains": "r"} for row in rows])
    assert message in str(raised.value)
