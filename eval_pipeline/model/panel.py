"""Aggregation of a panel's judgements into one result."""

from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

from msgspec.structs import replace

from eval_pipeline.model.base import Frozen
from eval_pipeline.model.result import SKIPPED, Judgement, Score, Status
from eval_pipeline.model.score_format import format_score, format_threshold
from eval_pipeline.model.suite import Strategy
from eval_pipeline.model.transcript import Failure


class Vote(Frozen, frozen=True):
    """The panel's outcome against one reference."""

    status: Status
    score: float | None
    reason: str
    judgements: Sequence[Judgement]


def aggregate_judgements(
    judgements: Sequence[Judgement], size: int, strategy: Strategy, threshold: float
) -> Vote:
    """Combine the `judgements` of a panel of `size` judges by `strategy`.

    The status is ERROR if a missing score could change it.
    """
    if size == 1 and judgements and isinstance(sole_outcome := judgements[0].outcome, Score):
        status: Status = "PASS" if sole_outcome.value >= threshold else "FAIL"
        return Vote(status, sole_outcome.value, sole_outcome.reason, judgements)

    judgements = sorted(judgements, key=lambda judgement: judgement.judge or "")
    outcomes = [judgement.outcome for judgement in judgements]
    reasons = "\n".join(_describe_judgement(j, size > 1, threshold) for j in judgements)
    # Converted from decimal text, so that 0.6 and 0.8 average to exactly 0.7.
    scores = [Fraction(repr(o.value)) for o in outcomes if isinstance(o, Score)]
    if not scores:
        skipped = outcomes and all(isinstance(o, Failure) and o.kind == SKIPPED for o in outcomes)
        return Vote("SKIPPED" if skipped else "ERROR", None, reasons or "not scored", judgements)

    exact_threshold, missing_count = Fraction(repr(threshold)), size - len(scores)
    worst = _meets_threshold(scores + [Fraction(0)] * missing_count, strategy, exact_threshold)
    best = _meets_threshold(scores + [Fraction(1)] * missing_count, strategy, exact_threshold)
    if worst != best:
        tally = f"{len(scores)} of {size} judges scored ({strategy})"
        return Vote("ERROR", None, f"{tally}; the rest could change it\n{reasons}", judgements)
    score = float(max(scores) if strategy == "max" else sum(scores) / len(scores))
    tally = describe_vote(judgements, size, strategy, score, threshold)
    return Vote("PASS" if worst else "FAIL", score, f"{tally}\n{reasons}", judgements)


def describe_vote(
    judgements: Sequence[Judgement], size: int, strategy: Strategy, score: float, threshold: float
) -> str:
    """Return one line with the vote of a panel of `size` judges, and what `strategy` requires.

    `score` is the panel's score. For one judge, the line only compares it with `threshold`.
    """
    limit = format_threshold(threshold)
    comparison = f"{format_score(score, threshold)}, needs {limit}"
    if size < 2:
        return f"scored {comparison}"
    scores = [j.outcome.value for j in judgements if isinstance(j.outcome, Score)]
    pass_count = sum(value >= threshold for value in scores)
    vote = f"{pass_count} of {size} judges gave {limit} or more"
    if strategy == "majority_vote":
        required_count = size // 2 + 1
        qualifier = "only " if 0 < pass_count < required_count else ""
        line = f"{qualifier}{vote}, needs {required_count}"
    else:
        line = f"{'highest' if strategy == 'max' else 'mean'} score {comparison}; {vote}"
    return f"{line} ({size - len(scores)} gave no score)" if len(scores) < size else line


def select_best_vote(votes: Sequence[Vote]) -> Vote:
    """Select among references: the first PASS, ERROR or SKIPPED in that order, else top score."""
    for status in ("PASS", "ERROR", "SKIPPED"):
        for candidate in votes:
            if candidate.status == status:
                return candidate
    best = max(votes, key=lambda candidate: candidate.score or 0)
    return replace(best, reason="\n".join(candidate.reason for candidate in votes))


def sum_costs(judgements: Sequence[Judgement]) -> Decimal | None:
    """Return the total cost of `judgements`, or None if any is unpriced."""
    costs = [judgement.cost for judgement in judgements if judgement.cost is not None]
    return sum(costs, Decimal(0)) if len(costs) == len(judgements) else None


def _meets_threshold(scores: list[Fraction], strategy: Strategy, threshold: Fraction) -> bool:
    if strategy == "max":
        return max(scores) >= threshold
    if strategy == "average":
        return sum(scores) >= threshold * len(scores)
    return 2 * sum(score >= threshold for score in scores) > len(scores)


def _describe_judgement(judgement: Judgement, include_judge: bool, threshold: float) -> str:
    outcome = judgement.outcome
    if isinstance(outcome, Score):
        return f"{judgement.judge} ({format_score(outcome.value, threshold)}): {outcome.reason}"
    text = outcome.message if outcome.kind == SKIPPED else str(outcome)
    return f"{judgement.judge}: {text}" if include_judge else text
