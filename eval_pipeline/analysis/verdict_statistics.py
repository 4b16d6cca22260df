"""Adds intervals, repeat statistics, ranking and judge agreement to a verdict."""

from collections.abc import Mapping

from msgspec.structs import replace

from eval_pipeline.analysis.early_stopping import CaseSampler
from eval_pipeline.analysis.outcome_accumulator import OutcomeAccumulator
from eval_pipeline.model import Verdict
from eval_pipeline.model.statistics import Estimate, Interval
from eval_pipeline.stats.intervals import compute_mean
from eval_pipeline.stats.ranking import rank_agents
from eval_pipeline.stats.sampling import CONFIDENCE
from eval_pipeline.stats.summaries import (
    Outcomes,
    compute_score_interval,
    summarize_repeats,
)
from eval_pipeline.store import Record


def add_statistics(verdict: Verdict, record: Record, accumulator: OutcomeAccumulator) -> Verdict:
    """Return `verdict` with the statistics of `accumulator`, which has every chunk."""
    outcomes = accumulator.get_outcomes()
    if record.stop_reason and record.stop_reason.kind == "settled":
        # Fixed-sample tests are invalid when the sample size depended on the scores.
        verdict, outcomes = _estimate_verdict(verdict, record, outcomes)
    else:
        agents = [
            replace(a, interval=compute_score_interval([outcomes[a.agent]])) for a in verdict.agents
        ]
        interval = (
            agents[0].interval if len(agents) == 1 else compute_score_interval([*outcomes.values()])
        )
        verdict = replace(
            verdict, agents=tuple(agents), interval=interval, ranking=rank_agents(outcomes)
        )
    k = record.suite.repeats
    return replace(
        verdict,
        metrics=accumulator.metrics.build_summaries(intervals=not verdict.estimate),
        repeats=tuple(
            summarize_repeats(a, cases, k, intervals=not verdict.estimate)
            for a, cases in outcomes.items()
            if cases and k > 1
        ),
        agreement=accumulator.agreement.build_agreement(),
    )


def _estimate_verdict(
    verdict: Verdict, record: Record, outcomes: Mapping[str, Outcomes]
) -> tuple[Verdict, dict[str, Outcomes]]:
    """Return the verdict estimated from the sample, and the sampled cases' outcomes."""
    sampling = CaseSampler(record)
    sampled = sampling.draw_stored_cases(
        lambda trial, _: outcomes[trial.agent][trial.case][trial.repeat - 1]
    )
    samples = sampling.agents
    intervals = {agent: entry.compute_interval(len(samples)) for agent, entry in samples.items()}
    scores = {agent: compute_mean(entry.passed) for agent, entry in samples.items() if entry.passed}
    weakest = Interval(
        min(interval.low for interval in intervals.values()),
        min(interval.high for interval in intervals.values()),
    )
    # A failure that follows from the exact counts needs no estimate.
    outcome = verdict.outcome if verdict.outcome == "failed" else sampling.decide_outcome()
    finding = {"passed": "meets", "failed": "is short of"}.get(outcome or "", "may or may not meet")
    agent_suffix = f" of {min(scores, key=scores.__getitem__)}" if len(scores) > 1 else ""
    verdict = replace(
        verdict,
        outcome=outcome or "inconclusive",
        reason=(
            f"estimated from {sampling.drawn_count} of {sampling.case_count} cases, "
            f"the score{agent_suffix} {finding} the threshold {verdict.threshold}"
        ),
        score=min(scores.values(), default=0.0),
        agents=tuple(
            replace(a, interval=intervals[a.agent], estimate=scores.get(a.agent))
            for a in verdict.agents
        ),
        estimate=Estimate(
            sampling.drawn_count, sampling.case_count, weakest, CONFIDENCE, sampling.seed
        ),
    )
    return verdict, {
        agent: {case: entry for case, entry in cases.items() if case in sampled}
        for agent, cases in outcomes.items()
    }
