"""One evaluation's intervals and repeats. A case counts once, however many results it has."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from eval_pipeline.model import Result
from eval_pipeline.model.statistics import ALPHA, FlakyCase, Interval, MetricSummary, Repeats
from eval_pipeline.model.verdict import CaseOutcome
from eval_pipeline.stats.intervals import compute_bound, compute_mean, compute_mean_interval
from eval_pipeline.stats.reliability import compute_pass_all_by_k, compute_pass_all_intervals

Outcomes = Mapping[str, Sequence[CaseOutcome]]
"""One agent's outcome on each repeat, by case."""


def compute_score_interval(agents: Sequence[Outcomes]) -> Interval | None:
    """Return the 95% interval of the lowest agent score. Unknown outcomes widen both bounds.

    Returns None if no outcome is known or an agent has fewer than two cases.
    """
    has_known_outcome = any(
        o != "unknown" for cases in agents for outcomes in cases.values() for o in outcomes
    )
    if not has_known_outcome or any(len(cases) < 2 for cases in agents):
        return None
    lows, highs = [], []
    for cases in agents:
        worst = [outcomes.count("passed") / len(outcomes) for outcomes in cases.values()]
        best = [1 - outcomes.count("failed") / len(outcomes) for outcomes in cases.values()]
        lows.append(compute_bound(worst, 0.0, ALPHA / 2))
        # Bonferroni correction: the minimum upper bound is too low if any one of them is.
        highs.append(compute_bound(best, 1.0, 1 - ALPHA / 2 / len(agents)))
    return Interval(min(lows), min(highs))


class MetricAccumulator:
    """Each case's pass rate and mean score, by agent and metric, over scored results."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, str], tuple[array[float], array[float]]] = defaultdict(
            lambda: (array("d"), array("d"))
        )

    def add_results(self, results: Iterable[Result]) -> None:
        """Add `results`. All results of a case must be added in one call."""
        scored: dict[tuple[str, str], list[Result]] = defaultdict(list)
        for result in results:
            if result.score is not None:
                scored[result.trial.agent, result.metric].append(result)
        for key, group in scored.items():
            cases = [result.trial.case for result in group]
            rates, means = self._values[key]
            rates.extend(_average_by_case(cases, [float(r.status == "PASS") for r in group]))
            means.extend(_average_by_case(cases, [r.score or 0.0 for r in group]))

    def build_summaries(self, *, intervals: bool) -> tuple[MetricSummary, ...]:
        """Return the pass rate and mean score for each agent and metric."""
        summaries = []
        for (agent, metric), (rates, means) in sorted(self._values.items()):
            rate_interval = mean_interval = None
            if intervals:
                rate_interval = compute_mean_interval(rates)
                mean_interval = rate_interval if means == rates else compute_mean_interval(means)
            rate, mean = compute_mean(rates), compute_mean(means)
            summaries.append(
                MetricSummary(agent, metric, len(rates), rate, mean, rate_interval, mean_interval)
            )
        return tuple(summaries)


def _average_by_case(cases: Sequence[str], values: list[float]) -> list[float]:
    if len(set(cases)) == len(cases):
        return values
    grouped: dict[str, list[float]] = defaultdict(list)
    for case, value in zip(cases, values, strict=True):
        grouped[case].append(value)
    return list(map(compute_mean, grouped.values()))


def summarize_repeats(agent: str, cases: Outcomes, k: int, *, intervals: bool = True) -> Repeats:
    """Return pass@k, pass^k and the flaky cases of `agent`, which ran each case `k` times."""
    tallies = [
        FlakyCase(case_id, outcomes.count("passed"), outcomes.count("failed"))
        for case_id, outcomes in cases.items()
    ]
    flaky = [tally for tally in tallies if tally.passed and tally.failed]
    pass_counts, fail_counts = [t.passed for t in tallies], [t.failed for t in tallies]
    return Repeats(
        agent,
        k,
        pass_at_k=compute_mean([tally.passed > 0 for tally in tallies]),
        pass_all_k=compute_mean([tally.passed == k for tally in tallies]),
        flaky=tuple(sorted(flaky, key=lambda tally: -tally.failed)),
        unknown=sum(outcomes.count("unknown") for outcomes in cases.values()),
        pass_all_by_k=compute_pass_all_by_k(pass_counts, k),
        pass_all_intervals=(
            compute_pass_all_intervals(pass_counts, fail_counts, k) if intervals else ()
        ),
    )
