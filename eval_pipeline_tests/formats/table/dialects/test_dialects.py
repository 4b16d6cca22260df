"""Files from DeepEval, Ragas, pandas, Inspect and MT-Bench, dotted paths, and `results.parquet`."""

import json
import re

import numpy
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eval_pipeline import evaluate
from eval_pipeline.formats.table.schema.python_literals import convert_python_literal
from eval_pipeline_tests.formats.table.support import (
    get_table_error,
    load_table_suite,
    write_file,
    write_workbook,
)

USER, ASSISTANT = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda items: st.lists(items, max_size=3) | st.dictionaries(st.text(), items, max_size=3),
    max_leaves=6,
)


def load_turn(source, agent=None, **options):
    [case] = load_table_suite(source, agent, **options).cases
    [turn] = case.turns
    return turn


def write_frame(records, **options):
    pandas.DataFrame(records).to_csv("cases.csv", **options)
    return "cases.csv"


def get_outcomes(evaluated):
    return dict(zip(evaluated.results["case"], evaluated.results["case_outcome"], strict=True))


@given(st.lists(JSON_VALUES, max_size=3))
def test_python_literal_round_trips(value):
    assert json.loads(convert_python_literal(repr(value))) == value


@given(st.lists(st.text(), max_size=30))
def test_numpy_array_round_trips(texts):
    array = numpy.array(texts, dtype=object)
    assert json.loads(convert_python_literal(str(array))) == texts
    assert json.loads(convert_python_literal(repr({"a": array})) or "{}").get("a", texts) == texts


@pytest.mark.parametrize(
    "text", ["['a' ... 'z']", "['it's']", "['a']['b']", "['a'", r"['\d']", "[a]"]
)
def test_other_text_is_not_a_python_literal(text):
    assert convert_python_literal(text) is None


@pytest.mark.parametrize("convert", [list, numpy.array, lambda x: list(numpy.array(x))])
def test_ragas_csv_with_an_index_column(convert):
    contexts = ["It's a | b.\nc", 'He said "x".']
    record = {"question": "q", "answer": "a", "contexts": convert(contexts), "ground_truths": ["b"]}
    path = write_frame([record])
    pandas.read_csv(path).to_csv(path)
    suite = load_table_suite(path, None)
    [turn] = suite.cases[0].turns
    assert (turn.supplied.text, turn.supplied.contexts) == ("a", tuple(contexts))
    assert (turn.expected.responses, suite.warnings) == (("b",), ())


@pytest.mark.parametrize(
    ("cell", "answers"),
    [
        ('["Paris", "Lutetia"]', ("Paris", "Lutetia")),
        ("['Paris' 'Lutetia']", ("Paris", "Lutetia")),
        ("[1, 2]", ("[1, 2]",)),
        ('["a"] is a list', ('["a"] is a list',)),
        (r'["[\"a\"]"]', ('["a"]',)),
    ],
)
def test_list_in_an_expected_cell(cell, answers):
    record = {"input": "q", "response": "r", "expected": cell}
    assert load_turn(write_frame([record])).expected.responses == answers
    assert load_turn([record]).expected.responses == (cell,)


@pytest.mark.parametrize("file_type", ["csv", "json", "jsonl"])
def test_deepeval_goldens(file_type):
    call = {"name": "lookup", "type": "FUNCTION", "inputParameters": {"id": 7}, "output": "sent"}
    contexts = ["deepeval_source=a.md,deepeval_context=one", "two"]
    golden = {
        "input": "q", "actual_output": "a", "expected_output": "a", "context": "ideal",
        "retrieval_context": contexts if file_type == "json" else "|".join(contexts),
        "tools_called": [call], "expected_tools": [call], "additional_metadata": None,
        "expectations": {"model": None, "must": ["Greet"], "must_not": ["Swear"]},
    }  # fmt: skip
    if file_type == "csv":
        cells = {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in golden.items()}
        path = write_frame([cells], index=False)
    else:
        path = write_file(f"a.{file_type}", json.dumps([golden] if file_type == "json" else golden))
    turn = load_turn(path)
    [[actual_call]] = turn.supplied.tool_calls
    assert (actual_call.arguments, actual_call.result) == ({"id": 7}, "sent")
    assert turn.supplied.contexts == ("one", "two")
    assert {check.metric: check.options for check in turn.checks} == {
        "assert:tools": {"names": ["lookup"]},
        "assert:tool_calls": {"calls": [{"name": "lookup", "arguments": {"id": 7}}]},
        "custom:rubric": {"rubric": "Required behavior: Greet\nProhibited behavior: Swear"},
        "assert:equals": {},
    }


