import json
from pathlib import Path

import pytest
from scipy import stats

import eval_pipeline
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.echo_agent import make_failing_handler
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite


def write_summary(path, scores, day=1, judge="primary", metric="ragas:faithfulness", first=0):
    rows = [
        {
            "conversation_group_id": f"conv-{n}",
            "turn_id": "t1",
            "metric_identifier": metric,
            "result": "ERROR" if score is None else "PASS" if score >= 0.5 else "FAIL",
            "score": score,
            "threshold": 0.5,
            "judge_scores": [{"judge_id": judge, "score": score}],
        }
        for n, score in enumerate(scores, first)
    ]
    interval = {
        "low": day / 10,
        "mean": day / 10,
        "high": day / 10 + 0.05,
        "confidence_level": 95.0,
    }
    by_metric = {metric: {"score_statistics": {"confidence_interval": interval}}}
    content = {"timestamp": f"2026-01-0{day}T10:00:00", "summary_stats": {"by_metric": by_metric}}
    Path(path).write_text(json.dumps(content | {"results": rows}))
    return path


def test_compare_reports_regressed_and_improved_cases(server):
    path = write_evalsuite(server.url, make_echo_cases(30))
    server.handler = make_failing_handler({29})
    old = eval_pipeline.evaluate(path).evaluation
    server.handler = make_failing_handler(range(10))
    new = eval_pipeline.evaluate(path).evaluation

    result = cli("compare", old, new, "-v")
    assert result.code == 1
    assert result.out.startswith(
        "WORSE  the score went from 0.967 to 0.667 over 30 shared cases, p = 0.012"
    )
    assert "case-9\nImproved: case-29" in result.out
    assert cli("compare", old, new, "--alpha", 0.01).code == 0
    reverse = eval_pipeline.compare(new, old)
    assert (reverse.finding, reverse.regressed) == ("better", ["case-29"])
    assert reverse.summary()["metric_comparisons"]["assert:contains"]["run2_count"] == 30


def test_caveats_list_differences_and_only_shared_cases_are_compared(server):
    old = eval_pipeline.evaluate(write_evalsuite(server.url, make_echo_cases(12))).evaluation
    cases = make_echo_cases(14, expectNotContains=["say"])[1:]
    cases[0]["input"] += " please"
    new = eval_pipeline.evaluate(write_evalsuite(server.url, cases), repeat=2).evaluation
    compared = eval_pipeline.compare(old, new)
    assert (compared.finding, compared.regressed) == ("inconclusive", [])
    assert compared.details.caveats == (
        "1 case only in the earlier run, left out: case-0",
        "2 cases only in the later run, left out: case-12, case-13",
        "1 metric only in the later run, left out: assert:not_contains",
        "the queries or expectations of these cases differ: case-1",
        "the repeats differ (1, then 2); only the first 1 of each case can be compared",
    )


def test_a_metric_can_regress_while_every_case_passes_and_other_judges_are_named(
    make_judged_command,
):
    old = cli(*make_judged_command(12, lambda model, n: 0.9), "--json").json["evaluation"]
    cli(*make_judged_command(12, lambda model, n: 0.8, judges=["gpt-4.1"]))
    result = cli("compare", old, "last")
    assert "WORSE  custom:answer_correctness went from 0.900 to 0.800" in result.out
    assert "the judges differ: openai/gpt-4o, then openai/gpt-4.1" in result.out


