"""Encode the cases for the page's script: a small index, and details that it parses on demand.

Both are bounded. Trials are ranked: failed, unknown, passed, then unsampled, and within each the
changed ones first. The page has the first `MAX_INDEX_ROWS` trials in that order.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import batched, chain
from typing import IO, Any

import msgspec

from eval_pipeline.model import Result, Score
from eval_pipeline.model.events import UserMessage
from eval_pipeline.model.text import truncate_text
from eval_pipeline.reports.cause_accumulator import Cause, compute_reason_hash
from eval_pipeline.reports.causes import find_cause_result, get_turn_number
from eval_pipeline.reports.html_details import build_detail
from eval_pipeline.reports.html_earlier import EarlierDetails
from eval_pipeline.reports.html_values import encode_script_json
from eval_pipeline.reports.report import Report, TrialReport
from eval_pipeline.reports.spool import open_spool
from eval_pipeline.reports.trial_entry import TrialEntry

CASES_PER_BLOCK = 200
MAX_INDEX_ROWS = 50_000
MAX_DETAIL_BYTES = 48_000_000  # a larger page is slow to open
MAX_PREVIEW_LENGTH = 140

_OUTCOME_ORDER = {"failed": 0, "unknown": 1, "passed": 2, "unsampled": 3}


class _IndexRow(msgspec.Struct, array_like=True, gc=False):
    """One entry of the index. `data.js` reads the fields in this order."""

    name: str
    agent: int  # an index in the `agents` list
    repeat: int
    position: int
    outcome: str
    flags: Sequence[str]
    tags: Sequence[str]
    metrics: Any  # outcomes by metric id; in the page, by index in the `metrics` list
    # (preview, reason hash) by cause title. In the page, the reason's number in the overview, or
    # else 0, by index in the `causes` list.
    causes: Any
    preview: str
    milliseconds: int
    usd: float


@dataclass
class _RankGroup:
    """The first trials of one rank. `details` has a line of JSON for each of the first rows."""

    details: IO[bytes]
    rows: list[_IndexRow] = field(default_factory=list)
    detail_bytes: int = 0


class CaseList:
    """The trials that the page lists. `stack` closes its temporary files."""

    def __init__(self, report: Report, stack: ExitStack) -> None:
        self._verdict = report.verdict
        self._suite = suite = report.record.suite
        self._has_panel = len(suite.panel.judges) > 1
        self._agent_indexes = {agent.name: index for index, agent in enumerate(suite.agents)}
        self._flaky = {(r.agent, case.case) for r in report.verdict.repeats for case in r.flaky}
        baseline = report.verdict.baseline
        self._flip_flags = {
            (flip.agent, flip.case): flag
            for flag in ("regressed", "improved")
            for flip in (getattr(baseline, flag) if baseline else ())
        }
        self._earlier = EarlierDetails(report, stack.enter_context(open_spool()))
        self._groups = [
            _RankGroup(stack.enter_context(open_spool())) for _ in range(2 * len(_OUTCOME_ORDER))
        ]
        self.trial_count = 0
        self.row_count = 0
        self.disputed_conversations: set[str] = set()  # ids of listed cases with several turns

    def add_entries(self, entries: Sequence[TrialEntry]) -> None:
        ranked: list[list[tuple[int, TrialEntry]]] = [[] for _ in self._groups]
        for position, entry in enumerate(entries, self.trial_count):
            outcome = entry.report.outcome if entry.is_sampled else "unsampled"
            is_changed = entry.change or self._get_flip_flag(entry)
            ranked[2 * _OUTCOME_ORDER[outcome] + (not is_changed)].append((position, entry))
        self.trial_count += len(entries)
        row_count = detail_bytes = 0  # of this group and those before it
        for group, new_entries in zip(self._groups, ranked, strict=True):
            del group.rows[MAX_INDEX_ROWS - row_count :]
            row_count += len(group.rows)
            detail_bytes += group.detail_bytes
            lines = []
            for position, entry in new_entries[: MAX_INDEX_ROWS - row_count]:
                group.rows.append(self._build_row(position, entry))
                row_count += 1
                if detail_bytes <= MAX_DETAIL_BYTES:
                    detail = build_detail(entry.report, self._suite.panel)
                    lines.append(encode_script_json(detail) + b"\n")
                    detail_bytes += len(lines[-1])
                    if entry.change or self._get_flip_flag(entry):
                        self._earlier.add_entry(position, entry)
            group.detail_bytes += group.details.write(b"".join(lines))
        self.row_count = row_count

    def iter_data_blocks(self, causes: Sequence[Cause]) -> Iterator[bytes]:
        """Yield the index, then the blocks of details, as JSON that is safe in a `<script>`."""
        detail_counts = list(self._count_details())
        yield self._encode_index(causes, sum(detail_counts))
        for lines in batched(self._iter_details(detail_counts), CASES_PER_BLOCK, strict=False):
            yield b"[%b]" % b",".join(lines)

    def encode_earlier_details(self) -> bytes:
        """Return the earlier trials of the changed rows, as JSON that is safe in a `<script>`."""
        return self._earlier.encode_details(
            row.position for group in self._groups for row in group.rows
        )

    def _get_flip_flag(self, entry: TrialEntry) -> str | None:
        """Return `regressed` or `improved` if the comparison with the baseline lists the case."""
        return self._flip_flags.get(entry.report.trial[::2]) if self._flip_flags else None

    def _iter_details(self, counts: Sequence[int]) -> Iterator[bytes]:
        for group, count in zip(self._groups, counts, strict=True):
            group.details.seek(0)
            for _ in range(count):
                yield group.details.readline()[:-1]

    def _count_details(self) -> Iterator[int]:
        """Yield each group's number of details, up to the first that exceeds `MAX_DETAIL_BYTES`."""
        size = 0
        for group in self._groups:
            group.details.seek(0)
            count = 0
            while count < len(group.rows) and size <= MAX_DETAIL_BYTES:
                size += len(group.details.readline())
                count += 1
            yield count

    def _encode_index(self, causes: Sequence[Cause], detail_count: int) -> bytes:
        cause_indexes = {cause.title: index for index, cause in enumerate(causes)}
        reason_numbers = {
            (cause.title, compute_reason_hash(cause.title, reason.text)): number
            for cause in causes
            for number, reason in enumerate(cause.reasons, 1)
        }
        metric_indexes: dict[str, int] = {}
        rows = list(chain.from_iterable(group.rows for group in self._groups))
        for row in rows:
            row.metrics = {
                metric_indexes.setdefault(metric, len(metric_indexes)): outcome
                for metric, outcome in row.metrics.items()
            }
            if reasons := row.causes:
                row.causes = {
                    cause_indexes[title]: reason_numbers.get((title, reason_hash), 0)
                    for title, (_, reason_hash) in reasons.items()
                }
                row.preview = reasons[causes[min(row.causes)].title][0] or row.preview
        index = {
            "rows": rows,
            "metrics": list(metric_indexes),
            "causes": [
                (cause.title, [_truncate_preview(reason.text) for reason in cause.reasons])
                for cause in causes
            ],
            "agents": list(self._agent_indexes),
            "repeats": self._suite.repeats,
            "casesPerBlock": CASES_PER_BLOCK,
            "detailCount": detail_count,
        }
        return encode_script_json(index)

    def _build_row(self, position: int, entry: TrialEntry) -> _IndexRow:
        trial_report = entry.report
        trial, replies = trial_report.trial, trial_report.replies
        flags: tuple[str, ...] = (entry.change,) if entry.change else ()
        if flip_flag := self._get_flip_flag(entry):
            flags += (flip_flag,)
        if self._flaky and (trial.agent, trial.case) in self._flaky:
            flags += ("flaky",)
        if self._verdict.truncated and any(reply.truncated for reply in replies):
            flags += ("truncated",)
        if self._has_panel and any(map(_is_disputed, trial_report.results)):
            flags += ("disputed",)
            if len(trial_report.case.turns) > 1:
                self.disputed_conversations.add(trial.case)
        return _IndexRow(
            trial.case,
            self._agent_indexes[trial.agent],
            trial.repeat,
            position,
            trial_report.outcome if entry.is_sampled else "unsampled",
            flags,
            trial_report.case.tags,
            entry.metric_outcomes,
            _summarize_causes(entry) if entry.causes else (),
            _truncate_preview(trial_report.case.turns[0].query or _get_opening(trial_report)),
            round(trial_report.latency * 1000),
            float(sum([reply.cost.usd for reply in replies if reply.cost])),
        )


