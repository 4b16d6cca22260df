"""Quick versions of benchmarks/statistics_study.py."""

import pytest

from benchmarks.statistics_study import (
    AGENTS,
    GATE_AGENTS,
    NoisyAgent,
    detect_drop_paired,
    detect_drop_unpaired,
    estimate_coverage,
    estimate_false_positive_rate,
    estimate_gate_rates,
    find_required_case_count,
    simulate_early_stopping,
)


@pytest.mark.parametrize("agent", AGENTS[1:], ids=str)
def test_intervals_have_nominal_coverage(agent):
    assert estimate_coverage(agent, 20, runs=400)[0] >= 0.93
    assert estimate_coverage(agent, 200, runs=300)[0] >= 0.93


def test_case_intervals_cover_the_true_rate_where_result_intervals_do_not():
    clustered, naive = estimate_coverage(AGENTS[4], 2000, runs=300)
    assert clustered >= 0.93
    assert naive < 0.8


@pytest.mark.parametrize("agent", AGENTS[1::2], ids=str)
def test_false_positive_rate_is_at_most_alpha(agent):
    assert estimate_false_positive_rate(agent, 40, runs=600) <= 0.05


@pytest.mark.parametrize("agent", GATE_AGENTS[3:], ids=str)
def test_baseline_gate_false_positive_rate_is_at_most_alpha(agent):
    assert max(estimate_gate_rates(agent, 50, broken_count=0, runs=400)) <= 0.05


def test_confirmation_detects_regressions_that_the_paired_test_cannot():
    assert estimate_gate_rates(GATE_AGENTS[0], 50, broken_count=2, runs=20) == (0, 1)
    assert estimate_gate_rates(GATE_AGENTS[1], 50, broken_count=3, runs=200).combined >= 0.95


def test_pairing_halves_the_cases_needed():
    agent = NoisyAgent(0.85, 0.9, 1)
    paired_count, unpaired_count = (
        find_required_case_count(test, agent, drop=0.05, runs=300)
        for test in (detect_drop_paired, detect_drop_unpaired)
    )
    assert paired_count <= unpaired_count / 2


@pytest.mark.parametrize("passing_count", [1900, 1400])
def test_stopping_early_saves_nine_calls_in_ten(passing_count):
    calls, error_rate = simulate_early_stopping(passing_count, runs=300)
    assert calls.mean() <= 200
    assert error_rate == 0


@pytest.mark.parametrize("passing_count", [1700, 1699])
def test_early_stopping_error_rate_at_the_threshold_is_at_most_one_percent(passing_count):
    assert simulate_early_stopping(passing_count, runs=1000).wrong <= 0.01