def test_deepeval_conversational_golden():
    golden = {"scenario": "Refund", "expected_outcome": "Refunded", "user_description": "Calm"}
    [case] = load_table_suite([golden | {"turns": None}]).cases
    assert (case.simulation.goal, case.simulation.persona) == ("Refund", "Calm")
    turns = [USER, ASSISTANT | {"tools_called": [{"name": "refund", "output": "ok"}]}]
    reply = load_turn([golden | {"turns": turns}]).supplied
    [[call]] = reply.tool_calls
    assert (reply.text, call.name, call.result) == ("a", "refund", "ok")


def test_tool_definitions_in_a_chat_log_are_not_checks():
    tools = [{"type": "function", "function": {"name": "lookup", "parameters": {}}}]
    turn = load_turn([{"messages": [USER, ASSISTANT], "tools": tools, "contains": "a"}])
    assert [check.metric for check in turn.checks] == ["assert:contains"]


def test_inspect_example_answers_are_history_and_never_the_reply():
    samples = [{"input": [USER, ASSISTANT, USER | {"content": "next"}], "target": ["a", "b"]}]
    turn = load_turn(samples, lambda question, history: question)
    assert (turn.query, len(turn.history), turn.expected.responses) == ("next", 2, ("a", "b"))
    assert "pass --agent" in get_table_error(samples, agent=None)


@pytest.mark.parametrize(
    ("target", "reply", "passes"),
    [
        ("B", "It is not A.\nANSWER: B", True),
        ("B", "**Answer:** B) Paris.", True),
        ("Paris", "b.", True),
        ("B", "ANSWER: B or C", False),
        ("B", "ANSWER: B\nNo, wait. ANSWER: A", False),
        ("B", "ANSWER: Berlin", False),
        (["C", "A"], "ANSWER: A, C", True),
        (["C", "A"], "ANSWER: A", False),
    ],
)
def test_inspect_choices(target, reply, passes):
    sample = {"input": "Capital?", "choices": ["Lyon", "Paris", "Nice"], "target": target}
    turn = load_turn([sample | {"response": reply}])
    assert turn.query.startswith("Capital?\n\nA) Lyon\nB) Paris\nC) Nice\n")
    [check] = turn.checks
    assert bool(re.search(check.options["pattern"], reply)) == passes


def test_inspect_target_must_name_a_choice():
    assert "the target '1'" in get_table_error([{"input": "q", "choices": "a,b", "target": 1}])


def test_mt_bench_has_a_reference_for_each_turn():
    record = {"question_id": 81, "category": "math", "turns": ["a", "b"], "reference": ["x", ""]}
    [case] = load_table_suite([record]).cases
    assert (case.id, case.tags) == ("81", ("math",))
    assert [turn.expected.responses for turn in case.turns] == [("x",), ()]
    assert "reference has 1 items" in get_table_error([record | {"reference": ["x"]}])


@pytest.mark.parametrize("is_csv", [False, True])
def test_column_takes_a_dotted_path(is_csv):
    records = [{"inputs": {"text": "q"}, "answer": [{"text": "x"}, {"text": "a"}], "a.b": "c"}]
    source = write_frame(records) if is_csv else records
    column = {"input": "inputs.text", "response": "answer.-1.text", "contains": "a.b"}
    turn = load_turn(source, column=column)
    assert (turn.query, turn.supplied.text) == ("q", "a")
    assert [check.options for check in turn.checks] == [{"values": ["c"]}]
    message = get_table_error(source, column=column | {"expected": "inputs.txet"})
    assert "no row has 'inputs.txet'" in message


@pytest.mark.parametrize(
    ("field", "cell", "options"),
    [
        ("latency_ms", "2 s", {"max_latency_ms": 5}),
        ("state", "Texas", {"rubric": "Polite"}),
        ("tool_calls", "#N/A", {"forbidden_tools": ["delete"]}),
        ("contexts", "['a' ... 'z']", {"judge": ["openai/gpt-4o"]}),
    ],
)
def test_malformed_column_blocks_only_a_run_that_uses_it(field, cell, options):
    path = write_workbook([["input", "response", "contains", field], ["q", "a", "a", cell]])
    [warning] = load_table_suite(path, None).warnings
    assert f"row 2, column '{field}'" in warning
    assert f"row 2, column '{field}'" in get_table_error(path, agent=None, **options)
    assert load_table_suite(path).cases


