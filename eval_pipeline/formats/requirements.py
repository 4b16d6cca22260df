"""Reads tag thresholds, and records the required and tagged cases that filters omit."""

from collections import Counter
from collections.abc import Iterable, Mapping

from eval_pipeline.formats.validation import validate_threshold
from eval_pipeline.model.requirements import Omissions


def parse_tag_thresholds(items: Iterable[str]) -> dict[str, str]:
    """Return the threshold of each tag in `items`, which have the form `TAG=X`.

    Raises:
        ValueError: An item is malformed, or a tag has two different thresholds.
    """
    thresholds: dict[str, str] = {}
    for item in items:
        tag, _, threshold = map(str.strip, item.rpartition("="))
        if not tag:
            raise ValueError(f"expected TAG=X, such as safety=1, not {item!r}")
        try:
            validate_threshold(threshold)
        except ValueError as error:
            raise ValueError(f"the threshold of {tag!r} {error}") from None
        if thresholds.setdefault(tag, threshold) != threshold:
            raise ValueError(f"the tag {tag!r} has two thresholds")
    return thresholds


def format_tag_thresholds(thresholds: Mapping[str, object]) -> list[str]:
    """Return `thresholds` as the `TAG=X` items that `parse_tag_thresholds` reads."""
    return [f"{tag}={threshold}" for tag, threshold in thresholds.items()]


class OmissionAccumulator:
    """Collects the `Omissions` of a suite while its cases are filtered."""

    def __init__(self) -> None:
        self._case_count = 0
        self._required_ids: list[str] = []
        self._tag_counts: Counter[str] = Counter()

    def add_case(self, case_id: str, tags: Iterable[str], *, required: bool) -> None:
        """Record a case that was omitted."""
        self._case_count += 1
        self._tag_counts.update(set(tags))
        if required:
            self._required_ids.append(case_id)

    def build_omissions(self, *, has_omitted_checks: bool) -> Omissions:
        tag_counts = dict(sorted(self._tag_counts.items()))
        return Omissions(
            tuple(self._required_ids), tag_counts, has_omitted_checks, self._case_count
        )
