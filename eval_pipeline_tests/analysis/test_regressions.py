"""Confirmed regressions, the regression limit, and report directories as baselines."""

import itertools
import math
import shutil
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eval_pipeline import InputError, compare, evaluate, rescore
from eval_pipeline.model import ToolCall
from eval_pipeline.reports.saved_report import load_baseline_report
from eval_pipeline.stats.confirmation import CaseTrials, compute_p_value_bounds
from eval_pipeline.stats.flip_counts import get_flip_outcome
from eval_pipeline.store import Store
from eval_pipeline.store.pruning import find_prunable_records
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.echo_agent import (
    get_case_index,
    make_failing_handler,
    write_no_retry_config,
)
from eval_pipeline_tests.support.judge import make_judge_handler
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite


@pytest.fixture
def suite(server):
    return write_evalsuite(server.url, make_echo_cases(20), passThreshold="0.5")


def run_with_failures(server, suite, failing_indexes, **options):
    server.handler = make_failing_handler(failing_indexes)
    server.requests.clear()
    return evaluate(suite, **options)


def write_recorded_table(failing_indexes=(), indexes=range(20)):
    rows = (f"c{n},q{n},{'no' if n in failing_indexes else 'yes'},yes\n" for n in indexes)
    Path("cases.csv").write_text("id,input,response,expected\n" + "".join(rows))
    return "cases.csv"


def test_p_values_match_the_binomial_distribution():
    confirmed, unconfirmed = CaseTrials(1, 0, 0, 6, 0), CaseTrials(0, 1, 1, 5, 0)
    uninformative = [CaseTrials(0, 1, 0, 6, 0), CaseTrials(1, 0, 1, 5, 0)]
    assert compute_p_value_bounds([confirmed] * 2 + uninformative) == pytest.approx([1 / 49] * 2)
    assert compute_p_value_bounds([confirmed] * 2 + [unconfirmed]).high == pytest.approx(19 / 343)
    assert compute_p_value_bounds([CaseTrials(3, 0, 0, 6, 0)]).high == pytest.approx(1 / 84)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.integers(0, 2)] * 3, st.integers(0, 3)), max_size=3))
def test_bounds_contain_the_p_value_of_every_completion(counts):
    cases = [CaseTrials(a, b or 1 - bool(a), c, 6 - c - d, d) for a, b, c, d in counts]
    low, high = compute_p_value_bounds(cases)
    for pass_counts in itertools.product(*(range(case.missing + 1) for case in cases)):
        completed = [
            case._replace(passed=case.passed + n, failed=6 - case.passed - n, missing=0)
            for case, n in zip(cases, pass_counts, strict=True)
        ]
        assert low - 1e-12 <= compute_p_value_bounds(completed).high <= high + 1e-12


def test_two_broken_cases_fail_without_changing_the_score(server, suite):
    first = run_with_failures(server, suite, {0})
    same = run_with_failures(server, suite, {0}, baseline="last-passed")
    assert same.passed and len(server.requests) == 20
    broken = run_with_failures(server, suite, {0, 1, 2}, baseline=first.evaluation)
    assert (broken.verdict, broken.score, len(broken.results)) == ("failed", 0.85, 20)
    assert "failed all 6 trials (case-1, case-2), p = 0.020" in broken.reason
    assert len(server.requests) == 20 + 3 * 5
    assert broken.details.agent_spend.usd == first.details.agent_spend.usd * 35 / 20
    assert compare(first.evaluation, broken.evaluation).finding == "worse"
    assert rescore("last").verdict == "failed" and len(server.requests) == 35


def test_flaky_cases_pass_after_one_further_trial(server, suite):
    evaluate(suite)
    call_counts = Counter()

    def handle_request(request):
        call_counts[index := get_case_index(request)] += 1
        return "wrong" if index < 4 and call_counts[index] == 1 else request.query

    server.handler = handle_request
    flaky = evaluate(suite, baseline="last-passed")
    assert (flaky.verdict, flaky.score, call_counts.total()) == ("passed", 0.8, 24)
    assert evaluate(suite, baseline="last-passed").details.baseline.baseline == flaky.evaluation


