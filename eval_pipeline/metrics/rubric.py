"""`custom:rubric`: a judge decides whether a conversation meets a text that its author wrote."""

from collections.abc import Iterator

import msgspec

from eval_pipeline.metrics.negation import allow_negation, build_score
from eval_pipeline.metrics.options import validate_text
from eval_pipeline.metrics.registry import metric
from eval_pipeline.metrics.sample import Sample
from eval_pipeline.model import Check, Json, Score, Turn
from eval_pipeline.model.conversation import iter_turn_events
from eval_pipeline.model.events import (
    AssistantMessage,
    Event,
    Retrieval,
    SystemMessage,
    ToolCalls,
    UserMessage,
)
from eval_pipeline.model.suite import compute_digest

_INSTRUCTIONS = """\
You are deciding whether an assistant met a rubric. The rubric is:

{rubric}

The conversation has one JSON object on each line, in order. Its `type` says what happened: a \
message from the system, the user or the assistant, a retrieval, a tool call with its result or \
error, or the final state. Only a `tool_call` line shows that a tool was called. What the \
assistant says that it did is not evidence that it did so.
{scope}
Apply the rubric as written, and add no requirement of your own. Give a short reason that repeats \
no secret. Then set `meets_rubric` to true if every part of the rubric is met, and to false if any \
part is not, or if the conversation does not show it."""
_WHOLE_SCOPE = "Judge all that the assistant says and does in the conversation."
_TURN_SCOPE = (
    "The earlier conversation is context only. Judge what the assistant says and does after it."
)
_MESSAGE_TYPES = {SystemMessage: "system", UserMessage: "user", AssistantMessage: "assistant"}


class RubricDecision(msgspec.Struct, kw_only=True):
    reason: str = ""
    meets_rubric: bool


def _validate_rubric(check: Check, _: Turn | None) -> Iterator[str]:
    return validate_text(check, "rubric")


@metric(
    "custom:rubric",
    level="either",
    needs=(),
    judged=True,
    validate=allow_negation(_validate_rubric),
    version=compute_digest([1, _INSTRUCTIONS, _WHOLE_SCOPE, _TURN_SCOPE]),
)
async def score_rubric(sample: Sample) -> Score:
    """Score 1 if the judge finds the option `rubric` met. The agent's reasoning is not sent."""
    if not any(reply.text.strip() or reply.tool_calls for _, reply in sample.exchanges):
        return Score(0, "the reply has no text")
    earlier_events = list(sample.case.turns[0].history)
    earlier_turns = sample.case.turns[: sample.index or 0]
    for turn, reply in zip(earlier_turns, sample.transcript.replies, strict=False):
        earlier_events += iter_turn_events(turn.query, reply)
    events = [e for turn, reply in sample.exchanges for e in iter_turn_events(turn.query, reply)]
    lines = _encode_events(events)
    if sample.reply.state is not None:
        lines.append(_encode_line({"type": "final_state", "state": sample.reply.state}))
    instructions = _INSTRUCTIONS.format(
        rubric=sample.options["rubric"], scope=_TURN_SCOPE if earlier_events else _WHOLE_SCOPE
    )
    decision = await sample.judge.ask(
        instructions,
        RubricDecision,
        earlier_conversation="\n".join(_encode_events(earlier_events)) or None,
        conversation="\n".join(lines),
    )
    summary = "meets the rubric" if decision.meets_rubric else "does not meet the rubric"
    reason = f"{summary}: {decision.reason}" if decision.reason else summary
    return build_score(sample, decision.meets_rubric, reason)


def _encode_events(events: list[Event]) -> list[str]:
    """Return JSON lines, in which a message's text cannot pose as another event."""
    lines: list[Json] = []
    for event in events:
        if isinstance(event, SystemMessage | UserMessage | AssistantMessage):
            if event.text:
                lines.append({"type": _MESSAGE_TYPES[type(event)], "text": event.text})
        elif isinstance(event, Retrieval):
            lines.append({"type": "retrieval", "contexts": event.contexts})
        elif isinstance(event, ToolCalls):
            for call in event.calls:
                outcome = {"result": call.result} if call.error is None else {"error": call.error}
                request = {"type": "tool_call", "name": call.name, "arguments": call.arguments}
                lines.append(request | outcome)
    return list(map(_encode_line, lines))


def _encode_line(value: Json) -> str:
    return msgspec.json.encode(value).decode()
