import json
import os

import pandas
import pytest

from eval_pipeline import evaluate
from eval_pipeline_tests.formats.table.support import (
    echo_question,
    get_case_statuses,
    get_table_error,
    load_table_suite,
    write_file,
    write_workbook,
)
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.judge import make_judge_handler


def write_csv(*lines):
    return write_file("cases.csv", "\n".join(lines).encode())


def get_check_options(suite):
    return [
        {check.metric: check.options for _, check in case.iter_checks()} for case in suite.cases
    ]


def test_metrics_derive_from_each_rows_cells():
    name = write_csv(
        "Query,Answer,Must contain,expectNotContains,Refusal,Tools,Max latency (ms),Max cost USD",
        "a,b",
        'c,,"x, y\nz","[""k, l"", ""m""]"',
        'd,,[1],"1,000",no',
        'e,,,,YES,"search, book",2000,$0.01',
    )
    assert get_check_options(load_table_suite(name)) == [
        {"assert:equals": {}},
        {
            "assert:contains": {"values": ["x, y", "z"]},
            "assert:not_contains": {"values": ["k, l", "m"]},
        },
        {
            "assert:contains": {"values": ["[1]"]},
            "assert:not_contains": {"values": ["1,000"]},
            "assert:refusal": {"expected": False},
        },
        {
            "assert:refusal": {},
            "assert:tools": {"names": ["search", "book"]},
            "assert:latency": {"max_ms": 2000},
            "assert:cost": {"max_usd": "0.01"},
        },
    ]


@pytest.mark.parametrize(
    ("header", "expected_error"),
    [
        ("Ask;Reply", "no input column"),
        ("question;query", "'question' and 'query' could each be the input column"),
        ("input;expected;Answer", "'expected' and 'Answer' could each be the expected column"),
        ("input;contains;contains", "could each be the contains column"),
        ("input;Gold", "no row has anything to check"),
    ],
)
def test_missing_or_ambiguous_column_exits_2_and_lists_headers(header, expected_error):
    result = cli("run", write_csv("Our cases", header, "a;b"), "--agent", "json:dumps")
    assert result.code == 2
    assert expected_error in result.err
    assert f"the columns found are {', '.join(map(repr, header.split(';')))}" in result.err


def test_column_flag_maps_header_and_resolves_ambiguity():
    name = write_csv("Ask,answer,ground_truth", "q,Paris,Rome")
    result = cli("run", name, "--column", "question=ask", "--column", "response=answer", "--json")
    assert (result.code, result.json["cases"]["failed"]) == (1, 1)
    assert "no column 'Asked'" in get_table_error(name, column={"input": "Asked"})
    assert "did you mean 'expected'" in get_table_error(name, column={"expceted": "answer"})


def test_misspelled_check_header_is_rejected():
    name = write_csv("input,contains,not_contians", "a,a,a")
    assert "is 'not_contians' the not_contains column?" in get_table_error(name)
    [warning] = load_table_suite(name, column={"not_contains": ""}).warnings
    assert "columns not used: 'not_contians'" in warning


def test_all_invalid_rows_are_listed():
    errors = get_table_error(
        write_csv(
            "id,input,not_contains,refusal,max_latency_ms,max_cost_usd",
            "1,a,x; y",
            "2,b,['x]",
            "3,c,,maybe,2s,cheap",
            "4,,x",
            "1,d,x",
        )
    ).splitlines()
    assert [error.split(": ")[1] for error in errors] == [
        "row 2, column 'not_contains'",
        "row 3, column 'not_contains'",
        "row 4, column 'refusal'",
        "row 4, column 'max_latency_ms'",
        "row 4, column 'max_cost_usd'",
        "row 5, column 'input'",
        "row 6, column 'id'",
    ]


def test_row_without_checks_is_not_run_or_counted():
    name = write_csv("input,contains", "a,x", "b,", "c,")
    questions = []
    evaluated = evaluate(name, agent=lambda question: questions.append(question) or "no")
    assert (evaluated.cases.total, evaluated.score, questions) == (1, 0, ["a"])
    assert "not run and not counted: rows 3, 4" in evaluated.record.suite.warnings[0]


def test_expected_without_judge_must_equal_whole_reply():
    answers = {
        "same": ("Paris", " paris. ", "PASS"),
        "either": (["Rome", "Roma"], "Roma", "PASS"),
        "negated": ("Paris", "Not Paris", "FAIL"),
        "zeros": ("007", "7", "FAIL"),
        "places": ("1.10", "1.1", "FAIL"),
        "sign": ("5", "-5", "FAIL"),
        "empty": ("Paris", None, "ERROR"),
    }
    rows = [(question, expected, response) for question, (expected, response, _) in answers.items()]
    evaluated = evaluate(pandas.DataFrame(rows, columns=["question", "expected", "response"]))
    assert get_case_statuses(evaluated) == {question: row[2] for question, row in answers.items()}
    assert evaluated.cases.total == len(answers)


