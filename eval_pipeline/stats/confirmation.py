"""An exact test for cases that passed in the baseline and fail every trial of a later agent.

If the agent is unchanged, a case's trials on both sides are exchangeable. Given that s of them
pass, all s are among the baseline's m trials with probability C(m, s) / C(m + k, s), where k is the
number of later trials. Cases are independent, so the number of such cases has a Poisson binomial
distribution. For m = 1 it is binomial, with probability 1 / (k + 1).
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from eval_pipeline.model.statistics import ALPHA

CONFIRMATION_TRIAL_COUNT = 6
"""The fewest later trials with which two regressions are significant: p = 1/49."""
CONFIRMATION_ALPHA = ALPHA / 2
"""The paired test is two-sided, so its finding `worse` uses the other half of ALPHA."""


class CaseTrials(NamedTuple):
    """One case's trial counts. A `missing` later trial has not run, or has no known outcome."""

    baseline_passed: int
    baseline_failed: int
    passed: int
    failed: int
    missing: int

    @property
    def is_informative(self) -> bool:
        """Whether the baseline's trials could have held all the passes of both sides."""
        return self.passed <= self.baseline_failed

    @property
    def is_suspected(self) -> bool:
        """Whether the case passed in the baseline, and in no later trial so far."""
        return bool(self.baseline_passed) and not self.passed

    @property
    def is_confirmed(self) -> bool:
        return self.is_suspected and not self.missing

    def compute_null_probability(self) -> float:
        """Return the probability that an unchanged agent has all its passes in the baseline.

        A case without a pass is given one, which a missing trial may still add.
        """
        pass_count = max(1, self.baseline_passed + self.passed)
        baseline_count = self.baseline_passed + self.baseline_failed
        return math.comb(baseline_count, pass_count) / math.comb(sum(self), pass_count)


class PValueBounds(NamedTuple):
    """The range of the one-sided p-value over all outcomes of the missing trials."""

    low: float
    high: float

    @property
    def is_significant(self) -> bool:
        return self.high < CONFIRMATION_ALPHA

    @property
    def is_undecided(self) -> bool:
        return self.low < CONFIRMATION_ALPHA <= self.high


def compute_p_value_bounds(cases: Iterable[CaseTrials]) -> PValueBounds:
    """Test whether more of `cases` are confirmed regressions than chance explains."""
    certain: list[float] = []  # of the cases that are in the test whatever their missing trials do
    suspected: list[float] = []
    unsuspected: list[float] = []
    confirmed_count = 0
    for case in cases:
        if case.is_informative and (case.baseline_passed or case.passed or case.missing):
            group = certain if not case.missing else suspected if case.is_suspected else unsuspected
            group.append(case.compute_null_probability())
            confirmed_count += case.is_confirmed
    return PValueBounds(
        _compute_tail_probability(certain + suspected, confirmed_count + len(suspected)),
        _compute_tail_probability(certain + suspected + unsuspected, confirmed_count),
    )


def _compute_tail_probability(probabilities: Sequence[float], count: int) -> float:
    """Return the probability that at least `count` independent events occur."""
    if not count:
        return 1.0
    import numpy

    distribution, tail = numpy.zeros(count), 0.0  # of the totals below `count`
    distribution[0] = 1.0
    for probability in probabilities:
        moved = distribution * probability
        tail += float(moved[-1])
        distribution -= moved
        distribution[1:] += moved[:-1]
    return min(1.0, tail)
