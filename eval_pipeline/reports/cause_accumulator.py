"""Group the cases that did not pass by cause and reason, with 8 bytes of memory for each.

A case counts once for each agent and cause, with the reason of its first try that has the cause.
"""

import heapq
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import IO

import msgspec

from eval_pipeline.model import Frozen, Reply, Verdict
from eval_pipeline.model.verdict import CaseOutcome
from eval_pipeline.reports.causes import (
    NO_REPLY,
    NOT_SCORED,
    UNUSABLE,
    find_cause_result,
    get_turn_number,
)
from eval_pipeline.reports.changes import is_regression
from eval_pipeline.reports.trial_entry import TrialEntry

# One more than any report displays, so that a report can tell that it truncates the text.
MAX_TEXT_LENGTH, MAX_REPLY_LENGTH = 2001, 201

_ERROR_TITLES = UNUSABLE, NO_REPLY, NOT_SCORED

# Request ids and timestamps are ignored when errors are grouped. HTTP status codes are too short to
# match, so they still distinguish errors.
_VARIABLE_PARTS = re.compile(r"[0-9a-fA-F-]{8,}|\d+\.\d+|\d{4,}|\d\d:\d\d:\d\d|\breq_\w+")
_MESSAGE_NUMBER = re.compile(r"assistant message ([0-9]{1,9})")  # in a reason of `not_contains`


class TrialList(Frozen, frozen=True):
    """A number of trials, and the labels of the first ones."""

    count: int
    labels: list[str]


class Reason(Frozen, frozen=True):
    text: str
    trials: TrialList
    new_count: int  # the number of `trials` that passed in the previous evaluation
    reply: str  # the first trial's reply that failed the metric, or ""
    turn: int | None = None  # the first trial's 1-based turn with the reason, if it has several


class Cause(Frozen, frozen=True):
    """A failed metric, or one of `UNUSABLE`, `NO_REPLY` and `NOT_SCORED`."""

    title: str
    outcome: CaseOutcome
    trial_count: int
    reasons: list[Reason]  # the first ones: new failures, then the most frequent

    def count_omitted_trials(self, max_reasons: int) -> int:
        """Return the number of trials that the first `max_reasons` reasons do not cover."""
        return self.trial_count - sum(r.trials.count for r in self.reasons[:max_reasons])


class _Occurrence(msgspec.Struct, array_like=True, gc=False):
    title: str
    reason_hash: int
    is_new: bool
    label: str
    text: str
    reply: str
    turn: int | None


def compute_reason_hash(title: str, text: str) -> int:
    """Return the key that groups the reason `text` of the cause `title`, within one process."""
    text = text[:MAX_TEXT_LENGTH]
    return hash(_VARIABLE_PARTS.sub("", text) if title in _ERROR_TITLES else text)


def _get_quoted_text(reply: Reply, reason: str) -> str:
    """Return the message of a conversation that `reason` names, or else the text of `reply`."""
    if match := _MESSAGE_NUMBER.match(reason):
        messages, number = reply.assistant_messages, int(match[1])
        if 0 < number <= len(messages):
            return messages[number - 1].text
    return reply.text


class CauseAccumulator:
    """Keeps a hash of each reason in memory, and its text in `spool`.

    `max_items` limits the reasons of a cause and the labels of a reason.
    """

    def __init__(self, spool: IO[bytes], max_items: int) -> None:
        self._spool, self._max_items = spool, max_items
        self._outcomes: dict[str, CaseOutcome] = {}
        # By title, for new failures and for the others.
        self._new_hashes: dict[str, array[int]] = defaultdict(lambda: array("q"))
        self._old_hashes: dict[str, array[int]] = defaultdict(lambda: array("q"))

    def add_entries(self, entries: Iterable[TrialEntry]) -> None:
        occurrences = []
        for entry in entries:
            for title, text in entry.counted_causes.items():
                reason_hash = compute_reason_hash(title, text)
                is_new = is_regression(entry.change)
                (self._new_hashes if is_new else self._old_hashes)[title].append(reason_hash)
                self._outcomes[title] = entry.report.outcome
                result = find_cause_result(entry.report, title)
                has_reply = title not in _ERROR_TITLES
                reply = entry.report.get_exchange(result.turn)[1] if result and has_reply else None
                occurrences.append(
                    _Occurrence(
                        title,
                        reason_hash,
                        is_new,
                        entry.case_label,
                        text[:MAX_TEXT_LENGTH],
                        _get_quoted_text(reply, text)[:MAX_REPLY_LENGTH] if reply else "",
                        get_turn_number(entry.report, result),
                    )
                )
        self._spool.write(msgspec.json.encode(occurrences) + b"\n")

    def build_causes(self, verdict: Verdict) -> list[Cause]:
        """Return the causes, those that decided `verdict` first. New failures lead each cause."""
        titles = list(dict.fromkeys([*self._new_hashes, *self._old_hashes]))
        counts = {title: self._count_top_reasons(title) for title in titles}
        examples = self._read_examples(counts)
        causes = []
        for title in titles:
            reasons = []
            for reason_hash, (new_count, count) in counts[title].items():
                new, old = (examples[title, reason_hash, is_new] for is_new in (True, False))
                first, *_ = occurrences = [*new, *old][: self._max_items]
                trials = TrialList(count, [occurrence.label for occurrence in occurrences])
                reasons.append(Reason(first.text, trials, new_count, first.reply, first.turn))
            trial_count = len(self._new_hashes[title]) + len(self._old_hashes[title])
            causes.append(Cause(title, self._outcomes[title], trial_count, reasons))
        decisive = "unknown" if verdict.outcome == "inconclusive" else "failed"
        return sorted(causes, key=lambda cause: (cause.outcome != decisive, -cause.trial_count))

    def _count_top_reasons(self, title: str) -> dict[int, tuple[int, int]]:
        """Return the numbers of new and of all trials of the first reasons, by reason hash."""
        new_counts = Counter(self._new_hashes[title])
        counts = Counter(chain(self._new_hashes[title], self._old_hashes[title]))
        top_hashes = heapq.nlargest(
            self._max_items, counts, key=lambda key: (new_counts.get(key, 0), counts[key])
        )
        return {key: (new_counts[key], counts[key]) for key in top_hashes}

    def _read_examples(
        self, counts: dict[str, dict[int, tuple[int, int]]]
    ) -> dict[tuple[str, int, bool], list[_Occurrence]]:
        """Return the first occurrences of the reasons in `counts`, by title, hash and `is_new`."""
        examples: dict[tuple[str, int, bool], list[_Occurrence]] = defaultdict(list)
        self._spool.seek(0)
        for line in self._spool:
            for item in msgspec.json.decode(line, type=list[_Occurrence]):
                if item.reason_hash in counts[item.title]:
                    group = examples[item.title, item.reason_hash, item.is_new]
                    if len(group) < self._max_items:
                        if group:  # only the first occurrence's texts are displayed
                            item.text = item.reply = ""
                        group.append(item)
        return examples