def _summarize_causes(entry: TrialEntry) -> dict[str, tuple[str, int | None]]:
    """Return a preview of each cause's reason, and its hash if the overview counts this try."""
    trial_report, summaries = entry.report, {}
    for title, text in entry.causes.items():
        reason_hash = compute_reason_hash(title, text) if title in entry.counted_causes else None
        if len(trial_report.case.turns) > 1:
            turn = get_turn_number(trial_report, find_cause_result(trial_report, title))
            text = f"Turn {turn}: {text}" if turn else text
        summaries[title] = _truncate_preview(text), reason_hash
    return summaries


def _get_opening(trial_report: TrialReport) -> str:
    """Return the goal or first user message of a conversation that has no authored query."""
    if simulation := trial_report.case.simulation:
        return simulation.goal
    events = (event for reply in trial_report.replies for event in reply.events)
    return next((event.text for event in events if isinstance(event, UserMessage)), "")


def _truncate_preview(text: str) -> str:
    return truncate_text(text, MAX_PREVIEW_LENGTH)


def _is_disputed(result: Result) -> bool:
    if len(result.judgements) < 2:
        return False
    scores = [j.outcome.value for j in result.judgements if isinstance(j.outcome, Score)]
    return bool(scores) and min(scores) < result.passing_score <= max(scores)
