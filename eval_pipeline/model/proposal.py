"""Accessors for an AgenticRun's status, shared by its driver and its metric."""

from collections.abc import Sequence
from typing import Any

from eval_pipeline.model.base import Json

IN_PROGRESS = "InProgress"
PHASES = ("Completed", "Failed", "Denied", "Escalated", IN_PROGRESS)
RETRYING = "RetryingExecution"
STEP_CONDITIONS = {"analysis": "Analyzed", "execution": "Executed", "verification": "Verified"}


def get_mapping(parent: Json, key: str) -> Json:
    """Return `parent[key]` if it is a mapping, else `{}`. Statuses have no fixed schema."""
    value = parent.get(key)
    return value if isinstance(value, dict) else {}


def get_mappings(parent: Json, key: str) -> list[Json]:
    """Return the mappings in the list `parent[key]`, or `[]` if it is not a list."""
    value = parent.get(key)
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def index_by_type(parent: Json, key: str = "conditions") -> dict[str, Json]:
    """Index the list `parent[key]` by each item's `type`. The last duplicate wins."""
    return {str(item.get("type")): item for item in get_mappings(parent, key)}


def is_true(condition: Json | None) -> bool:
    return condition is not None and str(condition.get("status")) == "True"


def get_run_phase(status: Json, spec: Json | None) -> str:
    """Return one of `PHASES`. With a `spec`, the run is complete when its last step is."""
    conditions = index_by_type(status)
    for phase in ("Denied", "Escalated"):
        if is_true(conditions.get(phase)):
            return phase
    steps = [conditions.get(kind, {}) for kind in STEP_CONDITIONS.values()]
    if any(str(step.get("status")) == "False" and step.get("reason") != RETRYING for step in steps):
        return "Failed"
    if spec:
        steps = [steps[2 if "verification" in spec else 1 if "execution" in spec else 0]]
    return "Completed" if any(map(is_true, steps)) else IN_PROGRESS


def get_result_phase(result: Json) -> Any:
    first = next(iter(get_mappings(result, "conditions")), {})
    completed = index_by_type(result).get("Completed", {})
    return result.get("phase") or completed.get("reason") or first.get("reason") or "Unknown"


def get_current_result(results: Sequence[Json]) -> Json:
    """Return the last result whose phase is not `StepStarted`, else the last, else `{}`."""
    started = [result for result in results if get_result_phase(result) != "StepStarted"]
    return (started or results or [{}])[-1]