def test_summary_files_get_the_keys_that_lightspeed_writes():
    before = [0.5 + n / 40 for n in range(20)]
    after = [score - 0.06 for score in before[:-1]] + [None]
    files = (
        write_summary("new.json", after, day=2, judge="other"),
        write_summary("old.json", before),
    )
    assert cli("compare", *files, "-o", "out/comparison.json", "-q").out.count("\n") == 1
    comparison = json.loads(Path("out/comparison.json").read_text(), parse_constant=pytest.fail)

    assert (comparison["finding"], comparison["summary"]["run1"]["file"]) == ("worse", "old.json")
    assert "the judges differ: primary, then other" in comparison["caveats"]
    overall = comparison["overall_comparison"]
    assert overall["pass_rate"] == {
        "run1": 100,
        "run2": 80,
        "difference": -20,
        "relative_change": -20,
    }
    assert overall["error_rate"]["relative_change"] is None
    metric = comparison["metric_comparisons"]["ragas:faithfulness"]
    t_test = metric["score_comparison"]["tests"]["t_test"]
    assert t_test["p_value"] == pytest.approx(stats.ttest_ind(before, after[:-1]).pvalue)
    assert not t_test["significant"]  # only the paired test detects the drop
    tests = metric["pass_rate_comparison"]["tests"]
    assert (tests["fisher_exact"]["odds_ratio"], tests["chi_square"]["degrees_of_freedom"]) == (
        None,
        1,
    )
    assert metric["confidence_interval_test"]["intervals_overlap"] is False
    assert metric["statistical_significance"]["overall_significant"]
    assert (
        comparison["conversation_comparisons"]["conv-0"]["pass_rate_comparison"]["difference"] == -1
    )

    cli("compare", *files, "-o", "skipped.json", "--report-only")
    assert not Path("skipped.json").exists()


def test_constant_scores_give_null_and_never_nan():
    result = cli(
        "compare", write_summary("a.json", [1] * 5), write_summary("b.json", [1] * 5), "--json"
    )
    comparison = json.loads(result.out, parse_constant=pytest.fail)
    assert (result.code, comparison["finding"]) == (3, "inconclusive")
    assert "too few" in comparison["reason"]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: write_summary(path, [1, 1], first=10), "share no case"),
        (lambda path: write_summary(path, [1, 1], metric="other"), "share no case"),
        (lambda path: write_summary(path, [None, None]), "share no case"),
        (lambda path: write_summary(path, []), "not a Lightspeed summary"),
        (lambda path: write_summary(path, [1, 7]), "results[1] (conv-1).score"),
        (lambda path: Path(path).write_text("{"), "b.json"),
        (lambda path: None, "b.json: No such file"),
    ],
)
def test_invalid_or_disjoint_summaries_exit_2(write, message):
    write("b.json")
    result = cli("compare", write_summary("a.json", [1, 1]), "b.json")
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def test_bad_options_and_ids_are_listed_together():
    result = cli("compare", "x", "y", "--alpha", 1, "--margin", "nan")
    assert (result.code, result.err.count("error: ")) == (2, 4)


def test_mostly_unknown_cases_give_inconclusive():
    files = (
        write_summary("a.json", [1] * 40),
        write_summary("b.json", [1] * 10 + [None] * 30, day=2),
    )
    result = cli("compare", *files)
    assert result.code == 3
    assert result.out.startswith("INCONCLUSIVE  30 unknown cases could hide a regression")
    assert not eval_pipeline.compare(*files)
    assert eval_pipeline.compare("a.json", write_summary("c.json", [1] * 39 + [None], day=2))


def test_metric_improvement_with_lower_pass_rate_is_inconclusive():
    files = (
        write_summary("a.json", [0.6] * 60),
        write_summary("b.json", [0.9] * 55 + [0.4] * 5, day=2),
    )
    compared = eval_pipeline.compare(*files)
    assert compared.finding == "inconclusive"
    assert "p < 0.001, but the score went from 1.000 to 0.917" in compared.reason


def test_significant_finding_with_interval_including_zero_is_explained():
    result = cli(
        "compare", write_summary("a.json", [0.9] * 12), write_summary("b.json", [0.8] * 12, day=2)
    )
    assert result.code == 1
    assert "ragas:faithfulness is significant on the shared cases; its interval" in result.out


def test_very_unequal_sample_sizes_use_the_asymptotic_u_test():
    few, many = [n / 7.5 + 1e-7 for n in range(6)], [n / 5001 for n in range(5001)]
    compared = eval_pipeline.compare(
        write_summary("a.json", few), write_summary("b.json", many, day=2)
    )
    [metric] = compared.summary()["metric_comparisons"].values()
    expected = stats.mannwhitneyu(few, many, method="asymptotic").pvalue
    assert metric["score_comparison"]["tests"]["mann_whitney_u"]["p_value"] == expected
