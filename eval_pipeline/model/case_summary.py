"""Aggregates of a sequence of cases, which spare a pass over cases that are not in memory."""

from collections import Counter
from collections.abc import Iterable

from eval_pipeline.model.base import Frozen
from eval_pipeline.model.case import LATENCY_METRIC, WEIGHTED_METRICS, Case
from eval_pipeline.model.case import NOT_CONTAINS_METRIC as NOT_CONTAINS_METRIC

_FORBIDDING_METRICS = frozenset({NOT_CONTAINS_METRIC, *WEIGHTED_METRICS})

AgentNames = tuple[str, ...]
"""The value of `Case.agents`. Empty means the suite's default agents."""


class CaseSummary(Frozen, frozen=True):
    """Aggregates of consecutive cases.

    Attributes:
        case_count: The number of cases, planned or not.
        planned_counts: The number of planned cases for each distinct value of `Case.agents`.
        unplanned_ids: The ids of the cases that have no check, in case order.
        check_counts: The number of checks, by metric id.
        valid_metric_ids: The metrics that have a check without a validation error.
        forbidden_strings: The distinct values of all valid `assert:not_contains` checks.
        has_scripts: Whether any case has a setup, cleanup or verify script.
        has_simulations: Whether any planned case has a simulated user.
    """

    case_count: int = 0
    planned_counts: tuple[tuple[AgentNames, int], ...] = ()
    unplanned_ids: tuple[str, ...] = ()
    check_counts: dict[str, int] = {}
    valid_metric_ids: tuple[str, ...] = ()
    forbidden_strings: tuple[str, ...] = ()
    has_scripts: bool = False
    has_simulations: bool = False

    @property
    def is_timed(self) -> bool:
        return LATENCY_METRIC in self.check_counts


def summarize_cases(cases: Iterable[Case]) -> CaseSummary:
    """Return the summary of `cases`, in one pass."""
    planned_counts: dict[AgentNames, int] = {}
    check_counts: dict[str, int] = {}
    unplanned_ids: list[str] = []
    valid_metric_ids: set[str] = set()
    forbidden_strings: set[str] = set()
    has_scripts = has_simulations = False
    for case in cases:
        checks = case.checks
        has_scripts = has_scripts or bool(case.setup_script or case.cleanup_script)
        for turn in case.turns:
            checks += turn.checks
            has_scripts = has_scripts or bool(turn.verify_script)
        if not checks:
            unplanned_ids.append(case.id)
            continue
        has_simulations = has_simulations or case.simulation is not None
        agent_names = case.agents or ()
        planned_counts[agent_names] = planned_counts.get(agent_names, 0) + 1
        for check in checks:
            check_counts[check.metric] = check_counts.get(check.metric, 0) + 1
            if not check.problem:
                valid_metric_ids.add(check.metric)
                if check.metric in _FORBIDDING_METRICS:
                    forbidden_strings.update(check.list_forbidden_strings())
    return CaseSummary(
        sum(planned_counts.values()) + len(unplanned_ids),
        tuple(planned_counts.items()),
        tuple(unplanned_ids),
        check_counts,
        tuple(sorted(valid_metric_ids)),
        tuple(sorted(forbidden_strings)),
        has_scripts,
        has_simulations,
    )


def merge_case_summaries(summaries: tuple[CaseSummary, ...]) -> CaseSummary:
    """Return the summary of the concatenation of the cases that `summaries` describe."""
    planned_counts: Counter[AgentNames] = Counter()
    check_counts: Counter[str] = Counter()
    for summary in summaries:
        planned_counts.update(dict(summary.planned_counts))
        check_counts.update(summary.check_counts)
    return CaseSummary(
        sum(summary.case_count for summary in summaries),
        tuple(planned_counts.items()),
        tuple(id for summary in summaries for id in summary.unplanned_ids),
        dict(check_counts),
        tuple(sorted({id for summary in summaries for id in summary.valid_metric_ids})),
        tuple(sorted({value for summary in summaries for value in summary.forbidden_strings})),
        any(summary.has_scripts for summary in summaries),
        any(summary.has_simulations for summary in summaries),
    )
