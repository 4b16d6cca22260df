"""Validate checks before any agent or judge call."""

import difflib
import functools
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from eval_pipeline.metrics.options import ANNOTATION_KEYS, find_unknown_options
from eval_pipeline.metrics.registry import find_metric, list_metric_ids
from eval_pipeline.metrics.sample import AGENT_FIELDS, FIELD_PREDICATES
from eval_pipeline.model import Case, Check, Reply, Turn

_NO_REPLY = Reply()


def validate_check(
    check: Check, turn: Turn | None, *, live: bool, needs: bool = True
) -> Iterator[str]:
    """Yield an error message for each fault in `check`.

    Args:
        check: The check to validate.
        turn: Its turn, or None for a conversation-level check.
        live: Whether a live agent will supply the fields in `AGENT_FIELDS`.
        needs: Whether to verify that the fields the metric requires are present.
    """
    metric = find_metric(check.metric)
    if metric is None:
        similar = difflib.get_close_matches(check.metric, list_metric_ids(), n=1)
        yield f"unknown metric {check.metric!r}" + (
            f"; did you mean {similar[0]!r}?" if similar else ""
        )
        return
    if metric.level not in ("either", "turn" if turn else "conversation"):
        yield f"{check.metric} is a {metric.level} metric"
        return
    keys = [key for key in check.options if key not in ANNOTATION_KEYS]
    errors = list(find_unknown_options(check.metric, keys)) if keys else []
    if metric.validate:
        errors += metric.validate(check, turn)
    if errors:
        yield from (f"{check.metric}: {error}" for error in errors)
        return
    if turn is None or not needs:
        return
    reply = replace(turn.supplied or _NO_REPLY, recorded=not live)
    for field in metric.get_required_fields(check):
        if not (live and field in AGENT_FIELDS) and not FIELD_PREDICATES[field](turn, reply):
            yield f"{check.metric} needs {field}"


def collect_warnings(cases: Iterable[Case]) -> list[str]:
    """Return each distinct warning once, prefixed with the id of the first case that has it."""
    first_case_ids: dict[str, str] = {}
    get_metric = functools.cache(find_metric)
    for case in cases:
        for index, check in case.iter_checks():
            metric = None if check.problem else get_metric(check.metric)
            if metric and metric.warn:
                for text in metric.warn(check, None if index is None else case.turns[index]):
                    first_case_ids.setdefault(f"{check.metric}: {text}", case.id)
    return [f"{case}: {warning}" for warning, case in first_case_ids.items()]
