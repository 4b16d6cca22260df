"""Statistical formulas, checked against SciPy and against values computed by hand."""

import itertools
import subprocess
import sys

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from eval_pipeline.reports.spreadsheet import escape_formula
from eval_pipeline.stats.agreement import compute_kappa
from eval_pipeline.stats.beta import compute_beta_cdf, compute_beta_quantile
from eval_pipeline.stats.betting import is_mean_above
from eval_pipeline.stats.calibration import LabeledScore, compute_rating, find_best_threshold
from eval_pipeline.stats.intervals import compute_mean, compute_mean_interval
from eval_pipeline.stats.paired import compute_corrected_p_values, compute_sign_flip_p_value
from eval_pipeline.stats.ranking import rank_agents
from eval_pipeline.stats.sampling import AgentSample, decide_from_samples, iter_rounds
from eval_pipeline.stats.summaries import compute_score_interval, summarize_repeats
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite

shapes = st.floats(0.5, 1e6)


@given(st.sampled_from([0.0025, 0.025, 0.975, 0.999]), shapes, shapes)
def test_beta_distribution_matches_scipy(probability, a, b):
    x = stats.beta.ppf(probability, a, b)
    assert compute_beta_quantile(probability, a, b) == pytest.approx(x, abs=1e-6)
    assert compute_beta_cdf(x, a, b) == pytest.approx(probability, abs=1e-5)


@pytest.mark.parametrize(("passed", "cases"), [(0, 2), (9, 10), (20, 20), (17, 20), (1700, 2000)])
def test_the_interval_of_passes_is_clopper_pearson(passed, cases):
    actual = compute_mean_interval([1.0] * passed + [0.0] * (cases - passed))
    exact = stats.binomtest(passed, cases).proportion_ci()
    assert (actual.low, actual.high) == pytest.approx(exact, abs=1e-6)


@given(st.lists(st.floats(0, 1), min_size=2, max_size=50))
def test_interval_contains_mean_and_stays_in_range(values):
    interval = compute_mean_interval(values)
    assert 0 <= interval.low <= compute_mean(values) + 1e-9
    assert compute_mean(values) - 1e-9 <= interval.high <= 1


def test_repeats_of_the_same_outcomes_do_not_narrow_the_interval():
    once = {f"c{n}": ["passed" if n % 4 else "failed"] for n in range(20)}
    assert compute_score_interval(
        [{case: outcomes * 10 for case, outcomes in once.items()}]
    ) == compute_score_interval([once])


def test_unknown_cases_widen_the_interval_and_too_little_data_gives_none():
    half = {f"c{n}": ["passed" if n % 2 else "unknown"] for n in range(20)}
    assert compute_score_interval([half]).low < 0.5
    assert compute_score_interval([half]).high == 1
    assert compute_score_interval([{"only": ["passed"] * 9}]) is None
    assert compute_score_interval([{"a": ["unknown"], "b": ["unknown"]}]) is None


def test_pass_at_k_and_flaky_cases():
    p, f, u = "passed", "failed", "unknown"
    repeats = summarize_repeats(
        "a", {"sure": [p, p], "flaky": [p, f], "bad": [f, f], "cut": [p, u]}, 2
    )
    assert (repeats.pass_at_k, repeats.pass_all_k) == (0.75, 0.25)
    assert [flaky.case for flaky in repeats.flaky] == ["flaky"]


@pytest.mark.parametrize(("up", "down"), [(0, 6), (3, 12), (5, 5), (180, 230), (900, 1000)])
def test_sign_flip_on_binary_outcomes_matches_mcnemar(up, down):
    exact = stats.binomtest(up, up + down).pvalue
    assert compute_sign_flip_p_value([1] * up + [-1] * down + [0] * 40) == pytest.approx(
        exact, rel=0.01
    )


@given(st.lists(st.integers(-5, 5), min_size=1, max_size=9))
def test_sign_flip_matches_exhaustive_enumeration(fifths):
    totals = [abs(sum(s)) for s in itertools.product(*[(n, -n) for n in fifths])]
    exact = compute_mean([total >= abs(sum(fifths)) for total in totals])
    assert compute_sign_flip_p_value([n / 5 for n in fifths]) == pytest.approx(exact)


