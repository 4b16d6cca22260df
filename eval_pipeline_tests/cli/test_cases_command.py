"""`eval-pipeline cases`: what it writes, and that `run` reads back the same checks."""

import csv
import json
import tempfile
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.table.suite import read_table
from eval_pipeline.formats.table.writer.case_rows import build_row
from eval_pipeline.formats.table.writer.case_writer import get_cell_encoder, write_rows
from eval_pipeline.model import Case, Check, Expected, InputError, Turn
from eval_pipeline_tests.support.cli import cli

SUFFIXES = ".jsonl", ".json", ".yaml", ".csv"
AGENT_SOURCE = """
def answer(question, history):
    calls = [{"name": "delete_order"}] if question == "Delete it" else []
    return {"response": "the code is hunter2-secret", "tool_calls": calls}
"""

texts = st.builds(
    str.__add__,
    st.sampled_from(["a", "=", "-", "+1", "@", "'=", "\u2060=", "007", "no", "[", '"', "é"]),
    st.text(" ,;|\n\"'b\u2028", max_size=4),
)
text_lists = st.lists(texts, min_size=1, max_size=2, unique_by=str.strip)
names = st.lists(st.sampled_from(["refund", "cancel"]), min_size=1, unique=True)
calls = st.sampled_from(
    [
        [{"name": "refund", "arguments": {"id": "007", "amount": 1.5, "note": None}}],
        [{"name": "cancel"}],
    ]
)
shared_fields = {
    "not_contains": text_lists,
    "expected_tool_calls": calls,
    "write_tools": names,
    "forbidden_tools": names,
    "max_tool_calls": st.integers(0, 3),
    "rubric": texts,
}
check_fields = shared_fields | {
    "expected": texts,
    "contains": text_lists,
    "refusal": st.booleans(),
    "tools": names,
    "expected_state": st.just({"status": "=1", "count": 2}),
    "regex": st.sampled_from([r"-\d+", "a|b", "@x"]),
    "json_schema": st.just({"type": "object"}),
    "number": st.sampled_from(["-5", "1.10", 18]),
    "max_latency_ms": st.integers(1, 5000),
    "max_cost_usd": st.sampled_from(["0", "0.010"]),
}
turns = st.fixed_dictionaries({"input": texts}, optional=check_fields)
HISTORY = [
    {"role": "system", "content": "Be brief"},
    {"role": "user", "content": "Refund 7"},
    {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "refund"}}]},
    {"role": "tool", "tool_call_id": "a", "content": "denied", "is_error": True},
]
labels = st.fixed_dictionaries({"id": texts}, optional={"tag": text_lists, "required": st.just(1)})
bodies = st.one_of(
    turns,
    turns.map(lambda turn: turn | {"messages": HISTORY}),
    turns.map(lambda turn: turn | {"goal": "=Get a refund", "persona": "Terse", "max_turns": 3}),
    turns.map(lambda turn: turn | {"number": "2", "tolerance": "0.5"}),
    st.fixed_dictionaries(
        {"turns": st.lists(turns, min_size=1, max_size=2)}, optional=shared_fields
    ).filter(  # the reader rejects this combination
        lambda row: "expected_tool_calls" not in row or "write_tools" not in str(row["turns"])
    ),
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("agent.py").write_text(AGENT_SOURCE)


def write_jsonl(rows):
    Path("input.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_jsonl(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


def read_live_cases(**source):
    return read_table(Inputs(agent="agent.py:answer", **source)).cases


@settings(max_examples=60)
@given(st.builds(dict.__or__, labels, bodies), st.sampled_from(SUFFIXES))
def test_written_cases_are_read_back_with_the_same_checks(row, suffix):
    cases = read_live_cases(frame=[row, {"id": "other", "input": "x", "contains": "y"}])
    rows, differences = zip(*(build_row(c, get_cell_encoder(suffix)) for c in cases), strict=True)
    with tempfile.NamedTemporaryFile(suffix=suffix) as file:
        write_rows(file, suffix, rows)
        file.flush()
        assert read_live_cases(files=[file.name]) == cases
    assert differences == ([], [])


@pytest.mark.parametrize(
    "check",
    [
        Check("assert:contains", None, {"values": ["a"], "negate": True}),
        Check("assert:contains", None, {"values": ["a"], "exact": True, "ignore_case": True}),
        Check("assert:not_contains", None, {"values": ["a"], "modes": ["ignore_case"]}),
        Check("assert:contains", None, {"values": ["a", "b"], "match": "any"}),
        Check("assert:regex", None, {"pattern": "a "}),
        Check("assert:regex", 0.0, {"pattern": "a"}),
        Check("assert:write_tools", None, {"names": ["a"], "calls": [{"name": "a"}]}),
        Check("nlp:bleu", 0.9),
    ],
)
def test_a_check_without_an_equivalent_field_is_an_extra_check(check):
    turn = Turn("1", "q", (check,), Expected(("answer",) * (check.metric == "nlp:bleu")))
    row, differences = build_row(Case("a", (turn,)), get_cell_encoder(".json"))
    assert (list(row), differences) == (["id", "input", "extra_checks"], [])
    [read_turn] = read_live_cases(frame=[row])[0].turns
    assert [replace(c, metric=c.metric.partition("#")[0]) for c in read_turn.checks] == [check]
    assert read_turn.expected == turn.expected


def test_a_script_is_omitted_and_named():
    turn = Turn("1", "q", (Check("script:action_eval"),), verify_script="verify.sh")
    row, [difference] = build_row(Case("a", (turn,)), get_cell_encoder(".json"))
    assert row == {"id": "a", "input": "q"}
    assert (difference.subject, difference.is_omitted) == ("script:action_eval", True)


def test_extra_checks_beside_turns_see_the_whole_conversation():
    equals = {"metric": "assert:equals", "options": {"value": "a", "exact": True}}
    items = [{"metric": "custom:loop_eval"}, equals]
    [case] = read_live_cases(frame=[{"turns": ["a", "b"], "extra_checks": items}])
    assert [(index, check.metric) for index, check in case.iter_checks()] == [
        (1, "assert:equals"),
        (None, "custom:loop_eval"),
    ]
    row, _ = build_row(case, get_cell_encoder(".json"))
    assert read_live_cases(frame=[row])[0] == case


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"metric": "assert:contians"}, "item 1: unknown metric"),
        ({"metric": "assert:regex", "option": {}}, "unknown field `option`"),
        ({"metric": "assert:regex", "options": {"pattern": "("}}, "item 1: assert:regex"),
        ({"metric": "assert:not_contains#a", "options": {"values": ["a"]}}, "no #label"),
        ({"metric": "nlp:bleu"}, "needs expected_response"),
        ({"metric": "nlp:bleu", "expected": {"responses": ["b"]}}, "differs from the field"),
        ({"metric": "python:is_short"}, "a callable is not stored"),
    ],
)
def test_an_invalid_extra_check_names_its_row(item, message):
    with pytest.raises(InputError, match=f"row 1, column 'extra_checks': .*{message}"):
        read_live_cases(frame=[{"input": "q", "expected": "a", "extra_checks": [item]}])


