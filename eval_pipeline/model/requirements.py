"""What a suite must meet besides its threshold: required cases, and thresholds for tags."""

from typing import Literal

from eval_pipeline.model.base import Frozen


class Omissions(Frozen, frozen=True):
    """What filters removed from a suite. The verdict counts it as unknown, so no filter helps.

    Attributes:
        required_ids: The ids of the required cases that were removed.
        tag_counts: The number of removed cases, by tag.
        has_omitted_checks: Whether `--metrics` removed checks from the remaining cases.
        case_count: The number of removed cases.
    """

    required_ids: tuple[str, ...] = ()
    tag_counts: dict[str, int] = {}
    has_omitted_checks: bool = False
    case_count: int = 0


class RequiredCases(Frozen, frozen=True):
    """The number of required cases, and the ids of those that did not pass in every trial."""

    count: int
    failed: tuple[str, ...] = ()
    unknown: tuple[str, ...] = ()


class TagScore(Frozen, frozen=True):
    """One agent's trials of the cases that have `tag`, against that tag's threshold."""

    tag: str
    agent: str
    threshold: str
    outcome: Literal["passed", "failed", "inconclusive"]
    score: float
    passed: int
    failed: int
    unknown: int
