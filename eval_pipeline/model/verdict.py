"""The verdict, and the rule that derives it from case outcomes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import datetime
from decimal import ROUND_HALF_UP, Decimal
from fractions import Fraction
from typing import Literal

from msgspec.structs import replace

from eval_pipeline.model.base import Frozen
from eval_pipeline.model.labels import LabelSummary
from eval_pipeline.model.requirements import RequiredCases, TagScore
from eval_pipeline.model.result import Result
from eval_pipeline.model.score_format import format_rate
from eval_pipeline.model.statistics import (
    Agreement,
    Comparison,
    Estimate,
    Interval,
    MetricSummary,
    Rank,
    Repeats,
)
from eval_pipeline.model.stop_reason import StopKind
from eval_pipeline.model.transcript import Trial

Outcome = Literal["passed", "failed", "inconclusive"]
CaseOutcome = Literal["passed", "failed", "unknown"]


class Counts(Frozen, frozen=True):
    passed: int = 0
    failed: int = 0
    unknown: int = 0

    @classmethod
    def from_outcomes(cls, outcomes: Iterable[CaseOutcome]) -> Counts:
        counts = Counter(outcomes)
        return cls(counts["passed"], counts["failed"], counts["unknown"])

    @property
    def total(self) -> int:
        return self.passed + self.failed + self.unknown

    @property
    def score(self) -> Fraction:
        return Fraction(self.passed, self.total or 1)

    @property
    def best_possible(self) -> Fraction:
        return Fraction(self.passed + self.unknown, self.total or 1)


class AgentScore(Frozen, frozen=True):
    agent: str
    cases: Counts
    answered: int
    interval: Interval | None = None  # of its score
    estimate: float | None = None  # its score on the sample, if the run stopped early

    @property
    def score(self) -> float:
        return float(self.cases.score) if self.estimate is None else self.estimate


class Spend(Frozen, frozen=True):
    """What the priced calls cost, and how many calls had no price."""

    usd: Decimal = Decimal(0)
    unpriced: int = 0
    input_tokens: int = 0
    output_tokens: int = 0


class Latency(Frozen, frozen=True):
    """Seconds, over the replies that were fetched."""

    median: float
    p95: float
    max: float


class Verdict(Frozen, frozen=True):
    """The outcome of a finished evaluation, with its reason, counts, costs and statistics."""

    outcome: Outcome
    reason: str
    score: float
    threshold: str
    cases: Counts
    agents: tuple[AgentScore, ...]
    finished_at: datetime
    collected_at: datetime | None = None  # when the oldest transcript began
    stopped: str | None = None  # why the work ended early
    unplanned: tuple[str, ...] = ()  # cases that have no metric
    truncated: int = 0  # replies cut off at the token limit
    agent_spend: Spend = Spend()
    judge_spend: Spend = Spend()
    simulator_spend: Spend = Spend()
    latency: Latency | None = None
    interval: Interval | None = None  # of the score; None for a single case or an estimate
    metrics: tuple[MetricSummary, ...] = ()
    repeats: tuple[Repeats, ...] = ()  # for each agent, if the cases were repeated
    baseline: Comparison | None = None
    ranking: tuple[Rank, ...] = ()  # if there are several agents
    estimate: Estimate | None = None  # if set, the cases left out count as unknown in `cases`
    agreement: Agreement | None = None  # if a panel scored anything
    not_applicable: dict[str, tuple[str, ...]] = {}  # by metric, cases that reported no contexts
    stop_kind: StopKind | None = None  # set with `stopped`, which is only for display
    stop_failure_kind: str | None = None  # see `StopReason.failure_kind`
    has_stale_replies: bool = False  # a pass was withheld because the replies may be outdated

    @property
    def spends(self) -> tuple[Spend, ...]:
        """The spending of every role, whose sum is the evaluation's cost."""
        return self.agent_spend, self.judge_spend, self.simulator_spend

    required: RequiredCases | None = None  # if any case is required
    tags: tuple[TagScore, ...] = ()  # for each tag that has a threshold, and each agent
    labels: LabelSummary | None = None  # if human labels decided any result

    @property
    def needs_confirmation_trials(self) -> bool:
        """Whether missing confirmation trials prevent a pass."""
        confirmation = self.baseline and self.baseline.confirmation
        return bool(confirmation and confirmation.is_incomplete)

    @property
    def has_unknown_trials(self) -> bool:
        """Whether a resume has a trial to run or to score."""
        return bool(self.cases.unknown) or self.needs_confirmation_trials

    @property
    def score_text(self) -> str:
        return format_four_decimals(self.score)

    @property
    def display_score(self) -> str:
        """`score_text`, with more decimals if rounding would move it across the threshold."""
        return format_rate(self.score, self.threshold, 4)


