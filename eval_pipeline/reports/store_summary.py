"""Summarize a store's suites from evaluation headers and verdicts, without reading any case."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from itertools import chain
from typing import Annotated, NamedTuple

from msgspec import Meta

from eval_pipeline.model import Counts, Evaluation, Frozen, StoreError
from eval_pipeline.model.evaluation import CANDIDATE_LABEL, get_original_id
from eval_pipeline.model.labels import LabelSummary
from eval_pipeline.model.statistics import Estimate
from eval_pipeline.model.verdict import Outcome, Spend
from eval_pipeline.store import Store
from eval_pipeline.store.failed_starts import read_failed_start
from eval_pipeline.store.journal import MAX_PARALLEL_REQUESTS

TREND_LENGTH = 20


class VerdictFields(Frozen, frozen=True):
    """The fields of a stored verdict that the overview displays."""

    outcome: Outcome
    reason: str
    score: Annotated[float, Meta(ge=0, le=1)]
    threshold: str
    cases: Counts
    finished_at: datetime
    estimate: Estimate | None = None
    labels: LabelSummary | None = None
    agent_spend: Spend = Spend()
    judge_spend: Spend = Spend()
    simulator_spend: Spend = Spend()

    @property
    def spend(self) -> Spend:
        return sum_spends([self.agent_spend, self.judge_spend, self.simulator_spend])


@dataclass(frozen=True)
class EvaluationSummary:
    id: str
    header: Evaluation | None = None  # None if it cannot be read
    verdict: VerdictFields | None = None  # None if the evaluation is unfinished or unreadable
    error: str | None = None  # why the header or the verdict cannot be read
    is_failed_start: bool = False  # the run created no evaluation, so `id` is not in the store

    @property
    def is_candidate(self) -> bool:
        return self.header is not None and CANDIDATE_LABEL in self.header.labels


class SuiteKey(NamedTuple):
    """The path segments of a suite in the store, as `encode_path_segment` returns them."""

    platform: str
    suite: str


@dataclass(frozen=True)
class SuiteSummary:
    key: SuiteKey
    evaluation_count: int  # including revisions and candidates
    recent: list[EvaluationSummary]  # newest first, and never empty


def sum_spends(spends: list[Spend]) -> Spend:
    """Return the total cost and the total number of unpriced calls."""
    return Spend(sum((s.usd for s in spends), Decimal(0)), sum(s.unpriced for s in spends))


def _is_newer(failed_start: Evaluation, summary: EvaluationSummary) -> bool:
    """A retry can finish an evaluation that began earlier. A rescore calls no agent."""
    if summary.verdict and summary.header and summary.header.purpose != "rescore":
        return failed_start.created_at > summary.verdict.finished_at
    return failed_start.id > summary.id


class SummaryReader:
    """Reads summaries, and caches those of finished evaluations, which never change.

    Its methods raise StoreError if a listing fails. An unreadable evaluation has an `error`.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._finished: dict[str, EvaluationSummary] = {}

    def list_suite_keys(self) -> list[SuiteKey]:
        """Return the key of every suite, in the order of their names."""
        platforms = self._store.files.list_names("suites")
        with ThreadPoolExecutor(MAX_PARALLEL_REQUESTS) as executor:
            listings = executor.map(self._list_platform_keys, platforms)
            return list(chain.from_iterable(listings))

    def read_suites(self) -> list[SuiteSummary]:
        """Return every suite that has an evaluation of its deployed agent."""
        with ThreadPoolExecutor(MAX_PARALLEL_REQUESTS) as executor:
            return list(filter(None, executor.map(self.read_suite, self.list_suite_keys())))

    def read_suite(self, key: SuiteKey) -> SuiteSummary | None:
        """Return the newest revisions of up to TREND_LENGTH evaluations, or None if there is none.

        Candidates are omitted, because their verdicts are not those of the deployed agent.
        """
        ids = self.list_ids(key)
        recent: dict[str, EvaluationSummary] = {}
        for id in ids:
            if len(recent) == TREND_LENGTH:
                break
            if (original_id := get_original_id(id)) not in recent:
                summary = self._read_summary(id)
                if summary and not summary.is_candidate:
                    recent[original_id] = summary
        summaries = list(recent.values())
        if not summaries:
            return None
        try:
            header = read_failed_start(self._store, *key)
        except StoreError as error:
            return SuiteSummary(
                key, len(ids), [EvaluationSummary("", error=str(error)), *summaries]
            )
        if header and _is_newer(header, summaries[0]):
            summaries.insert(0, EvaluationSummary(header.id, header, is_failed_start=True))
        return SuiteSummary(key, len(ids), summaries)

    def list_ids(self, key: SuiteKey) -> list[str]:
        """Return the ids of the suite's evaluations and revisions, newest first."""
        return self._store.files.list_names(f"suites/{key.platform}/{key.suite}")[::-1]

    def read_evaluations(self, ids: list[str]) -> list[EvaluationSummary]:
        """Return the summaries of `ids`, omitting evaluations that are still being created."""
        with ThreadPoolExecutor(MAX_PARALLEL_REQUESTS) as executor:
            return list(filter(None, executor.map(self._read_summary, ids)))

    def _list_platform_keys(self, platform: str) -> list[SuiteKey]:
        names = self._store.files.list_names(f"suites/{platform}")
        return [SuiteKey(platform, name) for name in names]

    def _read_summary(self, id: str) -> EvaluationSummary | None:
        if id in self._finished:
            return self._finished[id]
        record = None
        try:
            if not (record := self._store.get(id)):
                return None
            verdict = record.read_json("verdict.json", VerdictFields)
        except StoreError as error:
            return EvaluationSummary(id, record.evaluation if record else None, error=str(error))
        summary = EvaluationSummary(id, record.evaluation, verdict)
        if verdict:
            self._finished[id] = summary
        return summary
