"""Two evaluations' results, matched case by case."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from eval_pipeline.model.statistics import SCORE
from eval_pipeline.stats.comparison_side import (
    ComparisonSide,
    ScoreRow,
    TrialRows,
    get_trial_outcome,
)
from eval_pipeline.stats.intervals import compute_mean

PairedValues = dict[str, tuple[float, float]]
"""A measure's value before and after, by case."""


def match_agents(before: Sequence[str], after: Sequence[str]) -> dict[str, str]:
    """Map agent names in `after` to those in `before`. Two single agents match by any name."""
    if len(before) == len(after) == 1:
        return {after[0]: before[0]}
    return {agent: agent for agent in after if agent in before}


def pair_results(
    before: ComparisonSide, after: ComparisonSide, *, at_worst: bool = False
) -> dict[tuple[str, str], PairedValues]:
    """Return paired values by agent and measure, over the results that both sides scored.

    Both values of a case average the same number of results, so noise is symmetric. If `at_worst`,
    an unknown result in `after` counts as 0.
    """
    agents = after.agents
    earlier = match_agents(before.agents, agents)
    # Cases are ordered by their first paired repeat, then as in the suite.
    grouped: dict[tuple[str, str], dict[int, PairedValues]] = defaultdict(lambda: defaultdict(dict))
    interned: dict[tuple[float, float], tuple[float, float]] = {}
    for case_id, case in after.cases.items():
        if old_case := before.cases.get(case_id):
            paired = _pair_trials(old_case.trials, case.trials, earlier, at_worst)
            for key, (repeat, pairs) in paired.items():
                means = compute_mean([old for old, _ in pairs]), compute_mean([n for _, n in pairs])
                grouped[key][repeat][case_id] = interned.setdefault(means, means)
    order = sorted(grouped, key=lambda key: (agents.index(key[0]), key[1] != SCORE, key[1]))
    paired_values = {}
    for key in order:
        first, *others = (cases for _, cases in sorted(grouped.pop(key).items()))
        for cases in others:
            first |= cases
        paired_values[key] = first
    return paired_values


def _pair_trials(
    old_trials: Sequence[TrialRows],
    new_trials: Sequence[TrialRows],
    earlier_agents: Mapping[str, str],
    at_worst: bool,
) -> dict[tuple[str, str], tuple[int, list[tuple[float, float]]]]:
    """Return one case's first paired repeat and its value pairs, by agent and measure."""
    old_rows = {(agent, repeat): rows for agent, repeat, rows in old_trials}
    paired: dict[tuple[str, str], tuple[int, list[tuple[float, float]]]] = {}
    for agent, repeat, rows in new_trials:
        if agent in earlier_agents:
            old = old_rows.get((earlier_agents[agent], repeat), ())
            for measure, values in _iter_value_pairs(old, rows, at_worst):
                paired.setdefault((agent, measure), (repeat, []))[1].append(values)
    return paired


def _iter_value_pairs(
    old: Sequence[ScoreRow], new: Sequence[ScoreRow], at_worst: bool
) -> Iterator[tuple[str, tuple[float, float]]]:
    earlier = {(result.turn, result.metric): result for result in old}
    shared = [(earlier[r.turn, r.metric], r) for r in new if (r.turn, r.metric) in earlier]
    if not shared:
        return
    old_outcome = get_trial_outcome([r for r, _ in shared] + [r for r in old if r.unusable_reply])
    new_outcome = get_trial_outcome([r for _, r in shared] + [r for r in new if r.unusable_reply])
    if old_outcome != "unknown" and (new_outcome != "unknown" or at_worst):
        yield SCORE, (old_outcome == "passed", new_outcome == "passed")
    for first, second in shared:
        if first.score is not None and (
            second.score is not None or (at_worst and new_outcome == "unknown")
        ):
            yield first.metric, (first.score, second.score or 0.0)
