"""Human labels: how they are stored, how they override a judge, and their summary in a verdict."""

from msgspec.structs import replace

from eval_pipeline.model.base import Frozen
from eval_pipeline.model.case import Case
from eval_pipeline.model.result import SCORING_VERSION, Judgement, JudgeResult, Result, Score
from eval_pipeline.model.statistics import Interval
from eval_pipeline.model.transcript import Transcript

LABEL_REFERENCE = -1
"""The `Judgement.reference` of a human label, which is stored as a judgement of no judge."""


class CorrectedRate(Frozen, frozen=True):
    """An agent's pass rate, corrected for the judges' errors with a random labelled sample."""

    agent: str
    sample_size: int
    judged_rate: float  # with no label applied
    rate: float
    interval: Interval


class LabelSummary(Frozen, frozen=True):
    """The human labels that a verdict depends on."""

    results: int  # that have a label
    changed_to_pass: int
    changed_to_fail: int
    corrected: tuple[CorrectedRate, ...] = ()

    def __str__(self) -> str:
        return (
            f"human labels override the judge on {self.results} "
            f"result{'' if self.results == 1 else 's'} "
            f"({self.changed_to_pass} changed to pass, {self.changed_to_fail} to fail)"
        )


def build_label_row(transcript: Transcript, result: Result, passed: bool) -> Judgement:
    """Return the work log row that labels `result` of `transcript` as `passed` or not."""
    return Judgement(
        transcript.id,
        result.turn,
        result.metric,
        Score(float(passed)),
        reference=LABEL_REFERENCE,
        scoring_version=SCORING_VERSION,
    )


def apply_label(result: Result, passed: bool) -> Result:
    """Return `result` with the label's status, which replaces any earlier label.

    A result whose status changes gets the score 1 or 0. The judges' votes are kept.
    """
    judged = result.judge_result or JudgeResult(result.status, result.reason, result.score)
    is_changed = judged.status != ("PASS" if passed else "FAIL")
    relation = "overrides" if is_changed else "confirms"
    return replace(
        result,
        status="PASS" if passed else "FAIL",
        reason=(
            f"the human label {'pass' if passed else 'fail'} {relation} the judge's "
            f"{judged.status}:\n{judged.reason}"
        ),
        score=float(passed) if is_changed else judged.score,
        judge_result=judged,
    )


def get_reviewed_content(
    case: Case, transcript: Transcript, turn_id: str | None, metric: str
) -> tuple[object, object]:
    """Return the conversation that a label refers to, and the criteria of its check.

    A label overrides a judge only while both are equal to those that were reviewed. Costs and
    thresholds are omitted, because they do not affect whether a reply is correct.
    """
    conversation = (
        transcript.id,
        [(turn.query, turn.history) for turn in case.turns],
        [replace(reply, cost=None) for reply in transcript.replies],
    )
    turns = [turn for turn in case.turns if turn_id in (None, turn.id)]
    options = [
        check.options
        for index, check in case.iter_checks()
        if (case.get_turn_id(index), check.metric) == (turn_id, metric)
    ]
    references = [(turn.expected, turn.supplied and turn.supplied.contexts) for turn in turns]
    return conversation, (options, references)
