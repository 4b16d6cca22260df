"""How a rescore changed the score and verdict of the revision that it revises."""

import logging

from eval_pipeline.model import Frozen, StoreError
from eval_pipeline.model.score_format import format_rate
from eval_pipeline.model.verdict import Outcome, Verdict
from eval_pipeline.store import Record
from eval_pipeline.store.record import load_record

log = logging.getLogger(__name__)


class ScoreChange(Frozen, frozen=True):
    """The revision before a rescore. `difference` is the new score minus its `score`."""

    evaluation: str
    verdict: Outcome
    score: float
    threshold: float
    difference: float

    def __str__(self) -> str:
        score = format_rate(self.score, str(self.threshold), 4)
        sign = "-" if self.difference < 0 else "+"
        return (
            f"Before this rescore: {self.verdict}, score {score} ({self.evaluation}); "
            f"difference {sign}{format_rate(abs(self.difference), '0', 4)}"
        )


def load_score_change(record: Record, verdict: Verdict) -> ScoreChange | None:
    """Return the change from the revision that `record` rescores to `verdict`.

    Returns None unless `record` is a rescore of a finished revision that is still readable.
    """
    header = record.evaluation
    if header.purpose != "rescore" or not header.revises:
        return None
    try:
        parent = load_record(record.files, header.revises)
        previous = parent.verdict if parent else None
    except (StoreError, UnicodeError) as error:
        log.warning("the verdict of %s cannot be read: %s", header.revises, error)
        return None
    if previous is None:
        return None
    difference = round(verdict.score - previous.score, 12)  # drops floating-point error
    return ScoreChange(
        header.revises, previous.outcome, previous.score, float(previous.threshold), difference
    )