def test_holm_correction_ignores_duplicate_and_underpowered_tests():
    eight, six = [-1] * 8, [-1] * 6 + [0, 0]
    p_values = compute_corrected_p_values([eight, six, eight, [0] * 8, [1, -1] * 4])
    assert p_values == pytest.approx([3 * 2 / 256, 2 * 2 / 64, 3 * 2 / 256, 1, 1])
    score, graded, half = [-1] * 6, [-0.65] * 6, [-1] * 3 + [0] * 3
    p_values = compute_corrected_p_values([score, graded, half, half[::-1]])
    assert p_values == pytest.approx([2 / 64, 2 / 64, 2 / 8, 2 / 8])


def test_narrow_interval_is_formatted_with_three_decimals():
    assert str(compute_mean_interval([1.0] * 2000)) == "0.998 to 1.000"


def test_agents_have_equal_rank_without_significant_difference():
    def make_outcomes(failing):
        return {f"c{n}": ["failed" if n < failing else "passed"] for n in range(40)}

    unreachable = {case: ["unknown"] for case in make_outcomes(0)}
    ranks = rank_agents(
        {
            "weak": make_outcomes(20),
            "good": make_outcomes(2),
            "best": make_outcomes(0),
            "down": unreachable,
        }
    )
    assert [(r.agent, r.place, r.better_than) for r in ranks] == [
        ("best", 1, ("weak",)),
        ("good", 1, ("weak",)),
        ("weak", 3, ()),
    ]


def test_sequential_test_error_rate_is_within_risk_over_all_orders():
    orders = [[n in ones for n in range(16)] for ones in itertools.combinations(range(16), 8)]
    assert 0 < is_mean_above(numpy.array(orders), 16, 0.5, 0.2)[:, -1].mean() <= 0.2


@pytest.mark.parametrize(
    ("threshold", "outcomes", "expected"),
    [
        (1, ["passed"] * 99, None),
        (1, ["passed", "failed"], "failed"),
        (0, ["passed"], "passed"),
        (0.85, ["passed"] * 60, "passed"),
        (0.85, ["passed", "unknown"] * 40, None),
    ],
)
def test_verdict_from_partial_sample(threshold, outcomes, expected):
    sample = AgentSample(100)
    for outcome in outcomes:
        sample.add_case([outcome], answered=True)
    assert decide_from_samples([sample], threshold) == expected


@given(st.integers(0, 5000))
def test_rounds_contain_each_case_once(cases):
    assert [n for part in iter_rounds(cases) for n in range(cases)[part]] == list(range(cases))


def test_kappa_matches_manual_calculation():
    table = {(True, True): 20, (True, False): 5, (False, True): 10, (False, False): 15}
    assert compute_kappa([votes for votes, n in table.items() for _ in range(n)]) == pytest.approx(
        0.4
    )
    assert compute_kappa([(True, True)] * 50) is None
    assert compute_kappa([(True, False), (False, True)]) is None


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 20)), max_size=30))
def test_no_threshold_makes_fewer_errors_than_the_suggested_one(labels):
    rated = [
        LabeledScore("c", label, n / 20, True) for label, n in [(True, 9), (False, 9), *labels]
    ]

    def compute_error(threshold):
        sides = (
            [(r.score >= threshold) != r.label for r in rated if r.label == s]
            for s in (True, False)
        )
        return sum(map(compute_mean, sides))

    assert compute_error(find_best_threshold(rated)) == pytest.approx(
        min(compute_error(n / 20) for n in range(21))
    )


def test_threshold_fitted_to_noise_has_chance_accuracy_in_cross_validation():
    random, fitted, held_out = numpy.random.default_rng(0), [], []
    for _ in range(100):
        rated = [LabeledScore(f"c{n}", n % 2 == 0, random.random(), True) for n in range(20)]
        rating = compute_rating("m", "j", False, rated)
        fitted.append(
            compute_mean([(r.score >= find_best_threshold(rated)) == r.label for r in rated])
        )
        held_out.append(rating.held_out.agreement)
    assert compute_mean(fitted) > 0.58
    assert compute_mean(held_out) == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@A1", "\tx", "\rx", " =1", "\n=1"])
def test_spreadsheet_formulas_are_escaped(text):
    assert escape_formula(text) == "'" + text
    assert escape_formula("a" + text) == "a" + text


def test_a_run_with_repeats_and_a_ranking_does_not_import_scipy(server):
    path = write_evalsuite(server.url, make_echo_cases(3, failing=1), agents={"a": "A", "b": "B"})
    code = (
        "import sys, eval_pipeline; "
        f"print(len(eval_pipeline.evaluate({path!r}, repeat=2).details.ranking), "
        "'scipy' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "2 False\n"
