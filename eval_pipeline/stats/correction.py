"""A pass rate corrected for a judge's errors, from a random sample that a person labelled.

Trials are stratified by the judge's outcome. The rate is the sum, over the strata, of a stratum's
share of all trials times its pass rate in the sample.
"""

from collections.abc import Sequence
from typing import NamedTuple

from eval_pipeline.model.statistics import ALPHA, Interval
from eval_pipeline.stats.beta import compute_beta_quantile


class Stratum(NamedTuple):
    """The trials with one outcome before labelling."""

    size: float  # in cases: each try counts as a fraction of its case
    is_passed: bool
    labels: tuple[int, int] | None = None  # sampled passes and failures; None if rules decide


def estimate_pass_rate(strata: Sequence[Stratum]) -> tuple[float, Interval]:
    """Return the corrected pass rate and its 95% interval. The sizes must have a positive sum."""
    low = _compute_lower_bound(strata)
    high = 1 - _compute_lower_bound(
        [Stratum(s.size, not s.is_passed, s.labels and (s.labels[1], s.labels[0])) for s in strata]
    )
    rates = [
        s.labels[0] / sum(s.labels) if s.labels and sum(s.labels) else float(s.is_passed)
        for s in strata
    ]
    rate = sum(s.size * r for s, r in zip(strata, rates, strict=True)) / sum(s.size for s in strata)
    return rate, Interval(min(low, rate), max(high, rate))


def _compute_lower_bound(strata: Sequence[Stratum]) -> float:
    """Return the lowest bound that one additional failure gives, in any sample or as a new case.

    The failure represents what the sample missed, as in the Clopper-Pearson bound. Without it, a
    sample with no judge error would imply that the judge makes none.
    """
    strata = [stratum for stratum in strata if stratum.size]
    variants = [[*strata, Stratum(1, False)]]
    for index, (size, is_passed, labels) in enumerate(strata):
        if labels:
            pessimistic = Stratum(size, is_passed, (labels[0], labels[1] + 1))
            variants.append([*strata[:index], pessimistic, *strata[index + 1 :]])
    return min(map(_compute_lower_quantile, variants))


def _compute_lower_quantile(strata: Sequence[Stratum]) -> float:
    """Return the `ALPHA / 2` quantile of the rate, from the beta distribution with its moments.

    The strata's shares have a Dirichlet distribution, and each stratum's rate a beta distribution.
    """
    total_size = sum(stratum.size for stratum in strata)
    mean = mean_square = within_variance = 0.0
    for size, is_passed, labels in strata:
        rate, variance = float(is_passed and not labels), 0.0  # 0 if none of it was sampled
        if labels and (count := sum(labels)):
            rate = labels[0] / count
            variance = rate * (1 - rate) / (count + 1)
        share = size / total_size
        mean += share * rate
        mean_square += share * rate**2
        within_variance += share * (size + 1) / (total_size + 1) * variance
    variance = (mean_square - mean**2) / (total_size + 1) + within_variance
    if variance < 1e-12:
        return mean
    concentration = mean * (1 - mean) / variance - 1
    return compute_beta_quantile(ALPHA / 2, mean * concentration, (1 - mean) * concentration)
