from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eval_pipeline.model import AgentScore, Counts, Failure, Judgement, Score
from eval_pipeline.model.panel import aggregate_judgements
from eval_pipeline.model.verdict import decide_outcome, format_four_decimals

counts = st.builds(Counts, st.integers(0, 30), st.integers(0, 30), st.integers(0, 30))
thresholds = st.integers(0, 99).map(lambda n: f"0.{n:02}") | st.just("1")
strategies = st.sampled_from(["max", "average", "majority_vote"])
scores = st.integers(0, 10).map(lambda n: n / 10)


def make_agent_score(cases, name="a"):
    return AgentScore(name, cases, answered=cases.passed + cases.failed)


@pytest.mark.parametrize(
    ("cases", "threshold", "outcome"),
    [
        (Counts(17, 3), "0.85", "passed"),
        (Counts(2, 1), "0.6667", "failed"),
        (Counts(2, 1), "0.6666", "passed"),
        (Counts(16, 3, 1), "0.85", "inconclusive"),
        (Counts(15, 4, 1), "0.85", "failed"),
        (Counts(17, 0, 3), "0.85", "passed"),
        (Counts(0, 0, 5), "0", "inconclusive"),
        (Counts(), "0", "inconclusive"),
    ],
)
def test_outcome_for_counts_and_threshold(cases, threshold, outcome):
    assert decide_outcome([make_agent_score(cases)], threshold)[0] == outcome


def test_weakest_agent_determines_the_outcome():
    good = make_agent_score(Counts(100), "good")
    assert decide_outcome([good, make_agent_score(Counts(8, 2), "weak")], "0.85")[0] == "failed"
    assert (
        decide_outcome([good, make_agent_score(Counts(0, 0, 9), "dead")], "0")[0] == "inconclusive"
    )


@pytest.mark.parametrize(
    ("score", "text"), [(1 / 32, "0.0313"), (3 / 160, "0.0187"), (1, "1.0000")]
)
def test_score_is_formatted_with_four_decimals(score, text):
    assert format_four_decimals(score) == text


@given(counts, thresholds)
def test_passed_outcome_requires_pass_fraction_at_threshold(cases, threshold):
    if decide_outcome([make_agent_score(cases)], threshold)[0] == "passed":
        assert Fraction(cases.passed, cases.total) >= Fraction(threshold)


@given(counts.filter(lambda cases: cases.passed), thresholds)
def test_degrading_a_case_never_turns_the_outcome_to_passed(cases, threshold):
    before = decide_outcome([make_agent_score(cases)], threshold)[0]
    for failed, unknown in ((1, 0), (0, 1)):
        worse = Counts(cases.passed - 1, cases.failed + failed, cases.unknown + unknown)
        assert worse.score < cases.score
        assert (
            before == "passed"
            or decide_outcome([make_agent_score(worse)], threshold)[0] != "passed"
        )


def make_judgements(values):
    network_failure = Failure("Network", "down")
    return [
        Judgement("t", "1", "m", network_failure if value is None else Score(value), f"judge-{n}")
        for n, value in enumerate(values)
    ]


@pytest.mark.parametrize(
    ("values", "strategy", "status"),
    [
        ([0.6, 0.8], "average", "PASS"),
        ([0.7, 0.7, 0.7], "average", "PASS"),
        ([1, 0], "majority_vote", "FAIL"),
        ([0.9, None], "max", "PASS"),
        ([0.1, None], "max", "ERROR"),
        ([0.9, None], "average", "ERROR"),
        ([0.1, None], "average", "FAIL"),
        ([0.9, None, None], "majority_vote", "ERROR"),
        ([0.9, 0.8, None], "majority_vote", "PASS"),
        ([None, None], "max", "ERROR"),
    ],
)
def test_panel_status_for_each_strategy(values, strategy, status):
    assert (
        aggregate_judgements(make_judgements(values), len(values), strategy, 0.7).status == status
    )


@given(st.lists(scores | st.none(), min_size=1, max_size=5), strategies, scores, st.randoms())
def test_panel_status_is_independent_of_order_and_missing_scores(values, strategy, threshold, rng):
    panel_judgements = make_judgements(values)
    outcome = aggregate_judgements(panel_judgements, len(values), strategy, threshold)
    assert (
        aggregate_judgements(
            rng.sample(panel_judgements, len(values)), len(values), strategy, threshold
        )
        == outcome
    )
    if outcome.status != "ERROR":
        filled = [rng.random() if value is None else value for value in values]
        assert (
            aggregate_judgements(make_judgements(filled), len(values), strategy, threshold).status
            == outcome.status
        )


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -0.1, 1.1])
def test_score_rejects_values_outside_zero_to_one(value):
    with pytest.raises(ValueError, match="between 0 and 1"):
        Score(value)
