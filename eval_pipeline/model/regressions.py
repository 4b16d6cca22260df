"""Whether a passed evaluation may become the next baseline."""

from eval_pipeline.model.statistics import Comparison


def has_regressed(comparison: Comparison) -> bool:
    """Return whether a run lost cases in a way that noise does not explain, even if it passed.

    As the next baseline, such a run would let a suite lose a few cases in every run.
    """
    if comparison.max_regressions is not None:
        return bool(comparison.regressed)
    if confirmation := comparison.confirmation:
        flaky_count = len(confirmation.flaky)
        return sum(not flip.after for flip in comparison.regressed) - flaky_count > flaky_count
    return bool(comparison.regressed) and not comparison.improved
