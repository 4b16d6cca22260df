"""The rules that judge regressed cases: the confirmation test, flip counts or a limit."""

from collections.abc import Sequence

from msgspec.structs import replace

from eval_pipeline.model import Suite
from eval_pipeline.model.statistics import SCORE, Comparison, Confirmation, Flip
from eval_pipeline.model.suite import RECORDED_DRIVER
from eval_pipeline.stats.case_trials import TrialTally
from eval_pipeline.stats.comparison_side import ComparisonSide
from eval_pipeline.stats.confirmation import CONFIRMATION_TRIAL_COUNT, compute_p_value_bounds
from eval_pipeline.stats.flip_counts import get_flip_outcome
from eval_pipeline.stats.formatting import format_count, format_name_list, format_p_value
from eval_pipeline.stats.pairing import pair_results

RECORDED_CAVEAT = (
    "recorded replies cannot be run again to confirm a regression, so a few regressed "
    "cases can pass; --max-regressions 0 fails on any"
)
_MIN_FAILING_REGRESSION_COUNT = 2  # the fewest confirmed regressions that fail a stable agent


def list_confirmable_agents(suite: Suite) -> list[str]:
    """Return the names of the agents to which the confirmation test applies."""
    if not suite.baseline or suite.margin is not None or suite.max_regressions is not None:
        return []
    return [agent.name for agent in suite.agents if agent.driver != RECORDED_DRIVER]


def apply_confirmation(comparison: Comparison, tally: TrialTally, suite: Suite) -> Comparison:
    """Return `comparison` with the confirmation test of `tally`, which can only be stricter."""
    cases = dict(tally.iter_cases())
    bounds = compute_p_value_bounds(cases.values())
    confirmed_keys = {key for key, case in cases.items() if case.is_confirmed}
    suspected_count = sum(case.is_suspected for case in cases.values())
    flips = [flip for flip in comparison.regressed if not flip.after]
    if not flips and not bounds.is_undecided:
        return comparison
    confirmation = Confirmation(
        trials=max(CONFIRMATION_TRIAL_COUNT, suite.repeats),
        confirmed=tuple(flip for flip in flips if (flip.agent, flip.case) in confirmed_keys),
        flaky=tuple(
            flip
            for flip in flips
            if not ((case := cases.get((flip.agent, flip.case))) and case.is_suspected)
        ),
        p_value=bounds.high,
        is_incomplete=bounds.is_undecided,
    )
    comparison = replace(comparison, confirmation=confirmation)
    if bounds.is_significant:
        reason = (
            f"{format_count(len(confirmed_keys), 'case')} passed in the baseline and failed all "
            f"{confirmation.trials} trials ({_format_case_ids(confirmation.confirmed)}), "
            f"{format_p_value(bounds.high)}"
        )
        return replace(comparison, finding="worse", reason=reason, doubtful=False)
    if confirmation.is_incomplete and not comparison.doubtful:
        reason = (
            f"{format_count(suspected_count, 'case')} passed in the baseline and not in this run, "
            "and trials that would confirm a regression are missing or unknown"
        )
        return replace(comparison, finding="inconclusive", reason=reason, doubtful=True)
    return comparison


def apply_overruled_cases(comparison: Comparison, after: ComparisonSide) -> Comparison:
    """Return `comparison`, made doubtful by regressions that only human labels reveal.

    Further trials cannot clear these, because the judge that missed the failure scores them.
    """
    overruled = [
        flip
        for flip in comparison.regressed
        if not flip.after and (flip.agent, flip.case) in after.overruled
    ]
    confirmation = comparison.confirmation
    confirmed = confirmation.confirmed if confirmation else ()
    if not overruled or len({*overruled, *confirmed}) < _MIN_FAILING_REGRESSION_COUNT:
        return comparison
    reason = (
        f"human labels fail {format_count(len(overruled), 'case')} that passed in the baseline "
        f"({_format_case_ids(overruled)}), which further trials by the same judge cannot clear; "
        "--max-regressions sets how many to accept"
    )
    return replace(
        comparison,
        finding="inconclusive",
        reason=reason,
        doubtful=True,
        confirmation=confirmation and replace(confirmation, is_incomplete=False),
    )


def apply_flip_counts(comparison: Comparison, confirmable_agents: Sequence[str]) -> Comparison:
    """Return `comparison` with the other agents' flips judged, which can only make it stricter."""
    regressed, improved = (
        [flip for flip in flips if flip.agent not in confirmable_agents]
        for flips in (comparison.regressed, comparison.improved)
    )
    if not regressed:
        return comparison
    regressed = [flip for flip in regressed if (flip.before, flip.after) == (1, 0)]
    improved_count = len(improved)
    outcome = get_flip_outcome(len(regressed), improved_count)
    reason = (
        f"{format_count(len(regressed), 'case')} regressed ({_format_case_ids(regressed)}) and "
        f"{improved_count or 'none'} improved"
    )
    if outcome == "failed":
        return replace(comparison, finding="worse", reason=reason, doubtful=False)
    if outcome == "inconclusive":
        reason += (
            ", and recorded replies cannot be run again to confirm it; "
            "--max-regressions sets how many to accept"
        )
        return replace(comparison, finding="inconclusive", reason=reason, doubtful=True)
    return replace(comparison, caveats=(*comparison.caveats, RECORDED_CAVEAT))


def apply_regression_limit(
    comparison: Comparison, before: ComparisonSide, after: ComparisonSide, limit: int
) -> Comparison:
    """Return `comparison` decided by whether any agent has more than `limit` regressed cases.

    The limit replaces the significance tests. A margin, if there is one, must also be met.
    """
    comparison = replace(comparison, max_regressions=limit)
    flips = max(
        ([flip for flip in comparison.regressed if flip.agent == name] for name in after.agents),
        key=len,
    )
    regressed = f"{format_count(len(flips), 'case')} regressed"
    if len(flips) > limit:
        reason = f"{regressed} ({_format_case_ids(flips)}), over the limit of {limit}"
        return replace(comparison, finding="worse", reason=reason, doubtful=False)
    if comparison.margin is not None and (comparison.finding == "worse" or comparison.doubtful):
        return comparison
    if after.unknown_count and _count_possible_regressions(before, after) > limit:
        unknown = format_count(after.unknown_count, "unknown case")
        reason = f"{regressed}, and {unknown} could exceed the limit of {limit}"
        return replace(comparison, finding="inconclusive", reason=reason, doubtful=True)
    if comparison.finding == "better":
        return comparison
    reason = f"{regressed}, within the limit of {limit}"
    return replace(comparison, finding="no worse", reason=reason, doubtful=False)


def _count_possible_regressions(before: ComparisonSide, after: ComparisonSide) -> int:
    """Return the most regressed cases of any agent, if every unknown trial had failed."""
    counts = [
        sum(new < old for old, new in cases.values())
        for (_, measure), cases in pair_results(before, after, at_worst=True).items()
        if measure == SCORE
    ]
    return max(counts, default=0)


def _format_case_ids(flips: Sequence[Flip]) -> str:
    return format_name_list(list(dict.fromkeys(flip.case for flip in flips)))
