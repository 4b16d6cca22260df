"""Adds the checks that a dialect names outright, as opposed to those that a column implies."""

from collections import Counter
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from eval_pipeline.model import Check, Json
from eval_pipeline.model.case import NOT_CONTAINS_METRIC


def parse_checks(items: list[Json]) -> list[Check]:
    return msgspec.convert(items, list[Check])


def get_base_id(check: Check) -> str:
    """Return the id of the check's metric without its `#LABEL`."""
    return check.metric.partition("#")[0]


def list_forbidden_strings(row: Json) -> Sequence[str]:
    """Return the strings that the parsed values `row` forbid."""
    if "checks" not in row:
        return row.get("not_contains", ())  # type: ignore[no-any-return]
    checks = parse_checks([*row["checks"], *row.get("case_checks", ())])
    return [*row.get("not_contains", ()), *(v for c in checks for v in c.list_forbidden_strings())]


def add_checks(checks: Sequence[Check], added_checks: Sequence[Check]) -> list[Check]:
    """Return both lists as one in which no id repeats.

    Forbidden strings are merged into one check. Any other repeated metric gets a label. A negated
    check always gets one, so that a flag such as `--rubric` is never merged into it.
    """
    checks_by_id = {check.metric: check for check in checks}
    counts = Counter(checks_by_id.keys())
    for check in added_checks:
        if check.metric == NOT_CONTAINS_METRIC and (earlier := checks_by_id.get(check.metric)):
            options = {
                "values": [*earlier.options["values"], *check.options["values"]],
                "modes": [*_get_modes(earlier), *_get_modes(check)],
            }
            checks_by_id[check.metric] = replace(earlier, options=options)
            continue
        is_negated = check.options.get("negate") and "#" not in check.metric
        id = f"{check.metric}#not" if is_negated else check.metric
        counts[id] += 1
        if counts[id] > 1:
            id += f"{'' if is_negated else '#'}{counts[id]}"
        checks_by_id[id] = replace(check, metric=id)
    return list(checks_by_id.values())


def _get_modes(check: Check) -> list[str]:
    return list(check.options.get("modes") or ["normalized"] * len(check.options["values"]))
