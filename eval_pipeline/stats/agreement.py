"""Agreement between the judges of a panel."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

from eval_pipeline.model import Result, Score
from eval_pipeline.model.statistics import Agreement, Dispute, JudgePair
from eval_pipeline.stats.intervals import compute_mean

MAX_DISPUTES = 20
MIN_KAPPA_VOTES = 10


class AgreementAccumulator:
    """Counts the judges' votes, and keeps the `MAX_DISPUTES` widest disputes.

    Ties are ordered by the agent's index in `agents`, then by repeat, then as they were added.
    """

    def __init__(self, agents: Sequence[str]) -> None:
        self._agent_indexes = {agent: index for index, agent in enumerate(agents)}
        self._result_count = self._dispute_count = 0
        self._votes: dict[tuple[str, str], Counter[tuple[bool, bool]]] = defaultdict(Counter)
        self._first_positions: dict[tuple[str, str], tuple[int, ...]] = {}
        self._disputes: list[tuple[float, tuple[int, ...], Dispute]] = []

    def add_result(self, result: Result) -> None:
        if len(result.judgements) < 2 or len(scores := get_judge_scores(result)) < 2:
            return
        self._result_count += 1
        trial, threshold = result.trial, result.passing_score
        position = self._agent_indexes[trial.agent], trial.repeat, self._result_count
        passes = {judge: score >= threshold for judge, score in scores.items()}
        for pair in itertools.combinations(sorted(passes), 2):
            self._votes[pair][passes[pair[0]], passes[pair[1]]] += 1
            self._first_positions[pair] = min(position, self._first_positions.get(pair, position))
        if len(set(passes.values())) > 1:
            self._dispute_count += 1
            dispute = Dispute(*trial, result.turn, result.metric, scores)
            negated_spread = min(scores.values()) - max(scores.values())
            bisect.insort(self._disputes, (negated_spread, position, dispute))
            del self._disputes[MAX_DISPUTES:]

    def build_agreement(self) -> Agreement | None:
        """Return how often the judges agree, or None if no result has scores from two judges."""
        if not self._result_count:
            return None
        pairs = []
        for pair in sorted(self._votes, key=lambda pair: (self._first_positions[pair], pair)):
            votes = list(self._votes[pair].elements())
            pairs.append(
                JudgePair(*pair, len(votes), compute_agreement(votes), compute_kappa(votes))
            )
        disputes = tuple(dispute for _, _, dispute in self._disputes)
        unanimous_count = self._result_count - self._dispute_count
        return Agreement(self._result_count, unanimous_count, tuple(pairs), disputes)


def get_judge_scores(result: Result) -> dict[str, float]:
    """Return each judge's score by judge id, without the judges that failed."""
    return {
        judgement.judge: judgement.outcome.value
        for judgement in result.judgements
        if judgement.judge and isinstance(judgement.outcome, Score)
    }


def compute_agreement(votes: Sequence[tuple[bool, bool]]) -> float:
    """Return the fraction of pairs in `votes` whose two votes are equal."""
    return compute_mean([first == second for first, second in votes])


def compute_kappa(votes: Sequence[tuple[bool, bool]]) -> float | None:
    """Return Cohen's kappa, the agreement beyond chance.

    Returns None for fewer than `MIN_KAPPA_VOTES` pairs, or if chance agreement is 1.
    """
    if len(votes) < MIN_KAPPA_VOTES:
        return None
    first, second = (compute_mean([vote[side] for vote in votes]) for side in (0, 1))
    chance = first * second + (1 - first) * (1 - second)
    return (compute_agreement(votes) - chance) / (1 - chance) if chance < 1 else None
