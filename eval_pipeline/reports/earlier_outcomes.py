"""Read the case outcomes of an earlier evaluation, and store those that it inherited.

An evaluation with unknown cases stores their last known outcomes in `LAST_KNOWN_FILE`, so the next
one reads a single evaluation however long a case has been unknown.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import cast

import msgspec

from eval_pipeline.model import Frozen, Result, Status, StoreError, Trial
from eval_pipeline.model.verdict import CaseOutcome, get_case_outcome, group_by_trial
from eval_pipeline.reports.outcome_index import EarlierOutcome
from eval_pipeline.reports.saved_report import SavedReport
from eval_pipeline.stats.pairing import match_agents
from eval_pipeline.store import Record

LAST_KNOWN_FILE = "last_known.jsonl"  # each line is an array of `EarlierOutcome`


class _ResultStatus(Frozen, frozen=True, gc=False):
    """The fields of a stored result that determine its case's outcome."""

    trial: Trial
    status: Status
    unusable_reply: bool = False


def merge_outcomes(outcomes: Iterable[CaseOutcome]) -> CaseOutcome:
    """Return the outcome of a case from those of its trials. It passed only if they all did."""
    distinct = set(outcomes)
    return "failed" if "failed" in distinct else "unknown" if "unknown" in distinct else "passed"


def map_agent_names(earlier_names: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """Map each of `earlier_names` that has a counterpart in `names` to that name."""
    return {earlier: name for name, earlier in match_agents(earlier_names, names).items()}


def iter_stored_outcomes(record: Record, names: Mapping[str, str]) -> Iterator[EarlierOutcome]:
    """Yield the outcomes of `record`, with agents renamed by `names`. Raises StoreError."""
    for chunk in record.iter_chunks():
        statuses = cast("list[Result]", chunk.read_results(list[_ResultStatus]))
        outcomes: dict[tuple[str, str], CaseOutcome] = {}
        for (agent, _, case_id), results in group_by_trial(statuses).items():
            outcome = get_case_outcome(results)
            if outcome == "failed" or outcomes.get((agent, case_id), "passed") == "passed":
                outcomes[agent, case_id] = outcome
        for (agent, case_id), outcome in outcomes.items():
            name = names.get(agent, agent)
            yield EarlierOutcome(name, case_id, outcome, record.id, chunk.index, agent)


def iter_saved_outcomes(report: SavedReport, names: Mapping[str, str]) -> Iterator[EarlierOutcome]:
    """Yield the outcomes of `report`, with agents renamed by `names`. Raises InputError."""
    trials = report.iter_trials(with_text=False)
    for (agent, case_id), group in groupby(trials, lambda saved: saved.trial[::2]):
        outcome = merge_outcomes(saved.outcome for saved in group)
        name = names.get(agent, agent)
        yield EarlierOutcome(name, case_id, outcome, report.evaluation_id, 0, agent)


def has_last_known_file(record: Record) -> bool:
    return record.files.get_size(f"{record.prefix}/{LAST_KNOWN_FILE}") is not None


def iter_last_known_outcomes(record: Record, names: Mapping[str, str]) -> Iterator[EarlierOutcome]:
    """Yield the last known outcomes of the unknown cases of `record`. Raises StoreError."""
    key = f"{record.prefix}/{LAST_KNOWN_FILE}"
    with record.files.open_reader(key) as file:
        for line in file:
            try:
                rows = msgspec.json.decode(line, type=list[EarlierOutcome])
            except (msgspec.DecodeError, UnicodeError) as error:
                raise StoreError(f"{record.files.locate(key)} is damaged: {error}") from None
            yield from (row._replace(agent=names.get(row.agent, row.agent)) for row in rows)
