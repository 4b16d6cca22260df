"""promptfoo's test files. The expected verdicts are those of promptfoo 0.126."""

import csv
import json
import os
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eval_pipeline import evaluate
from eval_pipeline.formats.table.dialects.promptfoo_assertions import translate_assertion
from eval_pipeline.formats.table.dialects.promptfoo_syntax import (
    SUPPORTED_TYPES,
    convert_pattern,
    parse_assertion,
    split_values,
)
from eval_pipeline_tests.formats.table.support import (
    get_table_error,
    load_table_suite,
    write_file,
    write_workbook,
)
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.judge import make_judge_handler

VERDICTS = [
    ("Paris", "Paris", True),
    ("Paris", "paris.", False),
    ("Note: none", "Note: none", True),
    ("equals:contains:a", "contains:a", True),
    ("equals: 18", "18.0", False),
    ("contains: 5 days", "15 days", True),
    ("contains:hello", "Hello", False),
    ("contains:a b", "a **b**", False),
    ("contains:a, b", "b a", False),
    ("icontains:BON", "Bonjour", True),
    ("contains-any:a1, b2", "b2", True),
    ("contains-any:a1, b2", "B2", False),
    ('contains-all:"1,000", b2', "1 000 b2", False),
    ('contains-all:"1,000", b2', "b2 1,000", True),
    ("icontains-any:a1,b2", "B2", True),
    ("icontains-all:a1,b2", "B2", False),
    ("starts-with:Yes", "Yesterday", True),
    ("starts-with:Yes", "**Yes**", False),
    (r"regex:^(?<n>\d)\k<n>$", "77", True),
    (r"regex:\d", "\u0667", False),
    ("is-json", "[1]", True),
    ("is-json", "```json\n{}\n```", False),
    ("is-json:{required: [id]}", '{"name": 7}', False),
    ('is-json:{"required": ["id"]}', '{"id": 7}', True),
    ("contains-json", 'See {"id": 7}.', True),
    ("contains-json", "See [1].", False),
    ("contains-json:{required: [id]}", 'See [{"name": 7}].', False),
    ("latency(500)", "ok", True),
    ("latency(499)", "ok", False),
]