@pytest.mark.parametrize("suffix", [".yaml", ".csv"])
def test_promptfoo_failures_fail_again_for_the_same_reply(suffix):
    cells = [
        "icontains:bonjour", "contains:**code**", "equals:The code is hunter2-secret.", "is-json",
        "not-icontains:UNTER2", "contains-any:x,y", "not-regex:code", "starts-with:code",
    ]  # fmt: skip
    rows = [{"question": f"q{n}", "__expected": cell} for n, cell in enumerate(cells)]
    weighted = {"__expected": "contains:code", "__expected2": "contains:z", "__threshold": 0.6}
    write_jsonl([*rows, {"question": "weighted"} | weighted])
    Path("agent.py").write_text("def answer(question): return 'the code is hunter2-secret'")
    cli("run", "input.jsonl", "--agent", "agent.py:answer")
    exported = cli("cases", "last", "--failed", "-o", f"out{suffix}", "--include-forbidden")
    assert exported.err == ""
    verdict = cli("run", f"out{suffix}", "--agent", "agent.py:answer", "--json").json
    assert verdict["cases"] == {"total": 9, "passed": 0, "failed": 9, "unknown": 0}


@pytest.mark.parametrize("metric_id", ["assert:is_json", "ragas:faithfulness"])
def test_a_judge_checks_faithfulness_once_beside_extra_checks(metric_id):
    row = {"input": "q", "extra_checks": [{"metric": metric_id}]}
    [case] = read_live_cases(frame=[row], judge=["openai/gpt-4o"])
    assert [c.metric for c in case.turns[0].checks] == sorted({metric_id, "ragas:faithfulness"})


