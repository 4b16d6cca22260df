"""Reads a Lightspeed dataset as an EvalSuite's manifest.

The tenant controls the queries and expectations. Only the operator controls the agents, the judges
and what executes on the host. Keys are allowlisted, so a new key is rejected by default.
"""

import dataclasses
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import batched

from msgspec.structs import replace

from eval_pipeline.formats.chunking import collect_cases
from eval_pipeline.formats.documents import Document, KeyPath
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.lightspeed.cases import CaseReader
from eval_pipeline.formats.lightspeed.dataset import Conversation, Dataset, TurnSpec, read_dataset
from eval_pipeline.formats.lightspeed.environment import export_environment
from eval_pipeline.formats.lightspeed.metric_options import PLAIN_OPTIONS, list_metric_aliases
from eval_pipeline.formats.lightspeed.metric_resolver import MetricResolver
from eval_pipeline.formats.lightspeed.panel import apply_core_settings, build_panel
from eval_pipeline.formats.lightspeed.selection import Selection
from eval_pipeline.formats.lightspeed.system import EMPTY_SYSTEM_CONFIG, SystemConfig, read_system
from eval_pipeline.formats.list_stream import MAX_BATCH_ITEMS
from eval_pipeline.formats.spool import SpooledList
from eval_pipeline.formats.validation import ErrorCollector, format_suggestion, validate_items
from eval_pipeline.metrics import find_metric
from eval_pipeline.metrics.registry import list_metric_ids
from eval_pipeline.model import Case, Suite

MAX_INHERITED_BYTES = 64 * 2**20  # each turn stores a copy of its conversation's options
ALLOWED_KEYS = frozenset(
    {
        "conversation_group_id", "turns", "description", "tag", "skip", "skip_reason", "metadata",
        "skip_on_failure", "required", "conversation_metrics", "conversation_metrics_metadata",
        "turn_id", "query", "turn_metrics", "turn_metrics_metadata", "contexts",
        "expected_response", "expected_keywords", "expected_tool_calls", "expected_intent",
    }
)  # fmt: skip
_UNAVAILABLE_DEFAULT = "the default metric {} is not available to a manifest; list the metrics"
_FAMILIES = "assert", "custom", "nlp", "ragas", "deepeval"
# Fleet agents use chat APIs, which return no contexts and create no proposal.
_UNAVAILABLE_FIELDS = frozenset(
    {
        "verify_script",
        "contexts",
        "expected_contexts",
        "expected_proposal_status",
        "expected_outcome",
    }
)


def list_tenant_metrics(system: Document | None) -> list[str]:
    """Return the metric ids that a manifest may use under the operator's `system` config."""
    return _list_allowed_metrics(read_system(system or EMPTY_SYSTEM_CONFIG))


def attach_tenant_dataset(suite: Suite, manifest: Document, system: Document | None) -> Suite:
    """Return `suite` with the manifest's cases and the operator's judges.

    Raises:
        InputError: The data is invalid or forbidden, regardless of `core.fail_on_invalid_data`.
    """
    document = system or EMPTY_SYSTEM_CONFIG
    config, iter_datasets = read_system(document), _split_dataset(manifest)
    environment = export_environment(document, config)
    resolver, allowed_ids = MetricResolver(document, config), _list_allowed_metrics(config)
    ErrorCollector(_find_forbidden_keys(iter_datasets(), allowed_ids)).raise_if_any()

    selection = Selection(manifest.source, Inputs())
    reader, errors = CaseReader(manifest.source, resolver, config.core, live=True), list[str]()

    def iter_cases() -> Iterator[Case]:
        for dataset in iter_datasets():
            for index, case in reader.read_cases(
                dataset, selection.select_indexes(dataset)
            ).items():
                metric_ids = {check.metric for _, check in case.iter_checks()}
                errors.extend(
                    dataset.document.format_error([index], _UNAVAILABLE_DEFAULT.format(id))
                    for id in metric_ids.difference(allowed_ids)
                )
                yield case

    suite = replace(suite, cases=collect_cases(iter_cases()))
    selection.require_conversations()
    ErrorCollector(reader.fatal_errors + reader.data_errors + errors).raise_if_any()
    selection.require_metrics(suite.summary, ())
    return suite.replace_settings(
        panel=build_panel(document, config),
        controls=apply_core_settings(suite.controls, config),
        environment=environment,
        omissions=selection.omitted.build_omissions(has_omitted_checks=False),
        warnings=(*suite.warnings, *reader.iter_warnings()),
        notes=(*suite.notes, *selection.notes),
    )


