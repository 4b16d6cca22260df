"""Judges regressions that cannot be confirmed, because their trials cannot be run again.

If the agent is unchanged, a case flips in each direction with equal probability, which is at most
1/4. Few flips therefore rarely all point one way, although a test that conditions on their number
cannot show it. The worst case is a handful of cases that each pass half the time.
The counts for `failed` use at most the half of ALPHA that the paired test leaves.
"""

from eval_pipeline.model.verdict import Outcome

MIN_SUSPECT_COUNT, MIN_FAILING_COUNT = 3, 5
REGRESSIONS_PER_IMPROVEMENT = 2


def get_flip_outcome(regressed_count: int, improved_count: int) -> Outcome:
    """Return the best verdict, given the cases that went from always passing to never.

    `improved_count` includes every case whose pass rate rose.
    """
    if regressed_count >= MIN_FAILING_COUNT + REGRESSIONS_PER_IMPROVEMENT * improved_count:
        return "failed"
    is_suspect = regressed_count >= MIN_SUSPECT_COUNT and not improved_count
    return "inconclusive" if is_suspect else "passed"
