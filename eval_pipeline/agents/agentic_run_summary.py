"""Formats a finished AgenticRun as Markdown, which is scored as the agent's reply."""

from collections.abc import Callable, Iterator

from eval_pipeline.model import Json
from eval_pipeline.model.proposal import get_mapping, get_mappings


def format_summary(query: str, status: Json, results: dict[str, list[Json]]) -> str:
    """Return sections for the `query`, each step's `results` and the final `status`."""
    sections = [f"## Request\n\n{query.strip()}"]
    for step, describe in _STEP_FORMATTERS.items():
        if step in results:
            sections.append(f"## {step.title()}")
        for result in results.get(step, ()):
            lines = [*_format_fields(result, failureReason="Failure"), *describe(result)]
            sections.append("\n".join(lines).strip() or "No details.")
    return "\n\n".join([*sections, f"## Outcome\n\n{format_outcome(status)}"])


def format_outcome(status: Json) -> str:
    """Return the messages of the conditions in `status`, or else their states."""
    conditions = get_mappings(status, "conditions")
    messages = [str(condition["message"]) for condition in conditions if condition.get("message")]
    states = [f"{condition.get('type')} is {condition.get('status')}" for condition in conditions]
    return "; ".join(messages or states) or "no conditions"


def _format_analysis(result: Json) -> Iterator[str]:
    options = get_mappings(result, "options")
    yield f"Options proposed: {len(options)}"
    for index, option in enumerate(options):
        diagnosis, plan = get_mapping(option, "diagnosis"), get_mapping(option, "remediationPlan")
        yield f"\n### Option {index}{'' if index else ' (approved)'}: {option.get('title', '')}\n"
        yield from _format_fields(
            diagnosis, summary="Diagnosis", confidence="Confidence", rootCause="Root cause"
        )
        for action in get_mappings(plan, "actions"):
            yield from _format_entry("Proposed action", action, "type", description="Description")
        yield from _format_fields(
            plan, risk="Risk", reversible="Reversible", estimatedImpact="Impact"
        )


def _format_execution(result: Json) -> Iterator[str]:
    labels = {key: key.title() for key in ("description", "outcome", "output", "error")}
    for action in get_mappings(result, "actionsTaken"):
        yield from _format_entry("Action", action, "type", **labels)
    verification = get_mapping(result, "verification")
    yield from _format_fields(
        verification, conditionOutcome="Condition afterwards", summary="Summary"
    )


def _format_verification(result: Json) -> Iterator[str]:
    for check in get_mappings(result, "checks"):
        yield from _format_entry(
            "Check", check, "name", source="Source", value="Value", result="Result"
        )
    yield from _format_fields(result, summary="Summary")


def _format_escalation(result: Json) -> Iterator[str]:
    return _format_fields(result, summary="Summary", content="Content")


def _format_entry(label: str, source: Json, key: str, /, **labels: str) -> Iterator[str]:
    yield _format_item(label, source.get(key, ""))
    yield from ("  " + line.replace("\n", "\n  ") for line in _format_fields(source, **labels))


def _format_fields(source: Json, /, **labels: str) -> Iterator[str]:
    for key, label in labels.items():
        if source.get(key) not in (None, ""):
            yield _format_item(label, source[key])


def _format_item(label: str, value: object) -> str:
    """Return a list item. Continuation lines are indented, so that they stay inside it."""
    return f"- {label}: " + str(value).strip().replace("\n", "\n  ")


_STEP_FORMATTERS: dict[str, Callable[[Json], Iterator[str]]] = {
    "analysis": _format_analysis,
    "execution": _format_execution,
    "verification": _format_verification,
    "escalation": _format_escalation,
}
