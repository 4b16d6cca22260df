"""Selects the metrics for each row and builds its Turn."""

from collections.abc import Collection, Iterator, Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from eval_pipeline.formats.check_flags import NO_FLAGS, CheckFlags
from eval_pipeline.formats.table.schema.explicit_checks import add_checks, get_base_id, parse_checks
from eval_pipeline.metrics import find_metric
from eval_pipeline.metrics.refusal import REFUSAL
from eval_pipeline.metrics.validation import validate_check
from eval_pipeline.model import Case, Check, Expected, InputError, Json, Reply, ToolCall, Turn

EQUALS = "assert:equals"
CORRECTNESS = "custom:answer_correctness"
FAITHFULNESS = "ragas:faithfulness"
TOOL_METRICS = (
    "assert:tool_calls", "assert:write_tools", "assert:forbidden_tools", "assert:max_tool_calls",
)  # fmt: skip
KEYWORDS = "custom:keywords_eval"
CASE_METRICS = (*TOOL_METRICS, "assert:tools", "assert:cost", "custom:rubric")
"""Beside `turns`, the fields of these metrics check all turns together."""
_REPLY_WITH_CONTEXTS = Reply("answered", ("context",))

# Field -> the metric that it enables, and the option that receives the cell's value.
ASSERTIONS = {
    "contains": ("assert:contains", "values"),
    "not_contains": ("assert:not_contains", "values"),
    "refusal": (REFUSAL, None),
    "tools": ("assert:tools", "names"),
    "expected_tool_calls": ("assert:tool_calls", "calls"),
    "write_tools": ("assert:write_tools", "names"),
    "forbidden_tools": ("assert:forbidden_tools", "names"),
    "max_tool_calls": ("assert:max_tool_calls", "max_calls"),
    "expected_state": ("assert:state", "state"),
    "regex": ("assert:regex", "pattern"),
    "json_schema": ("assert:json_schema", "schema"),
    "number": ("assert:number", "value"),
    "rubric": ("custom:rubric", "rubric"),
    "max_latency_ms": ("assert:latency", "max_ms"),
    "max_cost_usd": ("assert:cost", "max_usd"),
}
# Field -> another field that modifies its check, and the option that receives that field's value.
MODIFIERS = {
    "expected_tool_calls": ("ordered", "ordered"),
    "write_tools": ("expected_tool_calls", "calls"),
    "number": ("tolerance", "tolerance"),
}


def build_row_checks(row: Json) -> list[Check]:
    """Return the checks of the assertion fields in `row`, which has parsed cell values."""
    checks = []
    for field in filter(row.__contains__, ASSERTIONS):
        if row[field] or (field == "max_tool_calls" and row[field] == 0):
            metric, option = ASSERTIONS[field]
            options = {option: row[field]} if option else {}
            if (modifier := MODIFIERS.get(field)) and row.get(modifier[0]):
                options[modifier[1]] = row[modifier[0]]
            checks.append(Check(metric, None, options))
    if row.get("refusal") is False:
        checks.append(Check(REFUSAL, None, {"expected": False}))
    return add_checks(checks, parse_checks(row["checks"])) if "checks" in row else checks


