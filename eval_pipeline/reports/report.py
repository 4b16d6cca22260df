"""The masked view of an evaluation, from which all reports and exports are built."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Self

import msgspec

from eval_pipeline.model import (
    Case,
    InputError,
    Judgement,
    Reply,
    Result,
    Score,
    Suite,
    Transcript,
    Trial,
    Turn,
    Verdict,
)
from eval_pipeline.model.verdict import CaseOutcome, get_case_outcome, group_by_trial
from eval_pipeline.reports.history import History, read_history
from eval_pipeline.reports.masking import Mask
from eval_pipeline.store import ChunkRecord, Record

if TYPE_CHECKING:
    from eval_pipeline.reports.overview import Overview

ResultsLoader = Callable[[ChunkRecord], Sequence[Result]]


def load_stored_results(chunk: ChunkRecord) -> Sequence[Result]:
    """Return the results that the store has for `chunk`. This is the default `ResultsLoader`."""
    return chunk.results


class TrialReport(msgspec.Struct, frozen=True, gc=False):
    """One trial's case, transcript and results, with forbidden strings masked."""

    trial: Trial
    case: Case
    transcript: Transcript | None
    results: Sequence[Result]
    outcome: CaseOutcome

    @classmethod
    def from_results(
        cls, mask: Mask, case: Case, transcript: Transcript | None, results: Sequence[Result]
    ) -> Self:
        masked_values = mask.value((case, transcript, results), case)
        return cls(results[0].trial, *masked_values, get_case_outcome(results))

    @property
    def replies(self) -> Sequence[Reply]:
        return self.transcript.replies if self.transcript else ()

    def get_exchange(self, turn_id: str | None) -> tuple[Turn | None, Reply | None]:
        """Return the turn `turn_id` and its reply. Either is None if it does not exist."""
        for index, turn in enumerate(self.case.turns):
            if turn.id == turn_id:
                return turn, self.replies[index] if index < len(self.replies) else None
        return None, None

    @property
    def reasons(self) -> list[str]:
        """The distinct reasons of the results that did not pass."""
        return list({r.reason: None for r in self.results if r.status != "PASS"})

    @property
    def latency(self) -> float:
        return sum([reply.latency or 0 for reply in self.replies])


class Report:
    """A finished evaluation. `iter_trials` is masked; `record` is not."""

    def __init__(
        self, record: Record, verdict: Verdict, load_results: ResultsLoader = load_stored_results
    ) -> None:
        self.record = record
        self.evaluation = record.evaluation
        self.verdict = verdict
        self.overview: Overview | None = None  # the cache of `load_overview`
        self._load_results = load_results

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Return the report of `record`.

        Raises:
            InputError: The evaluation has not finished.
        """
        if record.verdict is None:
            raise InputError(
                f"evaluation {record.id} has not finished; `eval-pipeline run --resume "
                f"{record.id}` continues it"
            )
        return cls(record, record.verdict)

    @cached_property
    def mask(self) -> Mask:
        return Mask(self.record.suite)

    @cached_property
    def history(self) -> History:
        return read_history(self.record, self.verdict)

    def iter_trials(self) -> Iterator[TrialReport]:
        """Yield the masked trials by case, then agent, then repeat, one chunk at a time."""
        if self.record.count_chunks() == 1:
            return iter(self._only_chunk_trials)
        return chain.from_iterable(map(self._iter_chunk_trials, self.record.iter_chunks()))

    @cached_property
    def _only_chunk_trials(self) -> list[TrialReport]:
        return list(self._iter_chunk_trials(self.record.get_chunk(0)))

    def _iter_chunk_trials(self, chunk: ChunkRecord) -> Iterator[TrialReport]:
        mask, transcripts = self.mask, chunk.work_log.read_transcripts()
        for case, results in iter_results_by_case(chunk.suite, self._load_results(chunk)):
            transcript = transcripts.get(results[0].trial)
            yield TrialReport.from_results(mask, case, transcript, results)

    def format_label(self, trial: Trial) -> str:
        """Return the case's name, plus its agent and repeat if the suite has several."""
        suite = self.record.suite
        agent = f"{trial.agent}/" if len(suite.agents) > 1 else ""
        return agent + trial.case + (f" #{trial.repeat}" if suite.repeats > 1 else "")


def iter_results_by_case(
    suite: Suite, results: Sequence[Result]
) -> Iterator[tuple[Case, list[Result]]]:
    """Yield the case and results of each trial that has any, by case, agent and repeat."""
    results_by_trial = group_by_trial(results)
    runs = [(agent.name, n) for agent in suite.agents for n in range(1, suite.repeats + 1)]
    for case in suite.cases:
        for agent, repeat in runs:
            if trial_results := results_by_trial.get(Trial(agent, repeat, case.id)):
                yield case, trial_results


def unpack_judgement(judgement: Judgement) -> tuple[str | None, float | None, str]:
    """Return the judge's id, the score (None if the judge failed) and the reason."""
    if isinstance(outcome := judgement.outcome, Score):
        return judgement.judge, outcome.value, outcome.reason
    return judgement.judge, None, str(outcome)
