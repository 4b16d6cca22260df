"""Case outcomes by metric, agent and tag. Each breakdown is sorted by ascending pass rate."""

from collections import Counter
from collections.abc import Iterable

from eval_pipeline.model import Counts, Frozen, Verdict
from eval_pipeline.model.score_format import format_rate
from eval_pipeline.model.statistics import Interval
from eval_pipeline.model.verdict import CaseOutcome

type OutcomeCounter[K] = Counter[tuple[K, CaseOutcome]]
"""The number of trials, by group and outcome."""


class BreakdownRow(Frozen, frozen=True):
    name: str
    cases: Counts
    score: str  # a metric's mean score, or an agent's or tag's pass rate
    interval: Interval | None = None
    agent: str | None = None  # set on metric rows if the suite has several agents


def build_metric_rows(
    counter: OutcomeCounter[tuple[str, str]], verdict: Verdict
) -> list[BreakdownRow]:
    """Return one row for each (metric, agent) group of `counter`."""
    summaries = {(summary.metric, summary.agent): summary for summary in verdict.metrics}
    rows = []
    for (metric, agent), counts in _group_counts(counter).items():
        summary = summaries.get((metric, agent))
        mean, interval = (
            (format_rate(summary.mean), summary.mean_interval) if summary else ("-", None)
        )
        agent_name = agent if len(verdict.agents) > 1 else None
        rows.append(BreakdownRow(metric, counts, mean, interval, agent_name))
    return _sort_by_pass_rate(rows)


def build_agent_rows(counter: OutcomeCounter[str], verdict: Verdict) -> list[BreakdownRow]:
    counts = _group_counts(counter)
    return _sort_by_pass_rate(
        BreakdownRow(
            a.agent,
            counts.get(a.agent, Counts()),
            format_rate(a.score, verdict.threshold, 4),
            a.interval,
        )
        for a in verdict.agents
    )


def build_tag_rows(counter: OutcomeCounter[str]) -> list[BreakdownRow]:
    return _sort_by_pass_rate(
        BreakdownRow(tag, counts, format_rate(float(counts.score)))
        for tag, counts in _group_counts(counter).items()
    )


def _group_counts[K](counter: OutcomeCounter[K]) -> dict[K, Counts]:
    return {
        key: Counts(counter[key, "passed"], counter[key, "failed"], counter[key, "unknown"])
        for key, _ in counter
    }


def _sort_by_pass_rate(rows: Iterable[BreakdownRow]) -> list[BreakdownRow]:
    return sorted(rows, key=lambda row: (row.cases.score, row.name, row.agent or ""))
