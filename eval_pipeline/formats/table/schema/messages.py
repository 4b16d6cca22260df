"""Parses OpenAI chat messages into conversation events."""

from collections import defaultdict, deque
from typing import Any, NamedTuple

from msgspec.structs import replace

from eval_pipeline.formats.table.readers.cells import format_cell
from eval_pipeline.formats.table.readers.header import normalize_header
from eval_pipeline.formats.table.schema.structured_cells import (
    convert_to_json,
    load_cell_value,
    parse_tool_call,
)
from eval_pipeline.model import Json, ToolCall
from eval_pipeline.model.events import (
    AssistantMessage,
    Event,
    Reasoning,
    SystemMessage,
    ToolCalls,
    UserMessage,
)

ROLES = "system", "developer", "user", "assistant", "tool", "function"
TEXT_PART_TYPES = "text", "input_text", "output_text"
MEDIA_PART_TYPES = "image_url", "input_image", "input_audio", "file", "input_file"
_REFUSAL_SIGNAL = "message.refusal"
_KEYS_BY_NORMALIZED_KEY = {
    "toolcall": "tool_calls",
    "toolcalls": "tool_calls",
    "toolinvocations": "tool_calls",
    "functioncall": "function_call",
    "toolcallid": "tool_call_id",
    "iserror": "is_error",
}
"""Keys whose misspelling would silently drop a call or its failure."""


class Messages(NamedTuple):
    """A parsed `messages` cell.

    Attributes:
        events: The conversation in order. Each tool result is part of its call.
        media_index: The index of the first event with a part that is not text, or None.
    """

    events: list[Event]
    media_index: int | None


def parse_messages(cell: str) -> Messages:
    """Parse a `messages` cell. Raises ValueError that names the invalid message's number."""
    items = load_cell_value(cell, list, '[{"role": "user", "content": "Hello"}]')
    if not items:
        raise ValueError("must have at least one message")
    parser = _MessageParser()
    for number, item in enumerate(items, 1):
        try:
            parser.add_message(item)
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
    events = [ToolCalls(tuple(e)) if isinstance(e, list) else e for e in parser.events]
    return Messages(events, parser.media_index)


class _MessageParser:
    """Accumulates events. A list of calls stays mutable, so that results can be added to it."""

    def __init__(self) -> None:
        self.events: list[Event | list[ToolCall]] = []
        self.media_index: int | None = None
        # The calls that await a result, as their list and index, by call id or else tool name.
        self._pending: dict[tuple[str, str], deque[tuple[list[ToolCall], int]]] = {}

    def add_message(self, message: Any) -> None:
        if not isinstance(message, dict):
            raise ValueError("must be a mapping with role and content")
        for key in map(str, message):
            if (expected := _KEYS_BY_NORMALIZED_KEY.get(normalize_header(key), key)) != key:
                raise ValueError(f"unknown key {key!r}; did you mean {expected!r}?")
        role = message.get("role")
        if not isinstance(role, str) or role not in ROLES:
            raise ValueError(f"role must be one of {', '.join(ROLES)}, not {_to_text(role)!r}")
        if role == "assistant":
            self._add_assistant_message(message)
        elif message.get("tool_calls") or message.get("function_call"):
            raise ValueError(f"a {role} message cannot call a tool")
        elif role in ("tool", "function"):
            self._add_tool_result(message)
        elif "content" not in message:
            raise ValueError("has no content")
        else:
            text, _ = self._parse_content(message["content"])
            self.events.append(UserMessage(text) if role == "user" else SystemMessage(text))

    def _add_assistant_message(self, message: Json) -> None:
        if not message.keys() & {"content", "refusal", "audio", "tool_calls", "function_call"}:
            raise ValueError("has neither content nor tool_calls")
        text, refusal = self._parse_content(message.get("content"))
        refusal = refusal or _to_text(message.get("refusal"))
        if not text and isinstance(audio := message.get("audio"), dict):
            text = _to_text(audio.get("transcript"))
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        if isinstance(reasoning, str):
            self.events.append(Reasoning(_to_text(reasoning)))
        items = message.get("tool_calls") or []
        if not isinstance(items, list | tuple):
            raise ValueError("tool_calls must be a list")
        if legacy_call := message.get("function_call"):
            items = [*items, legacy_call]
        if refusal:
            text = "\n".join(filter(None, (text, refusal)))
            self.events.append(AssistantMessage(text, refusal_signal=_REFUSAL_SIGNAL))
        elif text or not items:
            self.events.append(AssistantMessage(text))
        if items:
            self._add_calls(items)

    def _add_calls(self, items: Any) -> None:
        calls: list[ToolCall] = []
        pending = defaultdict(deque)  # type: ignore[var-annotated]
        for index, item in enumerate(items):
            try:
                calls.append(call := parse_tool_call(item))
            except ValueError as error:
                raise ValueError(f"call {index + 1}: {error}") from None
            pending[("id", call.id) if call.id else ("name", call.name)].append((calls, index))
        self._pending |= pending  # a reused id refers to its latest use
        self.events.append(calls)

    def _add_tool_result(self, message: Json) -> None:
        call_id = _to_text(message.get("tool_call_id"))
        key = ("id", call_id) if call_id else ("name", _to_text(message.get("name")))
        if not (queue := self._pending.get(key)):
            raise ValueError(
                f"no earlier call with the {key[0]} {key[1]!r} awaits a result"
                if key[1]
                else "has no tool_call_id"
            )
        is_error = convert_to_json(message.get("is_error"))
        if not isinstance(is_error, bool | None):
            raise ValueError("is_error must be true or false")
        content = message.get("content")
        is_part_list = isinstance(content, list | tuple) and all(map(_is_known_part, content))
        result = self._parse_content(content)[0] if is_part_list else convert_to_json(content)
        calls, index = queue.popleft()
        if is_error or message.get("status") == "error":
            calls[index] = replace(calls[index], error=result or "error")
        else:
            calls[index] = replace(calls[index], result=result)

    def _parse_content(self, content: Any) -> tuple[str, str]:
        """Return the text and the refusal of `content`. A media part becomes `[TYPE]`."""
        if isinstance(content, dict):
            raise ValueError("content must be text or a list of parts")
        if not isinstance(content, list | tuple):
            return _to_text(content), ""
        texts, refusals = [], []
        for number, part in enumerate(content, 1):
            part_type = part.get("type") if isinstance(part, dict) else None
            if isinstance(part, str):
                texts.append(_to_text(part))
            elif part_type in TEXT_PART_TYPES and "text" in part:
                texts.append(_to_text(part["text"]))
            elif part_type == "refusal":
                refusals.append(_to_text(part.get("refusal")))
            elif part_type in MEDIA_PART_TYPES:
                texts.append(f"[{part_type}]")
                if self.media_index is None:
                    self.media_index = len(self.events)
            else:
                raise ValueError(
                    f"content part {number} has the type {_to_text(part_type)!r}; expected an "
                    'OpenAI part, such as {"type": "text", "text": "Hello"}'
                )
        return "".join(texts), "".join(refusals)


def _is_known_part(part: Any) -> bool:
    return isinstance(part, dict) and (
        (part.get("type") in TEXT_PART_TYPES and "text" in part)
        or part.get("type") in ("image_url", "input_image")
    )


def _to_text(value: Any) -> str:
    """Return text unchanged, and any other value as a cell displays it."""
    return str(value if isinstance(value, str) else format_cell(value))
