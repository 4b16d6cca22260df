"""The data with which the page's script lets a person label judged results."""

from collections.abc import Sequence

from eval_pipeline.reports.report import Report
from eval_pipeline.reports.trial_entry import TrialEntry
from eval_pipeline.stats.random_sample import MIN_SAMPLE_SIZE, RandomSample

SAMPLE_SIZES = MIN_SAMPLE_SIZE, 60, 120


class ReviewData:
    """Collects the largest random sample that the page offers. The others are its prefixes."""

    def __init__(self, report: Report) -> None:
        # An unfinished evaluation's replies can be replaced, so its id does not identify them.
        self._is_enabled = (
            bool(report.record.suite.panel.judges) and report.verdict.reason != "interrupted"
        )
        self._is_estimate = report.verdict.estimate is not None
        self._sample = RandomSample[tuple[str, int]](report.evaluation.id, max(SAMPLE_SIZES))
        self.has_judged_results = False

    def add_entries(self, entries: Sequence[TrialEntry]) -> None:
        for entry in entries if self._is_enabled else ():
            results = entry.report.results
            if judged_count := sum([bool(result.judgements) for result in results]):
                self.has_judged_results = True
                self._sample.add_trial(results, (entry.report.trial.case, judged_count))

    def build_sample(self) -> dict[str, object]:
        """Return the sample sizes, and each agent's case ids with their judged result counts."""
        agents = [] if self._is_estimate else list(self._sample.iter_agents())
        return {"sizes": SAMPLE_SIZES, "agents": agents}
