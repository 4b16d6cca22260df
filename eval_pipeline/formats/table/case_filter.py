"""Filters a table's cases by tag, and records the row numbers that warnings cite."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from eval_pipeline.formats.requirements import OmissionAccumulator
from eval_pipeline.formats.table.schema.explicit_checks import get_base_id
from eval_pipeline.formats.validation import format_suggestion
from eval_pipeline.model import Case, InputError


class CaseFilter:
    """Applies `--tags`. The attributes describe the cases that `filter_cases` has yielded.

    Attributes:
        omitted: The cases that were not yielded.
        has_conversations: Whether any case has several turns or a simulated user.
        has_history: Whether any case has messages before its question.
        try_counts: The number of cases that have each number of recorded tries.
        unchecked_rows: The rows of the cases that have no check.
        unanswered_rows: The rows of planned cases whose recorded response is empty.
        skipped_rows: For each of `metric_ids`, the rows of planned cases that it does not check.
    """

    def __init__(self, tags: Sequence[str], metric_ids: Sequence[str]) -> None:
        self._tags = tags
        self.omitted = OmissionAccumulator()
        self.has_conversations = self.has_history = False
        self.try_counts = Counter[int]()
        self.unchecked_rows = array("q")
        self.unanswered_rows = array("q")
        self.skipped_rows = {id: array("q") for id in metric_ids}

    def filter_cases(self, source: str, cases: Iterable[tuple[Case, list[int]]]) -> Iterator[Case]:
        """Yield the selected cases among `cases`, which are paired with their row numbers.

        Raises:
            InputError: The table `source` has no case, or no case with one of the tags.
        """
        selected_tags, known_tags, is_empty = set(self._tags), set[str](), True
        for case, row_numbers in cases:
            is_empty = False
            if selected_tags:
                known_tags.update(case.tags)
                if selected_tags.isdisjoint(case.tags):
                    tags = case.tags if case.is_planned else ()
                    self.omitted.add_case(case.id, tags, required=case.required)
                    continue
            self._record_rows(case, row_numbers)
            yield case
        if is_empty:
            raise InputError(f"{source}: the table has a header but no cases")
        if unknown := [tag for tag in self._tags if tag not in known_tags]:
            names = sorted(known_tags)
            available = f"the tags are {', '.join(names)}" if names else "the table has no tags"
            raise InputError(
                f"--tags: no case has {tag!r}; {available}{format_suggestion(tag, names)}"
                for tag in unknown
            )

    def _record_rows(self, case: Case, row_numbers: list[int]) -> None:
        self.has_conversations |= len(case.turns) > 1 or case.simulation is not None
        if not (case.turns[0].checks or case.is_planned):
            self.unchecked_rows.extend(dict.fromkeys(row_numbers))
            return
        self.has_history |= bool(case.turns[0].history)
        if replies := case.turns[0].supplied_by_repeat:
            self.try_counts[len(replies)] += 1
        for turn, row_number in zip(case.turns, row_numbers, strict=True):
            if turn.supplied and not (
                turn.supplied.text or turn.supplied.tool_calls or turn.supplied.state
            ):
                self.unanswered_rows.append(row_number)
            for id, skipped_rows in self.skipped_rows.items():
                checks = *turn.checks, *case.checks
                if all(id not in (check.metric, get_base_id(check)) for check in checks):
                    skipped_rows.append(row_number)
