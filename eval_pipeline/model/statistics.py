"""A verdict's statistics. They contain ids and numbers only, never an agent's text."""

from typing import Literal

from eval_pipeline.model.base import Frozen

ALPHA = 0.05
"""The significance level of tests. Intervals have a confidence of 1 - ALPHA."""
LAST_PASSED = "last-passed"
SCORE = "score"
"""The name of the case pass rate in lists that also contain metric ids."""

Finding = Literal["better", "worse", "no worse", "inconclusive"]


class Interval(Frozen, frozen=True):
    """The bounds of a confidence interval."""

    low: float
    high: float

    def __str__(self) -> str:
        precision = 2 if self.high - self.low >= 0.02 else 3  # 0.998 must not print as 1.00
        return f"{self.low:z.{precision}f} to {self.high:z.{precision}f}"


class MetricSummary(Frozen, frozen=True):
    """One agent on one metric, over the results that have a score. Each case counts once."""

    agent: str
    metric: str
    cases: int
    pass_rate: float
    mean: float
    pass_interval: Interval | None = None  # both are None for a single case
    mean_interval: Interval | None = None


class FlakyCase(Frozen, frozen=True):
    """A case that both passed and failed, with the number of trials of each outcome."""

    case: str
    passed: int
    failed: int


class Repeats(Frozen, frozen=True):
    """One agent over `k` repeats of each case. An unknown outcome does not count as a pass."""

    agent: str
    k: int
    pass_at_k: float  # the fraction of cases that passed at least once
    pass_all_k: float  # pass^k: the fraction that passed every time
    flaky: tuple[FlakyCase, ...] = ()
    unknown: int = 0  # trials; if nonzero, all fractions are lower bounds
    pass_all_by_k: tuple[float, ...] = ()  # pass^1 to pass^k
    pass_all_intervals: tuple[Interval, ...] = ()  # of each; empty for one case or an estimate


class Difference(Frozen, frozen=True):
    """A paired test of the score, or of one metric's mean, over the cases that both sides have."""

    agent: str
    measure: str  # SCORE or a metric's id
    cases: int
    before: float
    after: float
    finding: Finding
    p_value: float  # two-sided, corrected for the other differences tested with it
    interval: Interval | None = None  # of `change`

    @property
    def change(self) -> float:
        return self.after - self.before


class Flip(Frozen, frozen=True):
    """A case whose fraction of passing repeats changed."""

    agent: str
    case: str
    before: float
    after: float


class Confirmation(Frozen, frozen=True):
    """The test of the cases that passed in the baseline and then failed, by further trials."""

    trials: int  # of the later agent on each such case, including those that count in the score
    confirmed: tuple[Flip, ...]  # failed every trial
    flaky: tuple[Flip, ...]  # passed a further trial
    p_value: float  # one-sided; an upper bound if some trials did not run
    is_incomplete: bool = False  # missing or unknown trials could change the finding


class Comparison(Frozen, frozen=True):
    """An evaluation against an earlier one."""

    baseline: str | None  # its id or file; None if `last-passed` found none
    finding: Finding
    reason: str
    margin: float | None = None
    differences: tuple[Difference, ...] = ()
    regressed: tuple[Flip, ...] = ()
    improved: tuple[Flip, ...] = ()
    caveats: tuple[str, ...] = ()  # how the cases, metrics or judges differ between the two
    doubtful: bool = False  # the finding is inconclusive and prevents a `passed` verdict
    removed: tuple[str, ...] = ()  # the ids of the cases that only the baseline scored
    removed_failing: tuple[str, ...] = ()  # those of `removed` that failed in the baseline
    confirmation: Confirmation | None = None
    max_regressions: int | None = None


class Rank(Frozen, frozen=True):
    """`place` is 1 plus the number of agents that are significantly better than `agent`."""

    agent: str
    place: int
    score: float
    better_than: tuple[str, ...] = ()
    # Its pass rate minus that of the first agent, over the cases with a known outcome for both.
    difference: float | None = None
    difference_interval: Interval | None = None


class Estimate(Frozen, frozen=True):
    """The run stopped early, so the score is that of a random sample of the cases."""

    sampled: int  # cases
    planned: int
    interval: Interval  # of the score that the whole run would have had
    confidence: float
    seed: int  # of the sampling order


class JudgePair(Frozen, frozen=True):
    """The agreement of the judges `first` and `second`. `results` counts what both scored."""

    first: str
    second: str
    results: int
    agreement: float
    kappa: float | None = None  # None: too few results, or all votes are identical


class Dispute(Frozen, frozen=True):
    """A result that some judges passed and others failed."""

    agent: str
    repeat: int
    case: str
    turn: str | None
    metric: str
    scores: dict[str, float]  # by judge


class Agreement(Frozen, frozen=True):
    """How often the panel agrees on pass or fail, over the results that two or more scored."""

    results: int
    unanimous: int
    pairs: tuple[JudgePair, ...] = ()
    disputed: tuple[Dispute, ...] = ()  # by descending range of scores
