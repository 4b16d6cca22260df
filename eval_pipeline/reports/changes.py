"""Classify the trials whose outcome differs from the previous evaluation."""

from collections.abc import Sequence
from typing import Literal

from eval_pipeline.model.verdict import CaseOutcome

Change = Literal["newly failing", "newly unknown", "newly passing", "added"]
CHANGES: tuple[Change, ...] = "newly failing", "newly unknown", "newly passing", "added"
_REGRESSIONS: dict[CaseOutcome, Change] = {"failed": "newly failing", "unknown": "newly unknown"}


def classify_changes(
    previous_outcome: CaseOutcome | None, outcomes: Sequence[CaseOutcome]
) -> list[Change | None]:
    """Return the change of each repeat of a case. It newly passes only if all its repeats pass."""
    if previous_outcome == "passed":
        return [_REGRESSIONS.get(outcome) for outcome in outcomes]
    change: Change | None = None
    if previous_outcome is None:
        change = "added"
    elif previous_outcome == "failed" and outcomes.count("passed") == len(outcomes):
        change = "newly passing"
    return [change] * len(outcomes)


def is_regression(change: Change | None) -> bool:
    return change in ("newly failing", "newly unknown")