def test_further_trials_do_not_reuse_a_judges_error(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "a-test-key")
    Path("cases.csv").write_text("input,expected\n" + "".join(f"q{n},a\n" for n in range(8)))
    options = {"agent": lambda question: "a", "judge": "openai/gpt-6-luna", "pass_threshold": 0.5}
    server.handler = make_judge_handler()
    evaluate("cases.csv", output_dir="main", store="other", **options)
    scores = itertools.chain([0, 0], itertools.repeat(1))
    server.handler = make_judge_handler(lambda request: next(scores))
    result = evaluate("cases.csv", baseline="main", **options)
    assert result.passed and len(result.details.baseline.confirmation.flaky) == 2


def test_run_with_one_broken_case_passes_but_is_not_the_next_baseline(server, suite):
    first = evaluate(suite)
    assert run_with_failures(server, suite, {0}, baseline="last-passed").passed
    assert find_prunable_records(Store(), datetime.now(UTC) + timedelta(days=1), keep=1) == []
    second = run_with_failures(server, suite, {0, 1}, baseline="last-passed")
    assert (second.verdict, second.details.baseline.baseline) == ("failed", first.evaluation)


def test_cost_cap_covers_confirmation_trials_and_resume_repeats_none(server, suite):
    cost_per_call = evaluate(suite).details.agent_spend.usd / 20
    options = {"baseline": "last-passed", "concurrency": 1, "max_tokens": 5}
    capped = run_with_failures(server, suite, {0, 1, 2}, max_cost=cost_per_call * 28, **options)
    assert capped.verdict == "inconclusive" and not capped.cases.unknown
    assert 20 < len(server.requests) <= 28
    assert evaluate(suite, resume=True, max_cost=1, **options).verdict == "failed"
    assert len(server.requests) == 35


def test_rescore_cannot_pass_unconfirmed_regressions(server, suite):
    first = evaluate(suite)
    run_with_failures(server, suite, {0, 1, 2})
    result = cli("rescore", "last", "--baseline", first.evaluation)
    assert result.code == 3 and "To run the missing confirmation trials" in result.err
    assert len(server.requests) == 20
    assert cli("run", "--resume", "last").code == 1


def test_cases_that_now_always_raise_an_error_prevent_a_pass(server, suite):
    evaluate(suite)
    server.handler = make_failing_handler((), unreachable={0, 1})
    assert cli("run", suite, "--baseline", "last", *write_no_retry_config()).code == 3


def test_shards_confirm_regressions_from_a_directory(server, suite):
    evaluate(suite, output_dir="main", store="other")
    broken = run_with_failures(server, suite, {0, 19}, baseline="main", workers=2, output_dir="pr")
    assert "failed all 6 trials" in compare("main", "pr").reason
    assert broken.verdict == "failed" and broken.record.count_chunks() > 1
    assert len(server.requests) == 30


def test_regression_limit_replaces_the_tests_and_makes_no_further_call(server, suite):
    first = evaluate(suite).evaluation
    result = run_with_failures(server, suite, {0}, baseline=first, max_regressions=0)
    assert result.verdict == "failed" and len(server.requests) == 20
    assert "1 case regressed (case-0), over the limit of 0" in result.reason
    assert run_with_failures(server, suite, range(7), baseline=first, max_regressions=7).passed
    assert evaluate(suite, baseline="last-passed").details.baseline.baseline == first
    server.handler = make_failing_handler((), unreachable={0})
    flags = "--max-regressions", 0, *write_no_retry_config()
    assert cli("run", suite, "--baseline", first, *flags).code == 3
    assert "needs a baseline" in cli("run", suite, *flags).err


