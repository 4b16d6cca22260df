"""Changes since the last known outcomes or the baseline, in the text and JSON outputs."""

import json
import re
import shutil
from pathlib import Path

import pytest

from eval_pipeline.model import Check, Failure, Reply
from eval_pipeline.reports import history
from eval_pipeline.reports.earlier_outcomes import LAST_KNOWN_FILE
from eval_pipeline_tests.reports.helpers import (
    build_outcome_report,
    build_report,
    make_case,
    make_suite,
    render_terminal,
)
from eval_pipeline_tests.reports.test_chunks import split_suite
from eval_pipeline_tests.reports.test_history import get_changes, get_directory
from eval_pipeline_tests.support.cli import cli


def read_report_text(report, name):
    return report.record.reports.read_file(name).decode()


@pytest.mark.parametrize("file_state", ["intact", "missing", "corrupt"])
def test_changes_are_measured_from_last_known_outcome(file_state):
    build_outcome_report(a=True, b=False, c=True, d=True, e=True)
    build_outcome_report(a=None, b=None, c=False, d=True, e=True)
    path = get_directory(build_outcome_report(a=None, b=None, c=None, d=True, e=True))
    if file_state == "missing":  # as in the store of an earlier release
        (path / LAST_KNOWN_FILE).unlink()
    elif file_state == "corrupt":
        (path / LAST_KNOWN_FILE).write_text("[[")
    report = build_outcome_report(a=False, b=True, c=False, d=True, e=True)
    assert get_changes(report) == {"a": "newly failing", "b": "newly passing"}
    assert "older results for 3 unknown cases" in render_terminal(report)


def test_last_known_outcome_is_found_by_reading_one_evaluation(monkeypatch):
    first = build_outcome_report(a=True, b=True)
    for _ in range(3):
        outage = build_outcome_report(a=None, b=True, never=None)
    shutil.rmtree(get_directory(first))
    read_ids, iter_outcomes = [], history.iter_stored_outcomes
    monkeypatch.setattr(
        history,
        "iter_stored_outcomes",
        lambda record, names: read_ids.append(record.id) or iter_outcomes(record, names),
    )
    report = build_outcome_report(a=False, b=True, never=False)
    assert read_ids == [outage.evaluation.id]
    assert get_changes(report) == {"a": "newly failing"}


def test_total_outage_longer_than_history_keeps_outcomes(monkeypatch):
    monkeypatch.setattr(history, "MAX_HISTORY_LENGTH", 2)
    for outcome in (True, None, None, None):
        build_outcome_report(a=outcome)
    assert get_changes(build_outcome_report(a=False)) == {"a": "newly failing"}


def test_removed_cases_are_in_every_summary():
    build_outcome_report(kept=True, passing=True, failing=False, outage=False)
    previous = build_outcome_report(kept=True, passing=True, failing=False, outage=None)
    report = build_outcome_report(kept=True)
    texts = [read_report_text(report, name) for name in ("summary.md", "junit.xml", "report.html")]
    for text in (*texts, render_terminal(report)):
        assert "3 cases removed, 2 of them failing" in text
        assert "newly fails or passes" not in text
    assert "failing: failing, outage, passing" in render_terminal(report)
    assert json.loads(read_report_text(report, "score.json"))["changes"] == {
        "since": previous.evaluation.id,
        **dict.fromkeys(("newly_failing", "newly_unknown", "newly_passing", "added"), 0),
        "removed": 3,
        "removed_failing": 2,
    }


def test_changes_are_measured_from_baseline_with_another_agent_name():
    cases = [make_case("a"), make_case("b")]
    baseline = build_report(make_suite(cases, agents=("old",)), lambda *_: "yes")
    build_report(make_suite(cases), lambda *_: "no")
    report = build_report(
        make_suite(cases, baseline=baseline.evaluation.id),
        lambda trial, _: "no" if trial.case == "a" else "yes",
    )
    assert get_changes(report) == {"a": "newly failing"}
    assert f"Since the baseline {baseline.evaluation.id}" in render_terminal(report)


def test_trace_id_is_in_results_json():
    report = build_report(make_suite([make_case("a")]), lambda *_: Reply("yes", trace_id="ab12"))
    assert json.loads(read_report_text(report, "results.json"))[0]["traceId"] == "ab12"


def test_generated_names_show_the_words_that_differ():
    opening = "You are the assistant of a bookshop. Answer this customer briefly and politely:"
    rows = [
        f"{opening} do you {verb} maps? Reply in English and do not use any Markdown,yes,{reply}"
        for verb, reply in (("sell", "no"), ("repair", "no"), ("print", "yes"))
    ]
    Path("cases.csv").write_text("\n".join(["input,contains,response", *rows]))
    terminal = cli("run", "cases.csv", "--output-dir", "out").out
    for text in (terminal, Path("out/summary.md").read_text()):
        assert "You are the assi... do you sell maps?" in text
        assert "You are the assi... do you repair maps?" in text


@pytest.mark.parametrize("baseline", ["main", "last"])
def test_removed_generated_names_show_the_masked_words_that_differ(baseline):
    opening = "You are the assistant of a bookshop. Answer this customer briefly and politely:"
    header, kept, removed = (
        "input,contains,not_contains,response",
        *(f"{opening} do you {rest}" for rest in ("sell maps?,yes,k2,yes", "fix k2 maps?,yes,,no")),
    )
    Path("cases.csv").write_text("\n".join([header, kept.replace("k2", ""), removed]))
    cli("run", "cases.csv", "--output-dir", "main")
    Path("cases.csv").write_text("\n".join([header, kept]))
    terminal = cli("run", "cases.csv", "--baseline", baseline, "--output-dir", "out").out
    for text in (terminal, Path("out/report.html").read_text()):
        assert "do you fix [masked] maps?" in text