def _split_dataset(manifest: Document) -> Callable[[], Iterable[Dataset]]:
    """Return a function that iterates over `manifest` in batches. Both raise InputError."""
    data = manifest.data
    document = manifest
    if isinstance(data, dict) and isinstance(data.get("conversations"), SpooledList):
        read_dataset(dataclasses.replace(manifest, data=data | {"conversations": []}))
        document = manifest.get_subdocument("conversations")
    if not isinstance(document.data, SpooledList):
        datasets = [read_dataset(manifest)]
        return lambda: datasets

    def iter_datasets() -> Iterator[Dataset]:
        errors = ErrorCollector()
        for items in batched(enumerate(document.data), MAX_BATCH_ITEMS, strict=False):
            yield Dataset(document, validate_items(document, items, Conversation, errors))
        errors.raise_if_any()

    return iter_datasets


def _list_allowed_metrics(system: SystemConfig) -> list[str]:
    declared = system.metrics_metadata.ids
    built_in = {id for id in list_metric_ids() if id.partition(":")[0] in _FAMILIES}
    offered_ids = (
        {name for id in declared for name in list_metric_aliases(id)} if declared else built_in
    )
    has_judge = bool(system.llm or (system.llm_pool and system.llm_pool.models))

    def is_supported(id: str) -> bool:
        metric = find_metric(id)
        if metric is None or (metric.judged and not has_judge):
            return False
        return callable(metric.needs) or _UNAVAILABLE_FIELDS.isdisjoint(metric.needs)

    return sorted(
        filter(is_supported, offered_ids | {id for id in built_in if id.startswith("assert:")})
    )


def _find_forbidden_keys(
    datasets: Iterable[Dataset], allowed_ids: Collection[str]
) -> Iterator[str]:
    """Yield an error for each key, metric or option forbidden to tenants, even if skipped."""
    inherited_bytes = 0
    for dataset in datasets:
        for index, spec in dataset.conversations.items():
            violations = list(_iter_violations(spec, "conversation", (index,), allowed_ids))
            if shared_options := spec.conversation_metrics_metadata:
                inherited_bytes += len(json.dumps(shared_options)) * len(spec.turns)
            for turn_index, turn in enumerate(spec.turns):
                key_path = index, "turns", turn_index
                violations += _iter_violations(turn, "turn", key_path, allowed_ids)
            yield from (dataset.document.format_error(*error) for error in violations)
        if inherited_bytes > MAX_INHERITED_BYTES:
            error = f"turns inherit over {MAX_INHERITED_BYTES // 2**20} MiB of options in total"
            yield dataset.document.format_error((), error)
            return


def _iter_violations(
    spec: Conversation | TurnSpec, level: str, key_path: KeyPath, allowed_ids: Collection[str]
) -> Iterator[tuple[KeyPath, str]]:
    for key in sorted(spec.model_fields_set - ALLOWED_KEYS):
        if getattr(spec, key):
            yield (*key_path, key), "is not allowed in a manifest"
    list_key, mapping_key = f"{level}_metrics", f"{level}_metrics_metadata"
    overrides = getattr(spec, mapping_key) or {}
    listed_metrics = [
        (list_key, position, id) for position, id in enumerate(getattr(spec, list_key) or ())
    ]
    for key, segment, id in [*listed_metrics, *((mapping_key, id, id) for id in overrides)]:
        if id not in allowed_ids:
            hint = (
                format_suggestion(id, allowed_ids)
                or f"; the operator offers {', '.join(allowed_ids)}"
            )
            yield (*key_path, key, segment), f"a manifest cannot use {id}{hint}"
    for id, options in overrides.items():
        for key, value in options.items() if isinstance(options, dict) else ():
            # A `$secret` reference would resolve to one of the operator's secrets.
            if key not in PLAIN_OPTIONS or '"$secret":' in json.dumps(value):
                hint = format_suggestion(key, PLAIN_OPTIONS - {key})
                message = f"is not an option that a manifest may set{hint}"
                yield (*key_path, mapping_key, id, key), message
