"""Several agents in one evaluation, ranked by the same paired test as two evaluations."""

import itertools
from collections.abc import Mapping

from msgspec.structs import replace

from eval_pipeline.model.statistics import ALPHA, Rank
from eval_pipeline.stats.intervals import compute_mean, compute_mean_interval
from eval_pipeline.stats.paired import compute_corrected_p_values
from eval_pipeline.stats.summaries import Outcomes


def rank_agents(agents: Mapping[str, Outcomes]) -> tuple[Rank, ...]:
    """Return ranks, best first, of the agents with a known outcome; empty for fewer than two."""
    scores = {
        agent: compute_mean(
            [outcome == "passed" for outcomes in cases.values() for outcome in outcomes]
        )
        for agent, cases in agents.items()
        if any(outcome != "unknown" for outcomes in cases.values() for outcome in outcomes)
    }
    pairs = list(itertools.combinations(scores, 2))
    tests = [_compute_changes(agents[first], agents[second]) for first, second in pairs]
    wins = [
        pair if sum(changes) < 0 else pair[::-1]
        for pair, changes, p in zip(pairs, tests, compute_corrected_p_values(tests), strict=True)
        if p < ALPHA
    ]
    ranks = [
        Rank(
            agent,
            place=1 + sum(loser == agent for _, loser in wins),
            score=score,
            better_than=tuple(loser for winner, loser in wins if winner == agent),
        )
        for agent, score in scores.items()
    ]
    if not pairs:
        return ()
    first, *others = sorted(ranks, key=lambda rank: (rank.place, -rank.score))
    changes_by_pair = dict(zip(pairs, tests, strict=True))

    def add_difference(rank: Rank) -> Rank:
        changes = changes_by_pair.get((first.agent, rank.agent))
        if changes is None:
            changes = [-change for change in changes_by_pair[rank.agent, first.agent]]
        if not changes:
            return rank
        interval = compute_mean_interval(changes, minimum=-1)
        return replace(rank, difference=compute_mean(changes), difference_interval=interval)

    return (first, *map(add_difference, others))


def _compute_changes(first: Outcomes, second: Outcomes) -> list[float]:
    changes = []
    for case, outcomes in first.items():
        pairs = [
            pair
            for pair in zip(outcomes, second.get(case, ()), strict=False)
            if "unknown" not in pair
        ]
        if pairs:
            changes.append(compute_mean([(b == "passed") - (a == "passed") for a, b in pairs]))
    return changes
