"""Encode the earlier replies of changed cases, which the page displays beside the new ones.

They are read after the last trial, so each earlier chunk is read once in any order of cases.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import IO, NamedTuple

import msgspec

from eval_pipeline.model import Case, InputError, Reply, StoreError, Trial
from eval_pipeline.model.conversation import convert_to_chat_messages, restore_events
from eval_pipeline.model.events import Event
from eval_pipeline.model.verdict import CaseOutcome, get_case_outcome
from eval_pipeline.reports.html_details import PageEvent, build_events
from eval_pipeline.reports.html_values import (
    Call,
    SparseStruct,
    build_calls,
    encode_script_json,
    flatten_calls,
    format_json,
    limit_text,
)
from eval_pipeline.reports.masking import Mask
from eval_pipeline.reports.outcome_index import EarlierOutcome
from eval_pipeline.reports.report import Report, iter_results_by_case
from eval_pipeline.reports.saved_report import SavedReport, SavedTurn
from eval_pipeline.reports.trial_entry import TrialEntry
from eval_pipeline.store import Record
from eval_pipeline.store.record import load_record

log = logging.getLogger(__name__)

MAX_EARLIER_BYTES = 12_000_000


class _Reply(SparseStruct):
    text: str = ""
    calls: Sequence[Call] = ()
    contexts: Sequence[str] = ()
    state: str | None = None
    events: Sequence[PageEvent] = ()


class _Turn(SparseStruct):
    id: str
    query: str
    reply: _Reply | None = None


class _Detail(SparseStruct):
    """An earlier trial. `earlier.js` reads it."""

    evaluation: str
    outcome: CaseOutcome
    reasons: Sequence[str]
    turns: Sequence[_Turn]


class _Request(NamedTuple):
    """A listed trial that needs an earlier one."""

    position: int
    repeat: int
    outcome: CaseOutcome
    earlier: EarlierOutcome
    exempt_values: frozenset[str]  # the forbidden strings that its case leaves visible
    history: Sequence[Event] | None  # None unless the trial is a simulated or recorded conversation


class _EarlierTrial(NamedTuple):
    """An unmasked trial. `exchanges` has the id, query and reply of each turn."""

    trial: Trial
    outcome: CaseOutcome
    reasons: list[str]
    exchanges: list[tuple[str, str, Reply | None]]
    case: Case | None  # None for a report directory, whose texts its own suite has masked


class EarlierDetails:
    """Collects the changed trials, then encodes an earlier trial for each, using `spool`."""

    def __init__(self, report: Report, spool: IO[bytes]) -> None:
        self._report, self._spool = report, spool
        self._requests: dict[int, _Request] = {}
        self._sources: dict[str, tuple[Record | SavedReport, Mask] | None] = {}

    def add_entry(self, position: int, entry: TrialEntry) -> None:
        """Request the earlier trial of `entry`, which is the trial at `position` in the report."""
        if entry.earlier and (source := self._open_source(entry.earlier.evaluation_id)):
            trial_report = entry.report
            exempt_values = source[1].find_exempt_values(trial_report.case)
            is_conversation = any(reply.events for reply in trial_report.replies)
            self._requests[position] = _Request(
                position,
                trial_report.trial.repeat,
                trial_report.outcome,
                entry.earlier,
                exempt_values,
                trial_report.case.turns[0].history if is_conversation else None,
            )

    def encode_details(self, positions: Iterable[int]) -> bytes:
        """Return a JSON object by position, for the first `positions` that fit in the limit."""
        requests = [self._requests[n] for n in positions if n in self._requests]
        by_evaluation: dict[str, list[_Request]] = defaultdict(list)
        for request in requests:
            by_evaluation[request.earlier.evaluation_id].append(request)
        spans: dict[int, tuple[int, int]] = {}  # offset and size in the spool, by position
        for evaluation_id, group in by_evaluation.items():
            try:
                for position, detail in self._iter_details(evaluation_id, group):
                    offset = self._spool.tell()
                    spans[position] = offset, self._spool.write(encode_script_json(detail))
            except (InputError, StoreError, UnicodeError, msgspec.DecodeError) as error:
                log.warning("the report omits replies of %s: %s", evaluation_id, error)
        members, total_size = [], 0
        for request in requests:
            offset, size = spans.get(request.position, (0, 0))
            if size and total_size + size <= MAX_EARLIER_BYTES:
                total_size += size
                self._spool.seek(offset)
                members.append(b'"%d":%b' % (request.position, self._spool.read(size)))
        return b"{%b}" % b",".join(members)

    def _open_source(self, evaluation_id: str) -> tuple[Record | SavedReport, Mask] | None:
        """Return the evaluation and a mask for both suites, or None if it cannot be read."""
        report = self._report
        if saved_report := report.history.saved_report:
            return saved_report, report.mask
        if evaluation_id not in self._sources:
            self._sources[evaluation_id] = None
            try:
                if record := load_record(report.record.files, evaluation_id):
                    self._sources[evaluation_id] = record, Mask(report.record.suite, record.suite)
            except (StoreError, UnicodeError) as error:
                log.warning("the report omits replies of %s: %s", evaluation_id, error)
        return self._sources[evaluation_id]

    def _iter_details(
        self, evaluation_id: str, requests: Sequence[_Request]
    ) -> Iterator[tuple[int, _Detail]]:
        opened = self._open_source(evaluation_id)
        assert opened
        source, mask = opened
        by_case: dict[tuple[str, ...], list[_Request]] = defaultdict(list)
        for request in requests:
            by_case[request.earlier.source_agent, request.earlier.case_id].append(request)
        trials = (
            _iter_saved_trials(source, by_case)
            if isinstance(source, SavedReport)
            else _iter_stored_trials(source, by_case, {r.earlier.chunk_index for r in requests})
        )
        for key, group in groupby(trials, lambda earlier: earlier.trial[::2]):
            tries = list(group)
            for request in by_case[key]:
                trial, exempt_values = _select_trial(tries, request), request.exempt_values
                if trial.case:
                    exempt_values &= mask.find_exempt_values(trial.case)
                case_mask = mask.exclude_values(exempt_values)
                yield request.position, _build_detail(evaluation_id, trial, case_mask)


def _select_trial(tries: Sequence[_EarlierTrial], request: _Request) -> _EarlierTrial:
    """Prefer a trial with a known and different outcome, and then one with the same repeat."""
    return min(
        tries,
        key=lambda each: (
            each.outcome == "unknown",
            each.outcome == request.outcome,
            each.trial.repeat != request.repeat,
        ),
    )


def _iter_stored_trials(
    record: Record, keys: Mapping[tuple[str, ...], object], chunk_indexes: set[int]
) -> Iterator[_EarlierTrial]:
    for chunk in map(record.get_chunk, sorted(chunk_indexes)):
        transcripts = chunk.work_log.read_transcripts()
        selected = [result for result in chunk.results if result.trial[::2] in keys]
        for case, results in iter_results_by_case(chunk.suite, selected):
            transcript = transcripts.get(results[0].trial)
            replies = iter(transcript.replies if transcript else ())
            yield _EarlierTrial(
                results[0].trial,
                get_case_outcome(results),
                [result.reason for result in results if result.status != "PASS"],
                [(turn.id, turn.query, next(replies, None)) for turn in case.turns],
                case,
            )


def _iter_saved_trials(
    report: SavedReport, requests: Mapping[tuple[str, ...], Sequence[_Request]]
) -> Iterator[_EarlierTrial]:
    for saved in report.iter_trials():
        if matches := requests.get(saved.trial[::2]):
            exchanges = [
                (id, turn.query, _restore_reply(turn, matches[0].history))
                for id, turn in saved.turns.items()
            ]
            reasons = [result.reason for result in saved.results if result.status != "PASS"]
            yield _EarlierTrial(saved.trial, saved.outcome, reasons, exchanges, None)


def _restore_reply(turn: SavedTurn, history: Sequence[Event] | None) -> Reply | None:
    """Return the reply of `turn`. It has events, without `history`, unless `history` is None."""
    if turn.response is None:
        return None
    events = () if history is None else turn.events
    prefix = tuple(restore_events(convert_to_chat_messages(history or ())))
    return Reply(
        turn.response,
        turn.contexts,
        (turn.tool_calls or (),),
        state=turn.state,
        events=events[len(prefix) :] if events[: len(prefix)] == prefix else events,
    )


def _build_detail(evaluation_id: str, trial: _EarlierTrial, mask: Mask) -> _Detail:
    turns = []
    for id, query, unmasked_reply in trial.exchanges:
        turn = _Turn(id, limit_text(mask.text(query)))
        if reply := mask.value(unmasked_reply):
            turn.reply = _Reply(
                limit_text(reply.text),
                () if reply.events else build_calls(flatten_calls(reply.tool_calls)) or (),
                tuple(map(limit_text, reply.contexts or ())),
                None if reply.state is None else format_json(reply.state),
                build_events(reply.events, None) or (),
            )
        turns.append(turn)
    reasons = [limit_text(mask.text(reason)) for reason in dict.fromkeys(trial.reasons)]
    return _Detail(evaluation_id, trial.outcome, reasons, turns)
