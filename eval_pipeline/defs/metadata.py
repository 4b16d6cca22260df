"""The metadata that the Dagster UI shows for each stage.

The UI plots numeric values over time. Text from agents and judges is masked and escaped.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import zip_longest
from typing import Any

import dagster as dg

from eval_pipeline.defs.resources import EvalStore
from eval_pipeline.engine.reducer import compute_results
from eval_pipeline.model import Result, Status, Suite, Verdict
from eval_pipeline.model.statistics import Repeats
from eval_pipeline.model.text import sanitize_line, truncate_text
from eval_pipeline.model.verdict import CaseOutcome, get_case_outcome, group_by_trial
from eval_pipeline.reports import Report
from eval_pipeline.reports.earlier_outcomes import merge_outcomes
from eval_pipeline.reports.formatting import describe_count_unit
from eval_pipeline.reports.masking import Mask
from eval_pipeline.reports.overview import load_overview
from eval_pipeline.reports.report import iter_results_by_case
from eval_pipeline.reports.score_change import load_score_change
from eval_pipeline.stats.formatting import describe_statistics
from eval_pipeline.store import ChunkRecord, Record

Metadata = dict[str, Any]

MAX_TABLE_ROWS = 20
MAX_CELL_LENGTH = 300


def describe_manifest(record: Record) -> Metadata:
    suite = record.suite
    return _drop_none(
        evaluation=record.id,
        cases=len(suite.cases),
        repeats=suite.repeats,
        threshold=float(suite.threshold),
        agents=", ".join(agent.name for agent in suite.agents),
        judges=", ".join(judge.id for judge in suite.panel.judges) or None,
        metrics=", ".join(suite.get_metric_ids()),
        fingerprint=record.evaluation.fingerprint,
    )


def describe_responses(record: Record) -> Metadata:
    transcript_count, failures = 0, Counter[str]()
    for chunk in record.iter_chunks():
        transcript_count += chunk.work_log.count_transcripts()
        failures.update(t.failure.kind for t in chunk.work_log.iter_transcripts() if t.failure)
    return _drop_none(
        evaluation=record.id,
        answered=transcript_count - failures.total(),
        unanswered=failures.total(),
        not_sent=record.suite.count_trials() - transcript_count,
        failures=", ".join(f"{count} {kind}" for kind, count in failures.most_common()) or None,
        stopped=record.stop_reason and Mask(record.suite).text(record.stop_reason.message),
    )


def describe_metrics(record: Record, metrics: Sequence[str]) -> dict[str, Metadata]:
    mask = Mask(record.suite)
    totals = {metric: _MetricTotals(_FailureTable(record.suite, mask)) for metric in metrics}
    for chunk in record.iter_chunks():
        grouped: dict[str, list[Result]] = {metric: [] for metric in metrics}
        for result in compute_results(chunk, record.stop_reason):
            grouped.get(result.metric, []).append(result)
        for metric, results in grouped.items():
            totals[metric].add_results(chunk, results)
    return {metric: total.build_metadata(record.id) for metric, total in totals.items()}


def describe_results(record: Record) -> Metadata:
    return {
        "evaluation": record.id,
        **_count_statuses(Counter(result.status for result in record.iter_results())),
    }


def describe_check(record: Record, verdict: Verdict) -> Metadata:
    return {
        "verdict": verdict.outcome,
        "score": verdict.score,
        "threshold": float(verdict.threshold),
        "evaluation": record.id,
        **({"human_labels": verdict.labels.results} if verdict.labels else {}),
    }


def describe_verdict(report: Report, store: EvalStore) -> Metadata:
    record, verdict = report.record, report.verdict
    overview = load_overview(report)
    tries = overview.cases if describe_count_unit(report) else None
    latency, url = verdict.latency, store.get_report_url(record)
    interval = verdict.estimate.interval if verdict.estimate else verdict.interval
    change = load_score_change(record, verdict)
    summary = record.reports.read_file("summary.md")
    failures = _FailureTable(record.suite, report.mask)
    case_outcomes: Counter[CaseOutcome] = Counter()
    for chunk in record.iter_chunks():
        failures.add_results(chunk, chunk.results)
        case_outcomes.update(_iter_case_outcomes(chunk, verdict))
    return _drop_none(
        **describe_check(record, verdict),
        reason=verdict.reason,
        previous_verdict=change and change.verdict,
        previous_score=change and change.score,
        score_difference=change and change.difference,
        report=url and dg.MetadataValue.url(url),
        summary=summary and dg.MetadataValue.md(summary.decode()),
        failing_cases=failures.build_table(),
        statistics="; ".join(describe_statistics(verdict)) or None,
        score_low=interval and interval.low,
        score_high=interval and interval.high,
        cases_passed=case_outcomes["passed"],
        cases_failed=case_outcomes["failed"],
        cases_unknown=case_outcomes["unknown"],
        tries_passed=tries and tries.passed,
        tries_failed=tries and tries.failed,
        tries_unknown=tries and tries.unknown,
        cases_removed=overview.removed_count if overview.previous else None,
        cases_removed_failing=overview.removed_failing_count if overview.previous else None,
        cases_flaky=sum(len(agent.flaky) for agent in verdict.repeats) if verdict.repeats else None,
        pass_all_k=min((agent.pass_all_k for agent in verdict.repeats), default=None),
        pass_all_by_k=_build_reliability_table(verdict.repeats),
        required_cases_failed=verdict.required and len(verdict.required.failed),
        cases_regressed=verdict.baseline and len(verdict.baseline.regressed),
        agent_cost_usd=float(verdict.agent_spend.usd),
        judge_cost_usd=float(verdict.judge_spend.usd),
        simulator_cost_usd=float(verdict.simulator_spend.usd) or None,
        unpriced_calls=sum(spend.unpriced for spend in verdict.spends),
        latency_median_s=latency and latency.median,
        latency_p95_s=latency and latency.p95,
        origin=record.evaluation.origin,
        revises=record.evaluation.revises,
        report_file=dg.MetadataValue.path(record.reports.locate_file("report.html")),
        results_file=dg.MetadataValue.path(record.reports.locate_file("results.parquet")),
    )


def _build_reliability_table(agents: Sequence[Repeats]) -> dg.TableMetadataValue | None:
    """Return one row for each agent and k. `low` and `high` are the 95% interval."""
    rows = [
        dg.TableRecord(
            {
                "agent": sanitize_line(repeats.agent),
                "k": k,
                "pass_all": rate,
                "low": interval.low if interval else None,
                "high": interval.high if interval else None,
            }
        )
        for repeats in agents
        for k, (rate, interval) in enumerate(
            zip_longest(repeats.pass_all_by_k, repeats.pass_all_intervals), 1
        )
    ]
    return dg.MetadataValue.table(rows) if rows else None


def _iter_case_outcomes(chunk: ChunkRecord, verdict: Verdict) -> Iterator[CaseOutcome]:
    """Yield one outcome for each sampled case, which passed only if all its tries did."""
    outcomes: dict[str, list[CaseOutcome]] = {}
    for trial, results in group_by_trial(chunk.results).items():
        if not verdict.estimate or chunk.work_log.has_transcript(trial):
            outcomes.setdefault(trial.case, []).append(get_case_outcome(results))
    return map(merge_outcomes, outcomes.values())


class _FailureTable:
    """The first failed and errored results in case order. The UI renders cells as plain text."""

    def __init__(self, suite: Suite, mask: Mask) -> None:
        self._suite, self._mask = suite, mask
        self._rows: list[dict[str, str]] = []
        self._failure_count = 0

    def add_results(self, chunk: ChunkRecord, results: Sequence[Result]) -> None:
        failures = [result for result in results if result.status in ("FAIL", "ERROR")]
        self._failure_count += len(failures)
        if not failures or len(self._rows) >= MAX_TABLE_ROWS:
            return
        for case, trial_results in iter_results_by_case(chunk.suite, failures):
            self._rows += [
                _drop_none(
                    case=case.id,
                    agent=result.trial.agent if len(self._suite.agents) > 1 else None,
                    repeat=str(result.trial.repeat) if self._suite.repeats > 1 else None,
                    reason=f"{result.status} {result.metric}: "
                    + self._mask.value(result.reason, case),
                )
                for result in trial_results[: MAX_TABLE_ROWS - len(self._rows)]
            ]

    def build_table(self) -> dg.TableMetadataValue | None:
        rows = list(self._rows)
        if omitted_count := self._failure_count - len(rows):
            rows.append(dict.fromkeys(rows[0], "") | {"case": f"and {omitted_count:,} more"})
        cells = [
            {key: truncate_text(sanitize_line(text), MAX_CELL_LENGTH) for key, text in row.items()}
            for row in rows
        ]
        return dg.MetadataValue.table([dg.TableRecord(row) for row in cells]) if rows else None


class _MetricTotals:
    """The counts and sums of one metric's results."""

    def __init__(self, failures: _FailureTable) -> None:
        self._failures = failures
        self._statuses: Counter[Status] = Counter()
        self._score_sums: list[float] = []
        self._score_count = self._unpriced_count = self._vote_count = self._reused_count = 0
        self._usd = Decimal(0)

    def add_results(self, chunk: ChunkRecord, results: Sequence[Result]) -> None:
        self._failures.add_results(chunk, results)
        self._statuses.update(result.status for result in results)
        scores = [result.score for result in results if result.score is not None]
        self._score_sums.append(math.fsum(scores))
        self._score_count += len(scores)
        self._usd += sum(result.cost or 0 for result in results)
        self._unpriced_count += sum(result.cost is None for result in results)
        votes = [judgement for result in results for judgement in result.judgements]
        self._vote_count += len(votes)
        self._reused_count += sum(vote.reused for vote in votes)

    def build_metadata(self, evaluation_id: str) -> Metadata:
        result_count, score_count = self._statuses.total(), self._score_count
        is_judged = self._vote_count > 0
        return _drop_none(
            evaluation=evaluation_id,
            pass_rate=self._statuses["PASS"] / result_count if result_count else None,
            mean_score=math.fsum(self._score_sums) / score_count if score_count else None,
            **_count_statuses(self._statuses),
            failing_cases=self._failures.build_table(),
            judge_cost_usd=float(self._usd) if is_judged else None,
            unpriced=self._unpriced_count if is_judged else None,
            judgements_reused=self._reused_count if is_judged else None,
        )


def _count_statuses(counts: Counter[Status]) -> dict[str, int]:
    return {
        "passed": counts["PASS"],
        "failed": counts["FAIL"],
        "errors": counts["ERROR"],
        "skipped": counts["SKIPPED"],
    }


def _drop_none(**values: Any) -> Metadata:
    return {name: value for name, value in values.items() if value is not None}
