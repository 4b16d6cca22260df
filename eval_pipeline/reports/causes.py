"""Explain why a trial did not pass: a cause title, such as a metric id, and a reason."""

from collections.abc import Iterator

from eval_pipeline.model import Panel, Result, Score, Verdict
from eval_pipeline.model.panel import describe_vote
from eval_pipeline.model.transcript import SIMULATOR_FAILURE
from eval_pipeline.reports.report import TrialReport

UNUSABLE, NO_REPLY, NOT_SCORED = "Unusable reply", "No reply", "Not scored"


def describe_score(result: Result, panel: Panel) -> str:
    """Compare the score of `result` with its threshold, and give the vote if `panel` voted."""
    if result.judge_result:
        return result.reason.partition(":\n")[0]
    judgements = result.judgements
    size = len(panel.get_judges(result.metric)) if judgements else 0
    return describe_vote(judgements, size, panel.strategy, result.score or 0, result.passing_score)


def find_cause_result(trial_report: TrialReport, title: str) -> Result | None:
    """Return the trial's first result with the cause `title`, or None if it has none."""
    for result in trial_report.results:
        if title in (UNUSABLE, NO_REPLY, NOT_SCORED):
            if result.unusable_reply if title == UNUSABLE else result.status != "PASS":
                return result
        elif result.metric == title and result.status == "FAIL":
            return result
    return None


def get_turn_number(trial_report: TrialReport, result: Result | None) -> int | None:
    """Return the 1-based turn of `result`, or None unless the case has several turns."""
    turns = trial_report.case.turns
    if result is None or len(turns) < 2:
        return None
    return next((n for n, turn in enumerate(turns, 1) if turn.id == result.turn), None)


def explain_trial(trial_report: TrialReport, verdict: Verdict, panel: Panel) -> dict[str, str]:
    """Return the trial's first reason for each cause title."""
    reasons: dict[str, str] = {}
    entries = (
        _iter_failure_reasons(trial_report, panel)
        if trial_report.outcome == "failed"
        else _iter_unknown_reasons(trial_report, verdict)
    )
    for title, text in entries:
        reasons.setdefault(title, text)
    return reasons


def _iter_failure_reasons(trial_report: TrialReport, panel: Panel) -> Iterator[tuple[str, str]]:
    for result in trial_report.results:
        if result.unusable_reply:
            yield UNUSABLE, result.reason
        elif result.status == "FAIL":
            scores = [j.outcome for j in result.judgements if isinstance(j.outcome, Score)]
            if scores and not result.judge_result:
                lowest = min(scores, key=lambda score: score.value)
                yield result.metric, f"{describe_score(result, panel)}: {lowest.reason}"
            else:
                yield result.metric, result.reason or describe_score(result, panel)


def _iter_unknown_reasons(trial_report: TrialReport, verdict: Verdict) -> Iterator[tuple[str, str]]:
    transcript, stopped = trial_report.transcript, verdict.stopped
    if transcript is None:
        yield NO_REPLY, stopped or trial_report.results[0].reason
    elif failure := transcript.failure:
        # Group the calls that opened the circuit with the calls that were then skipped.
        if stopped and failure.kind in ("Stopped", verdict.stop_failure_kind):
            yield NO_REPLY, stopped
        elif failure.kind in (SIMULATOR_FAILURE, "State"):  # the agent is not the cause
            yield NOT_SCORED, str(failure)
        else:
            yield NO_REPLY, str(failure)
    else:
        for result in trial_report.results:
            if result.status != "PASS":
                failed_judgements = [
                    j for j in result.judgements if not isinstance(j.outcome, Score)
                ]
                text = (
                    f"{failed_judgements[0].judge}: {failed_judgements[0].outcome}"
                    if failed_judgements
                    else result.reason
                )
                yield NOT_SCORED, text
