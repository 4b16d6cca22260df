"""pass^k: the probability that k tries of a case all pass, averaged over the cases."""

from collections import Counter
from collections.abc import Iterator, Sequence

from eval_pipeline.model.statistics import ALPHA, Interval
from eval_pipeline.stats.intervals import compute_bound


def compute_pass_all_by_k(pass_counts: Sequence[int], try_count: int) -> tuple[float, ...]:
    """Return pass^1 to pass^`try_count`, each the mean of C(passes, k) / C(`try_count`, k).

    Args:
        pass_counts: The number of tries that passed, for each case. It must not be empty.
        try_count: The number of planned tries of each case, including the unknown ones.
    """
    case_counts = Counter(pass_counts)
    return tuple(
        sum(subsets[passes] * count for passes, count in case_counts.items())
        / (subsets[try_count] * len(pass_counts))
        for subsets in _iter_subset_counts(set(case_counts), try_count)
    )


def compute_pass_all_intervals(
    pass_counts: Sequence[int], fail_counts: Sequence[int], try_count: int
) -> tuple[Interval, ...]:
    """Return the 95% interval of pass^1 to pass^`try_count`, or none for fewer than two cases.

    An unknown try counts as a failure in the lower bound and as a pass in the upper bound.

    Args:
        pass_counts: The number of tries that passed, for each case.
        fail_counts: The number of tries that failed, for each case.
        try_count: The number of planned tries of each case.
    """
    if len(pass_counts) < 2:
        return ()
    max_pass_counts = [try_count - count for count in fail_counts]
    intervals = []
    for subsets in _iter_subset_counts({*pass_counts, *max_pass_counts}, try_count):
        rates = {passes: count / subsets[try_count] for passes, count in subsets.items()}
        low = compute_bound([rates[passes] for passes in pass_counts], 0.0, ALPHA / 2)
        high = compute_bound([rates[passes] for passes in max_pass_counts], 1.0, 1 - ALPHA / 2)
        intervals.append(Interval(low, high))
    return tuple(intervals)


def _iter_subset_counts(sizes: set[int], try_count: int) -> Iterator[dict[int, int]]:
    """Yield C(size, k) by size, for `sizes` and `try_count`, with k from 1 to `try_count`."""
    counts = dict.fromkeys({*sizes, try_count}, 1)
    for k in range(1, try_count + 1):
        counts = {size: count * (size - k + 1) // k for size, count in counts.items()}
        yield counts
