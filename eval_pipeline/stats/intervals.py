"""Intervals for the mean of bounded values, one value for each case."""

import math
from collections.abc import Sequence

from eval_pipeline.model.statistics import ALPHA, Interval
from eval_pipeline.stats.beta import compute_beta_quantile


def compute_mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


def compute_mean_interval(values: Sequence[float], minimum: float = 0.0) -> Interval | None:
    """Return the 95% interval of the mean of `values` in [`minimum`, 1]; None for fewer than 2."""
    if len(values) < 2:
        return None
    return Interval(
        compute_bound(values, minimum, ALPHA / 2), compute_bound(values, 1.0, 1 - ALPHA / 2)
    )


def compute_bound(values: Sequence[float], extreme: float, probability: float) -> float:
    """Return the `probability` quantile of the Bayesian bootstrap of `values` plus `extreme`.

    The extra value represents cases that the sample missed: without it, 20 passes of 20 would give
    the interval 1 to 1. The bootstrap distribution is approximated by the beta distribution with
    the same range, mean and variance, so the result is deterministic. For binary values it is
    exactly the Clopper-Pearson bound.
    """
    points = [*values, extreme]
    minimum = min(points)
    span = max(points) - minimum
    if span < 1e-9:
        return extreme
    count, average = len(points), compute_mean(points)
    scaled_mean = (average - minimum) / span
    variance = (math.dist(points, [average] * count) / span) ** 2 / count / (count + 1)
    concentration = scaled_mean * (1 - scaled_mean) / variance - 1
    return minimum + span * compute_beta_quantile(
        probability, scaled_mean * concentration, (1 - scaled_mean) * concentration
    )
