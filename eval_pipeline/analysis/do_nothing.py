"""Counts the cases that an agent would pass by doing nothing. No agent or judge is called."""

from datetime import UTC, datetime
from typing import NamedTuple

from eval_pipeline.metrics import MetricError, Sample, find_metric
from eval_pipeline.metrics.refusal import REFUSAL
from eval_pipeline.model import Case, Check, Reply, Score, Suite, Transcript, Trial

DO_NOTHING_REPLY = Reply("\N{THUMBS UP SIGN}", tool_calls=(), latency=0.0)
"""An empty reply would fail every case, and words could match a text check by chance."""

_STARTED_AT = datetime.fromtimestamp(0, UTC)
_LIMIT_METRICS = "assert:latency", "assert:cost"
_OTHER_RULES = "custom:keywords_eval", "custom:tool_eval"


class DoNothingCounts(NamedTuple):
    """Counts of planned cases."""

    passed: int
    undecided: int  # no check fails, but one needs a judge, the real state, a script or a plugin


def count_do_nothing_passes(suite: Suite) -> DoNothingCounts:
    """Score `DO_NOTHING_REPLY` against each planned case of `suite`."""
    passed = undecided = 0
    for case in suite.cases:
        if case.is_planned:
            outcome = _score_case(case)
            passed += outcome is True
            undecided += outcome is None
    return DoNothingCounts(passed, undecided)


def describe_do_nothing_counts(counts: DoNothingCounts, case_count: int) -> str:
    """Return the line that `validate` prints."""
    cases = f"{case_count} case{'s' * (case_count != 1)}"
    line = f"an agent that does nothing would pass {counts.passed} of {cases}"
    if counts.undecided:
        line += f", and up to {counts.undecided} more that only a run can decide"
    return line


def _score_case(case: Case) -> bool | None:
    replies = (DO_NOTHING_REPLY,) * len(case.turns)
    transcript = Transcript("", Trial("", 1, case.id), _STARTED_AT, replies)
    outcome: bool | None = True
    for index, check in case.iter_applicable_checks(transcript):
        is_passed = _score_check(case, transcript, index, check)
        if is_passed is False:
            return False
        outcome = outcome and is_passed
    return outcome


def _score_check(
    case: Case, transcript: Transcript, index: int | None, check: Check
) -> bool | None:
    metric = None if check.problem else find_metric(check.metric)
    if metric is None:
        return False
    if metric.id in _LIMIT_METRICS:
        return True
    if metric.id == REFUSAL:
        return check.options.get("expected") is False
    is_built_in = getattr(metric.function, "__module__", "").startswith("eval_pipeline.metrics.")
    is_rule = metric.id.startswith("assert:") or metric.id in _OTHER_RULES
    references = metric.get_references(check, case.get_turn(index))
    if not (is_built_in and is_rule) or metric.is_async:
        # A reply with no content does not match a reference answer.
        return False if references[0] is not None and not check.options.get("negate") else None
    try:
        scores = [metric.function(Sample(case, transcript, index, check, r)) for r in references]
    except MetricError:
        return None
    return any(isinstance(s, Score) and s.value >= check.passing_score for s in scores)