def find_row_errors(row: Json, fields: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield the field and the error for each value of `row` that would have no effect.

    `fields` are the row's non-empty fields, including those that could not be parsed.
    """
    if row.get("ordered") and "expected_tool_calls" not in fields:
        yield "ordered", "applies to expected_tool_calls, which is empty"
    if "tolerance" in row and "number" not in fields:
        yield "tolerance", "applies to number, which is empty"


class TurnBuilder:
    """Builds turns with the metrics that the columns imply, or exactly those in `metric_ids`.

    `fields` are those that the table has a column for. `may_report_contexts` is whether the agent,
    or the table of recorded replies, can supply contexts at all. `apply_flags` adds the checks of
    `flags` to a case that is made of such turns.
    """

    def __init__(
        self,
        metric_ids: Sequence[str],
        has_judges: bool,
        live: bool,
        fields: Collection[str],
        may_report_contexts: bool,
        flags: CheckFlags = NO_FLAGS,
    ) -> None:
        self._flags, self._has_omitted_assertions = flags, False
        self.has_omitted_checks = False  # whether `metric_ids` left a row's expectation unchecked
        self._fields, self._may_report_contexts = fields, may_report_contexts
        has_calls = "tool_calls" in fields or "messages" in fields
        self._has_flags = bool(flags)
        self._expected_check = Check(CORRECTNESS if has_judges else EQUALS)
        self._may_lack_calls = not (live or has_calls)
        self._probe_calls = ((ToolCall("tool"),),) if has_calls else None
        self._has_expectations = any(
            field in fields for field in ("expected", "assert", "extra_checks", *ASSERTIONS)
        )
        self._metric_ids, self._has_judges, self._live = (
            list(dict.fromkeys(metric_ids)),
            has_judges,
            live,
        )
        metrics = {id: find_metric(id) for id in self._metric_ids}
        if unknown := [id for id, metric in metrics.items() if metric is None]:
            errors = (p for id in unknown for p in validate_check(Check(id), None, live=live))
            raise InputError(f"--metrics: {message}" for message in errors)
        if flags.write_tools and "expected_tool_calls" in self.list_replaced_fields():
            raise InputError("with --write-tools, add assert:tool_calls to --metrics")
        conversation_ids = [
            id for id, metric in metrics.items() if metric and metric.level == "conversation"
        ]
        assertion_ids = [metric for metric, _ in ASSERTIONS.values()]
        self.conversation_checks = tuple(map(Check, conversation_ids))
        self._general_checks = [
            Check(id) for id in self._metric_ids if id not in (*conversation_ids, *assertion_ids)
        ]

    def build_turn(self, id: str, row: Json) -> Turn:
        """Return the Turn for `row`, which maps each field to its parsed cell value."""
        checks = build_row_checks(row)
        if self._metric_ids:
            omitted_ids = set(map(get_base_id, checks)).difference(self._metric_ids)
            omitted_ids -= {"assert:contains"} if KEYWORDS in self._metric_ids else set()
            self.has_omitted_checks |= bool(omitted_ids)
            self._has_omitted_assertions |= bool(omitted_ids) and "checks" in row
            checks = [check for check in checks if get_base_id(check) in self._metric_ids]
        contexts = tuple(row["contexts"]) if "contexts" in row else None
        supplied = None if self._live else Reply(row.get("response", ""), contexts)
        keywords = (tuple(row["contains"]),) if self._metric_ids and row.get("contains") else ()
        expected = Expected(tuple(row.get("expected", ())), keywords)
        if has_extra_checks := "references" in row:
            expected = msgspec.convert(msgspec.to_builtins(expected) | row["references"], Expected)
        if self._metric_ids:
            # A missing response must count against the score, not leave its row unchecked.
            probe_turn = Turn(
                id, row["input"], (), expected, Reply("answered", contexts, self._probe_calls)
            )
            row_ids = set(map(get_base_id, checks))
            for check in (c for c in self._general_checks if c.metric not in row_ids):
                if self._may_report_contexts and _is_context_metric(check):
                    if not self.list_check_errors(
                        check, replace(probe_turn, supplied=_REPLY_WITH_CONTEXTS)
                    ):
                        checks.append(check)
                elif not self.list_check_errors(check, probe_turn):
                    checks.append(check)
            if expected.responses and not any(_needs_field(c, "expected_response") for c in checks):
                self.has_omitted_checks = True
        elif not row.get("has_all_checks"):
            if row.get("expected") and "checks" in row:
                checks = add_checks(checks, [self._expected_check])
            elif row.get("expected"):
                checks.append(self._expected_check)
            is_checked = bool(checks or self._has_flags) or not (
                self._live and self._has_expectations
            )
            if has_extra_checks:
                is_checked &= all(check.metric != FAITHFULNESS for check in checks)
            else:
                is_checked &= "checks" not in row  # a promptfoo test lists all its checks
            if self._has_judges and self._may_report_contexts and is_checked:
                checks.append(Check(FAITHFULNESS))
        if (self._may_report_contexts or has_extra_checks) and (self._live or not contexts):
            checks = self._allow_missing_contexts(checks)
        return Turn(id, row["input"], tuple(checks), expected, supplied)

    def select_case_checks(self, items: list[Json]) -> tuple[Check, ...]:
        """Return the conversation-level checks in `items`, unless `metric_ids` replaces them."""
        checks = parse_checks(items)
        if not self._metric_ids:
            return tuple(checks)
        selected_ids = {*self._metric_ids} - {check.metric for check in self.conversation_checks}
        self.has_omitted_checks |= any(get_base_id(c) not in self._metric_ids for c in checks)
        return tuple(check for check in checks if get_base_id(check) in selected_ids)

    def apply_flags(self, case: Case) -> Case:
        """Return `case` with the checks that flags add to every case."""
        return self._flags.apply_to_case(case) if self._has_flags else case

    def find_unrecorded_check(self, case: Case) -> str | None:
        """Return a tool metric of `case`, if replies are recorded with no column for calls."""
        if self._may_lack_calls:
            for _, check in case.iter_checks():
                if check.metric in TOOL_METRICS:
                    return check.metric
        return None

    def list_replaced_fields(self) -> list[str]:
        """Return the table's assertion fields that `--metrics` leaves unchecked."""
        used_ids = {
            *self._metric_ids,
            *(["assert:contains"] if KEYWORDS in self._metric_ids else []),
        }
        fields = [
            field
            for field, (metric, _) in ASSERTIONS.items()
            if self._metric_ids and field in self._fields and metric not in used_ids
        ]
        return fields + ["assert"] * self._has_omitted_assertions

    def _allow_missing_contexts(self, checks: list[Check]) -> list[Check]:
        """A context metric may be omitted only where another check decides the row."""
        if not any(map(_is_context_metric, checks)):
            return checks
        other_checks = [check for check in checks if not _is_context_metric(check)]
        if self._metric_ids or not self._live:  # the agent is known to use retrieval
            other_checks = [
                check for check in other_checks if _needs_field(check, "expected_response")
            ]
        has_flag_checks = self._live and self._flags and not self._metric_ids
        action: Literal["omit", "score"] = "omit" if other_checks or has_flag_checks else "score"
        return [
            replace(check, on_missing_contexts=action) if _is_context_metric(check) else check
            for check in checks
        ]

    def list_check_errors(self, check: Check, turn: Turn) -> list[str]:
        """Return the reasons why `check` cannot run on `turn`."""
        return list(validate_check(check, turn, live=self._live))


def _is_context_metric(check: Check) -> bool:
    return check.metric.startswith("ragas:") and _needs_field(check, "contexts")


def _needs_field(check: Check, field: str) -> bool:
    metric = find_metric(check.metric)
    return bool(metric and field in metric.get_required_fields(check))
