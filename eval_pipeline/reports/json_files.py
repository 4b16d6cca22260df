"""Write `score.json` and `results.json`, with the keys that EvalSuite tooling reads."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import IO

from eval_pipeline.model import Json
from eval_pipeline.model.text import encode_pretty_json
from eval_pipeline.reports.overview import Overview, serialize_changes
from eval_pipeline.reports.report import Report, TrialReport
from eval_pipeline.reports.trial_entry import TrialEntry
from eval_pipeline.stats.formatting import serialize_statistics
from eval_pipeline.transport.chat_replies import GUARDRAIL

_ASSERTIONS = {
    "assert:contains": ("expectContains", "values"),
    "assert:not_contains": ("expectNotContains", "values"),
    "assert:latency": ("maxLatencyMs", "max_ms"),
    "assert:cost": ("maxCostUsd", "max_usd"),
}


class ScoreWriter:
    def __init__(self, report: Report, file: IO[bytes], stack: ExitStack) -> None:
        self._report, self._file, self._error_count = report, file, 0

    def add_entries(self, entries: Sequence[TrialEntry]) -> None:
        self._error_count += sum([_get_error(entry.report) is not None for entry in entries])

    def finish_file(self, overview: Overview) -> None:
        self._file.write(_render_score(self._report, overview, self._error_count))


class ResultsWriter:
    """Writes one indented JSON array, a batch of elements at a time."""

    def __init__(self, report: Report, file: IO[bytes], stack: ExitStack) -> None:
        self._file, self._is_empty = file, True

    def add_entries(self, entries: Sequence[TrialEntry]) -> None:
        encoded = encode_pretty_json([_build_entry(entry.report) for entry in entries])
        self._file.write(b"[" if self._is_empty else b",")
        self._file.write(memoryview(encoded)[len(b"[") : -len(b"\n]\n")])
        self._is_empty = False

    def finish_file(self, overview: Overview) -> None:
        self._file.write(b"[]\n" if self._is_empty else b"\n]\n")


def _render_score(report: Report, overview: Overview, error_count: int) -> bytes:
    verdict = report.verdict
    return encode_pretty_json(
        {
            "evaluation": report.evaluation.id,
            "suite": report.evaluation.suite,
            "verdict": verdict.outcome,
            "reason": verdict.reason,
            "meanScore": verdict.score_text,
            "passed": verdict.outcome == "passed",
            "passThreshold": verdict.threshold,
            "total": verdict.cases.total,
            "passedCount": verdict.cases.passed,
            "failedCount": verdict.cases.failed,
            "unknownCount": verdict.cases.unknown,
            "errorCount": error_count,
            "unpricedCount": verdict.agent_spend.unpriced,
            "truncatedCount": verdict.truncated,
            "agents": {agent.agent: float(agent.score) for agent in verdict.agents},
            "changes": serialize_changes(overview),
            **serialize_statistics(verdict),
        }
    )


def _build_entry(trial_report: TrialReport) -> Json:
    """Build a trial's entry. `input` and `output` are the last turn's; `turns` lists all turns."""
    turns, replies = trial_report.case.turns, trial_report.replies
    last_reply = replies[-1] if len(replies) == len(turns) else None
    costs = [reply.cost.usd for reply in replies if reply.cost]
    entry: Json = {
        "name": trial_report.trial.case,
        "agent": trial_report.trial.agent,
        "repeat": trial_report.trial.repeat,
        "outcome": trial_report.outcome,
        "reasons": trial_report.reasons,
        "input": turns[-1].query,
        "output": last_reply.text if last_reply else "",
        "latency_ms": int(trial_report.latency * 1000),
        "cost_usd": float(sum(costs)) if costs and len(costs) == len(replies) else None,
        "unpriced": len(costs) < len(replies),
        "guardrailBlocked": any(reply.stop_reason == GUARDRAIL for reply in replies),
    }
    if last_reply and last_reply.reasoning:
        entry["reasoning"] = last_reply.reasoning
    if last_reply and last_reply.stop_reason:
        entry["stopReason"] = last_reply.stop_reason
    if last_reply and last_reply.trace_id:
        entry["traceId"] = last_reply.trace_id
    if error := _get_error(trial_report):
        entry["error"] = error
    for check in turns[-1].checks:
        if check.metric == "assert:refusal":
            entry["expectRefusal"] = check.options.get("expected", True)
        elif check.metric in _ASSERTIONS:
            key, option = _ASSERTIONS[check.metric]
            entry[key] = check.options.get(option)
    if len(turns) > 1:
        pairs = zip(turns, replies, strict=False)
        entry["turns"] = [
            {"id": turn.id, "input": turn.query, "output": reply.text}
            | ({"reasoning": reply.reasoning} if reply.reasoning else {})
            | ({"traceId": reply.trace_id} if reply.trace_id else {})
            for turn, reply in pairs
        ]
    return entry


def _get_error(trial_report: TrialReport) -> str | None:
    if trial_report.transcript is None:
        return trial_report.results[0].reason if trial_report.results[0].status == "ERROR" else None
    return str(trial_report.transcript.failure) if trial_report.transcript.failure else None
