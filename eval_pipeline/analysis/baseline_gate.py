"""Compares an evaluation with its baseline, and restricts the verdict accordingly."""

from msgspec.structs import replace

from eval_pipeline.analysis.baseline import NO_BASELINE_REASON, require_usable_baseline
from eval_pipeline.analysis.regressions import (
    apply_confirmation,
    apply_flip_counts,
    apply_overruled_cases,
    apply_regression_limit,
    list_confirmable_agents,
)
from eval_pipeline.analysis.removed_cases import apply_removed_cases
from eval_pipeline.analysis.side_loading import load_comparison_side, load_saved_side
from eval_pipeline.model import InputError, Verdict
from eval_pipeline.model.statistics import LAST_PASSED, Comparison
from eval_pipeline.model.verdict import Outcome, restrict_outcome
from eval_pipeline.reports.report import ResultsLoader
from eval_pipeline.reports.saved_report import load_baseline_report
from eval_pipeline.stats.case_trials import TrialTally
from eval_pipeline.stats.comparison import compare_sides, get_gate_outcome
from eval_pipeline.stats.comparison_side import ComparisonSide
from eval_pipeline.stats.formatting import describe_removed_cases
from eval_pipeline.store import Record
from eval_pipeline.store.record import load_record


def apply_baseline(
    verdict: Verdict,
    record: Record,
    load_results: ResultsLoader,
    load_confirmation_results: ResultsLoader,
) -> Verdict:
    """Return `verdict` with the baseline comparison. The outcome can only become stricter.

    An unusable baseline raises no error: it makes the comparison inconclusive.

    Args:
        verdict: The verdict without a baseline.
        record: The evaluation, whose suite names the baseline.
        load_results: Returns the results of a chunk.
        load_confirmation_results: Returns the results of a chunk for the confirmation test.
    """
    comparison, best_outcome, reason = _compare_with_baseline(
        verdict,
        record,
        load_comparison_side(record, load_results),
        None if verdict.outcome == "failed" else load_confirmation_results,
    )
    verdict = replace(verdict, baseline=comparison)
    if best_outcome != verdict.outcome:
        verdict = restrict_outcome(verdict, best_outcome, reason)
    if verdict.outcome == "passed" and comparison.removed_failing:
        removed = describe_removed_cases(len(comparison.removed), len(comparison.removed_failing))
        return replace(verdict, reason=f"{verdict.reason}; since the baseline, {removed}")
    return verdict


def load_baseline_side(record: Record) -> ComparisonSide:
    """Read the compact scores of the baseline of `record`. Raises InputError if it is unusable."""
    suite, baseline_id = record.suite, record.suite.baseline or LAST_PASSED
    if not suite.baseline_directory:
        baseline = load_record(record.files, baseline_id)
        return load_comparison_side(require_usable_baseline(baseline, suite, baseline_id))
    if report := load_baseline_report(record):
        return load_saved_side(report)
    raise InputError(f"the store has no copy of the baseline {suite.baseline_directory}")


def _compare_with_baseline(
    verdict: Verdict,
    record: Record,
    later: ComparisonSide,
    load_confirmation_results: ResultsLoader | None,
) -> tuple[Comparison, Outcome, str]:
    """Return the comparison, the best outcome that it allows, and the reason if not `passed`.

    Without `load_confirmation_results`, the confirmation test is omitted.
    """
    suite = record.suite
    baseline_id, margin = suite.baseline or LAST_PASSED, suite.margin
    if baseline_id == LAST_PASSED:
        return Comparison(None, "inconclusive", NO_BASELINE_REASON, margin), "passed", ""
    try:
        earlier = load_baseline_side(record)
        comparison = compare_sides(earlier, later, margin)
    except InputError as error:
        return (
            Comparison(baseline_id, "inconclusive", str(error), margin),
            "inconclusive",
            str(error),
        )
    if suite.max_regressions is not None:
        comparison = apply_regression_limit(comparison, earlier, later, suite.max_regressions)
    elif comparison.finding != "worse" and margin is None:
        agent_names = list_confirmable_agents(suite)
        if agent_names and load_confirmation_results:
            tally = TrialTally(earlier, later, suite.repeats, agent_names)
            for chunk in record.iter_chunks():
                tally.add_results(load_confirmation_results(chunk))
            comparison = apply_confirmation(comparison, tally, suite)
            if comparison.finding != "worse":
                comparison = apply_overruled_cases(comparison, later)
        if comparison.finding != "worse":
            comparison = apply_flip_counts(comparison, agent_names)
    comparison = apply_removed_cases(comparison, earlier, verdict, suite)
    if comparison.finding == "worse":
        summary = f"it is worse than the baseline {baseline_id}"
    else:
        summary = f"the comparison with the baseline {baseline_id} is inconclusive"
    return comparison, get_gate_outcome(comparison), f"{summary}: {comparison.reason}"
