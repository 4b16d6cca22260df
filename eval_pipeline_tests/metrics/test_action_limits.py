"""Tool names, limits on conversations, and the timeout of JSON Schema validation."""

import functools
import itertools
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eval_pipeline.metrics import MetricError, patterns
from eval_pipeline.model import Reply, ToolCall
from eval_pipeline.model.conversation import build_conversation_reply
from eval_pipeline.model.events import AssistantMessage, UserMessage
from eval_pipeline_tests.metrics.helpers import score_reply
from eval_pipeline_tests.support.cli import cli

WRITE_FIELDS = {"expected_tool_calls": ["pay"], "write_tools": ["find", "pay"]}


@pytest.mark.parametrize("metric_id", ["assert:forbidden_tools", "assert:write_tools"])
@pytest.mark.parametrize(
    ("listed", "called", "is_match"),
    [
        ("Delete", "delete", True),
        ("delete_order", "deleteOrder", True),
        ("delete_order", " delete-order\u200b", True),
        ("delete", "mcp__db__delete", True),
        ("db.delete", "mcp__db__delete", True),
        ("db/delete", "delete", True),
        ("db.delete", "cache.delete", False),
        ("delete", "soft_delete", False),
        ("delete", "delete.preview", False),
        ("_", "__", False),
    ],
)
def test_tool_name_matching(metric_id, listed, called, is_match):
    reply = Reply("done", tool_calls=((ToolCall(called),),))
    assert score_reply(metric_id, reply, names=[listed]).value == (not is_match)


def test_latency_is_that_of_the_slowest_message():
    messages = AssistantMessage("a", latency=1.001), AssistantMessage("b", latency=0.1)
    reply = build_conversation_reply(e for m in messages for e in (UserMessage("q"), m))
    assert [score_reply("assert:latency", reply, max_ms=ms).value for ms in (1000, 1001)] == [0, 1]


def test_a_cost_limit_covers_all_turns_together(server):
    Path("cases.jsonl").write_text('{"turns": ["a", "b"]}')  # each turn costs $0.000021
    run = "run", "cases.jsonl", "--agent", server.url, "--max-cost-usd"
    assert [cli(*run, usd).code for usd in ("0.000041", "0.000042")] == [1, 0]
    Path("cases.jsonl").write_text('{"turns": ["a", "b"], "max_cost_usd": 0.000041}')
    assert cli(*run[:-1]).code == 1


def test_a_pattern_under_unevaluated_properties_times_out(monkeypatch):
    matcher = functools.partial(patterns.Matcher, timeout_seconds=0.01)
    monkeypatch.setattr("eval_pipeline.metrics.schema_validation.Matcher", matcher)
    schema = {"unevaluatedProperties": False, "allOf": [{"patternProperties": {"^(a|aa)+$": {}}}]}
    with pytest.raises(MetricError):
        score_reply("assert:json_schema", json.dumps({"a" * 80 + "!": 1}), schema=schema)


_LEAVES = st.sampled_from(
    [
        {"properties": {"a": {"const": 1}}},
        {"patternProperties": {"^b": {"const": 1}}},
        {"required": ["c"]},
        {"additionalProperties": {"const": 1}},
        {"unevaluatedProperties": {"const": 0}},
        {"$ref": "#/$defs/c"},
        True,
    ]
)
_SUBSCHEMAS = st.recursive(
    _LEAVES,
    lambda schemas: (
        st.dictionaries(
            st.sampled_from(["allOf", "anyOf", "oneOf"]), st.lists(schemas, min_size=1, max_size=2)
        )
        | st.dictionaries(st.sampled_from(["if", "then", "else", "not"]), schemas)
        | schemas.map(lambda schema: {"dependentSchemas": {"a": schema}})
    ),
    max_leaves=4,
)


@settings(max_examples=40)
@given(_SUBSCHEMAS)
def test_unevaluated_properties_agrees_with_jsonschema(subschema):
    from jsonschema import Draft202012Validator

    from eval_pipeline.metrics.schema_validation import find_violation

    definitions = {"c": {"properties": {"c": {"const": 1}}}}
    schema = {"unevaluatedProperties": False, "allOf": [subschema], "$defs": definitions}
    for values in itertools.product((None, 0, 1), repeat=3):
        instance = {key: v for key, v in zip("abc", values, strict=True) if v is not None}
        is_valid = Draft202012Validator(schema).is_valid(instance)
        assert (find_violation(schema, instance) is None) == is_valid


def test_the_do_nothing_reply_matches_no_text_by_chance():
    cases = [{"contains": "a"}, {"regex": "e"}, {"not_contains": "o"}, {"refusal": False}]
    Path("cases.json").write_text(json.dumps([{"input": "q"} | case for case in cases]))
    assert cli("validate", "cases.json", "--json").json["do_nothing"]["passed"] == 2


@pytest.mark.parametrize("name", ["manifest.json", "manifest.yaml"])
def test_a_manifests_numbers_keep_their_text(server, name):
    Path(name).write_text(
        '[{"name": "a", "input": "1.1", "expected": 1.10},'
        ' {"name": "b", "turns": [{"input": "1.1", "regex": 1.10}]}]'
    )
    flags = "--endpoint", server.url, "--api", "OpenAI", "--route", "m", "--json"
    assert cli("run", "--manifest", name, *flags).json["cases"]["failed"] == 2


@pytest.mark.parametrize(
    ("first_turn", "fields", "code"),
    [
        ({"tool_calls": ["find"]}, {"tools": "find"}, 0),
        ({}, {"forbidden_tools": "pay"}, 1),
        ({}, {"forbidden_tools": "find"}, 3),
        ({"tool_calls": ["find"], "expected_tool_calls": ["find"]}, WRITE_FIELDS, 0),
        ({"tool_calls": ["find", "find"], "expected_tool_calls": ["find"]}, WRITE_FIELDS, 1),
        ({"tool_calls": ["pay"], "write_tools": "pay"}, {"expected_tool_calls": ["pay"]}, 2),
    ],
)
def test_tool_checks_beside_turns_see_every_turn(first_turn, fields, code):
    turns = [{"input": "q", "response": "a"} | t for t in (first_turn, {"tool_calls": ["pay"]})]
    Path("cases.jsonl").write_text(json.dumps({"turns": turns} | fields))
    assert cli("run", "cases.jsonl").code == code


def test_a_check_that_the_agent_can_never_pass_is_warned_of():
    Path("cases.jsonl").write_text('{"input": "q", "expected_state": {"a": 1}, "tools": "find"}')
    Path("api.yaml").write_text(
        "{url: 'http://127.0.0.1:1', body: {q: '{{input}}'}, reply: {text: a}}"
    )
    result = cli("validate", "cases.jsonl", "--agent", "api.yaml")
    assert "needs --state" in result.err and "maps no reply.tool_calls" in result.err
