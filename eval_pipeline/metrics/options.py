"""Validators for a metric's options. Each yields error messages."""

import difflib
from collections.abc import Collection, Iterable, Iterator

from eval_pipeline.metrics.registry import find_metric
from eval_pipeline.model import Check, Turn

_COMMON_OPTIONS = "threshold", "default", "description"
ANNOTATION_KEYS = frozenset({"name", "owner", "note", "notes", "comment"})
"""Unknown keys that cannot affect a score. They cause a warning instead of an error."""

_GEVAL_OPTIONS = "criteria", "evaluation_params", "evaluation_steps", "rubrics"
_BUILT_IN_OPTIONS: dict[str, tuple[str, ...]] = {
    "assert:contains": ("values", "match", "ignore_case", "exact", "negate"),
    "assert:starts_with": ("value", "ignore_case", "exact", "negate"),
    "assert:equals": ("value", "exact", "negate"),
    "assert:similar": ("value", "min_similarity", "negate"),
    "assert:not_contains": ("values", "modes"),
    "assert:weighted": ("checks", "min_score"),
    "custom:weighted": ("checks", "min_score"),
    "assert:tools": ("names",),
    "assert:tool_calls": ("calls", "ordered"),
    "assert:write_tools": ("names", "calls"),
    "assert:forbidden_tools": ("names",),
    "assert:max_tool_calls": ("max_calls",),
    "assert:state": ("state",),
    "assert:regex": ("pattern", "negate"),
    "assert:number": ("value", "tolerance"),
    "assert:json_schema": ("schema", "exact", "negate"),
    "assert:is_json": ("exact", "negate"),
    "assert:contains_json": ("schema", "exact", "negate"),
    "assert:refusal": ("expected",),
    "custom:rubric": ("rubric", "negate"),
    "assert:latency": ("max_ms", "negate"),
    "assert:cost": ("max_usd", "negate"),
    "custom:tool_eval": ("ordered", "full_match", "allow_extra_arg"),
    "custom:loop_eval": ("exact_loop_threshold", "soft_loop_threshold", "max_recursive_depth"),
    "nlp:bleu": ("max_ngram",),
    "nlp:rouge": ("rouge_type",),
    "nlp:semantic_similarity_distance": ("distance_measure",),
    "nlp:mrr": (
        "method",
        "embedding_model",
        "default_similarity_threshold",
        "calibration_pairs",
        "alpha",
    ),
    "geval:*": _GEVAL_OPTIONS,
    "deepeval:*": _GEVAL_OPTIONS,
}
"""By registered id. A built-in metric that is not listed has only the common options."""


def find_unknown_options(metric_id: str, keys: Iterable[object]) -> Iterator[str]:
    """Yield an error for each of `keys` that a built-in metric does not read.

    A plugin's metric may take any option, and an unknown `metric_id` yields nothing.
    """
    metric = find_metric(metric_id)
    if metric is None:
        return
    module = getattr(metric.batch or metric.function, "__module__", None) or ""
    if not module.startswith("eval_pipeline.metrics."):
        return
    names = (*_BUILT_IN_OPTIONS.get(metric.id, ()), *_COMMON_OPTIONS)
    for key in keys:
        if key not in names:
            similar = difflib.get_close_matches(str(key).lower(), names, n=1, cutoff=0.8)
            hint = f"did you mean {similar[0]!r}?" if similar else f"use {', '.join(names)}"
            yield f"unknown option `{key}`; {hint}"


def validate_choice(check: Check, name: str, choices: Collection[str]) -> Iterator[str]:
    if name in check.options and check.options[name] not in tuple(choices):
        yield f"`{name}` must be one of {', '.join(choices)}, not {check.options[name]!r}"


def validate_boolean(check: Check, name: str) -> Iterator[str]:
    if not isinstance(check.options.get(name, True), bool):
        yield f"`{name}` must be true or false, not {check.options[name]!r}"


def validate_text(check: Check, name: str) -> Iterator[str]:
    if not (isinstance(value := check.options.get(name), str) and value.strip()):
        yield f"`{name}` must be non-empty text"


def validate_fraction(check: Check, name: str) -> Iterator[str]:
    value = check.options.get(name, 1)
    if type(value) not in (int, float) or not 0 < value <= 1:
        yield f"`{name}` must be a number above 0 and at most 1, not {value!r}"


def validate_tool_names(check: Check, _: Turn | None) -> Iterator[str]:
    """Yield an error unless the option `names` of `check` is a non-empty list of tool names."""
    names = check.options.get("names")
    if not (isinstance(names, list) and names and all(isinstance(n, str) and n for n in names)):
        yield "`names` must be a list of tool names"
