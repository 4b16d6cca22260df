"""Reads one side of a comparison from a stored evaluation or a report directory."""

from itertools import groupby

from eval_pipeline.reports.report import ResultsLoader, load_stored_results
from eval_pipeline.reports.saved_report import SavedReport
from eval_pipeline.stats.comparison_side import ComparisonSide
from eval_pipeline.store import Record


def load_comparison_side(
    record: Record, load_results: ResultsLoader = load_stored_results
) -> ComparisonSide:
    """Read the compact scores of `record`, one chunk at a time. Raises StoreError."""
    agent_names = [agent.name for agent in record.suite.agents]
    side = ComparisonSide.from_panel(record.id, agent_names, record.suite.panel)
    side.labels = record.verdict.labels if record.verdict else None
    for chunk in record.iter_chunks():
        side.add_results(load_results(chunk), chunk.suite.cases)
    return side


def load_saved_side(report: SavedReport) -> ComparisonSide:
    """Read the compact scores of `report`, one case at a time. Raises InputError."""
    side = ComparisonSide(report.evaluation_id, report.agent_names, {})
    side.judges, side.strategy = report.read_panel()
    side.labels = report.labels
    for case_id, group in groupby(report.iter_trials(with_text=False), lambda t: t.trial.case):
        trials = list(group)
        side.add_results([result for saved in trials for result in saved.results])
        if definition := trials[0].definition:
            side.add_definition(case_id, *definition)
    return side