def test_a_forbidden_string_in_an_extra_check_is_masked():
    write_jsonl([{"question": "q", "response": "HUNTER2", "__expected": "not-icontains:hunter2"}])
    cli("run", "input.jsonl")
    cli("cases", "last", "--failed", "-o", "out.jsonl")
    assert "hunter2" not in Path("out.jsonl").read_text().lower()
    assert read_jsonl("out.jsonl")[0]["masked_fields"] == ["extra_checks"]


def test_failed_cases_are_written_and_no_file_is_overwritten():
    write_jsonl(
        [
            {"id": "passes", "input": "a", "response": "yes", "contains": "yes"},
            {"id": "-fails", "input": "=1+1", "response": "no", "number": -2},
        ]
    )
    cli("run", "input.jsonl")
    assert cli("cases", "last", "--failed", "-o", "out.csv").out == "Wrote 1 case to out.csv\n"
    with open("out.csv", encoding="utf-8-sig") as file:
        assert list(csv.reader(file))[1:] == [["\u2060-fails", "\u2060=1+1", "\u2060-2"]]
    content = Path("out.csv").read_bytes()
    refused = cli("cases", "last", "-o", "out.csv")
    assert (refused.code, Path("out.csv").read_bytes()) == (2, content)
    assert "pass --force" in refused.err
    assert "2 cases" in cli("cases", "last", "-o", "out.csv", "--force").out
    assert cli("cases", "last", "-o", "out.txt").code == 2


def test_a_masked_check_cannot_pass(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "sk-0123456789abcdef")
    write_jsonl(
        [
            {"id": "leak", "input": "a", "response": "x", "not_contains": "hunter2-secret"},
            {"id": "key", "input": "Use sk-0123456789abcdef", "response": "x", "contains": "code"},
            {"id": "plain", "input": "b", "response": "x", "contains": "code"},
        ]
    )
    cli("run", "input.jsonl")
    assert "2 cases with masked values" in cli("cases", "last", "-o", "out.jsonl").err
    cli("cases", "last", "-o", "unmasked.jsonl", "--include-forbidden")
    assert "hunter2" not in Path("out.jsonl").read_text()
    assert "sk-0123" not in Path("out.jsonl").read_text() + Path("unmasked.jsonl").read_text()
    assert read_jsonl("unmasked.jsonl")[0]["not_contains"] == ["hunter2-secret"]
    verdict = cli("run", "out.jsonl", "--agent", "agent.py:answer", "--json").json
    assert verdict["cases"] == {"total": 3, "passed": 1, "failed": 0, "unknown": 2}


@pytest.mark.parametrize(
    ("flags", "expected_field", "expected_length"),
    [
        (["--forbidden-tools", "delete_order"], "messages", 3),
        (["--max-tool-calls", "0"], "turns", 3),
    ],
)
def test_a_failure_in_the_middle_of_a_conversation_fails_again(
    flags, expected_field, expected_length
):
    call = {"id": "a", "function": {"name": "delete_order", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "Hi"},
        {"role": "user", "content": "Delete it"},
        {"role": "assistant", "content": "Deleted", "tool_calls": [call]},
        {"role": "user", "content": "Thanks"},
        {"role": "assistant", "content": "Bye"},
    ]
    write_jsonl([{"id": "chat", "messages": messages}])
    assert cli("run", "input.jsonl", *flags).code == 1
    cli("cases", "last", "--failed", "-o", "out.jsonl")
    [row] = read_jsonl("out.jsonl")
    assert len(row[expected_field]) == expected_length
    assert cli("run", "out.jsonl", "--agent", "agent.py:answer").code == 1


def test_lightspeed_metrics_keep_their_references():
    turn = {
        "turn_id": "1",
        "query": "q",
        "response": "no",
        "expected_response": "yes",
        "expected_keywords": [["yes"]],
        "turn_metrics": ["custom:keywords_eval", "nlp:rouge"],
    }
    Path("data.yaml").write_text(yaml.dump([{"conversation_group_id": "a", "turns": [turn]}]))
    Path("system.yaml").write_text("agents: {enabled: false}")
    cli("run", "--system-config", "system.yaml", "--eval-data", "data.yaml")
    assert cli("cases", "last", "-o", "out.jsonl").err == ""
    verdict = cli("run", "out.jsonl", "--agent", "agent.py:answer", "--json").json
    assert verdict["cases"]["failed"] == 1
    [turn] = read_live_cases(files=["out.jsonl"])[0].turns
    assert [check.metric for check in turn.checks] == ["custom:keywords_eval", "nlp:rouge"]
    assert turn.expected == Expected(("yes",), (("yes",),))
