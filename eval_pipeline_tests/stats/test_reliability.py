"""pass^k for every k, and its intervals."""

import json
from itertools import combinations
from pathlib import Path
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.reliability_study import AGENTS, estimate_pass_all_coverage
from eval_pipeline import load
from eval_pipeline.defs.metadata import describe_verdict
from eval_pipeline.defs.resources import EvalStore
from eval_pipeline.reports import Report
from eval_pipeline.stats.summaries import summarize_repeats
from eval_pipeline_tests.support.cli import cli

OUTCOME = st.sampled_from(["passed", "failed", "unknown"])


@settings(max_examples=40)
@given(st.lists(st.lists(OUTCOME, min_size=4, max_size=4), min_size=2, max_size=6), st.randoms())
def test_rates_count_passing_subsets_and_unknown_tries_only_widen(cases, random):
    repeats = summarize_repeats("a", dict(enumerate(cases)), 4)
    expected = [
        fmean(set(subset) == {"passed"} for tries in cases for subset in combinations(tries, k))
        for k in range(1, 5)
    ]
    assert repeats.pass_all_by_k == pytest.approx(expected)
    assert repeats.pass_all_by_k[-1] == repeats.pass_all_k
    resolved_cases = [
        [random.choice(["passed", "failed"]) if o == "unknown" else o for o in tries]
        for tries in cases
    ]
    resolved = summarize_repeats("a", dict(enumerate(resolved_cases)), 4)
    for index, interval in enumerate(repeats.pass_all_intervals):
        assert interval.low <= repeats.pass_all_by_k[index] <= resolved.pass_all_by_k[index]
        assert resolved.pass_all_by_k[index] <= interval.high


@pytest.mark.parametrize("agent", AGENTS[::2], ids=str)
def test_intervals_have_nominal_coverage_for_every_k(agent):
    assert estimate_pass_all_coverage(agent, 20, runs=100).min() >= 0.93


def test_recorded_tries_give_rates_in_every_output():
    replies = {"a": "yyy", "b": "yyn", "c": "yy"}  # the missing try is unknown
    rows = [
        f"{id},{repeat},Question {id},y,{reply}"
        for id, tries in replies.items()
        for repeat, reply in enumerate(tries)
    ]
    Path("runs.csv").write_text("\n".join(["id,repeat,input,expected,response", *rows]))
    [repeats] = json.loads(cli("run", "runs.csv", "--json").out)["repeats"]
    assert repeats["pass_all_by_k"] == [7 / 9, 5 / 9, 3 / 9]
    record = load("last").record
    interval = record.verdict.repeats[0].pass_all_intervals[1]
    assert repeats["pass_all_intervals"][1] == {"low": interval.low, "high": interval.high}
    assert f"pass^2 at least 0.56 ({interval})" in cli("show", "last").out
    page = record.reports.read_file("report.html").decode()
    assert f"at least 0.56<small>{interval}</small>" in page
    metadata = describe_verdict(Report.from_record(record), EvalStore())
    table_rows = [row.data for row in metadata["pass_all_by_k"].records]
    assert [row["pass_all"] for row in table_rows] == repeats["pass_all_by_k"]
    assert (table_rows[1]["low"], metadata["pass_all_k"]) == (interval.low, 1 / 3)
