"""The flags that add a check to every case: a rubric, and limits on tools, latency and cost."""

import dataclasses
from collections.abc import Sequence
from decimal import Decimal

from msgspec.structs import replace

from eval_pipeline.formats.chunking import collect_cases
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.validation import ErrorCollector, parse_amount
from eval_pipeline.metrics.registry import is_conversation_metric
from eval_pipeline.model import Case, Check, InputError, Json, Suite, Turn

type Checks = tuple[Check, ...]


@dataclasses.dataclass(frozen=True)
class CheckFlags:
    """The parsed flags. They add to a case's own checks, and never relax one.

    Applying them twice gives the same result as applying them once.
    """

    rubric: str | None = None
    write_tools: Sequence[str] = ()
    forbidden_tools: Sequence[str] = ()
    max_tool_calls: int | None = None
    max_latency_ms: int | None = None
    max_cost_usd: str | None = None
    added_metrics: Sequence[str] = ()

    def __bool__(self) -> bool:
        return self != NO_FLAGS

    def apply_to_suite(self, suite: Suite) -> Suite:
        """Return `suite` with `apply_to_case` applied to each case."""
        if not self:
            return suite
        return replace(suite, cases=collect_cases(map(self.apply_to_case, suite.cases)))

    def apply_to_case(self, case: Case) -> Case:
        """Return `case` with the flags' checks.

        In a case of several turns, the rubric and the call and cost limits apply to all together.

        Raises:
            InputError: `write_tools` is set, and the case has Lightspeed's expected calls.
        """
        if not self:
            return case
        if case_ids := [id for id in self.added_metrics if is_conversation_metric(id)]:
            turn_ids = tuple(id for id in self.added_metrics if id not in case_ids)
            case = dataclasses.replace(self, added_metrics=turn_ids).apply_to_case(case)
            return replace(case, checks=_add_metrics(case.checks, case_ids))
        if self.write_tools and any(turn.expected.tool_calls for turn in case.turns):
            raise InputError("--write-tools does not apply to Lightspeed's expected_tool_calls")
        checks, case_calls = case.checks, _get_expected_calls(case.checks)
        if len(case.turns) == 1 and not case_calls:
            return replace(case, turns=(self.apply_to_turn(case.turns[0]),))
        write_tools = () if case_calls else self.write_tools
        turn_flags = dataclasses.replace(
            self, rubric=None, write_tools=write_tools, max_tool_calls=None, max_cost_usd=None
        )
        if case_calls:
            turn_calls = (call for turn in case.turns for call in _get_expected_calls(turn.checks))
            calls = [*case_calls, *(call for call in turn_calls if call not in case_calls)]
            checks = self._add_write_tools(checks, calls)
        return replace(
            case,
            turns=tuple(map(turn_flags.apply_to_turn, case.turns)),
            checks=self._add_limits_and_rubric(checks),
        )

    def apply_to_turn(self, turn: Turn) -> Turn:
        """Return `turn`, the only one of its case, with the flags' checks."""
        checks = self._add_write_tools(turn.checks, _get_expected_calls(turn.checks))
        checks = _add_names(checks, "assert:forbidden_tools", self.forbidden_tools)
        checks = _add_limit(checks, "assert:latency", "max_ms", self.max_latency_ms)
        checks = _add_metrics(self._add_limits_and_rubric(checks), self.added_metrics)
        return replace(turn, checks=checks)

    def _add_write_tools(self, checks: Checks, calls: list[Json]) -> Checks:
        if calls and self.write_tools:
            checks = _update_options(checks, "assert:write_tools", calls=calls)
        return _add_names(checks, "assert:write_tools", self.write_tools)

    def _add_limits_and_rubric(self, checks: Checks) -> Checks:
        checks = _add_limit(checks, "assert:cost", "max_usd", self.max_cost_usd)
        checks = _add_limit(checks, "assert:max_tool_calls", "max_calls", self.max_tool_calls)
        if self.rubric:
            own_rubric = _get_options(checks, "custom:rubric").get("rubric", self.rubric)
            if not f"\n\n{own_rubric}".endswith(f"\n\n{self.rubric}"):
                own_rubric += f"\n\n{self.rubric}"
            checks = _update_options(checks, "custom:rubric", rubric=own_rubric)
        return checks


