"""Distinguishes a JSON or YAML list of cases from EvalSuite and Lightspeed files."""

from pathlib import Path
from typing import Any

from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.list_files import LIST_SUFFIXES, has_mapping_root, read_first_item
from eval_pipeline.model import InputError

CRD_CASE_KEYS = frozenset(
    {
        "name", "input", "expectContains", "expectNotContains", "expectRefusal", "maxLatencyMs",
        "maxCostUsd",
    }
)  # fmt: skip
"""The keys of `spec.cases[]` in the EvalSuite CRD."""


def is_case_list(inputs: Inputs) -> bool:
    """Return whether `inputs.files` is one JSON or YAML list that is read as a table.

    Unless `--agent` is set, a list is a manifest if its first case has one of the CRD's checks,
    or has a `name` and only the CRD's keys.

    Raises:
        InputError: The file is promptfoo's configuration.
    """
    if len(inputs.files) != 1 or Path(inputs.files[0]).suffix.lower() not in LIST_SUFFIXES:
        return False
    if Path(inputs.files[0]).name.startswith("promptfooconfig"):
        raise InputError(
            f"{inputs.files[0]}: promptfoo's prompts, providers and defaultTest are not read; "
            "pass a CSV, XLSX, JSON or YAML file that has only its list of tests"
        )
    if inputs.endpoint or inputs.manifest or inputs.suite:
        return False
    first_item = read_first_item(inputs.files[0])
    if is_lightspeed_data(first_item):
        return False
    if inputs.agent is not None:
        return not has_mapping_root(inputs.files[0])
    if not isinstance(first_item, dict) or {"apiVersion", "kind"} <= first_item.keys():
        return False
    has_crd_check = not (CRD_CASE_KEYS - {"name", "input"}).isdisjoint(first_item)
    return not (has_crd_check or ("name" in first_item and first_item.keys() <= CRD_CASE_KEYS))


def is_lightspeed_data(item: Any) -> bool:
    """Return whether `item` is a Lightspeed conversation, or a dataset that wraps them."""
    if not isinstance(item, dict):
        return False
    turns = item.get("turns")
    first_turn = turns[0] if isinstance(turns, list) and turns else None
    return (
        "conversations" in item
        or ("conversation_group_id" in item and ("turns" in item or "input" not in item))
        or (isinstance(first_turn, dict) and {"turn_id", "query"} <= first_turn.keys())
    )
