"""A seeded simulation of the interval of the pass rate that is corrected for a judge's errors.

Run `python -m benchmarks.correction_study`. It prints a table of docs/simulations.md.
"""

import argparse
import functools
import itertools
from typing import NamedTuple

import numpy
from numpy.random import default_rng
from scipy.stats import beta

from benchmarks.statistics_study import print_table
from eval_pipeline.stats.correction import Stratum, estimate_pass_rate

SIZES = (40, 30), (200, 30), (2000, 30), (200, 60), (2000, 120)  # cases and labels
PASS_RATES = 0.1, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99
ERROR_RATES = 0, 0.03, 0.1, 0.3  # each as the false-pass rate and as the false-fail rate
RETESTED_SCENARIO_COUNT, RETEST_RUN_FACTOR = 6, 15


class Scenario(NamedTuple):
    case_count: int
    label_count: int
    pass_rate: float
    false_pass_rate: float
    false_fail_rate: float


class Coverage(NamedTuple):
    """How often each interval contains the true pass rate, and mean widths."""

    corrected: float
    prediction_powered: float
    corrected_width: float
    labels_only_width: float  # of the Clopper-Pearson interval, which ignores the judge


def simulate_coverage(scenario: Scenario, runs: int) -> Coverage:
    """Draw `runs` evaluations of `scenario`, and label a random sample of each."""
    case_count, label_count, rate, false_pass, false_fail = scenario
    rng = default_rng([runs, case_count, label_count, *(round(100 * x) for x in scenario[2:])])
    # Both pass; only the judge passes; only the label passes; both fail.
    probabilities = [
        rate * (1 - false_fail),
        (1 - rate) * false_pass,
        rate * false_fail,
        (1 - rate) * (1 - false_pass),
    ]
    labeled = rng.multinomial(label_count, probabilities, runs)
    counts = labeled + rng.multinomial(case_count - label_count, probabilities, runs)
    judge_passes = counts[:, :2].sum(1)
    rows = numpy.column_stack([judge_passes, case_count - judge_passes, labeled]).tolist()
    low, high = numpy.array([_compute_bounds(*row) for row in rows]).T

    # Prediction-powered inference: the judge's rate plus its mean error, with a normal interval.
    judged_rate = judge_passes / case_count
    mean_error = (labeled[:, 2] - labeled[:, 1]) / label_count
    error_variance = labeled[:, 1:3].sum(1) / label_count - mean_error**2
    variance = judged_rate * (1 - judged_rate) / case_count + error_variance / label_count
    is_covered = abs(judged_rate + mean_error - rate) <= 1.96 * numpy.sqrt(variance)

    passes = numpy.arange(label_count + 1)
    widths = numpy.nan_to_num(beta.ppf(0.975, passes + 1, label_count - passes), nan=1)
    widths -= numpy.nan_to_num(beta.ppf(0.025, passes, label_count - passes + 1))
    return Coverage(
        float(numpy.mean((low <= rate) & (rate <= high))),
        float(is_covered.mean()),
        float(numpy.mean(high - low)),
        float(widths[labeled[:, 0] + labeled[:, 2]].mean()),
    )


@functools.cache
def _compute_bounds(pass_count: int, fail_count: int, *labels: int) -> tuple[float, float]:
    strata = Stratum(pass_count, True, labels[:2]), Stratum(fail_count, False, labels[2:])
    _, interval = estimate_pass_rate(strata)
    return interval.low, interval.high


def _summarize_size(case_count: int, label_count: int, runs: int) -> list[object]:
    scenarios = [
        Scenario(case_count, label_count, *rates)
        for rates in itertools.product(PASS_RATES, ERROR_RATES, ERROR_RATES)
    ]
    results = {scenario: simulate_coverage(scenario, runs) for scenario in scenarios}
    corrected, powered, *_ = numpy.array(list(results.values())).T
    # The minimum of many noisy estimates is biased low, so the lowest are measured on new draws.
    lowest = sorted(scenarios, key=results.__getitem__)[:RETESTED_SCENARIO_COUNT]
    minimum = min(simulate_coverage(s, RETEST_RUN_FACTOR * runs).corrected for s in lowest)
    examples = [results[Scenario(case_count, label_count, 0.7, e, e)] for e in (0.03, 0.3)]
    return [
        case_count,
        label_count,
        f"{minimum:.1%} / {corrected.mean():.1%}",
        f"{powered.min():.1%} / {powered.mean():.1%}",
        *(f"{example.corrected_width:.2f}" for example in examples),
        f"{examples[0].labels_only_width:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=300, help="for each scenario (default: 300)")
    runs = parser.parse_args().runs
    print_table(
        "Coverage of the corrected pass rate (lowest / mean), and widths at a pass rate of 0.7",
        [
            *("Cases", "Labels", "Coverage", "Prediction-powered"),
            *("Width, 3% errors", "Width, 30% errors", "Width, labels alone"),
        ],
        (_summarize_size(*size, runs) for size in SIZES),
    )


if __name__ == "__main__":
    main()