def write_rows(rows, name="tests.csv"):
    with open(name, "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return name


def get_outcomes(evaluated):
    return dict(zip(evaluated.results["case"], evaluated.results["case_outcome"], strict=True))


def list_checks(source, **options):
    [case] = load_table_suite(source, **options).cases
    return {check.metric: check.options for check in case.turns[0].checks}


def test_assertions_and_their_negations_decide_as_in_promptfoo():
    rows, expected = [["question", "response", "latency_ms", "__expected"]], {}
    for index, (cell, response, is_met) in enumerate(VERDICTS):
        has_type = cell.startswith(SUPPORTED_TYPES)
        for text, passes in (
            (cell, is_met),
            (f"not-{'' if has_type else 'equals:'}{cell}", not is_met),
        ):
            rows.append([f"{index}/{passes}", response, 500, text])
            expected[f"{index}/{passes}"] = "passed" if passes else "failed"
    assert get_outcomes(evaluate(write_rows(rows))) == expected


def test_csv_xlsx_and_yaml_give_the_same_cases():
    rows = [
        ["__description", "question", "city", "__expected1", "__expected2", "__metadata:area[]"],
        ["capital", "Capital?", "Paris", "icontains:{{city}}", "not-contains:Lyon", r"eu,a\,b"],
    ]
    yaml_text = """
        - description: capital
          vars: {question: "Capital?", city: Paris}
          metadata: {area: [eu, "a,b"]}
          assert:
            - {type: icontains, value: "{{ city }}"}
            - {type: not-contains, value: Lyon}
    """
    sources = write_rows(rows), write_workbook(rows), write_file("tests.yaml", yaml_text)
    suites = list(map(load_table_suite, sources))
    [case] = suites[0].cases
    assert (case.id, case.turns[0].query, case.tags) == (
        "capital",
        "Capital?",
        ("area:eu", "area:a,b"),
    )
    assert case.turns[0].checks[0].options["values"] == ["Paris"]
    assert [(suite.cases, suite.warnings) for suite in suites] == [((case,), ())] * 3


@pytest.mark.parametrize(
    ("header", "column", "expected_query"),
    [
        (["body"], {}, "a"),
        (["name", "question"], {}, "b"),
        (["name", "message"], {}, "b"),
        (["language", "body"], {"input": "body"}, "b"),
        (["language", "body"], {"input": "Say {{body}} in {{language}}"}, "Say b in a"),
        (["goal"], {}, "a"),
        (["__prefix", "body"], {}, "ab"),
    ],
)
def test_question_variable(header, column, expected_query):
    path = write_rows([[*header, "__expected"], [*"ab"[: len(header)], "x"]])
    assert load_table_suite(path, column=column).cases[0].turns[0].query == expected_query


def test_question_list_gives_a_case_for_each_item():
    tests = [{"vars": {"q": ["a", "b"]}, "assert": [{"type": "equals", "value": "{{q}}"}]}]
    turns = [case.turns[0] for case in load_table_suite(tests).cases]
    assert [(t.query, t.checks[0].options["value"]) for t in turns] == [("a", "a"), ("b", "b")]


@pytest.mark.parametrize(
    ("header", "cell", "message"),
    [
        ("__expected", "javascript: true", "'__expected': the assertion type 'javascript'"),
        ("__expected", "fn:true", "'javascript' is not supported"),
        ("__expected", "not-is-refusal", "'not-is-refusal' is not supported"),
        ("__expected", "similar:dot(0.5):a", "'similar:dot' is not supported"),
        ("__expected", "file://check.py", "file reference 'file://check.py'"),
        ("__expected", "contains:file://text.txt", "file reference"),
        ("__expected", "Contains: a", "unknown assertion type 'Contains'"),
        ("__expected", "not_contains:a", "unknown assertion type 'not_contains'"),
        ("__expected", "ends-with:a", "unknown assertion type 'ends-with'"),
        ("__expected", "not-contains:", "needs a value"),
        ("__expected", "not-contains-any:,", "non-empty strings"),
        ("__expected", "contains:{{missing}}", "no variable 'missing'"),
        ("__expected", "contains:{{question | upper}}", "template"),
        ("__expected", "latency:100", "latency(LIMIT)"),
        ("__expected", "cost(cheap)", "threshold must be a number"),
        ("__expected", "regex:(", "regex: `pattern`"),
        ("__expected", "similar:a", "needs an embedding model"),
        ("__expected,__transform", "a", "column '__transform' is not supported"),
        ("__expected,answer", "a", "is 'answer' the expected column?"),
    ],
)  # fmt: skip
def test_unsupported_cell_is_refused_by_name(header, cell, message):
    assert message in get_table_error(write_rows([["question", *header.split(",")], ["q", cell]]))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"assert": [{"type": "python", "weight": 0}]}, "assertion 1: the assertion type 'python'"),
        ({"assert": [{"type": "is-json", "transform": "output"}]}, "option 'transform'"),
        ({"assert": [{"$ref": "#/a"}]}, "option '$ref'"),
        ({"assert": [{"type": "is-json", "weight": -1}]}, "weight must be a number"),
        ({"assert": [{"type": "similar", "value": "a"}], "threshold": 0.5}, "has a threshold"),
        ({"options": {"transform": "output"}}, "option 'transform'"),
        ({"provider": "echo"}, "provider: this option is not supported"),
        ({"vars": "file://vars.yaml"}, "vars: must be a mapping"),
        ({"vars": {"q": "file://question.txt"}}, "file reference"),
        ({"vars": {"a": "1", "b": "2"}}, "which variable is the question?"),
        ({"vars": {"q": None}}, "is empty, but the row is not"),
    ],
)  # fmt: skip
def test_unsupported_option_is_refused_by_name(fields, message):
    test = {"vars": {"q": "a"}, "assert": [{"type": "is-json"}]}
    assert message in get_table_error([test | fields])


