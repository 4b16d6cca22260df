"""The scores and case definitions of one evaluation in a comparison, stored compactly."""

import struct
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import msgspec

from eval_pipeline.model import Case, Result, Status
from eval_pipeline.model.case import DEFAULT_METRIC_THRESHOLD
from eval_pipeline.model.labels import LabelSummary
from eval_pipeline.model.suite import Panel, compute_digest
from eval_pipeline.model.verdict import CaseOutcome, get_case_outcome

type TurnTexts = tuple[str, Sequence[str]]  # the query and the expected responses
type _CheckKey = tuple[str | None, str]  # turn id and metric id


class ScoreRow(NamedTuple):
    """The fields of a result that a comparison uses."""

    turn: str | None
    metric: str
    status: Status
    score: float | None
    threshold: float | None
    unusable_reply: bool


class TrialRows(NamedTuple):
    """The results of one trial of a case."""

    agent: str
    repeat: int
    rows: tuple[ScoreRow, ...]


class _CaseScores(msgspec.Struct, gc=False):
    trials: tuple[TrialRows, ...] = ()
    question_hash: int | None = None  # None for a summary file or a report directory
    checks: tuple[_CheckKey, ...] = ()
    option_hashes: bytes = b""  # `_HASH_SIZE` bytes for each of `checks`
    text_hash: int | None = None  # of the part of the question that reports have; None if masked
    is_required: bool = False
    tags: tuple[str, ...] = ()

    def get_thresholds(self) -> dict[_CheckKey, float]:
        return {
            (row.turn, row.metric): DEFAULT_METRIC_THRESHOLD
            if row.threshold is None
            else row.threshold
            for trial in self.trials
            for row in trial.rows
        }

    def get_option_hashes(self) -> dict[_CheckKey, bytes]:
        return {
            key: self.option_hashes[index * _HASH_SIZE : (index + 1) * _HASH_SIZE]
            for index, key in enumerate(self.checks)
        }


_HASH_SIZE = 8
_CASE_HEADER = struct.Struct("<Iqq")  # the case's index, `question_hash` and `text_hash`
_NO_HASH = -(2**63)  # hashes have 60 bits


class _CaseTable(Mapping[str, _CaseScores]):
    """Cases by id, each packed into about 110 bytes. A lookup returns a new `_CaseScores`."""

    def __init__(self) -> None:
        self._packed: dict[str, bytes] = {}  # `_CASE_HEADER`, then the option hashes
        self._trials: list[tuple[TrialRows, ...]] = []
        self._definitions: list[tuple[tuple[_CheckKey, ...], bool, tuple[str, ...]]] = []
        self._interned: dict[Any, Any] = {}

    def __setitem__(self, case_id: str, case: _CaseScores) -> None:
        packed = self._packed.get(case_id)
        index = _CASE_HEADER.unpack_from(packed)[0] if packed else len(self._trials)
        definition = case.checks, case.is_required, case.tags
        self._trials[index : index + 1] = [case.trials]
        self._definitions[index : index + 1] = [self._interned.setdefault(definition, definition)]
        hashes = [_NO_HASH if h is None else h for h in (case.question_hash, case.text_hash)]
        # Interning makes the two sides of a comparison share their ids.
        self._packed[sys.intern(case_id)] = _CASE_HEADER.pack(index, *hashes) + case.option_hashes

    def __getitem__(self, case_id: str) -> _CaseScores:
        packed = self._packed[case_id]
        index, question_hash, text_hash = _CASE_HEADER.unpack_from(packed)
        checks, is_required, tags = self._definitions[index]
        return _CaseScores(
            self._trials[index],
            None if question_hash == _NO_HASH else question_hash,
            checks,
            packed[_CASE_HEADER.size :],
            None if text_hash == _NO_HASH else text_hash,
            is_required,
            tags,
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._packed)

    def __len__(self) -> int:
        return len(self._packed)


