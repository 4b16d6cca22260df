"""Converts a case's earlier messages to the formats that agents receive."""

from collections.abc import Sequence

import msgspec

from eval_pipeline.model import Json, ToolCall
from eval_pipeline.model.conversation import convert_to_chat_messages
from eval_pipeline.model.events import (
    AssistantMessage,
    Event,
    SystemMessage,
    ToolCalls,
    UserMessage,
)


def build_chat_history(events: Sequence[Event]) -> list[Json]:
    """Return `events` as OpenAI messages. Calls join the assistant text that precedes them."""
    messages: list[Json] = []
    for message in convert_to_chat_messages(events):
        if "tool_calls" in message and messages and messages[-1]["role"] == "assistant":
            messages[-1]["tool_calls"] = message["tool_calls"]
        else:
            messages.append(message)
    return messages


def build_anthropic_history(events: Sequence[Event]) -> tuple[list[str], list[Json]]:
    """Return the system prompts and the Messages API messages in `events`.

    Calls get new ids, since the API rejects a repeated one.
    """
    system_prompts, messages = [], list[Json]()
    for event_index, event in enumerate(events):
        if isinstance(event, SystemMessage):
            system_prompts.append(event.text)
        elif isinstance(event, UserMessage | AssistantMessage):
            role = "user" if isinstance(event, UserMessage) else "assistant"
            messages.append({"role": role, "content": event.text})
        elif isinstance(event, ToolCalls):
            calls = {f"toolu_{event_index}_{n}": call for n, call in enumerate(event.calls)}
            uses = [_build_tool_use(id, call) for id, call in calls.items()]
            results = [_build_tool_result(id, call) for id, call in calls.items()]
            messages.append({"role": "assistant", "content": uses})
            messages.append({"role": "user", "content": results})
    return system_prompts, messages


def _build_tool_use(id: str, call: ToolCall) -> Json:
    arguments = call.arguments if isinstance(call.arguments, dict) else {"input": call.arguments}
    return {"type": "tool_use", "id": id, "name": call.name, "input": arguments}


def _build_tool_result(id: str, call: ToolCall) -> Json:
    output = call.result if call.error is None else call.error
    content = output if isinstance(output, str | None) else msgspec.json.encode(output).decode()
    block = {"type": "tool_result", "tool_use_id": id, "content": content or ""}
    return block if call.error is None else block | {"is_error": True}