def test_recorded_regressions_are_noted_and_do_not_become_the_baseline():
    first = evaluate(write_recorded_table())
    result = cli("run", write_recorded_table({0, 1}), "--baseline", "last-passed")
    assert result.code == 0 and "recorded replies cannot be run again" in result.out
    limited = evaluate("cases.csv", baseline="last-passed", max_regressions=1)
    assert (limited.verdict, limited.details.baseline.baseline) == ("failed", first.evaluation)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ((), range(3), "inconclusive"),
        ((), range(5), "failed"),
        ({19}, range(6), "passed"),
        ({19}, range(7), "failed"),
    ],
)
def test_recorded_regressions_are_judged_by_their_count(before, after, expected):
    evaluate(write_recorded_table(before), output_dir="main")
    options = {"baseline": "main", "pass_threshold": 0.5}
    assert evaluate(write_recorded_table(after), **options).verdict == expected
    assert evaluate("cases.csv", max_regressions=7, **options).passed


def test_flip_counts_fail_an_unchanged_agent_in_at_most_half_of_alpha():
    for case_count, flip_rate in itertools.product(range(1, 25), (0.25, 0.16)):
        failure_rate = sum(
            math.comb(case_count, regressed)
            * math.comb(case_count - regressed, improved)
            * flip_rate ** (regressed + improved)
            * (1 - 2 * flip_rate) ** (case_count - regressed - improved)
            for regressed in range(case_count + 1)
            for improved in range(case_count - regressed + 1)
            if get_flip_outcome(regressed, improved) == "failed"
        )
        assert failure_rate < 0.025


def test_deleting_failing_rows_cannot_turn_a_failure_into_a_pass():
    evaluate(write_recorded_table(range(5)), output_dir="main")
    header, *rows = Path("cases.csv").read_text().splitlines()
    tagged = (f"{row},{'new' if n >= 5 else ''}\n" for n, row in enumerate(rows))
    Path("cases.csv").write_text(f"{header},tags\n{''.join(tagged)}")
    assert evaluate("cases.csv", baseline="main", tags=["new"]).passed
    result = evaluate(write_recorded_table(indexes=range(5, 20)), baseline="main")
    assert result.verdict == "inconclusive"
    assert "lacks 5 failing cases" in result.reason and "score is 0.7500" in result.reason


@pytest.mark.parametrize("baseline", ["main", "last"])
def test_deleting_a_failing_required_case_prevents_a_pass(baseline):
    rows = "id,input,response,expected,required\n" + "".join(f"c{n},q,a,a,\n" for n in range(19))
    Path("cases.csv").write_text(rows + "leak,q,a,b,yes\n")
    evaluate("cases.csv", output_dir="main")
    Path("cases.csv").write_text(rows)
    result = evaluate("cases.csv", baseline=baseline)
    assert result.verdict == "inconclusive" and "required case (leak)" in result.reason


@pytest.mark.parametrize("baseline", ["main", "last"])
def test_deleting_a_failing_case_cannot_meet_a_tag_threshold(baseline):
    rows = "id,input,response,expected,tags\nsafe,q,a,a,safety\n"
    rows += "".join(f"c{n},q,a,a,\n" for n in range(18))
    Path("cases.csv").write_text(rows + "leak,q,a,b,safety\n")
    evaluate("cases.csv", output_dir="main")
    Path("cases.csv").write_text(rows)
    result = evaluate("cases.csv", baseline=baseline, tag_threshold={"safety": 1})
    assert result.verdict == "inconclusive" and "the tag safety scores 0.5000" in result.reason
    assert evaluate("cases.csv", baseline="main", tag_threshold={"safety": 0.5}).passed


def test_omitting_one_case_does_not_exempt_deleted_failing_cases():
    evaluate(write_recorded_table(range(5)), output_dir="main")
    table = write_recorded_table(indexes=range(5, 20))
    header, omitted, *rows = Path(table).read_text().splitlines()
    lines = [f"{header},tags", f"{omitted},old", *(f"{row},new" for row in rows)]
    Path(table).write_text("\n".join(lines))
    result = evaluate(table, baseline="main", tags=["new"])
    assert result.verdict == "inconclusive" and "lacks 5 failing cases" in result.reason


