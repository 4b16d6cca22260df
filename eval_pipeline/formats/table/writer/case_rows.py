"""Converts a case to a row of the case schema, for a live agent. Recorded replies are left out."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from eval_pipeline.formats.table.writer.check_fields import CellEncoder, Difference, FieldBuilder
from eval_pipeline.model import Case, Expected, Json, Turn
from eval_pipeline.model.conversation import convert_to_chat_messages
from eval_pipeline.model.events import Event, ToolCalls, UserMessage

_NO_FIELD = "the schema has no field for it"


def build_row(case: Case, encode_cell: CellEncoder) -> tuple[Json, list[Difference]]:
    """Return the row of `case`, and how it differs from `case`.

    Args:
        case: A case from `convert_recorded_conversation`.
        encode_cell: Models the file format.

    Returns:
        An empty row if a question is empty or was not recorded.
    """
    differences = [Difference(name, _NO_FIELD) for name in _iter_unwritable_parts(case)]
    if not (case.simulation or all(turn.query.strip() for turn in case.turns)):
        return {}, [Difference("the whole case", "a question is empty or was not recorded")]
    first_turn = case.turns[0]
    row: Json = {"id": case.id}
    if case.simulation or first_turn.history or (len(case.turns) == 1 and not case.checks):
        merged_turn = replace(first_turn, checks=first_turn.checks + case.checks)
        row |= _build_turn_fields(merged_turn, encode_cell, differences)
        if simulation := case.simulation:
            row |= {"goal": simulation.goal, "max_turns": simulation.max_turns}
            row |= {"persona": simulation.persona} if simulation.persona else {}
    else:
        row |= _build_conversation_fields(case, encode_cell, differences)
    labels = {"tag": list(case.tags), "required": case.required, "metadata": case.metadata}
    return row | {field: value for field, value in labels.items() if value}, differences


def _iter_unwritable_parts(case: Case) -> Iterator[str]:
    for name in "setup_script", "cleanup_script", "skip_on_failure":
        if getattr(case, name):
            yield name
    for name in "attachments", "request_params", "proposal_spec":
        if any(getattr(turn, name) for turn in case.turns):
            yield name


def _build_turn_fields(turn: Turn, encode_cell: CellEncoder, differences: list[Difference]) -> Json:
    builder = FieldBuilder(encode_cell, differences)
    builder.add_checks(turn.checks, turn.expected)
    if turn.history:
        question = {"messages": _convert_messages([*turn.history, UserMessage(turn.query)])}
        return question | builder.fields
    return ({"input": turn.query} if turn.query else {}) | builder.fields


def _build_conversation_fields(
    case: Case, encode_cell: CellEncoder, differences: list[Difference]
) -> Json:
    shared_checks = [check for check in case.checks if check.metric == "assert:not_contains"]
    turns = [
        _build_turn_fields(
            replace(turn, checks=(*turn.checks, *shared_checks)), encode_cell, differences
        )
        for turn in case.turns
    ]
    case_checks = [check for check in case.checks if check not in shared_checks]
    builder = FieldBuilder(encode_cell, differences)
    builder.add_checks(case_checks, Expected(), is_beside_turns=True)
    fields = builder.fields
    if "expected_tool_calls" not in fields and any("expected_tool_calls" in t for t in turns):
        if fields.pop("write_tools", None):  # the reader would apply it to each turn
            write_check = next(c for c in case_checks if c.metric == "assert:write_tools")
            builder.add_extra_check(write_check, Expected())
    return {"turns": turns} | fields


def _convert_messages(events: Sequence[Event]) -> list[Json]:
    messages = convert_to_chat_messages(events)
    calls = (call for event in events if isinstance(event, ToolCalls) for call in event.calls)
    results = (message for message in messages if message["role"] == "tool")
    for call, result in zip(calls, results, strict=True):
        if call.error is not None:
            result["is_error"] = True
    return messages
