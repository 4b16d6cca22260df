"""A column whose header describes a check is either applied with that meaning or rejected."""

from pathlib import Path

import pytest

from eval_pipeline_tests.formats.table.support import get_table_error, load_table_suite, write_file
from eval_pipeline_tests.support.cli import cli


def write_table(header):
    return write_file("cases.csv", f"input,max_cost_usd,{header}\nq,1,x\n")


@pytest.mark.parametrize(
    "header",
    [
        "tools_not_called",
        "must_not_call",
        "unexpected_tools",
        "no_tools",
        "expected_tool_args",
        "forbidden_topics",
        "forbidden_regex",
        "icontains",
        "contains_any",
        "should_not_refuse",
        "no_refusal",
        "unexpected",
        "incorrect_answer",
        "max_latency_s",
        "min_latency_ms",
        "max_cost_eur",
        "expected_sql",
        "regex_pattern",
        "output_json_schema",
        "starts_with",
        "max_length",
    ],
)
def test_unsupported_check_is_rejected_without_field_hint(header):
    path = write_table(header)
    message = get_table_error(path)
    assert f"column {header!r} looks like a check" in message
    assert message.count("--column") == 1 and f"--column '{header}='" in message
    assert load_table_suite(path, column={header: ""}).get_metric_ids() == ["assert:cost"]


@pytest.mark.parametrize(
    ("header", "field"),
    [
        ("contians", "contains"),
        ("must include", "contains"),
        ("must_not_contian", "not_contains"),
        ("should not include", "not_contains"),
        ("Banned words", "not_contains"),
        ("expected tool", "tools"),
        ("gold answer", "expected"),
        ("forbiden_tools", "forbidden_tools"),
        ("banned tools", "forbidden_tools"),
        ("expected_calls", "expected_tool_calls"),
        ("write_tool", "write_tools"),
        ("max_tool_call", "max_tool_calls"),
        ("orderd", "ordered"),
        ("regexp", "regex"),
        ("numbr", "number"),
        ("tolerence", "tolerance"),
        ("rubrics", "rubric"),
        ("expected_final_state", "expected_state"),
    ],
)
def test_synonym_or_typo_suggests_its_field(header, field):
    assert f"--column '{field}={header}'" in get_table_error(write_table(header))


@pytest.mark.parametrize(
    "header", ["notes", "author", "container", "order_id", "Priority", "model"]
)
def test_other_columns_get_only_a_warning(header):
    [warning] = load_table_suite(write_table(header)).warnings
    assert f"columns not used: {header!r}" in warning


@pytest.mark.parametrize("field", ["not_contains", "tools"])
def test_forbidden_tools_cannot_be_mapped_to_another_check(field):
    message = get_table_error(write_table("forbidden_tools"), column={field: "forbidden_tools"})
    assert "does not check that a tool was not called" in message


def test_synonym_beside_its_field_is_rejected():
    assert "only one not_contains column" in get_table_error(write_table("forbidden,banned words"))


def test_ignoring_nonexistent_column_is_rejected():
    assert "no field or column 'ntoes'" in get_table_error(
        write_table("notes"), column={"ntoes": ""}
    )


def test_column_replaced_by_metrics_flag_warns():
    [warning] = load_table_suite(write_table("contains"), metrics=["assert:contains"]).warnings
    assert "not checked" in warning and "'max_cost_usd'" in warning


@pytest.mark.parametrize(
    ("numbers", "flags", "code"),
    [("12345", (), 2), ("12345", ("--column", "number="), 0), ("12346", (), 1), ("1234", (), 1)],
)
def test_number_column_that_counts_the_rows_is_ambiguous(numbers, flags, code):
    rows = "".join(f"{number},q{number},yes,yes\n" for number in numbers)
    Path("cases.csv").write_text(f"Number,input,response,contains\n{rows}")
    result = cli("run", "cases.csv", *flags)
    assert result.code == code
    assert ("'Number' counts from 1 to 5" in result.err) == (code == 2)
