"""Reads EvalSuite cases, inline or from a manifest. Assertions become `assert:` metrics."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictBool, StrictInt

from eval_pipeline.formats.case_lists import CRD_CASE_KEYS
from eval_pipeline.formats.chunking import collect_cases
from eval_pipeline.formats.documents import Document
from eval_pipeline.formats.list_stream import MAX_BATCH_ITEMS
from eval_pipeline.formats.spool import SpooledList
from eval_pipeline.formats.validation import (
    ErrorCollector,
    NonEmptyString,
    StrictModel,
    find_duplicates,
    is_list,
    parse_amount,
    validate_cases,
    validate_items,
)
from eval_pipeline.formats.yaml_tree import UnquotedScalar, resolve_scalar_types
from eval_pipeline.model import Case, Check, Turn

ANSWERED_CHECK = Check("assert:answered")
_REFUSAL = Check("assert:refusal")


def _normalize_assertion(value: Any) -> Any:
    """Return None for `null`, `[]`, `false`, `0` and `""`, which all mean no assertion."""
    return (value.value if isinstance(value, UnquotedScalar) else value) or None


def _parse_latency_limit(value: Any) -> Any:
    value = _normalize_assertion(value)
    if isinstance(value, str) and value.isdigit():
        raise ValueError("must be a whole number, without quotes")
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _parse_cost_limit(value: Any) -> Any:
    if isinstance(value, UnquotedScalar) and value == "0":
        raise ValueError('is ambiguous: write "0" for a cost limit of $0, or omit the key')
    if isinstance(value, str) and value and resolve_scalar_types(value) is not False:
        parse_amount(value)
        return value
    return _normalize_assertion(value)


Strings = Annotated[list[NonEmptyString] | None, BeforeValidator(_normalize_assertion)]


class CaseSpec(StrictModel):
    name: NonEmptyString
    input: str
    expectContains: Strings = None
    expectNotContains: Strings = None
    expectRefusal: Annotated[StrictBool | None, BeforeValidator(_normalize_assertion)] = None
    maxLatencyMs: Annotated[
        Annotated[StrictInt, Field(ge=0, lt=2**31)] | None, BeforeValidator(_parse_latency_limit)
    ] = None
    maxCostUsd: Annotated[str | None, BeforeValidator(_parse_cost_limit)] = None

    def build_checks(self) -> tuple[Check, ...]:
        checks = (
            self.expectContains and Check("assert:contains", None, {"values": self.expectContains}),
            self.expectNotContains
            and Check("assert:not_contains", None, {"values": self.expectNotContains}),
            self.expectRefusal and _REFUSAL,
            self.maxLatencyMs and Check("assert:latency", None, {"max_ms": self.maxLatencyMs}),
            self.maxCostUsd and Check("assert:cost", None, {"max_usd": self.maxCostUsd}),
        )
        return tuple(check for check in checks if isinstance(check, Check)) or (ANSWERED_CHECK,)


def read_cases(document: Document) -> Sequence[Case]:
    """Return the cases in `document`. Raises InputError if any case is invalid."""
    errors = ErrorCollector(_find_manifest_only_keys(document))
    errors.raise_if_any()
    with errors:
        specs = _iter_specs(document, errors)
        cases = collect_cases(
            Case(spec.name, (Turn("1", spec.input, spec.build_checks()),)) for spec in specs
        )
    errors.extend(find_duplicates(document, "name"))
    errors.raise_if_any()
    return cases


def _iter_specs(document: Document, errors: ErrorCollector) -> Iterator[CaseSpec]:
    if not isinstance(document.data, SpooledList):
        yield from validate_cases(document, CaseSpec)
        return
    for items in batched(enumerate(document.data), MAX_BATCH_ITEMS, strict=False):
        yield from validate_items(document, items, CaseSpec, errors).values()


def _find_manifest_only_keys(document: Document) -> Iterator[str]:
    """Yield an error for each field of the case schema that the API server would prune."""
    for index, item in enumerate(document.data if is_list(document.data) else ()):
        if isinstance(item, dict) and not item.keys() <= CRD_CASE_KEYS:
            from eval_pipeline.formats.table.schema.columns import HEADERS_BY_FIELD

            for key in (key for key in item if key in HEADERS_BY_FIELD and key != "input"):
                yield document.format_error(
                    (index, key),
                    "is not in the EvalSuite CRD, so a cluster would drop it; move the cases to "
                    "a manifest and name it in casesFromManifest",
                )


def list_case_warnings(cases: Iterable[Case]) -> list[str]:
    """Return a warning that lists the cases with no assertion, if there are any."""
    unchecked_ids = [case.id for case in cases if case.turns[0].checks == (ANSWERED_CHECK,)]
    suffix = f" and {len(unchecked_ids) - 5} more" if len(unchecked_ids) > 5 else ""
    return (
        [f"no assertion in {', '.join(unchecked_ids[:5])}{suffix}: any answer will pass"]
        if unchecked_ids
        else []
    )
