"""Early stopping: the sampling order of cases, and the verdict that a sample supports."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from eval_pipeline.model.statistics import Interval
from eval_pipeline.model.verdict import CaseOutcome, Outcome

ERROR_PROBABILITY = 0.005  # of a false pass, and separately of a false failure
CONFIDENCE = 1 - 2 * ERROR_PROBABILITY
MIN_ROUND_SIZE = 12


def shuffle_by_hash(cases: Iterable[str], seed: int) -> list[str]:
    """Sort `cases` by seeded hash, which gives the same order on any machine and release."""
    return sorted(cases, key=lambda case: hash_case_id(case, seed))


def hash_case_id(case_id: str, seed: int) -> bytes:
    """Return the sort key of `shuffle_by_hash`."""
    return hashlib.sha256(f"{seed}:{case_id}".encode()).digest()


def iter_rounds(case_count: int, finished_count: int = 0) -> Iterator[slice]:
    """Yield slices of cases to run concurrently. Rounds grow, to limit both waste and waiting.

    `finished_count` cases were sampled before these `case_count`.
    """
    start = 0
    while start < case_count:
        stop = min(case_count, start + max(MIN_ROUND_SIZE, (finished_count + start) // 8))
        yield slice(start, stop)
        start = stop


@dataclass
class AgentSample:
    """One agent's sampled cases in order, each as the fraction of repeats passed and failed."""

    population: int
    passed: list[float] = field(default_factory=list)
    failed: list[float] = field(default_factory=list)  # an unknown repeat counts in neither
    answered: bool = False

    def add_case(self, repeats: Sequence[CaseOutcome], answered: bool) -> None:
        self.passed.append(repeats.count("passed") / len(repeats))
        self.failed.append(repeats.count("failed") / len(repeats))
        self.answered |= answered

    def compute_interval(self, agent_count: int = 1) -> Interval:
        from eval_pipeline.stats.betting import compute_lower_bound

        if not self.passed:
            return Interval(0.0, 1.0)
        low = compute_lower_bound(self.passed, self.population, ERROR_PROBABILITY)
        high = 1 - compute_lower_bound(
            self.failed, self.population, ERROR_PROBABILITY / agent_count
        )
        return Interval(min(low, high), max(low, high))

    def supports_outcome(self, outcome: Outcome, threshold: float, risk: float) -> bool:
        from eval_pipeline.stats.betting import is_mean_above

        if not self.passed:
            return False
        if outcome == "failed":
            return bool(is_mean_above(self.failed, self.population, 1 - threshold, risk)[-1])
        if len(self.passed) == self.population:
            return self.answered and sum(self.passed) >= self.population * threshold - 1e-9
        return bool(is_mean_above(self.passed, self.population, threshold, risk)[-1])


def decide_from_samples(agents: Sequence[AgentSample], threshold: float) -> Outcome | None:
    """Return the verdict that the full run would give, or None if the samples do not decide it."""
    if not any(agent.answered for agent in agents):
        return None
    # Any agent can fail the suite, so that error probability is divided among them. A false pass
    # requires an error in the test of one agent below the threshold, so it needs no correction.
    if any(
        agent.supports_outcome("failed", threshold, ERROR_PROBABILITY / len(agents))
        for agent in agents
    ):
        return "failed"
    return (
        "passed"
        if all(agent.supports_outcome("passed", threshold, ERROR_PROBABILITY) for agent in agents)
        else None
    )
