"""Read the evaluations that precede one, with a number of reads independent of the store's size."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Annotated

from msgspec import Meta

from eval_pipeline.model import Counts, Frozen, InputError, StoreError, Verdict
from eval_pipeline.model.evaluation import get_original_id
from eval_pipeline.model.labels import LabelSummary
from eval_pipeline.model.statistics import Estimate
from eval_pipeline.model.verdict import Outcome
from eval_pipeline.reports.earlier_outcomes import (
    has_last_known_file,
    iter_last_known_outcomes,
    iter_saved_outcomes,
    iter_stored_outcomes,
    map_agent_names,
)
from eval_pipeline.reports.outcome_index import OutcomeIndex
from eval_pipeline.reports.related_suites import explain_missing_history
from eval_pipeline.reports.saved_report import SavedReport, load_baseline_report
from eval_pipeline.store import Record
from eval_pipeline.store.journal import MAX_PARALLEL_REQUESTS
from eval_pipeline.store.layout import get_suite_prefix
from eval_pipeline.store.object_store import read_json
from eval_pipeline.store.record import load_record
from eval_pipeline.store.revisions import iter_revisions

log = logging.getLogger(__name__)

MAX_HISTORY_LENGTH = 30


class VerdictSummary(Frozen, frozen=True):
    """The fields of a stored verdict that the history uses."""

    outcome: Outcome
    score: Annotated[float, Meta(ge=0, le=1)]
    cases: Counts
    finished_at: Annotated[datetime, Meta(tz=True)]
    estimate: Estimate | None = None
    labels: LabelSummary | None = None


class _AgentName(Frozen, frozen=True):
    name: str


class _SuiteAgents(Frozen, frozen=True):
    agents: list[_AgentName]


@dataclass(frozen=True)
class History:
    """A suite's earlier evaluations, and the outcomes from which changes are measured."""

    earlier: Mapping[str, VerdictSummary] = field(default_factory=dict)  # by id, oldest first
    previous: str | None = None  # the id that changes are compared with
    outcomes: OutcomeIndex | None = None  # set with `previous`
    inherited_count: int = 0  # outcomes that are from before `previous`, where they were unknown
    is_baseline: bool = False  # whether `previous` is the baseline
    saved_report: SavedReport | None = None  # of `previous`, if that is a baseline directory
    note: str | None = None  # why there is no `previous`, if the cases ran under another name


def read_history(record: Record, verdict: Verdict) -> History:
    """Return the history of `record`. Unreadable evaluations are logged and skipped.

    The outcomes are those of the baseline if there is one, and else each case's last known one.
    """
    history = History(_read_summaries(record, verdict))
    if verdict.baseline and (baseline_id := verdict.baseline.baseline):
        try:
            if baseline_history := _add_baseline_outcomes(history, record, baseline_id):
                return baseline_history
        except (InputError, StoreError, UnicodeError) as error:
            log.warning("the report's changes omit the baseline %s: %s", baseline_id, error)
    history = _add_last_known_outcomes(history, record)
    if history.previous or history.earlier:
        return history
    try:
        return replace(history, note=explain_missing_history(record))
    except (StoreError, UnicodeError) as error:
        log.warning("the report omits related suites: %s", error)
        return history


def _read_summaries(record: Record, verdict: Verdict) -> dict[str, VerdictSummary]:
    files, header = record.files, record.evaluation
    prefix = get_suite_prefix(header.platform, header.suite)

    def read_file[T](id: str, name: str, value_type: type[T]) -> T | None:
        try:
            return read_json(files, f"{prefix}/{id}/{name}", value_type)
        except (StoreError, UnicodeError) as error:
            log.warning("the report's history omits %s: %s", id, error)
            return None

    try:
        ids = [id for id in files.list_names(prefix) if id < record.id]
    except StoreError as error:
        log.warning("the report has no history: %s", error)
        return {}
    ids = ids[-MAX_HISTORY_LENGTH:]
    with ThreadPoolExecutor(MAX_PARALLEL_REQUESTS) as executor:
        summaries = executor.map(lambda id: read_file(id, "verdict.json", VerdictSummary), ids)
    finished = {
        id: summary
        for id, summary in zip(ids, summaries, strict=True)
        if summary and summary.finished_at <= verdict.finished_at
    }
    # A revision replaces the evaluation that it revises.
    latest = {get_original_id(id): id for id in finished}
    latest.pop(get_original_id(record.id), None)
    return {id: finished[id] for id in latest.values()}


