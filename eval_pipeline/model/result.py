"""Scores, judgements and results."""

from decimal import Decimal
from typing import Literal

from eval_pipeline.model.base import Frozen
from eval_pipeline.model.case import DEFAULT_METRIC_THRESHOLD
from eval_pipeline.model.endpoint import Usage
from eval_pipeline.model.transcript import Failure, Trial

Status = Literal["PASS", "FAIL", "ERROR", "SKIPPED"]
SKIPPED = "Skipped"
"""The kind of failure that gives a SKIPPED result instead of an ERROR."""

SCORING_VERSION = 1
"""Stored with each judgement, to identify scores that were computed under earlier rules."""


class Score(Frozen, frozen=True, tag=True):
    """A metric's score for one sample.

    Args:
        value: From 0 to 1.
        reason: The explanation that reports display.

    Raises:
        ValueError: `value` is outside that range.
    """

    value: float
    reason: str = ""

    def __post_init__(self) -> None:
        if not 0 <= self.value <= 1:
            raise ValueError(f"a score must be between 0 and 1, not {self.value!r}")


class Judgement(Frozen, frozen=True, tag=True):
    """One judge's, or one rule's, outcome for one metric of one transcript."""

    transcript: str
    turn: str | None
    metric: str
    outcome: Score | Failure
    judge: str | None = None  # None: a rule
    reference: int = 0  # which expected response was compared
    seconds: float = 0.0
    usage: Usage = Usage()
    embedding_tokens: int = 0
    cost: Decimal | None = Decimal(0)  # None: unpriced
    reused: bool = False
    scoring_version: int = 0  # SCORING_VERSION when it was computed


class JudgeResult(Frozen, frozen=True):
    """What the judges concluded about a result that has a human label."""

    status: Status
    reason: str
    score: float | None


class Result(Frozen, frozen=True):
    """The judgements of one metric on one turn, or on the conversation if `turn` is None."""

    trial: Trial
    turn: str | None
    metric: str
    status: Status
    reason: str
    score: float | None = None
    threshold: float | None = None
    judgements: tuple[Judgement, ...] = ()  # the judges' votes behind the score; none for a rule
    seconds: float = 0.0  # seconds, usage, tokens and cost are summed over all references tried
    usage: Usage = Usage()
    embedding_tokens: int = 0
    cost: Decimal | None = Decimal(0)
    unusable_reply: bool = False
    judge_result: JudgeResult | None = None  # set if a human label decided `status`

    @property
    def judge_status(self) -> Status:
        """The status without any human label."""
        return (self.judge_result or self).status

    @property
    def passing_score(self) -> float:
        return DEFAULT_METRIC_THRESHOLD if self.threshold is None else self.threshold
