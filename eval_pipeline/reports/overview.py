"""The masked aggregates that the terminal, Markdown and HTML reports display.

An evaluation with several chunks stores its overview, so that `show` reads no chunk.
"""

import logging
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import datetime

from eval_pipeline.model import Counts, Frozen, Json, StoreError
from eval_pipeline.model.verdict import format_four_decimals
from eval_pipeline.reports.breakdown import (
    BreakdownRow,
    OutcomeCounter,
    build_agent_rows,
    build_metric_rows,
)
from eval_pipeline.reports.case_titles import TitleAccumulator, is_generated_name
from eval_pipeline.reports.cause_accumulator import Cause, CauseAccumulator, TrialList
from eval_pipeline.reports.changes import CHANGES, Change
from eval_pipeline.reports.outcome_index import RemovedCases
from eval_pipeline.reports.removed_queries import read_removed_queries
from eval_pipeline.reports.report import Report
from eval_pipeline.reports.spool import open_spool
from eval_pipeline.reports.trial_entry import TrialEntry, iter_entry_batches
from eval_pipeline.stats.formatting import describe_statistics, format_count

log = logging.getLogger(__name__)

MAX_LIST_ITEMS = 5  # the most reasons of a cause, or labels of a list, that a report displays
OVERVIEW_FILE = "overview.json"


class Overview(Frozen, frozen=True):
    finished_at: datetime  # identifies the verdict that the overview describes
    cases: Counts  # without the trials that early stopping skipped
    agents: list[BreakdownRow]
    metrics: list[BreakdownRow]
    causes: list[Cause]
    previous: str | None  # a description of the evaluation that `changes` refer to
    changes: dict[Change, TrialList]
    removed_count: int = 0  # of the cases that only `previous` has
    removed_failing_count: int = 0  # of those, the cases that failed in `previous`
    removed_ids: list[str] = []  # the first of them, failing ones first
    previous_id: str | None = None
    is_baseline: bool = False  # whether `previous` is the baseline
    history_note: str | None = None  # why there is no `previous`
    titles: dict[str, str] = {}  # for the displayed generated case names that share a prefix


class OverviewAccumulator:
    """Builds the overview of `report`. `stack` closes its temporary files.

    `max_items` limits each list of reasons or labels.
    """

    def __init__(self, report: Report, stack: ExitStack, max_items: int = MAX_LIST_ITEMS) -> None:
        self._report, self._max_items = report, max_items
        self._causes = CauseAccumulator(stack.enter_context(open_spool()), max_items)
        self._titles = TitleAccumulator(stack.enter_context(open_spool()))
        self._agent_counter: OutcomeCounter[str] = Counter()
        self._metric_counter: OutcomeCounter[tuple[str, str]] = Counter()
        self._change_counts: Counter[Change] = Counter()
        self._change_labels: dict[Change, list[str]] = defaultdict(list)

    def add_entries(self, entries: Sequence[TrialEntry]) -> None:
        self._causes.add_entries(entries)
        self._titles.add_entries(entries)
        if outcomes := self._report.history.outcomes:
            outcomes.mark_present(dict.fromkeys([entry.report.trial.case for entry in entries]))
        self._agent_counter.update(
            [(e.report.trial.agent, e.report.outcome) for e in entries if e.is_sampled]
        )
        self._metric_counter.update(
            [
                ((metric, entry.report.trial.agent), outcome)
                for entry in entries
                for metric, outcome in entry.metric_outcomes.items()
            ]
        )
        for entry in entries:
            if entry.is_counted_change and (change := entry.change):
                self._change_counts[change] += 1
                if self._change_counts[change] <= self._max_items:
                    self._change_labels[change].append(entry.case_label)

    def build_overview(self) -> Overview:
        verdict, history = self._report.verdict, self._report.history
        causes = self._causes.build_causes(verdict)
        removed = (
            history.outcomes.find_removed_cases(self._max_items)
            if history.outcomes
            else RemovedCases(0, 0, [])
        )
        generated_ids = list(filter(is_generated_name, removed.first_ids))
        self._titles.add_queries(read_removed_queries(self._report, generated_ids))
        texts_with_names = [
            *generated_ids,
            verdict.reason,
            *describe_statistics(verdict),
            *(label for labels in self._change_labels.values() for label in labels),
            *(label for c in causes for reason in c.reasons for label in reason.trials.labels),
        ]
        return Overview(
            verdict.finished_at,
            Counts.from_outcomes(outcome for _, outcome in self._agent_counter.elements()),
            build_agent_rows(self._agent_counter, verdict),
            build_metric_rows(self._metric_counter, verdict),
            causes,
            _describe_previous(self._report),
            {
                change: TrialList(count, self._change_labels[change])
                for change in CHANGES
                if (count := self._change_counts[change])
            },
            *removed,
            history.previous,
            history.is_baseline,
            history.note,
            self._titles.build_titles(texts_with_names),
        )


def serialize_changes(overview: Overview) -> Json | None:
    """Return the `changes` object of `score.json`, or None if there is no earlier result."""
    if not overview.previous_id:
        return None
    counts = {change: trials.count for change, trials in overview.changes.items()}
    return {
        "since": overview.previous_id,
        **{change.replace(" ", "_"): counts.get(change, 0) for change in CHANGES},
        "removed": overview.removed_count,
        "removed_failing": overview.removed_failing_count,
    }


def load_overview(report: Report) -> Overview:
    """Return the cached or stored overview, or else compute it. Raises StoreError."""
    if report.overview is None:
        report.overview = _read_overview(report) or _compute_overview(report, MAX_LIST_ITEMS)
    return report.overview


def compute_complete_overview(report: Report) -> Overview:
    """Return an overview with every reason and label. Raises StoreError."""
    return _compute_overview(report, sys.maxsize)


def _compute_overview(report: Report, max_items: int) -> Overview:
    with ExitStack() as stack:
        accumulator = OverviewAccumulator(report, stack, max_items)
        for entries in iter_entry_batches(report):
            accumulator.add_entries(entries)
        return accumulator.build_overview()


def _read_overview(report: Report) -> Overview | None:
    try:
        overview = report.record.read_json(OVERVIEW_FILE, Overview)
    except (StoreError, UnicodeError) as error:
        log.warning("recomputing the overview of %s: %s", report.evaluation.id, error)
        return None
    # A process that lost the race to store the verdict may have written the file.
    return overview if overview and overview.finished_at == report.verdict.finished_at else None


def _has_labeled_previous(report: Report) -> bool:
    history = report.history
    summary = history.saved_report or history.earlier.get(history.previous or "")
    return bool(summary and summary.labels)


def _describe_previous(report: Report) -> str | None:
    history = report.history
    if not history.previous:
        return None
    details = []
    if summary := history.earlier.get(history.previous):
        kind = "estimated " if summary.estimate else ""
        details.append(f"{summary.outcome}, {kind}{format_four_decimals(summary.score)}")
    if _has_labeled_previous(report):
        details.append("with human labels")
    if history.inherited_count:
        details.append(f"older results for {format_count(history.inherited_count, 'unknown case')}")
    name = f"the baseline {history.previous}" if history.is_baseline else history.previous
    return f"{name} ({'; '.join(details)})" if details else name
