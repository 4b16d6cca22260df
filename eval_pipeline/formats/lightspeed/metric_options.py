"""Reads a metric's options from either file, and maps metric ids to their aliases."""

from collections.abc import Iterable, Iterator
from typing import Annotated

from pydantic import ConfigDict, Field

from eval_pipeline.formats.documents import Document
from eval_pipeline.formats.lightspeed.fields import (
    KEY_TYPO_SIMILARITY,
    conceal_settings,
    format_typo_hint,
    resolve_exact_scalars,
)
from eval_pipeline.formats.validation import ErrorCollector, LenientModel, validate
from eval_pipeline.formats.yaml_tree import as_text, resolve_scalar_types
from eval_pipeline.metrics.options import find_unknown_options
from eval_pipeline.metrics.registry import list_metric_ids
from eval_pipeline.model import Json

TEXT_OPTIONS = frozenset(
    {"description", "values", "names", "max_usd", "criteria", "evaluation_steps"}
    | {"calibration_pairs"}
)
PLAIN_OPTIONS = TEXT_OPTIONS | {
    "threshold", "default", "max_ms", "ordered", "full_match", "max_ngram", "rouge_type",
    "distance_measure", "evaluation_params", "rubrics", "exact_loop_threshold",
    "soft_loop_threshold", "max_recursive_depth",
}  # fmt: skip
"""The built-in metrics' options that name no file, model, URL or secret."""

_GEVAL_OPTIONS = "criteria", "evaluation_params", "evaluation_steps", "rubrics"
_CONVERTERS = dict.fromkeys(TEXT_OPTIONS, as_text) | {"rubrics": resolve_exact_scalars}
_RENAMED = {
    "ragas:context_precision_with_reference": "ragas:context_precision",
    "ragas:context_precision_without_reference": "ragas:context_utilization",
    "custom:proposal_status": "custom:openshift_agentic_run_status",
    "custom:proposal_evaluation_correctness": "custom:openshift_agentic_run_evaluation_correctness",
}
_ALIASES = _RENAMED | {new: old for old, new in _RENAMED.items()}


class MetricOptions(LenientModel):
    """Any other key is an option of the metric."""

    model_config = ConfigDict(extra="allow")

    threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    default: bool | None = None
    description: str | None = None


def list_metric_aliases(id: str) -> tuple[str, ...]:
    """Return the ids whose entries apply to metric `id`, in ascending precedence (`id` is last)."""
    family, _, name = id.partition(":")
    if family == "deepeval" and id not in list_metric_ids():
        return f"geval:{name}", id
    return (_ALIASES[id], id) if id in _ALIASES else (id,)


def read_options(id: str, entry: Document) -> Json:
    """Return the options of `entry`, including `threshold` if set. Raises InputError if invalid."""
    if entry.data is None:
        return {}
    threshold = validate(entry, MetricOptions).threshold
    options = {
        key: _CONVERTERS.get(key, resolve_scalar_types)(value)
        for key, value in entry.data.items()
        if key not in ("threshold", "default")
    }
    if custom_options := {key: value for key, value in options.items() if key not in PLAIN_OPTIONS}:
        ErrorCollector(_find_misspelled_keys(id, entry, custom_options)).raise_if_any()
        options |= conceal_settings(custom_options, entry, ())
    return options if threshold is None else options | {"threshold": threshold}


def list_option_warnings(entries: Document) -> list[str]:
    """Return a warning for each unknown option in `entries`, whether or not its metric runs."""
    return [
        entries.format_error([id], message)
        for id, options in entries.data.items()
        if isinstance(options, dict)
        for message in find_unknown_options(id, options)
    ]


def _find_misspelled_keys(id: str, entry: Document, keys: Iterable[str]) -> Iterator[str]:
    """Yield an error for each probable typo: a misspelled `threshold` would default to 0.5."""
    geval_keys = _GEVAL_OPTIONS if id.startswith(("geval:", "deepeval:")) else ()
    unset_keys = {"threshold", "default", *geval_keys} - entry.data.keys()
    for key in keys:
        if hint := format_typo_hint(key, unset_keys, KEY_TYPO_SIMILARITY):
            yield entry.format_error([key], f"unknown key{hint}")