def restrict_outcome(verdict: Verdict, best_outcome: Outcome, reason: str) -> Verdict:
    """Return `verdict` with at best `best_outcome`, and with `reason` if that is its outcome."""
    if best_outcome == verdict.outcome:
        return replace(verdict, reason=f"{verdict.reason}; also, {reason}")
    if best_outcome == "passed" or verdict.outcome == "failed":
        return verdict
    return replace(verdict, outcome=best_outcome, reason=f"{verdict.reason}, but {reason}")


def format_four_decimals(score: float) -> str:
    """Round half up to four decimals, as the EvalSuite status does: 1/32 is 0.0313."""
    return str(Decimal(score).quantize(Decimal("0.0001"), ROUND_HALF_UP))


def get_case_outcome(results: Sequence[Result]) -> CaseOutcome:
    """Return `failed` on any FAIL or unusable reply, `passed` if all pass, else `unknown`."""
    outcome: CaseOutcome = "passed" if results else "unknown"
    for result in results:
        if result.status == "FAIL" or result.unusable_reply:
            return "failed"
        if result.status != "PASS":
            outcome = "unknown"
    return outcome


def group_by_trial(results: Iterable[Result]) -> dict[Trial, list[Result]]:
    grouped: dict[Trial, list[Result]] = {}
    for result in results:
        grouped.setdefault(result.trial, []).append(result)
    return grouped


def decide_outcome(
    agents: Sequence[AgentScore], threshold: str, repeats: int = 1
) -> tuple[Outcome, str]:
    """Return the outcome and its reason, comparing scores with `threshold` as exact fractions.

    `repeats` is the number of tries of each case, which the reason reports.
    """
    if not agents:
        return "inconclusive", "the suite has no case with a metric"
    if not any(agent.answered for agent in agents):
        return "inconclusive", "no case was answered"
    exact_threshold = Fraction(threshold)

    def describe_counts(agent: AgentScore) -> str:
        subject = f"{agent.agent} passed" if len(agents) > 1 else "passed"
        counts = f"{subject} {agent.cases.passed} of {agent.cases.total}"
        if repeats == 1:
            return f"{counts} cases"
        case_count = agent.cases.total // repeats
        return f"{counts} tries of {case_count} case{'' if case_count == 1 else 's'}"

    lowest_ceiling = min(agents, key=lambda agent: agent.cases.best_possible)
    if lowest_ceiling.cases.best_possible < exact_threshold:
        return "failed", f"{describe_counts(lowest_ceiling)}, short of the threshold {threshold}"
    if unanswered := [agent.agent for agent in agents if not agent.answered]:
        return "inconclusive", f"{', '.join(unanswered)} answered no case"
    weakest = min(agents, key=lambda agent: agent.cases.score)
    if weakest.cases.score >= exact_threshold:
        return "passed", f"{describe_counts(weakest)}, which meets the threshold {threshold}"
    return "inconclusive", (
        f"{describe_counts(weakest)}; the {weakest.cases.unknown} unknown "
        f"could still raise the score to the threshold {threshold}"
    )