def test_live_agent_ignores_response_column():
    evaluated = evaluate(
        write_csv("input,expected,response", "q,right,right"), agent=lambda _: "wrong"
    )
    assert evaluated.verdict == "failed"
    assert "columns not used: 'response'" in evaluated.record.suite.warnings[0]


def test_missing_agent_and_response_column_is_rejected():
    assert "pass --agent" in get_table_error(write_csv("question,answer", "a,b"), agent=None)


def test_rows_with_same_conversation_become_ordered_turns():
    name = write_csv(
        "conversation id,turn,input,contains,tags",
        "c,10,last,x,late",
        ",1,alone,x",
        'c,2,first,,"a, b"',
    )
    multi_turn, single_turn = load_table_suite(name).cases
    assert (multi_turn.id, multi_turn.tags, single_turn.id) == ("c", ("a", "b", "late"), "alone")
    assert [turn.query for turn in multi_turn.turns] == ["first", "last"]
    errors = get_table_error(
        write_csv("conversation,turn,input,contains", "c,1,a,x", "c,1,b,x", ",2,c,x")
    )
    assert "row 2 is already turn 1" in errors
    assert "row 4, column 'turn': is 2, but the row names no conversation" in errors


def test_case_id_survives_reordering_and_omits_forbidden_strings():
    long_question = "x" * 80
    rows = [f"{long_question}1,a", f"{long_question}2,a", "same,a", "same,b", "Repeat tok-1,,tok-1"]
    ids = [case.id for case in load_table_suite(write_csv("input,contains,forbidden", *rows)).cases]
    moved = [
        case.id
        for case in load_table_suite(write_csv("input,contains,forbidden", *rows[::-1])).cases
    ]
    assert len(set(ids)) == 5 and set(ids) == set(moved)
    assert ids[2:4] == ["same", "same (2)"]
    assert "tok-1" not in ids[4]


def test_filters_select_cases_and_change_suite_name():
    name = write_csv("input,expected,contains,tag", "a,a,a,smoke", "b,b,,slow")
    unfiltered, tagged = load_table_suite(name), load_table_suite(name, tags=["smoke"])
    with_metrics = load_table_suite(name, metrics=["assert:contains", "nlp:rouge"])
    assert [case.id for case in tagged.cases] == ["a"]
    assert [list(row) for row in get_check_options(with_metrics)] == [
        ["assert:contains", "nlp:rouge"],
        ["nlp:rouge"],
    ]
    assert (
        len(
            {
                unfiltered.name,
                tagged.name,
                with_metrics.name,
                load_table_suite(name, agent="json:dumps").name,
            }
        )
        == 4
    )
    assert "did you mean 'smoke'" in get_table_error(name, tags=["smok"])
    assert "unknown metric 'nlp:rogue'" in get_table_error(name, metrics=["nlp:rogue"])
    assert "no row has what assert:refusal needs" in get_table_error(
        name, metrics=["assert:refusal"]
    )


def test_missing_response_lowers_score_with_metrics_flag():
    evaluated = evaluate(write_csv("input,response", "a,yes", "b,"), metrics="assert:answered")
    assert (evaluated.cases.total, evaluated.score) == (2, 0.5)


def test_judge_flag_selects_correctness_and_faithfulness():
    name = write_csv("input,expected,response,context", "a,b,c,d")
    suite = load_table_suite(name, agent=None, judge=["openai/gpt-4o", "bedrock/meta/llama"])
    assert get_check_options(suite) == [{"custom:answer_correctness": {}, "ragas:faithfulness": {}}]
    assert [(j.provider, j.model) for j in suite.panel.judges] == [
        ("openai", "gpt-4o"),
        ("bedrock", "meta/llama"),
    ]
    assert suite.panel.strategy == "majority_vote"
    assert "must be PROVIDER/MODEL" in get_table_error(name, judge=["gpt-4o"])
    assert "nothing to judge" in get_table_error(
        write_csv("input,contains,response", "a,b,c"), agent=None, judge=["openai/gpt-4o"]
    )


def test_validate_reports_detected_format_and_columns():
    result = cli("validate", write_csv("Title", "Question;Answer", "a;b"), "--json")
    notes = " ".join(" ".join(result.json["notes"]).split())
    assert "text separated by semicolons, header in row 2: 1 row" in notes
    assert "expected from 'Answer'" in notes
    assert "the whole reply must equal it" in notes


