"""Resolves which metrics run and their options. Precedence: turn, conversation, system config."""

import functools
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from eval_pipeline.formats.documents import Document
from eval_pipeline.formats.lightspeed.fields import ID_TYPO_SIMILARITY, format_typo_hint
from eval_pipeline.formats.lightspeed.metric_options import list_metric_aliases, read_options
from eval_pipeline.formats.lightspeed.system import SystemConfig, list_default_metrics
from eval_pipeline.formats.validation import ErrorCollector, format_suggestion
from eval_pipeline.metrics import find_metric
from eval_pipeline.metrics.registry import list_metric_ids
from eval_pipeline.model import Check, Json

TURN_LEVEL, CONVERSATION_LEVEL = "turn_level", "conversation_level"


class ResolvedMetric(NamedTuple):
    """A metric that will run, with the source locations that its error messages cite."""

    check: Check
    list_index: int | None  # the index in the data's metric list; None for a default metric
    options_document: Document | None  # the highest-precedence entry that sets its options
    undeclared_error: str | None  # set if metrics_metadata does not declare the metric


@dataclass(frozen=True)
class KeyedDocument:
    """A document that hashes and compares by `key`, for use with `functools.cache`."""

    key: Hashable
    document: Document = field(compare=False)


class MetricResolver:
    """Resolves metrics against a system config. A non-empty `selected_ids` filters them."""

    def __init__(
        self, document: Document, system: SystemConfig, selected_ids: Sequence[str] = ()
    ) -> None:
        self._document, self._declared = document, system.metrics_metadata
        self._selected_ids = {
            name for id in selected_ids for name in (id, *list_metric_aliases(id))
        }
        self.has_omitted_metrics = False  # whether `selected_ids` has removed a metric
        self._defaults = {
            level: list_default_metrics(document, system, level)
            for level in (TURN_LEVEL, CONVERSATION_LEVEL)
        }
        self._read_options = functools.cache(_read_entry_options)

    def resolve_metrics(
        self, level: str, listed_ids: tuple[str, ...] | None, *keyed_overrides: KeyedDocument
    ) -> list[ResolvedMetric]:
        """Resolve the metrics in `listed_ids`, or the defaults of `level` if it is None.

        `keyed_overrides` are the data's mappings from metric id to options, lowest precedence
        first.

        Raises:
            InputError: An option is invalid, or an override's metric id is misspelled.
        """
        overrides = [override.document for override in keyed_overrides]
        indexes: dict[str, int | None] = {}
        for index, id in enumerate(self._defaults[level] if listed_ids is None else listed_ids):
            if not self._selected_ids or not self._selected_ids.isdisjoint(list_metric_aliases(id)):
                indexes.setdefault(id, None if listed_ids is None else index)
            else:
                self.has_omitted_metrics = True
        ErrorCollector(self._find_misspelled_ids(overrides, indexes)).raise_if_any()
        return [self._resolve_metric(level, id, index, overrides) for id, index in indexes.items()]

    def clear_cache(self) -> None:
        """Release the documents that earlier calls of `resolve_metrics` have cached."""
        self._read_options.cache_clear()

    def find_unlisted_assertions(
        self, listed_ids: list[str] | None, turn_overrides: Document
    ) -> Iterator[str]:
        """Yield an error for each assertion in `turn_overrides` that will not run."""
        active_ids = self._defaults[TURN_LEVEL] if listed_ids is None else listed_ids
        for id in turn_overrides.data:
            if id.startswith("assert:") and id not in active_ids:
                yield turn_overrides.format_error(
                    [id], "would not be checked; list it under turn_metrics"
                )

    def _resolve_metric(
        self, level: str, id: str, index: int | None, overrides: Sequence[Document]
    ) -> ResolvedMetric:
        declared = getattr(self._declared, level)
        system_overrides = (
            [self._document.get_subdocument("metrics_metadata", level)] if declared else []
        )
        entries = list(_iter_entries([*system_overrides, *overrides], id))
        merged_options: Json = {}
        for entry in entries:
            merged_options |= self._read_options(
                id, KeyedDocument((entry.source, *entry.root), entry)
            )
        threshold = merged_options.pop("threshold", None)
        options = {key: value for key, value in merged_options.items() if value is not None}
        check = Check(id, threshold, options)
        return ResolvedMetric(
            check, index, entries[-1] if entries else None, self._describe_undeclared(level, id)
        )

    def _describe_undeclared(self, level: str, id: str) -> str | None:
        declared = getattr(self._declared, level)
        if any(name in declared for name in list_metric_aliases(id)) or not self._declared.ids:
            return None
        if id.startswith("assert:"):  # assertions take their options from each turn
            return None
        hint = format_suggestion(id, declared) or "; add it there"
        return f"{id} is not in metrics_metadata.{level} of {self._document.source}{hint}"

    def _find_misspelled_ids(
        self, overrides: Sequence[Document], active_ids: Collection[str]
    ) -> Iterator[str]:
        """Yield an error for each misspelled id, whose options would otherwise be ignored."""
        declared = self._declared.ids
        for mapping in overrides:
            for id in mapping.data:
                if (
                    id in active_ids
                    or id in list_metric_ids()
                    or not declared.isdisjoint(list_metric_aliases(id))
                ):
                    continue
                # Every `geval:` id resolves to a metric, but if metrics_metadata declares any
                # metric, only declared ones can run.
                if (declared or not find_metric(id)) and (
                    hint := format_typo_hint(id, active_ids, ID_TYPO_SIMILARITY)
                ):
                    yield mapping.format_error([id], f"unknown metric{hint}")


def _read_entry_options(id: str, entry: KeyedDocument) -> Json:
    return read_options(id, entry.document)


def _iter_entries(mappings: Sequence[Document], id: str) -> Iterator[Document]:
    names = list_metric_aliases(id)
    return (
        mapping.get_subdocument(name)
        for mapping in mappings
        for name in names
        if name in mapping.data
    )
