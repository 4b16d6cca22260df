"""Accuracy of a judge's scores against human pass and fail labels."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from eval_pipeline.model import Frozen
from eval_pipeline.model.statistics import Interval
from eval_pipeline.stats.agreement import compute_agreement, compute_kappa
from eval_pipeline.stats.intervals import compute_mean, compute_mean_interval
from eval_pipeline.stats.sampling import shuffle_by_hash

MIN_LABELS = 10
MIN_CASES_PER_LABEL = 5  # required of both pass and fail to suggest a threshold
FOLD_COUNT = 5
_KAPPA_EPSILON = 1e-9  # a smaller kappa is 0 with rounding error


class LabeledScore(NamedTuple):
    """A reply's human label, and the score that one judge or strategy gave it."""

    case: str
    label: bool
    score: float
    passed: bool  # at the threshold that the evaluation used


class Accuracy(Frozen, frozen=True):
    agreement: float
    agreement_interval: Interval | None
    kappa: float | None
    false_pass_rate: float | None  # fraction of the replies labelled fail that were passed
    false_pass_interval: Interval | None
    false_fail_rate: float | None  # fraction of the replies labelled pass that were failed
    false_fail_interval: Interval | None


class Rating(Frozen, frozen=True):
    """One judge, or one strategy of the panel, against the labels for one metric."""

    metric: str
    rater: str
    is_strategy: bool
    labels: int
    current: Accuracy
    suggested_threshold: float | None = None
    held_out: Accuracy | None = None  # cross-validated accuracy of the suggested threshold


def compute_rating(
    metric: str, rater: str, is_strategy: bool, samples: Sequence[LabeledScore]
) -> Rating:
    """Return the accuracy of `rater` on `samples`, and a threshold if one beats chance."""
    suggested, held_out = None, None
    cases = min(len({r.case for r in samples if r.label == side}) for side in (True, False))
    if cases >= MIN_CASES_PER_LABEL:
        held_out = compute_accuracy(_cross_validate(samples))
        # Uninformative scores get no suggestion: their best threshold often passes everything.
        suggested = find_best_threshold(samples) if (held_out.kappa or 0) > _KAPPA_EPSILON else None
    return Rating(
        metric, rater, is_strategy, len(samples), compute_accuracy(samples), suggested, held_out
    )


def compute_accuracy(samples: Sequence[LabeledScore]) -> Accuracy:
    """Compare each sample's `passed` with its `label`."""
    votes = [(r.label, r.passed) for r in samples]
    negatives, positives = [r for r in samples if not r.label], [r for r in samples if r.label]
    false_passes = _compute_case_interval([(r.case, r.passed) for r in negatives])
    return Accuracy(
        compute_agreement(votes),
        _compute_case_interval([(r.case, r.label == r.passed) for r in samples]),
        compute_kappa(votes),
        compute_mean([r.passed for r in negatives]) if false_passes else None,
        false_passes,
        compute_mean([not r.passed for r in positives]) if positives else None,
        _compute_case_interval([(r.case, not r.passed) for r in positives]),
    )


def find_best_threshold(samples: Sequence[LabeledScore]) -> float:
    """Return the threshold that minimizes false-pass plus false-fail rate; the highest on ties."""
    positive_count = sum(r.label for r in samples)
    negative_count = len(samples) - positive_count
    # Lower the threshold past each score in turn. Integer arithmetic keeps ties exact.
    best, gain, thresholds = (-math.inf, 1.0), 0, []
    for score, group in itertools.groupby(
        sorted(samples, key=lambda r: -r.score), lambda r: r.score
    ):
        gain += sum(negative_count if r.label else -positive_count for r in group)
        thresholds.append(score)
        best = max(best, (gain, score))
    lowest_pass = best[1]
    highest_fail = next((score for score in thresholds if score < lowest_pass), None)
    if highest_fail is None:
        return lowest_pass
    middle = (lowest_pass + highest_fail) / 2
    rounded = (round(middle, precision) for precision in range(2, 7))
    return next(
        (threshold for threshold in rounded if highest_fail < threshold <= lowest_pass), lowest_pass
    )


def _cross_validate(samples: Sequence[LabeledScore]) -> list[LabeledScore]:
    """Recompute each sample's `passed` with the threshold fitted to the other folds' cases."""
    failing = {r.case for r in samples if not r.label}
    cases = sorted(shuffle_by_hash({r.case for r in samples}, 0), key=failing.__contains__)
    fold_of = {case: index % FOLD_COUNT for index, case in enumerate(cases)}
    thresholds = [
        find_best_threshold([r for r in samples if fold_of[r.case] != f]) for f in range(FOLD_COUNT)
    ]
    return [r._replace(passed=r.score >= thresholds[fold_of[r.case]]) for r in samples]


def _compute_case_interval(values: Sequence[tuple[str, bool]]) -> Interval | None:
    """Return the interval of the fraction of true `values`, weighting each case equally."""
    cases: dict[str, list[bool]] = {}
    for case, value in values:
        cases.setdefault(case, []).append(value)
    return compute_mean_interval([compute_mean(case_values) for case_values in cases.values()])