class ComparisonSide:
    """One evaluation in a comparison. Equal values are interned, so a case takes little memory.

    Args:
        name: The evaluation's id or file.
        agent_order: The names of the agents that may have results, in the suite's order.
        judges: A digest of each judge's settings. Empty if they cannot be compared.
    """

    def __init__(self, name: str, agent_order: Sequence[str], judges: Mapping[str, str]) -> None:
        self.name, self.judges = name, judges
        self.strategy: str | None = None
        self.labels: LabelSummary | None = None
        # The agent and case id of each judged PASS that a label fails.
        self.overruled: set[tuple[str, str]] = set()
        self.cases = _CaseTable()
        self.metrics: dict[str, None] = {}
        self.repeat_count = 0
        self.unknown_count = 0  # of the cases that have a trial with an unknown outcome
        self._has_results = dict.fromkeys(agent_order, False)
        self._interned: dict[Any, Any] = {}

    @classmethod
    def from_panel(cls, name: str, agent_order: Sequence[str], panel: Panel) -> ComparisonSide:
        judges, strategy = summarize_panel(panel)
        side = cls(name, agent_order, judges)
        side.strategy = strategy
        return side

    @property
    def agents(self) -> list[str]:
        return [agent for agent, has_results in self._has_results.items() if has_results]

    def add_results(self, results: Iterable[Result], cases: Iterable[Case] = ()) -> None:
        """Add `results` and the definitions of their `cases`. One call has all of a case."""
        for case in cases:
            checks = list(case.iter_checks())
            questions: list[object] = [
                (turn.query, turn.attachments, turn.expected) for turn in case.turns
            ]
            questions += filter(None, [case.simulation, *(turn.history for turn in case.turns)])
            self.cases[case.id] = _CaseScores(
                (),
                int.from_bytes(_hash_value(questions)) >> 4,
                tuple((case.get_turn_id(n), check.metric) for n, check in checks),
                b"".join([_hash_value(check.options) for _, check in checks]),
                _hash_texts((t.query, t.expected.responses) for t in case.turns if t.checks),
                case.required,
                case.tags,
            )
        grouped: dict[str, dict[tuple[str, int], list[ScoreRow]]] = defaultdict(dict)
        for r in results:
            if r.judge_result and (r.judge_status, r.status) == ("PASS", "FAIL"):
                self.overruled.add(r.trial[::2])
            row = ScoreRow(r.turn, r.metric, r.status, r.score, r.threshold, r.unusable_reply)
            grouped[r.trial.case].setdefault(r.trial[:2], []).append(self._intern(row))
        for case_id, rows_by_trial in grouped.items():
            trials = tuple(TrialRows(*key, tuple(rows)) for key, rows in rows_by_trial.items())
            scores = self.cases.get(case_id) or _CaseScores()
            scores.trials = self._intern(trials)
            self.cases[case_id] = scores
            self.unknown_count += any(
                get_trial_outcome(trial.rows) == "unknown" for trial in trials
            )
            for trial in trials:
                self._has_results[trial.agent] = True
                self.repeat_count = max(self.repeat_count, trial.repeat)
                self.metrics.update({row.metric: None for row in trial.rows})

    def add_definition(
        self,
        case_id: str,
        texts: Sequence[TurnTexts] | None,
        options: Mapping[_CheckKey, object],
        is_required: bool,
        tags: tuple[str, ...],
    ) -> None:
        """Add what a report has of a case's definition, after its results.

        Args:
            case_id: The case.
            texts: Those of each turn that has a check. None if they cannot be compared.
            options: The options of the checks that can be compared.
            is_required: Whether the case is required.
            tags: The case's tags.
        """
        case = self.cases[case_id]
        case.text_hash = None if texts is None else _hash_texts(texts)
        case.checks, case.is_required, case.tags = tuple(options), is_required, tags
        case.option_hashes = b"".join(map(_hash_value, options.values()))
        self.cases[case_id] = case

    def list_outcomes(self, case_id: str, agent: str) -> list[CaseOutcome]:
        return [get_trial_outcome(t.rows) for t in self.cases[case_id].trials if t.agent == agent]

    def list_ids_missing_from(self, other: ComparisonSide) -> list[str]:
        """Return the ids of the cases that have a result here and none in `other`."""
        return [
            case_id
            for case_id, case in self.cases.items()
            if case.trials and not ((match := other.cases.get(case_id)) and match.trials)
        ]

    def has_failed_trial(self, case_id: str) -> bool:
        return any(
            get_trial_outcome(trial.rows) == "failed" for trial in self.cases[case_id].trials
        )

    def iter_rows(self) -> Iterator[tuple[str, ScoreRow]]:
        """Yield the case id and row of each result."""
        for case_id, case in self.cases.items():
            for trial in case.trials:
                for row in trial.rows:
                    yield case_id, row

    def _intern[T: Hashable](self, value: T) -> T:
        interned: T = self._interned.setdefault(value, value)
        return interned


def summarize_panel(panel: Panel) -> tuple[dict[str, str], str | None]:
    """Return a digest of each judge's settings, and the strategy if there are several judges."""
    judges = {
        f"{j.provider}/{j.model}": compute_digest([j.endpoint.url, j.parameters])
        for j in panel.judges
    }
    return judges, panel.strategy if len(panel.judges) > 1 else None


def _hash_texts(texts: Iterable[TurnTexts]) -> int:
    """Return a hash that is valid only in this process."""
    return hash(tuple([(query, *expected) for query, expected in texts])) >> 4


def _hash_value(value: object) -> bytes:
    return bytes.fromhex(compute_digest(value))[:_HASH_SIZE]


def get_trial_outcome(rows: Sequence[ScoreRow]) -> CaseOutcome:
    """Return the outcome of the trial whose results are `rows`."""
    return get_case_outcome(cast("Sequence[Result]", rows))
