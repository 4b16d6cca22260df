"""A finished evaluation, as the Python API returns it and the CLI prints it."""

import io
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from eval_pipeline.model import Counts, Json, StoreError, Verdict
from eval_pipeline.model.base import Location
from eval_pipeline.model.verdict import Outcome
from eval_pipeline.reports import Report
from eval_pipeline.reports.output_directory import copy_reports
from eval_pipeline.reports.score_change import ScoreChange, load_score_change
from eval_pipeline.stats.formatting import serialize_statistics, to_json_value
from eval_pipeline.store import Record
from eval_pipeline.store.object_store import read_json

if TYPE_CHECKING:
    import pandas


class Evaluated:
    """A finished evaluation. `bool()` of it is True only if it passed.

    Attributes:
        evaluation: The evaluation's id.
        suite: The suite's name.
        verdict: `passed`, `failed` or `inconclusive`.
        passed: Whether `verdict` is `passed`.
        reason: The explanation of the verdict.
        score: The share of cases that passed, for the lowest-scoring agent.
        threshold: The minimum `score` for a pass.
        cases: The numbers of passed, failed and unknown cases.
        details: The complete `Verdict`, with costs, latencies and statistics.
        report: The path or URL of `report.html`.
        results_path: The path or URL of `results.parquet`.
        export_failures: A message for each export that failed.
    """

    def __init__(
        self,
        record: Record,
        output_dir: Location | None = None,
        export_failures: Sequence[str] = (),
    ) -> None:
        self.record = record
        self.export_failures = list(export_failures)
        self.details: Verdict = record.verdict or Report.from_record(record).verdict
        self.evaluation: str = record.id
        self.suite: str = record.evaluation.suite
        self.verdict: Outcome = self.details.outcome
        self.passed: bool = self.verdict == "passed"
        self.reason: str = self.details.reason
        self.score: float = self.details.score
        self.threshold: float = float(self.details.threshold)
        self.cases: Counts = self.details.cases
        locate = (
            copy_reports(record, output_dir).locate if output_dir else record.reports.locate_file
        )
        self.report: str = locate("report.html")
        self.results_path: str = locate("results.parquet")

    @cached_property
    def results(self) -> pandas.DataFrame:
        """The rows of `results.parquet`. Raises StoreError if that file is missing."""
        import pandas

        if (content := self.record.reports.read_file("results.parquet")) is None:
            raise StoreError(f"{self.record.reports.locate_file('results.parquet')} is missing")
        return pandas.read_parquet(io.BytesIO(content))

    @cached_property
    def previous(self) -> ScoreChange | None:
        """For a rescore, the revised evaluation's verdict and score, and the score's difference."""
        return load_score_change(self.record, self.details)

    def summary(self) -> Json:
        """Return the JSON object that `--json` prints."""
        cases = self.cases
        return {
            "evaluation": self.evaluation,
            "suite": self.suite,
            "verdict": self.verdict,
            "reason": self.reason,
            "score": self.score,
            "threshold": self.threshold,
            "cases": {
                "total": cases.total,
                "passed": cases.passed,
                "failed": cases.failed,
                "unknown": cases.unknown,
            },
            "agents": {agent.agent: float(agent.score) for agent in self.details.agents},
            "cost_usd": float(sum(spend.usd for spend in self.details.spends)),
            "unpriced": sum(spend.unpriced for spend in self.details.spends),
            "results": self.results_path,
            "report": self.report,
            "previous": to_json_value(self.previous),
            "changes": self._read_changes(),
            **serialize_statistics(self.details),
        }

    def _read_changes(self) -> Json | None:
        """Return `changes` from the stored `score.json`, which spares a pass over the cases."""
        key = f"{self.record.prefix}/reports/score.json"
        return (read_json(self.record.files, key, Json) or {}).get("changes")

    def assert_passed(self) -> None:
        """Do nothing if the verdict is `passed`.

        Raises:
            AssertionError: The verdict is `failed` or `inconclusive`. The message has its reason
                and the cases that did not pass, with forbidden strings masked.
        """
        __tracebackhide__ = True  # pytest then shows the caller's line
        if not self.passed:
            from eval_pipeline.reports.python_output import format_assertion_message

            report = Report(self.record, self.details)
            raise AssertionError(format_assertion_message(report, self.report))

    def _repr_html_(self) -> str:
        from eval_pipeline.reports.python_output import render_notebook_html

        return render_notebook_html(Report(self.record, self.details), self.report)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"<{self.suite} {self.verdict}: {self.reason}>"
