"""A masked trial, with the derived values that several reports share."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import msgspec

from eval_pipeline.model import Result
from eval_pipeline.model.verdict import CaseOutcome, get_case_outcome
from eval_pipeline.reports.causes import explain_trial
from eval_pipeline.reports.changes import Change, classify_changes
from eval_pipeline.reports.outcome_index import EarlierOutcome
from eval_pipeline.reports.report import Report, TrialReport

MAX_BATCH_SIZE = 200  # exceeded only by the remaining trials of a batch's last case
_NO_CAUSES: Mapping[str, str] = {}


class TrialEntry(msgspec.Struct, gc=False):
    report: TrialReport
    label: str
    case_label: str  # `label` without the number of the try
    is_sampled: bool  # False if early stopping skipped the trial
    change: Change | None
    metric_outcomes: Mapping[str, CaseOutcome]  # the outcome if each metric were the only one
    causes: Mapping[str, str]  # the first reason for each cause title
    # Overviews count a case once for each agent, however many of its tries share a cause or change.
    counted_causes: Mapping[str, str] = _NO_CAUSES  # the `causes` that no earlier try has
    is_counted_change: bool = False  # no earlier try has the same `change`
    earlier: EarlierOutcome | None = None  # the outcome from which `change` is measured


def iter_entry_batches(report: Report) -> Iterator[list[TrialEntry]]:
    """Yield the entries of all trials in case order, in non-empty batches."""
    verdict, outcomes = report.verdict, report.history.outcomes
    is_estimate = verdict.estimate is not None
    panel, has_repeats = report.record.suite.panel, report.record.suite.repeats > 1
    batch: list[TrialEntry] = []
    for (agent, case_id), group in groupby(report.iter_trials(), lambda t: t.trial[::2]):
        earlier = outcomes.get_outcome(agent, case_id) if outcomes else None
        sampled = []
        seen_titles: set[str] = set()
        for trial_report in group:
            label = report.format_label(trial_report.trial)
            case_label = label.rpartition(" #")[0] if has_repeats else label
            entry = TrialEntry(trial_report, label, case_label, False, None, {}, _NO_CAUSES)
            entry.earlier = earlier
            batch.append(entry)
            if trial_report.transcript or not is_estimate:
                sampled.append(entry)
                entry.is_sampled = True
                entry.metric_outcomes = _compute_metric_outcomes(trial_report)
                if trial_report.outcome != "passed":
                    entry.causes = causes = explain_trial(trial_report, verdict, panel)
                    entry.counted_causes = {
                        title: text for title, text in causes.items() if title not in seen_titles
                    }
                    seen_titles.update(causes)
        if outcomes:
            changes = classify_changes(
                earlier.outcome if earlier else None, [entry.report.outcome for entry in sampled]
            )
            for index, (entry, change) in enumerate(zip(sampled, changes, strict=True)):
                entry.change = change
                entry.is_counted_change = change is not None and changes.index(change) == index
        if len(batch) >= MAX_BATCH_SIZE:
            yield batch
            batch = []
    if batch:
        yield batch


def _compute_metric_outcomes(trial_report: TrialReport) -> dict[str, CaseOutcome]:
    results: Sequence[Result] = trial_report.results
    if trial_report.outcome == "passed":
        return {result.metric: "passed" for result in results}
    grouped: dict[str, list[Result]] = {}
    for result in results:
        grouped.setdefault(result.metric, []).append(result)
    return {metric: get_case_outcome(results) for metric, results in grouped.items()}
