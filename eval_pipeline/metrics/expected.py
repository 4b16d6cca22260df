"""`assert:equals` and `assert:tools`: the expected answer and tool names of a table row."""

from collections.abc import Iterator

from eval_pipeline.metrics.negation import allow_negation, build_score
from eval_pipeline.metrics.options import validate_text, validate_tool_names
from eval_pipeline.metrics.registry import metric
from eval_pipeline.metrics.sample import Sample
from eval_pipeline.model import Check, Json, Score, Turn
from eval_pipeline.model.matching import equals_text

EQUALS_RULE = (
    "the whole reply must equal it, apart from letter case, formatting and final punctuation"
)


def _get_required_fields(options: Json) -> tuple[str, ...]:
    return ("response",) if "value" in options else ("response", "expected_response")


def _validate_equals(check: Check, _: Turn | None) -> Iterator[str]:
    # Any of several expected responses may pass, so a negated check would always pass.
    if "value" in check.options or check.options.get("negate"):
        yield from validate_text(check, "value")


@metric("assert:equals", needs=_get_required_fields, validate=allow_negation(_validate_equals))
def score_equals(sample: Sample) -> Score:
    """Score 1 if the reply equals the option `value`, or else the expected response."""
    expected = sample.reference or sample.options.get("value", "")
    if sample.check.options.get("exact"):
        is_equal = sample.response.strip() == expected.strip()
    else:
        is_equal = equals_text(sample.response, expected)
    if is_equal:
        subject = f'"{expected}"' if "negate" in sample.check.options else "the expected answer"
        return build_score(sample, True, f"the reply is {subject}")
    return build_score(sample, False, f'the whole reply is not "{expected}"')


@metric("assert:tools", level="either", needs=("tool_calls",), validate=validate_tool_names)
def score_tools(sample: Sample) -> Score:
    replies = [reply for _, reply in sample.exchanges]
    calls = [call for reply in replies for group in reply.tool_calls or () for call in group]
    called = [call.name for call in calls]
    if missing := [name for name in sample.options["names"] if name not in called]:
        called_names = ", ".join(dict.fromkeys(called)) or "no tool"
        return Score(0, f"did not call {', '.join(missing)}; called {called_names}")
    succeeded = {call.name for call in calls if call.error is None}
    if failed := [name for name in sample.options["names"] if name not in succeeded]:
        return Score(0, f"every call to {', '.join(failed)} ended in an error")
    return Score(1, "called every expected tool")
