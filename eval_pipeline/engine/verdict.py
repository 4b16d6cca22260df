"""Reducing an evaluation's results to its verdict, one chunk at a time."""

from datetime import UTC, datetime
from itertools import chain

from msgspec.structs import replace

from eval_pipeline.analysis.baseline_gate import apply_baseline
from eval_pipeline.analysis.label_accumulator import LabelAccumulator
from eval_pipeline.analysis.outcome_accumulator import OutcomeAccumulator
from eval_pipeline.analysis.requirements import RequirementAccumulator
from eval_pipeline.analysis.verdict_statistics import add_statistics
from eval_pipeline.engine.confirmation_log import compute_confirmation_results
from eval_pipeline.engine.freshness import apply_freshness
from eval_pipeline.model import AgentScore, Counts, StoreError, Verdict
from eval_pipeline.model.evaluation import REVIEW_LABEL
from eval_pipeline.model.verdict import decide_outcome
from eval_pipeline.reports.masking import Mask
from eval_pipeline.reports.report import ResultsLoader, load_stored_results
from eval_pipeline.store import Record


def compute_verdict(record: Record, load_results: ResultsLoader = load_stored_results) -> Verdict:
    """Apply the thresholds, required cases, baseline and freshness check to every chunk.

    Raises StoreError if a chunk is missing or a planned check has no result.
    """
    verdict = _apply_threshold(record, load_results)
    if record.suite.baseline:
        verdict = apply_baseline(verdict, record, load_results, compute_confirmation_results)
    verdict = apply_freshness(verdict, record)
    if verdict.labels:
        return replace(verdict, reason=f"{verdict.reason}; {verdict.labels}")
    return verdict


def _apply_threshold(record: Record, load_results: ResultsLoader) -> Verdict:
    suite, stop = record.suite, record.stop_reason
    accumulator = OutcomeAccumulator(record.id, suite)
    requirements = RequirementAccumulator(suite)
    labels = LabelAccumulator(record, int(record.evaluation.labels.get(REVIEW_LABEL, 0)))
    for chunk in record.iter_chunks():
        results = load_results(chunk)
        accumulator.add_chunk(chunk, results)
        labels.add_results(results)
        requirements.add_cases(chunk.suite.cases)
        if suite.baseline:
            accumulator.add_confirmation_costs(chunk)
    outcomes = accumulator.get_outcomes()
    agents = [
        AgentScore(
            name,
            Counts.from_outcomes(chain.from_iterable(cases.values())),
            accumulator.answered_counts[name],
        )
        for name, cases in outcomes.items()
    ]
    counts = Counts(
        sum(agent.cases.passed for agent in agents),
        sum(agent.cases.failed for agent in agents),
        sum(agent.cases.unknown for agent in agents),
    )
    if counts.total != (planned_count := suite.count_trials()):
        raise StoreError(
            f"evaluation {record.id} has results for {counts.total} trials, "
            f"expected {planned_count}"
        )
    outcome, reason = decide_outcome(agents, suite.threshold, suite.repeats)
    stop_message = Mask(suite).text(stop.message) if stop else None
    verdict = Verdict(
        outcome=outcome,
        reason=reason,
        score=float(min((agent.cases.score for agent in agents), default=0)),
        threshold=suite.threshold,
        cases=counts,
        agents=tuple(agents),
        finished_at=datetime.now(UTC),
        collected_at=accumulator.collected_at,
        stopped=stop_message,
        stop_kind=stop.kind if stop else None,
        stop_failure_kind=stop.failure_kind if stop else None,
        unplanned=suite.summary.unplanned_ids,
        truncated=accumulator.truncated_count,
        agent_spend=accumulator.agent_spend.get_spend(),
        judge_spend=accumulator.judge_spend.get_spend(),
        simulator_spend=accumulator.simulator_spend.get_spend(),
        latency=accumulator.compute_latency(),
        not_applicable=accumulator.get_not_applicable(),
        labels=labels.build_summary(),
    )
    verdict = add_statistics(verdict, record, accumulator)
    verdict = requirements.apply_requirements(verdict, outcomes)
    if stop and not verdict.estimate:
        verdict = replace(verdict, reason=f"{verdict.reason}; stopped early: {stop_message}")
    is_cut_short = verdict.stop_kind in ("cost_cap", "shard_failed")
    if verdict.outcome == "passed" and verdict.cases.unknown and is_cut_short:
        verdict = replace(verdict, outcome="inconclusive")
    return verdict