def test_configuration_file_is_refused():
    assert "only its list of tests" in get_table_error(
        write_file("promptfooconfig.yaml", "tests: []")
    )


def test_variable_named_like_a_field_adds_no_check():
    rows = [["question", "number", "__expected"], ["q", "7", "contains:{{number}}"]]
    assert list_checks(write_rows(rows)) == {"assert:contains": {"values": ["7"], "exact": True}}


def test_own_table_is_not_mistaken_for_promptfoo():
    rows = [["question", "expected"], ["__prefix", "equals:a"]]
    records = [{"input": "q", "vars": "x", "provider": "y", "expected": "a"}]
    assert list_checks(write_rows(rows)) == list_checks(records) == {"assert:equals": {}}


def test_threshold_and_weights():
    def build_test(name, weights, **fields):
        assertions = [
            {"type": "contains", "value": value, "weight": weight}
            for value, weight in zip("abz", weights, strict=True)
        ]
        return {"vars": {"q": name}, "providerOutput": "ab", "assert": assertions} | fields

    tests = [
        build_test("no threshold", [9, 9, 0.1]),
        build_test("zero weight", [1, 1, 0]),
        build_test("at threshold", [0.1, 0.7, 0.2], threshold=0.8),
        build_test("below threshold", [1, 1, 3], threshold=0.5),
    ]
    assert list(get_outcomes(evaluate(tests)).values()) == ["failed", "passed", "passed", "failed"]


@pytest.mark.parametrize("threshold", ["", "1"])
def test_forbidden_value_is_masked(threshold):
    rows = [["question", "response", "__expected", "__threshold"]]
    rows.append(["Is it sk-hunter2?", "It is XSK-HUNTER2X", "not-icontains:sk-hunter2", threshold])
    result = cli("run", write_rows(rows), "--output-dir", "out")
    texts = [path.read_bytes().lower() for path in Path("out").iterdir() if path.is_file()]
    assert result.code == 1
    assert not any(b"hunter2" in text for text in [*texts, result.out.lower().encode()])


def test_repeated_metrics_are_labeled_and_flags_leave_negations_alone():
    cells = ["contains:a", "contains:b", "not-llm-rubric:Rude", "not-contains:c", "not-icontains:d"]
    header = ["question", "not_contains", *(f"__expected{n}" for n in range(5))]
    path = write_rows([header, ["q", "e", *cells]])
    assert list_checks(path, rubric="Polite", judge=["openai/gpt-4o"]) == {
        "assert:contains": {"values": ["a"], "exact": True},
        "assert:contains#2": {"values": ["b"], "exact": True},
        "assert:not_contains": {
            "values": ["e", "c", "d"],
            "modes": ["normalized", "exact", "ignore_case"],
        },
        "custom:rubric#not": {"rubric": "Rude", "negate": True},
        "custom:rubric": {"rubric": "Polite"},
    }
    assert list(list_checks(path, metrics=["assert:contains"])) == [
        "assert:contains",
        "assert:contains#2",
    ]


def test_judged_assertions_need_only_the_judge_flag(server):
    server.handler = make_judge_handler(1.0)
    os.environ.update(OPENAI_BASE_URL=server.url, OPENAI_API_KEY="a-test-key")
    header = ["question", "response", "__expected1", "__expected2", "__threshold"]
    rows = [
        ["near", "a", "similar:b", "grade:Polite", ""],
        ["far", "a", "similar(0.9999):b", "", ""],
        ["negated", "a", "not-llm-rubric:Polite", "", ""],
        ["half", "a", "grade:Polite", "contains:z", "0.5"],
        ["most", "a", "grade:Polite", "contains:z", "0.6"],
    ]
    outcomes = get_outcomes(evaluate(write_rows([header, *rows]), judge="openai/gpt-4o"))
    assert list(outcomes.values()) == ["passed", "failed", "failed", "passed", "failed"]


