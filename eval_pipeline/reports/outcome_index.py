"""The earlier outcome of each case, in a temporary database whose memory use is constant."""

import weakref
from collections.abc import Iterable
from typing import NamedTuple

from eval_pipeline.model.verdict import CaseOutcome

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE outcomes (
    agent, case_id, outcome, evaluation_id, chunk_index, source_agent, is_present DEFAULT 0,
    PRIMARY KEY (case_id, agent)
);
"""


class EarlierOutcome(NamedTuple):
    """The outcome of a case for `agent`, and the location of the trials that had it."""

    agent: str
    case_id: str
    outcome: CaseOutcome
    evaluation_id: str
    chunk_index: int
    source_agent: str  # the name of `agent` in `evaluation_id`


class RemovedCases(NamedTuple):
    total: int
    failing_count: int
    first_ids: list[str]  # the failing ones first


class OutcomeIndex:
    """Maps an agent and a case id to an `EarlierOutcome`."""

    def __init__(self) -> None:
        import sqlite3

        # An empty path selects a temporary file, which is created only when the cache is full.
        self._connection = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._connection.close)
        self._connection.executescript(_SCHEMA)

    def add_outcomes(self, outcomes: Iterable[EarlierOutcome]) -> None:
        self._connection.executemany(
            "INSERT OR REPLACE INTO outcomes VALUES (?, ?, ?, ?, ?, ?, 0)", outcomes
        )

    def replace_unknown(self, outcomes: Iterable[EarlierOutcome]) -> int:
        """Replace unknown outcomes by the known ones in `outcomes`, and return their number."""
        return self._connection.executemany(
            "UPDATE outcomes SET outcome = ?, evaluation_id = ?, chunk_index = ?, source_agent = ? "
            "WHERE agent = ? AND case_id = ? AND outcome = 'unknown'",
            (row[2:] + row[:2] for row in outcomes if row.outcome != "unknown"),
        ).rowcount

    def has_unknown_outcome(self) -> bool:
        query = "SELECT 1 FROM outcomes WHERE outcome = 'unknown' LIMIT 1"
        return self._connection.execute(query).fetchone() is not None

    def has_known_outcome(self) -> bool:
        query = "SELECT 1 FROM outcomes WHERE outcome != 'unknown' LIMIT 1"
        return self._connection.execute(query).fetchone() is not None

    def get_outcome(self, agent: str, case_id: str) -> EarlierOutcome | None:
        row = self._connection.execute(
            "SELECT * FROM outcomes WHERE case_id = ? AND agent = ?", (case_id, agent)
        ).fetchone()
        return EarlierOutcome._make(row[:-1]) if row else None

    def find_location(self, case_id: str) -> tuple[str, int]:
        """Return the evaluation id and chunk index of `case_id`, which must be in the index."""
        query = "SELECT evaluation_id, chunk_index FROM outcomes WHERE case_id = ? LIMIT 1"
        evaluation_id, chunk_index = self._connection.execute(query, (case_id,)).fetchone()
        return evaluation_id, chunk_index

    def mark_present(self, case_ids: Iterable[str]) -> None:
        """Exclude `case_ids` from the result of `find_removed_cases`."""
        self._connection.executemany(
            "UPDATE outcomes SET is_present = 1 WHERE case_id = ?", ((id,) for id in case_ids)
        )

    def find_removed_cases(self, max_ids: int) -> RemovedCases:
        """Return the cases that `mark_present` did not receive, with at most `max_ids` ids."""
        cases = (
            "SELECT case_id, MAX(outcome = 'failed') AS is_failing, MIN(rowid) AS position "
            "FROM outcomes WHERE NOT is_present GROUP BY case_id"
        )
        execute = self._connection.execute
        total, failing = execute(f"SELECT COUNT(*), SUM(is_failing) FROM ({cases})").fetchone()
        rows = execute(f"{cases} ORDER BY is_failing DESC, position LIMIT ?", (max_ids,))
        return RemovedCases(total, failing or 0, [row[0] for row in rows] if total else [])
