"""Which rows the context metrics check."""

import json
from pathlib import Path

import pytest

from eval_pipeline import evaluate
from eval_pipeline_tests.formats.table.support import load_table_suite, write_file
from eval_pipeline_tests.support.judge import make_judge_handler

FAITHFULNESS = "ragas:faithfulness"
REPLIES = {
    "grounded": {"text": "30 days", "contexts": ["Returns take 30 days."]},
    "contradicted": {"text": "INVENTED days", "contexts": ["INVENTED is not supported."]},
    "empty": {"text": "INVENTED days", "contexts": []},
    "unreported": {"text": "INVENTED days"},
    "greeting": {"text": "Good days to you"},
}


@pytest.fixture(autouse=True)
def stub_judge(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test-0123456789abcdef")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    server.handler = make_judge_handler(lambda seen: float("INVENTED" not in seen.query))


def get_reply(question):
    return REPLIES[question]


def write_rows(rows):
    return write_file("cases.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def get_statuses(evaluated, metric=FAITHFULNESS):
    results = evaluated.results[evaluated.results["metric"] == metric]
    return dict(zip(results["case"], results["status"], strict=True))


@pytest.mark.parametrize("is_live", [True, False])
@pytest.mark.parametrize("metrics", [[FAITHFULNESS], []])
def test_row_without_other_checks_is_always_scored(is_live, metrics):
    rows = [
        {"input": name, "response": reply["text"], "contexts": reply.get("contexts")}
        for name, reply in REPLIES.items()
    ]
    agent = get_reply if is_live else None
    evaluated = evaluate(write_rows(rows), agent=agent, judge=["openai/gpt-4o"], metrics=metrics)
    assert get_statuses(evaluated) == {
        "grounded": "PASS",
        "contradicted": "FAIL",
        "empty": "FAIL",
        "unreported": "FAIL",
        "greeting": "PASS",
    }
    assert (evaluated.cases.total, evaluated.cases.unknown) == (5, 0)


def test_live_contexts_are_judged_and_reports_list_cases_without_contexts():
    path = write_rows({"input": name, "contains": "days"} for name in REPLIES)
    evaluated = evaluate(path, agent=get_reply, judge=["openai/gpt-4o"], output_dir="reports")
    assert get_statuses(evaluated) == {"grounded": "PASS", "contradicted": "FAIL", "empty": "FAIL"}
    assert (evaluated.cases.passed, evaluated.cases.failed) == (3, 2)
    for name in "summary.md", "report.html":
        report = Path("reports", name).read_text()
        assert "did not apply to 2 cases with no contexts reported: unreported, greeting" in report


def test_recorded_empty_contexts_are_scored_and_missing_ones_defer_to_expected():
    row = {"expected": "30 days", "response": "30 days"}
    path = write_rows([row | {"input": "empty", "contexts": []}, row | {"input": "missing"}])
    metrics = [FAITHFULNESS, "ragas:context_recall", "assert:equals"]
    evaluated = evaluate(path, judge=["openai/gpt-4o"], metrics=metrics)
    assert get_statuses(evaluated, "ragas:context_recall") == {"empty": "FAIL"}
    assert evaluated.record.verdict.not_applicable[FAITHFULNESS] == ("missing",)


def test_agent_without_contexts_causes_no_judge_call(server):
    path = write_rows([{"input": "greeting", "contains": "days"}])
    assert evaluate(path, agent=get_reply, judge=["openai/gpt-4o"]).score == 1
    assert not server.requests


def test_rows_without_reference_for_metric_are_listed():
    path = write_rows([{"input": "a", "expected": "b"}, {"input": "c"}])
    [warning] = load_table_suite(path, metrics=["assert:answered", "nlp:bleu"]).warnings
    assert "nlp:bleu does not apply to row 2" in warning
