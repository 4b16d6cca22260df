"""Sequential tests of a suite's score from a sample of its cases, valid at any stopping time.

The method is from Waudby-Smith and Ramdas, "Estimating means of bounded random variables by
betting". For each case it bets that the value exceeds the mean that the remaining cases would need
for the suite's score to equal `threshold`. If the score is at most `threshold`, the wealth is a
supermartingale, so it reaches 1 / `risk` with probability at most `risk`.
"""

import numpy
from numpy.typing import ArrayLike, NDArray

# The wealth is split among these stakes, since the best one depends on the unknown score.
_STAKES = numpy.array([0.07, 0.2, 0.5, 0.7])
_EPSILON = 1e-9
_BISECTION_STEPS = 16


def is_mean_above(
    values: ArrayLike, population: int, threshold: float, risk: float
) -> NDArray[numpy.bool_]:
    """Return, for each prefix of `values`, whether the population mean exceeds `threshold`.

    `values` lie in [0, 1] and are sampled without replacement, along the last axis, from
    `population` values. The probability of any false True is at most `risk`.
    """
    sample = numpy.asarray(values, dtype=float)
    totals = sample.cumsum(-1)
    remaining_counts = population - numpy.arange(sample.shape[-1])
    required_means = numpy.maximum(
        (population * threshold - (totals - sample)) / remaining_counts, _EPSILON
    )
    gains = numpy.log1p(numpy.multiply.outer(_STAKES, sample / required_means - 1)).cumsum(-1)
    wealth = numpy.exp(numpy.minimum(gains, 100)).mean(0)
    is_above = (wealth >= 1 / risk) | (totals > population * threshold + _EPSILON)
    return numpy.asarray(numpy.logical_or.accumulate(is_above, -1))


def compute_lower_bound(values: ArrayLike, population: int, risk: float) -> float:
    """Return the highest threshold for which `is_mean_above` is true after all `values`."""
    low, high = 0.0, 1.0
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        is_above = is_mean_above(values, population, middle, risk)[-1]
        low, high = (middle, high) if is_above else (low, middle)
    return low
