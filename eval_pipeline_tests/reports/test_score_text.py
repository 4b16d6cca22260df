"""Votes, rounding and counts of tries, in the outputs that are plain text."""

from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from eval_pipeline.model import Check, Score
from eval_pipeline.model.score_format import format_rate, format_score
from eval_pipeline_tests.reports.helpers import (
    JUDGED,
    build_report,
    make_case,
    make_suite,
    render_terminal,
)


def read_summaries(report):
    markdown = report.record.reports.read_file("summary.md").decode().replace("\\", "")
    return render_terminal(report), markdown


@settings(max_examples=100, derandomize=True)
@given(st.floats(0, 1), st.floats(-1e-4, 1e-4), st.sampled_from([2, 4]))
def test_rounding_keeps_side_of_threshold(threshold, offset, decimals):
    rate = min(1.0, max(0.0, threshold + offset))
    displayed = Decimal(format_rate(rate, threshold, decimals))
    assert (displayed < Decimal(repr(threshold))) == (rate < threshold)
    assert (displayed in (0, 1)) == (rate in (0, 1))
    assert float(displayed) == pytest.approx(rate, abs=10**-decimals)


def test_score_has_extra_decimals_only_if_needed():
    scores = 0.49996, 0.50004, 19 / 30, 0.99999, 1, 0
    expected = ["0.49996", "0.5", "0.6333", "0.99999", "1", "0"]
    assert [format_score(score, 0.5) for score in scores] == expected


@pytest.mark.parametrize(
    ("strategy", "scores", "expected"),
    [
        ("majority_vote", (1, 0.45, 0.45), "only 1 of 3 judges gave 0.5 or more, needs 2"),
        ("average", (0.6, 0.39992), "mean score 0.49996, needs 0.5; 1 of 2 judges gave 0.5 or"),
        ("max", (0.2, 0.4), "highest score 0.4, needs 0.5; 0 of 2 judges gave 0.5 or more"),
    ],
)
def test_panel_failure_has_vote_in_every_output(strategy, scores, expected):
    suite = make_suite([make_case("a", Check(JUDGED))], judges=map(str, range(len(scores))))
    suite = replace(suite, panel=replace(suite.panel, strategy=strategy))
    report = build_report(suite, lambda *_: "yes", lambda _, __, id: Score(scores[int(id)], "why"))
    (result,) = report.record.iter_results()  # Dagster and JUnit display its reason
    assert all(expected in text for text in (*read_summaries(report), result.reason))


def test_tries_are_not_counted_as_cases():
    suite = make_suite(map(make_case, "abc"), repeats=3, threshold="0.6667")
    build_report(suite, lambda *_: "yes")
    report = build_report(suite, lambda trial, _: "no" if trial.case == "b" else "yes")
    for text in read_summaries(report):
        assert "core 0.66667" in text
        assert "passed 6 of 9 tries of 3 cases, short of the threshold 0.6667" in text
        assert "6 passed, 3 failed, 0 unknown (9 tries of 3 cases)" in text
        assert "1 newly failing" in text
        assert "1 case failed" in text
        assert '- b (new): the reply lacks "yes"' in text


def test_ranking_has_difference_from_first_agent():
    suite = make_suite(map(make_case, "abcd"), agents=("old", "new"))
    report = build_report(suite, lambda trial, _: "no" if trial[::2] == ("old", "a") else "yes")
    for text in read_summaries(report):
        assert "Ranking: 1. new 1.00, 1. old 0.75 (-0.25, 95% interval -0." in text
        assert "(8 tries of 4 cases by 2 agents)" in text