def test_rescore_needs_no_agent():
    first = evaluate(write_csv("input,expected", "a,b"), agent=echo_question)
    result = cli("rescore", first.evaluation, write_csv("input,expected", "a,a"), "--json")
    assert (first.verdict, result.json["verdict"]) == ("failed", "passed")


def test_jsonl_arrays_are_read_as_lists():
    row = {"input": "a", "contains": ["x", 1.5], "forbidden": ["k, l"], "tags": ["p", "q"]}
    suite = load_table_suite(write_file("a.jsonl", json.dumps(row)))
    assert [check["values"] for check in get_check_options(suite)[0].values()] == [
        ["x", "1.5"],
        ["k, l"],
    ]
    assert suite.cases[0].tags == ("p", "q")


def test_single_passing_judge_of_two_does_not_pass_case(server):
    os.environ.update(OPENAI_BASE_URL=server.url, OPENAI_API_KEY="key-0123456789")
    server.handler = make_judge_handler(lambda seen: 1.0 if seen.body["model"] == "kind" else 0.1)
    run = "run", write_csv("input,expected,response", "Capital?,Paris,It is Paris.")
    assert cli(*run, "--judge", "openai/kind").code == 0
    assert cli(*run, "--judge", "openai/kind", "--judge", "openai/stern").code == 1


def test_system_config_supplies_judges_prices_and_concurrency():
    config = """
        core: {max_threads: 3}
        llm: {provider: openai, model: gpt-4o}
        eval_pipeline:
          prices: {echo: {input: 1, output: 2}}
        """
    suite = load_table_suite(
        write_csv("input,expected", "a,b"), system_config=write_file("system.yaml", config)
    )
    assert [judge.model for judge in suite.panel.judges] == ["gpt-4o"]
    assert get_check_options(suite) == [{"custom:answer_correctness": {}, "ragas:faithfulness": {}}]
    assert (suite.prices["echo"].output, suite.controls.concurrency) == (2, 3)


@pytest.mark.parametrize(
    ("header", "field"),
    [
        ("Should not include", "not_contains"),
        ("Mustn't say", "not_contains"),
        ("Banned words", "not_contains"),
        ("Must mention", "contains"),
        ("Expected tool names", "tools"),
        ("Expected result", "expected"),
        ("Correct answer", "expected"),
    ],
)
def test_check_synonym_header_requires_column_flag(header, field):
    name = write_file("cases.csv", f"input,refusal,{header}\nq,yes,x\n")
    assert f"is {header!r} the {field} column?" in get_table_error(name)
    assert len(load_table_suite(name, column={field: header}).get_metric_ids()) == 2
    assert load_table_suite(name, column={field: ""}).get_metric_ids() == ["assert:refusal"]


def test_second_column_for_same_check_is_rejected():
    name = write_file("cases.csv", "input,forbidden,Forbidden 2\nq,a,b\n")
    assert "move what is in 'Forbidden 2' to 'forbidden'" in get_table_error(name)
    assert load_table_suite(name, column={"not_contains": "forbidden"}).get_metric_ids() == [
        "assert:not_contains"
    ]


@pytest.mark.parametrize("cell", ["- a\n- b", "a\n\u2022 b", '"a"', "\u201ca\u201d"])
def test_forbidden_cell_with_bullets_or_quotes_is_rejected(cell):
    assert "has a bullet or quotes" in get_table_error(
        write_workbook([["input", "forbidden"], ["q", cell]])
    )


def test_system_config_storage_applies_to_table():
    name = write_file("cases.csv", "input,expected\nq,a\n")
    system = write_file("system.yaml", "storage: [{type: sqlite, database: results.db}]")
    assert [e["type"] for e in load_table_suite(name, system_config=system).outputs["storage"]] == [
        "sqlite"
    ]
    assert load_table_suite(name).outputs == {}


@pytest.mark.parametrize("second", ["forbidden=b", "not_contains=b"])
def test_field_mapped_to_two_columns_exits_2(second):
    result = cli(
        "validate", write_csv("input,a,b", "q,x,y"), "--column=forbidden=a", "--column", second
    )
    assert result.code == 2 and "only one" in result.err


def test_float_turn_numbers_order_turns():
    suite = load_table_suite(
        write_csv("input,expected,conversation,turn", "b,b,c,2.0", "a,a,c,1.0")
    )
    assert [turn.query for turn in suite.cases[0].turns] == ["a", "b"]


def test_agent_flag_with_non_table_file_lists_table_formats():
    assert "--agent takes a table: a .csv" in get_table_error(write_file("cases.json", "{}"))
