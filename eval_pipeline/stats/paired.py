"""Significance tests for per-case changes between two evaluations."""

import math
from collections.abc import Sequence
from statistics import NormalDist

from eval_pipeline.model.statistics import ALPHA

CHANGE_EPSILON = 1e-9
_QUANTIZATION_LEVELS = 60  # divisible by 1 to 6, so pass rates of up to 6 repeats are exact
_MAX_EXACT_CHANGES = 400


def compute_sign_flip_p_value(changes: Sequence[float]) -> float:
    """Return the two-sided p-value of the sign-flip permutation test on `changes`.

    For binary outcomes this is McNemar's exact test. Quantizing the magnitudes keeps the test
    exact, because it does not depend on the signs.
    """
    steps = [step for step in _quantize_changes(changes) if step]
    gained, lost = sum(s for s in steps if s > 0), -sum(s for s in steps if s < 0)
    return (
        min(1.0, 2 * _compute_subset_sum_cdf(min(gained, lost), [*map(abs, steps)]))
        if steps
        else 1.0
    )


def can_reach_significance(changed_count: int, alpha: float) -> bool:
    """Return whether `changed_count` changes in one direction would give p < `alpha`."""
    return 2 * 0.5**changed_count < alpha


def compute_corrected_p_values(
    tests: Sequence[Sequence[float]], alpha: float = ALPHA
) -> list[float]:
    """Return a Holm-corrected p-value for each of `tests`, which are lists of per-case changes.

    Two kinds of test cannot add a false positive, so they do not count toward the correction: one
    with too few changed cases to reach `alpha`, and a duplicate, such as the score of a suite with
    one metric.
    """
    keys = [_quantize_changes(changes) for changes in tests]
    p = {steps: compute_sign_flip_p_value(steps) for steps in dict.fromkeys(keys)}
    family = [steps for steps in p if can_reach_significance(len(steps) - steps.count(0), alpha)]
    highest = 0.0
    for rank, steps in enumerate(sorted(family, key=p.__getitem__)):
        p[steps] = highest = max(highest, min(1.0, (len(family) - rank) * p[steps]))
    return [p[steps] for steps in keys]


def _quantize_changes(changes: Sequence[float]) -> tuple[int, ...]:
    """Return `changes` as proportional integers with no common divisor."""
    unit = max(map(abs, changes), default=0.0) / _QUANTIZATION_LEVELS
    steps = [
        int(math.copysign(max(1, round(abs(c) / unit)), c)) if abs(c) > CHANGE_EPSILON else 0
        for c in changes
    ]
    divisor = math.gcd(*steps) or 1
    return tuple(step // divisor for step in steps)


def _compute_subset_sum_cdf(total: int, sizes: Sequence[int]) -> float:
    """Return P(sum <= `total`) for a subset that has each of `sizes` with probability 1/2."""
    if len(sizes) > _MAX_EXACT_CHANGES:
        standard_deviation = math.sqrt(sum(size * size for size in sizes)) / 2
        return NormalDist(sum(sizes) / 2, standard_deviation).cdf(total + 0.5)
    import numpy

    probabilities = numpy.zeros(total + 1)
    probabilities[0] = 1.0
    for size in sizes:
        probabilities[size:] += probabilities[:-size].copy()
        probabilities /= 2
    return float(probabilities.sum())