def _add_baseline_outcomes(history: History, record: Record, baseline_id: str) -> History | None:
    """Return None if the baseline is no longer stored."""
    outcomes, saved_report = OutcomeIndex(), None
    if record.suite.baseline_directory:
        if not (saved_report := load_baseline_report(record)):
            return None
        names = map_agent_names(saved_report.agent_names, _list_agent_names(record))
        outcomes.add_outcomes(iter_saved_outcomes(saved_report, names))
    else:
        baseline = load_record(record.files, baseline_id)
        if not baseline or baseline.evaluation.platform != record.evaluation.platform:
            return None
        outcomes.add_outcomes(iter_stored_outcomes(baseline, _map_agents(baseline, record)))
    return replace(
        history,
        previous=baseline_id,
        outcomes=outcomes,
        is_baseline=True,
        saved_report=saved_report,
    )


def _add_last_known_outcomes(history: History, record: Record) -> History:
    summaries, header = history.earlier, record.evaluation
    # An evaluation with no known outcome is used only if no other is: it may have inherited some.
    ids = [id for id, s in reversed(list(summaries.items())) if s.cases.unknown < s.cases.total]
    ids = ids or list(summaries)[-1:]
    ids = [_find_unlabeled_id(record, id) if summaries[id].labels else id for id in ids]
    if header.purpose == "rescore" and header.revises:
        ids.insert(0, header.revises)
    for index, id in enumerate(ids):
        outcomes = OutcomeIndex()
        try:
            if not (previous := load_record(record.files, id)):
                continue
            outcomes.add_outcomes(iter_stored_outcomes(previous, _map_agents(previous, record)))
        except (StoreError, UnicodeError) as error:
            log.warning("the report's history omits %s: %s", id, error)
            continue
        inherited_count = _inherit_outcomes(outcomes, record, ids[index:])
        if outcomes.has_known_outcome():
            return replace(history, previous=id, outcomes=outcomes, inherited_count=inherited_count)
    return history


def _find_unlabeled_id(record: Record, labeled_id: str) -> str:
    """Return the nearest revision before `labeled_id` without human labels, or else `labeled_id`.

    Against a labelled revision, each corrected judge error would appear as a change in the agent.
    """
    try:
        labeled = load_record(record.files, labeled_id)
        for revision in iter_revisions(labeled) if labeled else ():
            if revision.verdict and not revision.verdict.labels:
                return revision.id
    except (StoreError, UnicodeError) as error:
        log.warning("the report's history omits the revisions of %s: %s", labeled_id, error)
    return labeled_id


def _inherit_outcomes(outcomes: OutcomeIndex, record: Record, ids: Sequence[str]) -> int:
    """Replace the unknown `outcomes` of `ids[0]` by older ones, and return their number.

    `ids` are newest first. The first of them that stored its last known outcomes is the last read.
    """
    count = 0
    for id in ids:
        if not outcomes.has_unknown_outcome():
            break
        try:
            if not (source := load_record(record.files, id)):
                continue
            names = _map_agents(source, record)
            if id != ids[0]:
                count += outcomes.replace_unknown(iter_stored_outcomes(source, names))
            if has_last_known_file(source):
                return count + outcomes.replace_unknown(iter_last_known_outcomes(source, names))
        except (StoreError, UnicodeError) as error:
            log.warning("the report's history omits %s: %s", id, error)
    return count


def _map_agents(earlier: Record, record: Record) -> dict[str, str]:
    settings = earlier.read_json("suite.json", _SuiteAgents)  # without decoding a case
    earlier_names = [agent.name for agent in settings.agents] if settings else []
    return map_agent_names(earlier_names, _list_agent_names(record))


def _list_agent_names(record: Record) -> list[str]:
    return [agent.name for agent in record.suite.agents]
