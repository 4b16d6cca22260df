"""Reducing transcripts and judgements to one result for each planned check."""

from collections.abc import Sequence

from eval_pipeline.metrics import Metric, find_metric
from eval_pipeline.model import (
    Case,
    Check,
    Failure,
    Judge,
    Panel,
    Result,
    Score,
    Status,
    Suite,
    Transcript,
    Trial,
    Usage,
)
from eval_pipeline.model.labels import LABEL_REFERENCE, apply_label
from eval_pipeline.model.panel import Vote, aggregate_judgements, select_best_vote, sum_costs
from eval_pipeline.model.stop_reason import StopReason
from eval_pipeline.model.transcript import ENDED_BY_ERROR
from eval_pipeline.model.verdict import CaseOutcome, get_case_outcome
from eval_pipeline.store import ChunkRecord
from eval_pipeline.store.work_log import WorkLog

_RULE_VOTERS = (None,)


def compute_results(chunk: ChunkRecord, stop_reason: StopReason | None) -> list[Result]:
    """Return the chunk's results so far, in the order of its trials."""
    reducer = Reducer(chunk.suite, chunk.work_log, stop_reason)
    trials = chunk.suite.get_trials()
    return [result for trial, _, case in trials for result in reducer.reduce_trial(trial, case)]


def is_scorable(transcript: Transcript, turn_index: int | None) -> bool:
    """Return whether a turn has a reply to score. None stands for the whole conversation."""
    if _find_missing_answer(transcript, turn_index):
        return False
    if turn_index is None:
        return not (transcript.failure or transcript.skipped)
    return turn_index < len(transcript.replies)


def get_voters(panel: Panel, metric: Metric, check: Check) -> Sequence[Judge | None]:
    """Return the judges that score `check`, or a single None if `metric` uses no judge."""
    return panel.get_judges(check.metric) if metric.judged else _RULE_VOTERS


class Reducer:
    """Computes results from the current rows of a work log. It makes no call and stores nothing."""

    def __init__(
        self, suite: Suite, work_log: WorkLog, stop_reason: StopReason | None = None
    ) -> None:
        self._panel, self._work_log, self._stop_reason = suite.panel, work_log, stop_reason

    def compute_outcome(self, trial: Trial, case: Case) -> CaseOutcome:
        return get_case_outcome(self.reduce_trial(trial, case))

    def reduce_trial(self, trial: Trial, case: Case) -> list[Result]:
        """Return a result for each applicable check, even if the trial never ran."""
        transcript = self._work_log.get_transcript(trial)
        checks = case.iter_applicable_checks(transcript)
        if transcript is None:
            stop = self._stop_reason
            status: Status = "SKIPPED" if stop and stop.kind == "settled" else "ERROR"
            reason = f"not sent: {stop.message}" if stop else "not sent"
            return [_build_unscored(trial, case, *planned, status, reason) for planned in checks]
        results = [self.reduce_check(case, transcript, *planned) for planned in checks]
        failure = transcript.failure
        if failure and failure.unusable and not any(result.unusable_reply for result in results):
            # An unusable reply fails the case even if its turn has no check.
            replies = transcript.replies
            index = len(replies) - bool(_find_missing_answer(transcript, None))
            results.append(self.reduce_check(case, transcript, index, Check("assert:answered")))
        return results

    def reduce_check(
        self, case: Case, transcript: Transcript, turn_index: int | None, check: Check
    ) -> Result:
        """Return the result of one check on one turn, or on the conversation for None."""
        trial = transcript.trial
        if not is_scorable(transcript, turn_index):
            if failure := _find_missing_answer(transcript, turn_index) or transcript.failure:
                return _build_unscored(
                    trial, case, turn_index, check, "ERROR", str(failure), failure.unusable
                )
            reason = f"skipped: {transcript.skipped}"
            return _build_unscored(trial, case, turn_index, check, "SKIPPED", reason)
        metric = None if check.problem else find_metric(check.metric, self._panel)
        if metric is None:
            reason = check.problem or "unknown metric"
            return _build_unscored(trial, case, turn_index, check, "ERROR", reason)

        votes = self._collect_votes(metric, case, transcript, turn_index, check)
        if len(votes) == 1:
            best, judgements = votes[0], votes[0].judgements
        else:
            best, judgements = (
                select_best_vote(votes),
                [j for each in votes for j in each.judgements],
            )
        seconds = sum([judgement.seconds for judgement in judgements])
        turn_id = case.get_turn_id(turn_index)
        fields = trial, turn_id, check.metric, best.status, best.reason, best.score, check.threshold
        if not metric.judged:
            return Result(*fields, seconds=seconds)
        result = Result(
            *fields,
            judgements=tuple(best.judgements),
            seconds=seconds,
            usage=sum((judgement.usage for judgement in judgements), Usage()),
            embedding_tokens=sum(judgement.embedding_tokens for judgement in judgements),
            cost=sum_costs(judgements),
        )
        label_key = transcript.id, turn_id, check.metric, LABEL_REFERENCE, None
        if (label := self._work_log.get_judgement(label_key)) and isinstance(label.outcome, Score):
            return apply_label(result, bool(label.outcome.value))
        return result

    def is_fully_scored(self, case: Case, transcript: Transcript) -> bool:
        """Return whether every judgement that `transcript` needs is stored, failed or not."""
        for index, check in case.iter_applicable_checks(transcript):
            metric = None if check.problem else find_metric(check.metric, self._panel)
            if metric and is_scorable(transcript, index):
                voter_count = len(get_voters(self._panel, metric, check))
                votes = self._collect_votes(metric, case, transcript, index, check)
                if any(len(each.judgements) < voter_count for each in votes):
                    return False
        return True

    def _collect_votes(
        self,
        metric: Metric,
        case: Case,
        transcript: Transcript,
        turn_index: int | None,
        check: Check,
    ) -> list[Vote]:
        """Return the panel's vote against each reference, up to the first that passes."""
        judges, turn_id = get_voters(self._panel, metric, check), case.get_turn_id(turn_index)
        votes = []
        for reference_index in range(len(metric.get_references(check, case.get_turn(turn_index)))):
            judgements = []
            for judge in judges:
                judge_id = judge.id if judge else None
                key = transcript.id, turn_id, check.metric, reference_index, judge_id
                if judgement := self._work_log.get_judgement(key):
                    judgements.append(judgement)
            votes.append(
                aggregate_judgements(
                    judgements, len(judges), self._panel.strategy, check.passing_score
                )
            )
            if votes[-1].status == "PASS":
                break
        return votes


def _find_missing_answer(transcript: Transcript, turn_index: int | None) -> Failure | None:
    """Return a failure if the reply is only reasoning, which would pass every `not_contains`.

    A simulated conversation that a failure interrupted is stored, but has no answer to score.
    A `turn_index` of None means the last turn.
    """
    replies = transcript.replies
    replies = replies[-1:] if turn_index is None else replies[turn_index : turn_index + 1]
    if replies and replies[0].end_reason == ENDED_BY_ERROR:
        return transcript.failure
    return replies[0].get_empty_failure() if replies and replies[0].is_reasoning_only else None


def _build_unscored(
    trial: Trial,
    case: Case,
    turn_index: int | None,
    check: Check,
    status: Status,
    reason: str,
    unusable: bool = False,
) -> Result:
    turn_id = case.get_turn_id(turn_index)
    return Result(
        trial, turn_id, check.metric, status, reason, None, check.threshold, unusable_reply=unusable
    )