NO_FLAGS = CheckFlags()


def read_check_flags(inputs: Inputs) -> CheckFlags:
    """Return the check flags of `inputs`. Raises InputError listing each invalid one."""
    errors = ErrorCollector()
    if inputs.rubric is not None and not inputs.rubric.strip():
        errors.append("--rubric is empty")
    if inputs.max_tool_calls is not None and inputs.max_tool_calls < 0:
        errors.append(f"--max-tool-calls: must be 0 or more, not {inputs.max_tool_calls}")
    write_tools = _parse_names("--write-tools", inputs.write_tools, errors)
    forbidden_tools = _parse_names("--forbidden-tools", inputs.forbidden_tools, errors)
    if inputs.max_latency_ms is not None and inputs.max_latency_ms < 1:
        errors.append(f"--max-latency-ms: must be 1 or more, not {inputs.max_latency_ms}")
    max_usd = None
    try:
        if inputs.max_cost_usd is not None:
            max_usd = f"{parse_amount(inputs.max_cost_usd):f}"
    except ValueError as error:
        errors.append(f"--max-cost-usd: {error}")
    errors.raise_if_any()
    limits = inputs.max_tool_calls, inputs.max_latency_ms, max_usd
    return CheckFlags(
        inputs.rubric, write_tools, forbidden_tools, *limits, tuple(inputs.added_metrics)
    )


def remove_check_flags(inputs: Inputs) -> Inputs:
    """Return `inputs` without the check flags, for a suite whose reader has applied them."""
    return dataclasses.replace(inputs, **vars(NO_FLAGS))


def _parse_names(flag: str, values: Sequence[str], errors: ErrorCollector) -> tuple[str, ...]:
    names: list[str] = []
    for value in values:
        from eval_pipeline.formats.table.schema.columns import parse_tool_names

        try:
            parsed_names = parse_tool_names(value)
        except ValueError as error:
            errors.append(f"{flag}: {error}")
        else:
            errors += [] if parsed_names else [f"{flag} is empty"]
            names += parsed_names
    return tuple(names)


def _get_options(checks: Checks, metric_id: str) -> Json:
    return next((c.options for c in checks if c.metric == metric_id and not c.problem), {})


def _get_expected_calls(checks: Checks) -> list[Json]:
    return list(_get_options(checks, "assert:tool_calls").get("calls", ()))


def _add_metrics(checks: Checks, metric_ids: Sequence[str]) -> Checks:
    for metric_id in metric_ids:
        checks = _update_options(checks, metric_id)
    return checks


def _add_names(checks: Checks, metric_id: str, names: Sequence[str]) -> Checks:
    if not names:
        return checks
    own_names = _get_options(checks, metric_id).get("names", ())
    return _update_options(checks, metric_id, names=list(dict.fromkeys([*own_names, *names])))


def _add_limit(checks: Checks, metric_id: str, option: str, limit: int | str | None) -> Checks:
    """Set `option` to `limit`, unless the case has a lower limit of its own."""
    if limit is None:
        return checks
    own_limit = _get_options(checks, metric_id).get(option, limit)
    lowest = min(own_limit, limit, key=lambda value: Decimal(str(value)))
    return _update_options(checks, metric_id, **{option: lowest})


def _update_options(checks: Checks, metric_id: str, **options: object) -> Checks:
    """Set `options` on the check of `metric_id`, which is appended if `checks` has none."""
    if all(check.metric != metric_id for check in checks):
        return (*checks, Check(metric_id, None, options))
    return tuple(
        replace(check, options=check.options | options) if check.metric == metric_id else check
        for check in checks
    )
