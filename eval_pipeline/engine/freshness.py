"""A resumed evaluation passes only if the agent still behaves as its stored replies show."""

import itertools
import math
import random
import secrets
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from fractions import Fraction

from msgspec.structs import replace

from eval_pipeline.engine.attempt import Attempt
from eval_pipeline.engine.planner import PlannedTrial
from eval_pipeline.engine.reducer import Reducer
from eval_pipeline.model import Suite, Verdict
from eval_pipeline.model.suite import RECORDED_DRIVER
from eval_pipeline.store import Record
from eval_pipeline.store.revisions import iter_revisions
from eval_pipeline.store.work_log import WorkLog

RunTrials = Callable[[Suite, WorkLog, Sequence[PlannedTrial]], Awaitable[None]]
"""Runs and scores trials of a suite, and stores their rows in the work log."""

STALE_REPLIES = "its stored replies may be out of date"
MAX_REPLY_AGE = timedelta(minutes=10)
SAMPLE_SIZE = 10  # passed trials for each agent that are run again
SAMPLE_TOLERANCE = Fraction(4, 5)  # times the threshold: the share of the sample that must pass
_EARLIEST_TIME = datetime.min.replace(tzinfo=UTC)
_STATUS_FILE = "freshness.json"  # why the stored replies cannot support a pass, or ""


@dataclass
class _AgentTally:
    """One agent's trials. Stored ones are those that an earlier attempt concluded."""

    trial_count: int = 0
    possible_pass_count: int = 0  # without another call to the agent
    new_count: int = 0
    new_pass_count: int = 0
    stored_pass_count: int = 0
    stored_at: datetime = _EARLIEST_TIME  # of the latest stored pass
    sample: list[PlannedTrial] = field(default_factory=list)  # uniform over the stored passes

    def add_stored_pass(self, planned: PlannedTrial, started_at: datetime) -> None:
        self.stored_pass_count += 1
        self.stored_at = max(self.stored_at, started_at)
        if len(self.sample) < SAMPLE_SIZE:
            self.sample.append(planned)
        elif (index := random.randrange(self.stored_pass_count)) < SAMPLE_SIZE:
            self.sample[index] = planned


class FreshnessCheck:
    """Compares one attempt's replies with those that earlier attempts stored."""

    def __init__(self, record: Record, attempt: Attempt, needs_new_replies: bool) -> None:
        self._record, self._attempt = record, attempt
        self._threshold = Fraction(record.suite.threshold)
        self._needs_new_replies = needs_new_replies

    async def verify_agents(self, run_trials: RunTrials, *, is_settled: bool) -> None:
        """Store whether the earlier replies may support a pass, once all trials are scored.

        Makes no call if the evaluation cannot pass. One that `is_settled` by a sample always can.
        """
        stale_reason, tallies = None, self._tally_agents()
        if is_settled or all(
            tally.possible_pass_count >= self._threshold * tally.trial_count
            for tally in tallies.values()
        ):
            for name, tally in tallies.items():
                stale_reason = stale_reason or await self._verify_agent(name, tally, run_trials)
        self._record.write_json(_STATUS_FILE, stale_reason or "")

    def _tally_agents(self) -> dict[str, _AgentTally]:
        tallies = {agent.name: _AgentTally() for agent in self._record.suite.agents}
        for chunk in self._record.iter_chunks():
            reducer = Reducer(chunk.suite, chunk.work_log)
            for planned, is_stored in self._attempt.iter_trials(chunk):
                trial, agent, case = planned
                tally = tallies[trial.agent]
                tally.trial_count += 1
                if not (transcript := chunk.work_log.get_transcript(trial)):
                    continue
                outcome = reducer.compute_outcome(trial, case)
                # A later stage may retry a judge that failed.
                may_pass = outcome == "unknown" and transcript.complete
                tally.possible_pass_count += outcome == "passed" or may_pass
                if not is_stored:
                    tally.new_count += 1
                    tally.new_pass_count += outcome == "passed"
                elif outcome == "passed" and agent.driver != RECORDED_DRIVER:
                    tally.add_stored_pass(planned, transcript.started_at)
        return tallies

    async def _verify_agent(
        self, name: str, tally: _AgentTally, run_trials: RunTrials
    ) -> str | None:
        """Return why the stored replies of agent `name` are stale, or None if they are not."""
        if not (sample := tally.sample):
            return None
        is_recent = datetime.now(UTC) - tally.stored_at < MAX_REPLY_AGE
        if tally.new_count:
            min_pass_count = max(1, math.ceil(self._threshold * tally.new_count))
            meets_threshold = tally.new_pass_count >= min_pass_count
            if meets_threshold and (is_recent or tally.new_count >= SAMPLE_SIZE):
                return None
        elif is_recent and not self._needs_new_replies:
            return None

        cases = {case.id: case for _, _, case in sample}
        sample_suite = replace(self._record.suite, cases=tuple(cases.values()))
        # A separate log keeps the sample out of the evaluation's results.
        sample_prefix = f"{self._record.prefix}/samples/{secrets.token_hex(4)}"
        sample_log = WorkLog(self._record.files, sample_prefix)
        await run_trials(sample_suite, sample_log, sample)
        reducer = Reducer(sample_suite, sample_log)
        pass_count = sum(reducer.compute_outcome(t, case) == "passed" for t, _, case in sample)
        if pass_count >= max(1, math.ceil(SAMPLE_TOLERANCE * self._threshold * len(sample))):
            return None
        return f"{name} now passes {pass_count} of {len(sample)} cases that it passed before"


