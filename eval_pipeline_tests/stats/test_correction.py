import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest

from benchmarks.correction_study import Scenario, simulate_coverage
from eval_pipeline.stats.correction import Stratum, estimate_pass_rate


def test_interval_covers_from_30_labels_where_the_normal_interval_does_not():
    grid = itertools.product((0.5, 0.85, 0.95), (0.03, 0.3), (0.03, 0.1))
    results = [simulate_coverage(Scenario(200, 30, *rates), 250) for rates in grid]
    assert min(result.corrected for result in results) >= 0.95
    assert min(result.prediction_powered for result in results) < 0.95


def test_rate_weights_each_stratum_by_its_size():
    strata = [Stratum(60, True, (15, 5)), Stratum(20, False, (5, 5)), Stratum(20, True)]
    assert estimate_pass_rate(strata)[0] == pytest.approx(0.45 + 0.1 + 0.2)


@pytest.mark.parametrize("pass_count", [0, 21, 30])
def test_judge_that_passes_everything_gives_the_clopper_pearson_interval(pass_count):
    _, interval = estimate_pass_rate([Stratum(1e9, True, (pass_count, 30 - pass_count))])
    expected = binomtest(pass_count, 30).proportion_ci()
    assert (interval.low, interval.high) == pytest.approx(tuple(expected), abs=1e-5)


def test_unsampled_stratum_may_have_any_rate():
    _, interval = estimate_pass_rate([Stratum(500, True, (0, 0)), Stratum(500, False, (0, 30))])
    assert interval.low == 0 and interval.high > 0.5


label_counts = st.none() | st.tuples(st.integers(0, 60), st.integers(0, 60))
strata = st.builds(Stratum, st.floats(0.1, 1e6), st.booleans(), label_counts)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(strata, min_size=1, max_size=4))
def test_interval_is_not_empty_and_contains_the_rate(strata):
    rate, interval = estimate_pass_rate(strata)
    assert 0 <= interval.low <= rate <= interval.high <= 1
    assert interval.low < interval.high
