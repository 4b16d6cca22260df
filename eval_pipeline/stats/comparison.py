"""Tests whether a later evaluation is better or worse than an earlier one."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from eval_pipeline.model import InputError
from eval_pipeline.model.statistics import ALPHA, SCORE, Comparison, Difference, Finding, Flip
from eval_pipeline.model.verdict import Outcome
from eval_pipeline.stats.caveats import iter_caveats
from eval_pipeline.stats.comparison_side import ComparisonSide
from eval_pipeline.stats.formatting import format_count, format_name_list, format_p_value
from eval_pipeline.stats.intervals import compute_mean, compute_mean_interval
from eval_pipeline.stats.paired import (
    CHANGE_EPSILON,
    can_reach_significance,
    compute_corrected_p_values,
)
from eval_pipeline.stats.pairing import PairedValues, pair_results


class _Conclusion(NamedTuple):
    finding: Finding
    reason: str
    doubtful: bool = False

    @property
    def blocks_release(self) -> bool:
        return self.finding == "worse" or self.doubtful


def compare_sides(
    before: ComparisonSide, after: ComparisonSide, margin: float | None = None, alpha: float = ALPHA
) -> Comparison:
    """Compare `after` with `before` by paired tests at significance level `alpha`.

    `margin` is the largest acceptable drop. Raises InputError if the sides share no scored case.
    """
    paired = pair_results(before, after)
    if not paired:
        raise InputError(
            f"{before.name} and {after.name} share no case that both scored on the same metric "
            "for the same agent, so they cannot be compared"
        )
    differences = compute_differences(paired, margin, alpha)
    conclusion = _derive_conclusion(differences, margin, alpha)
    if after.unknown_count and not conclusion.blocks_release:
        worst_case = compute_differences(pair_results(before, after, at_worst=True), margin, alpha)
        if _derive_conclusion(worst_case, margin, alpha).blocks_release:
            reason = f"{format_count(after.unknown_count, 'unknown case')} could hide a regression"
            conclusion = _Conclusion("inconclusive", reason, doubtful=True)
    flips = [
        Flip(agent, case, old, new)
        for (agent, measure), cases in paired.items()
        if measure == SCORE
        for case, (old, new) in cases.items()
        if old != new
    ]
    del paired
    removed_ids = before.list_ids_missing_from(after)
    flips.sort(key=lambda flip: -abs(flip.after - flip.before))
    return Comparison(
        before.name,
        conclusion.finding,
        conclusion.reason,
        margin=margin,
        differences=tuple(differences),
        regressed=tuple(flip for flip in flips if flip.after < flip.before),
        improved=tuple(flip for flip in flips if flip.after > flip.before),
        caveats=(*iter_caveats(before, after), *_explain_intervals_with_zero(differences)),
        doubtful=conclusion.doubtful,
        removed=tuple(removed_ids),
        removed_failing=tuple(filter(before.has_failed_trial, removed_ids)),
    )


def compute_differences(
    paired: dict[tuple[str, str], PairedValues], margin: float | None, alpha: float
) -> list[Difference]:
    """Test each agent and measure in `paired`, with correction for multiple tests."""
    compute_change = functools.cache(lambda pair: pair[1] - pair[0])  # equal pairs share a float
    tests = [list(map(compute_change, cases.values())) for cases in paired.values()]
    differences = []
    for (key, cases), changes, p in zip(
        paired.items(), tests, compute_corrected_p_values(tests, alpha), strict=True
    ):
        before, after = (compute_mean([pair[side] for pair in cases.values()]) for side in (0, 1))
        interval = compute_mean_interval(changes, minimum=-1.0)
        finding: Finding = "inconclusive"
        if p < alpha and after > before + CHANGE_EPSILON:
            finding = "better"
        elif margin is not None and interval and interval.low >= -margin:
            finding = "no worse"
        elif p < alpha and after < before - CHANGE_EPSILON:
            # A significant drop is `worse` only if it also exceeds the margin.
            finding = "worse" if before - after > (margin or 0) else "inconclusive"
        differences.append(Difference(*key, len(cases), before, after, finding, p, interval))
    return differences


def get_gate_outcome(comparison: Comparison) -> Outcome:
    """Return the best verdict that `comparison` allows: `failed` for a regression."""
    if comparison.finding == "worse":
        return "failed"
    return "inconclusive" if comparison.doubtful else "passed"


def find_underpowered(differences: Sequence[Difference], alpha: float) -> list[Difference]:
    """Return the scores with too few cases for any drop to be significant at `alpha`."""
    return [d for d in _select_scores(differences) if not can_reach_significance(d.cases, alpha)]


def _select_scores(differences: Sequence[Difference]) -> Sequence[Difference]:
    return [d for d in differences if d.measure == SCORE] or differences


def _explain_intervals_with_zero(differences: Sequence[Difference]) -> Iterator[str]:
    measures = {
        d.measure: None
        for d in differences
        if d.finding in ("better", "worse") and d.interval and d.interval.low < 0 < d.interval.high
    }
    if measures:
        yield (
            f"the change in {format_name_list([*measures])} is significant "
            "on the shared cases; its interval "
            "still includes 0, because it allows for one more case with the opposite extreme"
        )


def _describe_margin_failure(difference: Difference, margin: float) -> str:
    limit = f"a drop larger than the margin of {margin:g}"
    if difference.interval is None:
        return f"one case cannot exclude {limit}"
    return f"the 95% interval of the change ({difference.interval}) does not exclude {limit}"


def _derive_conclusion(
    differences: Sequence[Difference], margin: float | None, alpha: float
) -> _Conclusion:
    has_multiple_agents = len({difference.agent for difference in differences}) > 1

    def describe_change(difference: Difference) -> str:
        measure = "the score" if difference.measure == SCORE else difference.measure
        agent_suffix = f" of {difference.agent}" if has_multiple_agents else ""
        return (
            f"{measure}{agent_suffix} went from {difference.before:.3f} to {difference.after:.3f} "
            f"over {format_count(difference.cases, 'shared case')}"
        )

    def describe_most_significant(finding: Finding) -> str | None:
        matching = [difference for difference in differences if difference.finding == finding]
        best = min(matching, key=lambda difference: difference.p_value, default=None)
        return f"{describe_change(best)}, {format_p_value(best.p_value)}" if best else None

    if reason := describe_most_significant("worse"):
        return _Conclusion("worse", reason)
    # Only the scores must be within the margin: a metric that few cases use has an interval too
    # wide ever to exclude a larger drop.
    scores = sorted(_select_scores(differences), key=lambda difference: difference.change)
    if margin is None:
        if underpowered := find_underpowered(scores, alpha):
            reason = f"{describe_change(underpowered[0])}, too few to show any difference"
            return _Conclusion(
                "inconclusive", reason, doubtful=underpowered[0].change < -CHANGE_EPSILON
            )
    elif unproven := [d for d in scores if d.finding == "inconclusive"]:
        reason = f"{describe_change(unproven[0])}; {_describe_margin_failure(unproven[0], margin)}"
        return _Conclusion("inconclusive", reason, doubtful=True)
    rise, weakest = describe_most_significant("better"), describe_change(scores[0])
    if rise and scores[0].change >= -CHANGE_EPSILON:
        return _Conclusion("better", rise)
    if margin is not None:
        return _Conclusion("no worse", f"{weakest}; any drop is within the margin of {margin:g}")
    if rise:
        return _Conclusion("inconclusive", f"{rise}, but {weakest}")
    return _Conclusion("inconclusive", f"{weakest}; no difference is statistically significant")
