"""Filters conversations and metrics by `--tags`, `--conv-ids`, `--metrics` and `skip`."""

from collections.abc import Collection, Iterator

from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.lightspeed.dataset import Dataset
from eval_pipeline.formats.lightspeed.metric_options import list_metric_aliases
from eval_pipeline.formats.requirements import OmissionAccumulator
from eval_pipeline.formats.validation import ErrorCollector, format_suggestion
from eval_pipeline.metrics.registry import list_metric_ids
from eval_pipeline.model import InputError
from eval_pipeline.model.case_summary import CaseSummary


class Selection:
    """The selected conversations.

    A misspelled filter value raises InputError, since omitting cases could cause a false pass.
    """

    def __init__(self, source: str, inputs: Inputs) -> None:
        self._source, self._inputs = source, inputs
        self._known_ids: set[str] = set()  # collected only if `inputs` filters by them
        self._known_tags: set[str] = set()
        self._conversation_count = self._selected_count = 0
        self.omitted = OmissionAccumulator()
        self.warnings: list[str] = []
        self.notes: list[str] = []

    def select_indexes(self, dataset: Dataset) -> list[int]:
        """Return the indexes of the selected conversations in `dataset`, the file's next batch."""
        tags, ids, indexes = set(self._inputs.tags), set(self._inputs.conv_ids), []
        for index, spec in dataset.conversations.items():
            id = spec.conversation_group_id
            if ids:
                self._known_ids.add(id)
            if tags:
                self._known_tags.update(spec.tags)
            if (tags or ids) and id not in ids and tags.isdisjoint(spec.tags):
                self.omitted.add_case(
                    id, () if spec.skip else spec.tags, required=bool(spec.required)
                )
                continue
            if spec.skip:
                self.omitted.add_case(id, (), required=bool(spec.required))
                self.notes.append(f"skipped    {id} ({spec.skip_reason or 'skip: true'})")
            else:
                indexes.append(index)
        self._conversation_count += len(dataset.conversations)
        self._selected_count += len(indexes)
        return indexes

    def require_conversations(self) -> None:
        """After the last batch, raise InputError for a misspelled filter or an empty selection."""
        ErrorCollector(self._find_filter_errors()).raise_if_any()
        if not self._selected_count:
            cause = "is skipped" if self.notes else "is left out by --tags"
            message = (
                f"every conversation {cause}" if self._conversation_count else "has no conversation"
            )
            raise InputError(f"{self._source}: {message}")

    def require_metrics(self, summary: CaseSummary, declared: Collection[str]) -> None:
        """Raise InputError if no case has a metric, or if `--metrics` names an unknown one."""
        errors = ErrorCollector()
        if self._inputs.metrics:
            active_ids = summary.check_counts
            known_ids = {*list_metric_ids(), *declared}
            for id in self._inputs.metrics:
                if any(
                    id in list_metric_aliases(metric) or metric in list_metric_aliases(id)
                    for metric in active_ids
                ):
                    continue
                unused_message = f"--metrics: no selected conversation uses {id}"
                if id not in known_ids:
                    errors.append(unused_message + format_suggestion(id, known_ids))
                else:
                    (self.warnings if active_ids else errors).append(unused_message)
        if not errors and not summary.check_counts:
            errors.append(
                f"{self._source}: no conversation has a metric; list some under turn_metrics, or "
                "mark one `default: true` in metrics_metadata"
            )
        errors.raise_if_any()

    def _find_filter_errors(self) -> Iterator[str]:
        ids, tags = self._known_ids, self._known_tags
        for id in self._inputs.conv_ids:
            if id not in ids:
                yield f"--conv-ids: {self._source} has no {id!r}{format_suggestion(id, ids)}"
        for tag in self._inputs.tags:
            unused_message = f"--tags: no conversation of {self._source} has the tag {tag!r}"
            if tag not in tags and (hint := format_suggestion(tag, tags - set(self._inputs.tags))):
                yield unused_message + hint
            elif tag not in tags:
                self.warnings.append(unused_message)