def test_malformed_check_does_not_block_other_metrics():
    records = [{"input": "q", "expected": "q", "regex": "("}]
    assert load_table_suite(records, metrics=["assert:equals"]).cases
    assert "column 'regex'" in get_table_error(records, metrics=["assert:regex"])


def test_results_parquet_gives_the_same_outcomes():
    call = {"name": "refund", "arguments": {"id": 7}}
    turns = [{"input": "a", "response": "b"}, {"input": "c", "response": "d", "regex": "^d"}]
    log = [USER, ASSISTANT, USER | {"content": "r"}, ASSISTANT | {"content": "z"}]
    cases = [
        {"id": "equal", "input": "q", "response": "a", "expected": ["b", "a"], "tag": "t"},
        {"id": "wrong", "input": "q", "response": "a", "number": 1},
        {"id": "call", "input": "q", "response": "a", "tool_calls": [call], "tools": "refund"},
        {"id": "turns", "turns": turns},
        {"id": "first", "turns": turns[::-1]},
        {"id": "all", "turns": [t | {"tool_calls": [call]} for t in turns], "max_tool_calls": 1},
        {"id": "history", "messages": [USER, ASSISTANT, USER], "response": "z", "contains": "a"},
        {"id": "single", "turns": [turns[0] | {"tool_calls": [call]}], "max_tool_calls": 0},
        {"id": "no calls", "turns": [t | {"tool_calls": []} for t in turns], "max_tool_calls": 0},
        {"id": "log", "messages": log, "contains": "a"},
    ]  # fmt: skip
    cases = [case | {"repeat": repeat} for repeat in (1, 2) for case in cases]
    original = evaluate(cases, output_dir="out")
    again = evaluate("out/results.parquet")
    columns = ["case", "repeat", "turn", "metric", "status", "query", "response"]
    assert again.results[columns].equals(original.results[columns])
    original.results.to_csv("results.csv")
    assert evaluate("results.csv").results[columns].equals(original.results[columns])
    live_cases = load_table_suite("out/results.parquet", lambda question, history: "").cases
    assert [len(case.turns) for case in live_cases] == [1, 1, 1, 2, 2, 2, 1, 1, 2, 1]


def test_a_reference_that_results_parquet_lacks_makes_only_its_case_unknown():
    item = {"metric": "custom:keywords_eval", "expected": {"keywords": [["a"]]}}
    checks = {"keywords": {"extra_checks": [item]}, "plain": {"contains": "a"}}
    cases = [{"id": id, "input": "q", "response": "a"} | check for id, check in checks.items()]
    assert evaluate(cases, output_dir="out")
    outcomes = get_outcomes(evaluate("out/results.parquet"))
    assert outcomes == {"keywords": "unknown", "plain": "passed"}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"expected": "icontains:bonjour"}, "rename the column to __expected"),
        ({"target": "flag", "sandbox": "docker"}, "'sandbox' is for Inspect's sandbox"),
        ({"target": 1, "choices": ["3", "4", "1"]}, "could be an index or a choice"),
        ({"expected_tools": '[ToolCall(name="a")]'}, "must be a list"),
        ({"input": "[{'content': 'q', 'type': 'human'}]", "reference": "a"}, "multi-turn Ragas"),
    ],
)
def test_a_cell_with_no_translation_is_not_read_as_text(record, message):
    assert message in get_table_error([{"input": "q"} | record])


def test_an_empty_list_of_ground_truths_is_no_answer():
    record = {"question": "q", "response": "a", "ground_truths": "[]", "regex": "a"}
    assert not load_turn([record]).expected.responses


def test_masked_text_in_results_parquet_is_not_scored():
    cases = [
        {"id": "leak", "input": "q", "response": "It is hunter2", "not_contains": "hunter2"},
        {"id": "clean", "input": "q", "response": "No", "not_contains": "hunter2"},
    ]
    evaluate(cases, output_dir="out")
    assert "passed" not in get_outcomes(evaluate("out/results.parquet")).values()
    outcomes = get_outcomes(evaluate("out/results.parquet", metrics=["assert:answered"]))
    assert outcomes == {"leak": "unknown", "clean": "passed"}
    message = get_table_error("out/results.parquet", column={"expected": "response"})
    assert "has masked text" in message
