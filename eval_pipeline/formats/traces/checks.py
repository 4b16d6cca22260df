"""Selects the checks for conversations from traces, which have no reference answers."""

from msgspec.structs import replace

from eval_pipeline.formats.check_flags import read_check_flags
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.table.schema.checks import FAITHFULNESS
from eval_pipeline.formats.traces.conversation import CONTEXTS_ERROR_KEY
from eval_pipeline.formats.validation import ErrorCollector
from eval_pipeline.metrics import find_metric
from eval_pipeline.metrics.registry import is_conversation_metric
from eval_pipeline.metrics.validation import validate_check
from eval_pipeline.model import Case, Check, InputError, Reply, Turn

_PROBE_TURN = Turn("1", "query", supplied=Reply("answer", ("context",), ()))


class CheckSelector:
    """Applies the checks that `inputs` asks for. Construction raises InputError if there is none.

    With judges and no `--metrics`, a conversation that retrieved documents is also checked for
    faithfulness, and every conversation is if there is no other check.
    """

    def __init__(self, inputs: Inputs, has_judges: bool) -> None:
        flag_checks = read_check_flags(inputs).apply_to_turn(_PROBE_TURN).checks
        checks = {check.metric: check for check in flag_checks}
        checks |= {f"--metrics {id}": Check(id) for id in inputs.metrics if id not in checks}
        if not checks and not has_judges:
            raise InputError(
                "traces have no expected answers, so give a check: --rubric, --forbidden-tools, "
                "--max-tool-calls, --max-latency-ms, --max-cost-usd, --metrics, or --judge for "
                "faithfulness"
            )
        self._checks = list(checks.values()) or [Check(FAITHFULNESS)]
        self._adds_faithfulness = has_judges and bool(checks) and not inputs.metrics
        self._case_checks = tuple(c for c in self._checks if is_conversation_metric(c.metric))
        self._turn_checks = [check for check in self._checks if check not in self._case_checks]
        ErrorCollector(
            f"{flag}: {message}"
            for flag, check in checks.items()
            for message in validate_check(
                check, None if check in self._case_checks else _PROBE_TURN, live=False
            )
        ).raise_if_any()
        self._context_metrics = {
            check.metric
            for check in (*self._turn_checks, Check(FAITHFULNESS))
            if (metric := find_metric(check.metric))
            and "contexts" in metric.get_required_fields(check)
        }

    def apply_checks(self, case: Case) -> Case:
        """Return `case` with these checks in place of its own."""
        [turn] = case.turns
        reply, checks = turn.supplied or Reply(), list(self._turn_checks)
        contexts_error = reply.details.get(CONTEXTS_ERROR_KEY)
        if self._adds_faithfulness and (reply.contexts is not None or contexts_error):
            checks.append(Check(FAITHFULNESS))
        for index, check in enumerate(checks):
            if check.metric in self._context_metrics:
                checks[index] = replace(check, problem=contexts_error, on_missing_contexts="score")
        return replace(case, turns=(replace(turn, checks=tuple(checks)),), checks=self._case_checks)
