"""Decides which columns a run does not use, so that their invalid cells do not block it."""

from collections.abc import Sequence

from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.table.schema.checks import ASSERTIONS, KEYWORDS, MODIFIERS, TOOL_METRICS

_CONVERSATION_READERS = "custom:rubric", "custom:weighted", "deepeval:", "geval:"
_READERS_BY_FIELD = {
    "contexts": (*_CONVERSATION_READERS, "ragas:", "nlp:mrr"),
    "tool_calls": (
        *_CONVERSATION_READERS, *TOOL_METRICS, "assert:tools", "assert:not_contains",
        "assert:weighted", "custom:tool_eval", "custom:loop_eval",
    ),
    "state": (*_CONVERSATION_READERS, "assert:state"),
    "latency_ms": ("assert:latency", "assert:weighted", "custom:weighted"),
}  # fmt: skip
"""The prefixes of the ids of the built-in metrics that may read each part of a recorded reply."""


def list_optional_fields(inputs: Inputs) -> list[str]:
    """Return the fields that may go unused: parts of a reply, and checks that `--metrics` omits."""
    fields = [*_READERS_BY_FIELD, *(["response"] if inputs.agent is not None else [])]
    if inputs.metrics:
        used_fields = {"contains"} if KEYWORDS in inputs.metrics else set()
        for field, (metric_id, _) in ASSERTIONS.items():
            if metric_id in inputs.metrics:
                used_fields.update([field, *MODIFIERS.get(field, ())[:1]])
        fields += [
            field for field in (*ASSERTIONS, "ordered", "tolerance") if field not in used_fields
        ]
    return fields


def may_use_field(metric_ids: Sequence[str], field: str, has_plugin: bool) -> bool:
    """Return whether a metric may read `field`, which is from `list_optional_fields`."""
    if field not in _READERS_BY_FIELD:
        return False
    return has_plugin or any(id.startswith(_READERS_BY_FIELD[field]) for id in metric_ids)