def test_renamed_agent_file_is_explained():
    Path("cases.csv").write_text("input,contains\nHi,yes\n")
    for name in ("v1", "v2"):
        Path(f"{name}.py").write_text("def answer(question):\n    return 'yes'\n")
    assert "No earlier result" not in cli("run", "cases.csv", "--agent", "v1.py:answer").out
    terminal = cli("run", "cases.csv", "--agent", "v2.py:answer", "--output-dir", "out").out
    for text in (terminal, Path("out/summary.md").read_text()):
        assert "--name cases-v1-answer to continue its history" in text
    continued = cli("run", "cases.csv", "--agent", "v2.py:answer", "--name", "cases-v1-answer")
    assert "no case newly fails or passes" in continued.out


def read_earlier_details(path):
    return json.loads(re.search('id="earlier">(.*?)</script>', Path(path).read_text())[1])


def test_directory_baseline_supplies_earlier_replies_masked_by_both_suites():
    header = "id,input,contains,not_contains,response\n"
    Path("cases.csv").write_text(f"{header}a,Hi,yes,,yes k1 k2\nb,Ho,yes,k1,no\n")
    cli("run", "cases.csv", "--output-dir", "main", "--store", "other")
    Path("cases.csv").write_text(f"{header}a,Hi,yes,k2,no\n")
    result = cli("run", "cases.csv", "--baseline", "main", "--output-dir", "out", "--json")
    changes = result.json["changes"]
    assert (changes["newly_failing"], changes["removed_failing"]) == (1, 1)
    [detail] = read_earlier_details("out/report.html").values()
    assert detail["turns"][0]["reply"]["text"] == "yes [masked] [masked]"


def test_directory_and_stored_baselines_supply_the_same_conversation():
    call = {"id": "1", "type": "function", "function": {"name": "pay", "arguments": '{"n": 1}'}}
    messages = [
        {"role": "user", "content": "Pay"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "no k2", "is_error": True},
        {"role": "assistant", "content": "yes k2"},
    ]
    case = {"id": "a", "messages": messages, "contains": "yes", "state": {"key": "k2"}}
    Path("cases.jsonl").write_text(json.dumps(case))
    baseline_id = cli("run", "cases.jsonl", "--output-dir", "main", "--json").json["evaluation"]
    Path("cases.jsonl").write_text(json.dumps(case | {"not_contains": "k2"}))
    details = []
    for baseline in ("main", baseline_id):
        cli("run", "cases.jsonl", "--baseline", baseline, "--output-dir", "out")
        details += read_earlier_details("out/report.html").values()
    assert details[0] == details[1] and "k2" not in json.dumps(details)
    reply = details[0]["turns"][0]["reply"]
    assert [kind for kind, _ in reply["events"]] == ["user", "calls", "assistant"]
    assert json.loads(reply["state"]) == {"key": "[masked]"}


def test_earlier_reply_is_from_the_evaluation_and_try_that_had_the_outcome():
    suite = split_suite(make_suite(map(make_case, "abc"), repeats=2), 2)
    first = build_report(suite, lambda t, _: "no" if t[1:] == (2, "c") else f"yes {t.case}")
    build_report(suite, lambda t, _: Failure("Network", "") if t.case == "c" else "yes")
    report = build_report(suite, lambda *_: "yes")
    details = read_earlier_details(report.record.reports.locate_file("report.html")).values()
    assert [(d["evaluation"], d["turns"][0]["reply"]["text"]) for d in details] == [
        (first.evaluation.id, "no")
    ] * 2


def test_string_that_the_new_case_forbids_is_masked_although_the_earlier_query_had_it():
    def make_forbidding_case(name, **turn):
        return make_case(name, Check("assert:not_contains", options={"values": ["k1"]}), **turn)

    earlier_cases = [make_case("a", query="say k1"), make_forbidding_case("b")]
    build_report(make_suite(earlier_cases), lambda *_: "yes k1")
    report = build_report(make_suite([make_forbidding_case("a", query="say k1")]), lambda *_: "k1")
    [detail] = read_earlier_details(report.record.reports.locate_file("report.html")).values()
    assert detail["turns"] == [
        {"id": "1", "query": "say [masked]", "reply": {"text": "yes [masked]"}}
    ]


def test_dagster_metadata_counts_cases_and_tries_separately():
    from eval_pipeline.defs.metadata import describe_verdict
    from eval_pipeline.defs.resources import EvalStore

    build_outcome_report(a=True, removed=False)
    suite = make_suite(map(make_case, "abc"), repeats=3)
    report = build_report(suite, lambda t, _: "no" if t[1:] == (2, "b") else "yes")
    metadata = describe_verdict(report, EvalStore())
    assert (metadata["cases_passed"], metadata["cases_failed"]) == (2, 1)
    assert (metadata["tries_passed"], metadata["tries_failed"]) == (8, 1)
    assert (metadata["cases_removed"], metadata["cases_removed_failing"]) == (1, 1)
