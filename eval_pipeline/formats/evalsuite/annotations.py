"""Reads a suite's `eval-pipeline/...` annotations and enforces the operator's limits."""

from dataclasses import replace
from typing import Annotated

from pydantic import BeforeValidator, Field

from eval_pipeline.formats.documents import Document
from eval_pipeline.formats.requirements import parse_tag_thresholds
from eval_pipeline.formats.settings import Settings
from eval_pipeline.formats.validation import (
    MAX_CASES,
    Amount,
    ErrorCollector,
    NonEmptyString,
    StrictModel,
    validate,
)

PREFIX = "eval-pipeline/"


def _split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _parse_thresholds(text: str) -> dict[str, str]:
    return parse_tag_thresholds(_split_list(text))


def _parse_case_tags(text: str) -> list[tuple[str, str]]:
    pairs = []
    for item in _split_list(text):
        tag, _, case_id = map(str.strip, item.partition("="))
        if not (tag and case_id):
            raise ValueError(f"expected TAG=CASE, such as safety=no-secrets, not {item!r}")
        pairs.append((tag, case_id))
    return pairs


class Annotations(StrictModel):
    agents: Annotated[NonEmptyString | None, Field(alias=PREFIX + "agents")] = None
    repeat: Annotated[int, Field(alias=PREFIX + "repeat", ge=1)] = 1
    baseline: Annotated[NonEmptyString | None, Field(alias=PREFIX + "baseline")] = None
    margin: Annotated[float | None, Field(alias=PREFIX + "margin", ge=0, le=1)] = None
    max_regressions: Annotated[
        int | None, Field(alias=PREFIX + "max-regressions", ge=0, le=MAX_CASES)
    ] = None
    tag_threshold: Annotated[
        dict[str, str], BeforeValidator(_parse_thresholds), Field(alias=PREFIX + "tag-threshold")
    ] = {}
    required: Annotated[
        list[NonEmptyString], BeforeValidator(_split_list), Field(alias=PREFIX + "required")
    ] = []
    tags: Annotated[
        list[tuple[str, str]], BeforeValidator(_parse_case_tags), Field(alias=PREFIX + "tags")
    ] = []
    max_cost: Annotated[Amount | None, Field(alias=PREFIX + "max-cost")] = None
    shards: Annotated[int | None, Field(alias=PREFIX + "shards", ge=1)] = None
    shadow: Annotated[bool, Field(alias=PREFIX + "shadow")] = False

    @property
    def agent_names(self) -> list[str]:
        return [name.strip() for name in self.agents.split(",")] if self.agents else []


def read_annotations(
    resource: Document, annotations: dict[str, str], settings: Settings
) -> Annotations:
    """Parse the `annotations` that start with PREFIX.

    Raises:
        InputError: One is unknown, invalid or over its limit in `settings`.
    """
    prefixed = {key: value for key, value in annotations.items() if key.startswith(PREFIX)}
    if not prefixed:
        return Annotations.model_construct()
    document = replace(resource.get_subdocument("metadata", "annotations"), data=prefixed)
    requested, errors = validate(document, Annotations), ErrorCollector()
    limits = (
        ("repeat", requested.repeat, settings.max_repeats),
        ("shards", requested.shards, settings.max_shards),
        ("max-cost", requested.max_cost, settings.max_cost),
    )
    for key, value, limit in limits:
        if value is not None and limit is not None and value > limit:
            errors.append(document.format_error([PREFIX + key], f"is over the ceiling of {limit}"))
    errors.raise_if_any()
    return requested