def test_directory_baseline_notes_edited_cases_and_judges(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "a-test-key")
    server.handler = make_judge_handler()
    table = (
        "id,input,response,expected,contains,not_contains\nc,q,a b,%s,%s,\nd,hunter2,a,,,hunter2\n"
    )
    Path("cases.csv").write_text(table % ("a", "a"))
    first = evaluate("cases.csv", judge="openai/gpt-6-luna", output_dir="main")
    assert (
        evaluate("cases.csv", judge="openai/gpt-6-luna", baseline="main").details.baseline.caveats
        == ()
    )
    Path("cases.csv").write_text(table % ("b", "b"))
    edited = evaluate("cases.csv", judge="openai/gpt-4o", baseline="main", output_dir="pr")
    expected = compare(first.evaluation, edited.evaluation).details.caveats
    assert len(expected) == 3
    assert edited.details.baseline.caveats == compare("main", "pr").details.caveats == expected


def test_validate_estimates_further_trials(server, suite):
    evaluate(suite)
    assert "up to 5 further trials" in cli("validate", suite, "--baseline", "last").out
    estimate = cli("validate", suite, "--baseline", "last", "--json").json["estimate"]
    assert estimate["confirmation_usd"] == pytest.approx(estimate["usd"] * 5 / 20)
    assert "further" not in cli("validate", suite, "--baseline", "last", "--margin", 0.1).out


def test_deleted_failing_rows_are_reported():
    assert not evaluate(write_recorded_table(range(5)), output_dir="out")
    table = write_recorded_table(indexes=range(6, 20))
    result = cli("run", table, "--baseline", "out", "--output-dir", "out", "--pass-threshold", 0.7)
    assert result.code == 0
    for text in (result.out, *(Path("out", n).read_text() for n in ("summary.md", "report.html"))):
        assert "since the baseline, 6 cases removed, 5 of them failing" in text
        assert "newly fails" not in text


def test_directories_compare_like_their_evaluations_without_a_store():
    ids = [
        evaluate(write_recorded_table(failing), output_dir=name).evaluation
        for name, failing in (("a", ()), ("b", range(8)))
    ]
    expected = compare(*ids).details
    assert compare("a", ids[1]).details == compare(ids[0], "b").details == expected
    shutil.rmtree(".eval-pipeline")
    assert compare("a", "b").details == expected and expected.finding == "worse"
    assert cli("compare", "a", "b", "--max-regressions", 8).code == 0
    assert not Path(".eval-pipeline").exists()


@pytest.mark.parametrize("baseline", ["main", "last"])
def test_baseline_report_has_masked_replies_and_tool_calls(baseline):
    Path("cases.csv").write_text("id,input,not_contains\nc,question,hunter2\n")
    reply = {"text": "hunter2 it is", "tool_calls": [{"name": "find", "arguments": {"q": 1}}]}
    evaluate("cases.csv", agent=lambda question: reply, name="s", output_dir="main")
    later = evaluate("cases.csv", agent=lambda question: "no", name="s", baseline=baseline)
    shutil.rmtree("main")
    [saved] = load_baseline_report(later.record).iter_trials()
    [turn] = saved.turns.values()
    assert (saved.outcome, turn.response) == ("failed", "[masked] it is")
    assert turn.tool_calls == (ToolCall("find", {"q": 1}),)
    assert rescore("last").details.baseline == later.details.baseline


@pytest.mark.parametrize(
    ("file_name", "content", "expected_error"),
    [
        ("score.json", None, "has no score.json"),
        ("score.json", '{"verdict": "inconclusive", "reason": "x"}', "did not finish"),
        ("score.json", '{"verdict": "passed", "reason": "", "evaluation": "x"}', "different runs"),
        ("score.json", "[", "score.json is damaged"),
        ("results.parquet", "text", "results.parquet is damaged"),
        ("results.parquet", None, "results.parquet"),
    ],
)
def test_unusable_baseline_directory_is_an_input_error(file_name, content, expected_error):
    evaluate(write_recorded_table(), output_dir="main")
    path = Path("main", file_name)
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(InputError, match=expected_error):
        evaluate("cases.csv", baseline="main")


def test_annotation_cannot_name_a_baseline_directory(server, suite):
    evaluate(suite, output_dir="main")
    annotations = {"eval-pipeline/baseline": "./main"}
    result = cli("run", write_evalsuite(server.url, make_echo_cases(20), annotations=annotations))
    assert result.code == 2 and "is not the id of exactly one evaluation" in result.err