def test_a_weighted_rubric_is_judged_once_unless_a_rule_changes_outcome(server):
    server.handler = make_judge_handler(1.0)
    os.environ.update(OPENAI_BASE_URL=server.url, OPENAI_API_KEY="a-test-key")
    header = ["question", "response", "latency_ms", "__expected1", "__expected2", "__threshold"]
    observed = []
    for latency_ms in "10", "20", "900", "950":
        row = ["q", "a", latency_ms, "llm-rubric(0.8):Rate the tone", "latency(100)", "1"]
        evaluated = evaluate(write_rows([header, row]), judge="openai/gpt-4o")
        observed.append((evaluated.verdict, len(server.requests)))
    assert observed == [("passed", 1), ("passed", 1), ("failed", 2), ("failed", 2)]
    assert "must score at least 0.8" in str(server.requests[0].body)


def test_each_test_is_a_case_with_its_own_id():
    assertions = [{"type": "contains", "value": "a"}]
    tests = [
        {"vars": {"question": question, "session_id": "s", "id": id}, "assert": assertions}
        for id, question in [("one", "a"), ("list", ["b", "c"])]
    ]
    assert "is 'session_id' the conversation column?" in get_table_error(tests)
    cases = load_table_suite(tests, column={"conversation": ""}).cases
    assert [case.id for case in cases] == ["one", "list", "list (2)"]


def test_threshold_column_and_cost():
    header = ["question", "__expected1", "__expected2", "__config:__expected2:threshold"]
    assert list_checks(write_rows([header, ["q", "not-cost(0.001)", "latency", "250"]])) == {
        "assert:cost#not": {"max_usd": "0.001", "negate": True},
        "assert:latency": {"max_ms": 250},
    }


@given(
    st.sampled_from(["", "not-"]),
    st.sampled_from(SUPPORTED_TYPES),
    st.sampled_from(["0.5", "12"]),
    st.text(min_size=1).filter(lambda text: text == text.strip()),
)
def test_assertion_round_trips(negation, type_name, threshold, value):
    assertion = parse_assertion(f"{negation}{type_name}({threshold}): {value}")
    assert assertion == {"type": negation + type_name, "threshold": threshold, "value": value}


@given(st.lists(st.text('ab, "\\\n', min_size=1), min_size=1))
def test_quoted_values_round_trip(values):
    text = ", ".join('"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"' for value in values)
    assert split_values(text) == values


@given(
    st.sampled_from([*SUPPORTED_TYPES, "javascript", "not-python", "grade"]),
    st.lists(st.sampled_from([*'():,"{}[]\\ 1a', "{{", "}}", "0.5", "\n"]), max_size=8).map(
        "".join
    ),
)
def test_typed_cell_is_never_compared_as_text(type_name, value):
    cell = f"{type_name}:{value}"
    try:
        check, _ = translate_assertion(parse_assertion(cell), lambda name: "x")
    except ValueError:
        return
    assert (check.metric == "assert:equals") == (type_name == "equals")
    assert type_name not in ("javascript", "not-python")
    assert json.dumps(check.options)


@pytest.mark.parametrize(
    ("pattern", "text", "has_match"),
    [
        (r"\d\s€", "5\u00a0€", True),
        (r"\d[\s-]€", "5\u00a0€", True),
        (r"caf\b", "café", True),
        (r"a[^]b", "a\nb", True),
        (r"(?<!a)b", "ab", False),
    ],
)
def test_pattern_has_javascript_meaning(pattern, text, has_match):
    assert bool(re.search(convert_pattern(pattern), text)) == has_match