def begin_freshness_check(record: Record, attempt: Attempt) -> bool:
    """Mark the stored replies as unverified. Call this before `attempt` makes any call.

    Returns the `needs_new_replies` argument of `FreshnessCheck`: whether recent replies are not
    enough, because an earlier attempt passed, was killed or had stale replies.
    """
    if not attempt.has_stored_replies:
        return False
    needs_new_replies = any(
        revision.read_json(_STATUS_FILE, str) for revision in iter_revisions(record)
    ) or any(_has_passed(v) or v.has_stale_replies for v in _iter_earlier_verdicts(record))
    if attempt.count_final_trials(attempt.final_flags) < record.suite.count_trials():
        # This status remains if the process is killed.
        mark_stale(record, "the attempt to resume it did not finish")
    return needs_new_replies


def mark_stale(record: Record, reason: str) -> None:
    """Store that the replies of `record` cannot support a pass, because of `reason`."""
    record.write_json(_STATUS_FILE, reason)


def apply_freshness(verdict: Verdict, record: Record) -> Verdict:
    """Return `verdict`, made inconclusive if it is a pass that depends on stale replies.

    A rescore calls no agent, so it inherits the status of the attempt that collected its replies.
    """
    if verdict.outcome != "passed":
        return verdict
    *_, attempt = iter_revisions(record, through="rescore")
    stale_reason = attempt.read_json(_STATUS_FILE, str)
    if not stale_reason and verdict.cases.unknown:
        if any(map(_has_passed, _iter_earlier_verdicts(attempt))):
            stale_reason = "it had passed before this resume, and cases are still unknown"
    if not stale_reason:
        return verdict
    reason = f"{verdict.reason}, but {STALE_REPLIES}: {stale_reason}; start a new evaluation"
    return replace(verdict, outcome="inconclusive", reason=reason, has_stale_replies=True)


def _has_passed(verdict: Verdict) -> bool:
    return verdict.outcome == "passed" and not verdict.estimate


def _iter_earlier_verdicts(record: Record) -> Iterator[Verdict]:
    """Yield the verdicts of the attempts that `record` resumes, newest first."""
    for attempt in itertools.islice(iter_revisions(record, through="resume"), 1, None):
        if attempt.verdict:
            yield attempt.verdict
