"""Parses the messages in span attributes: GenAI parts, OpenInference and OpenAI's own formats."""

import contextlib
from typing import Any

import msgspec

from eval_pipeline.formats.traces.span import CallRequest, SpanMessage
from eval_pipeline.model import Json
from eval_pipeline.model.text import encode_text

REDACTED = "__REDACTED__"
"""OpenInference's replacement for a hidden value."""

_ROLES = {"human": "user", "ai": "assistant", "model": "assistant", "function": "tool"}
_GENAI_ROLES = "user", "assistant", "tool", "system"
_TEXT_TYPES = "text", "input_text", "output_text", "refusal", None
_CALL_TYPES = "tool_call", "tool_use", "function_call", "custom_tool_call"
_HOSTED_CALL_TYPES = "server_tool_call", "server_tool_use"
# The Responses API's items for its built-in tools. OpenInference uses them as tool names.
_HOSTED_ITEM_TYPES = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("tool_search_call", "mcp_call", "computer_call", "shell_call", "local_shell_call"),
    "apply_patch_call",
)
_RESULT_TYPES = (
    *("tool_call_response", "server_tool_call_response", "tool_result"),
    *("function_call_output", "custom_tool_call_output"),
)


def parse_json_value(value: Any) -> Any:
    """Return the value that the JSON text `value` encodes. Other values are unchanged."""
    if isinstance(value, str):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(value)
    return value


def parse_messages(items: list[Any] | Json, default_role: str | None) -> list[SpanMessage]:
    """Return the messages in a list, or in the body of a model request or response.

    An item without a role gets `default_role`. If that is None, only tool items are kept.
    """
    if isinstance(items, dict):
        lists = (items.get(key) for key in ("messages", "input", "output", "choices"))
        items = next((value for value in lists if isinstance(value, list)), [items])
    messages = (_parse_message(item, default_role) for item in items if isinstance(item, dict))
    return [message for message in messages if message]


def _parse_message(item: Json, default_role: str | None) -> SpanMessage | None:
    if (
        len(item) == 2
        and type(parts := item.get("parts")) is list
        and item.get("role") in _GENAI_ROLES
    ):
        message = SpanMessage(item["role"])  # the usual GenAI message needs none of the rules below
        for part in parts:
            _add_part(message, part if isinstance(part, dict) else {"text": part})
        return message
    item = _get_inner_mapping(item, "message")
    if item.get("type") in (*_CALL_TYPES, *_RESULT_TYPES):  # an item of the Responses API
        message = SpanMessage("assistant" if item["type"] in _CALL_TYPES else "tool")
        _add_part(message, item)
        return message
    if item.get("type") in _HOSTED_ITEM_TYPES:
        request = _parse_call(item)
        request.name, request.is_hosted = request.name or item["type"], True
        return SpanMessage("assistant", calls=[request])
    if item.get("type") == "reasoning" and "role" not in item:
        texts = (
            part.get("text") for part in _as_list(item.get("summary")) if isinstance(part, dict)
        )
        return SpanMessage("assistant", reasoning="\n".join(map(encode_text, filter(None, texts))))
    if not (role := item.get("role") or default_role):
        return None
    role = str(role).lower()
    message = SpanMessage(_ROLES.get(role, role))
    parts = item.get("parts") or item.get("contents") or item.get("content") or item.get("refusal")
    if message.role == "tool" and "parts" not in item:
        message.results.append((_get_id(item, "tool_call_id"), item.get("content", parts)))
        return message
    for part in _as_list(parts):
        _add_part(message, part if isinstance(part, dict) else {"text": part})
    known_ids = {call.id for call in message.calls}  # a call can be both a part and in the list
    for call in _as_list(item.get("tool_calls")):
        if isinstance(call, dict) and (request := _parse_call(call)).id not in known_ids:
            message.calls.append(request)
    if name := item.get("function_call_name"):
        arguments = parse_json_value(item.get("function_call_arguments_json"))
        message.calls.append(CallRequest(str(name), None, arguments))
    return message


def _add_part(message: SpanMessage, part: Json) -> None:
    call = part.get("tool_call")
    part = _get_inner_mapping(part, "message_content")
    part_type = part.get("type")
    if part_type in _TEXT_TYPES and not call:
        text = _get_first(part, "content", "text", "refusal")
        if text is None or text == REDACTED:
            message.is_redacted = True
        else:
            message.text = _join_text(message.text, text)
    elif part_type in _CALL_TYPES or part_type in _HOSTED_CALL_TYPES or call:
        request = _parse_call(call if isinstance(call, dict) else part)
        request.is_hosted |= part_type in _HOSTED_CALL_TYPES or part.get("builtin") is True
        message.calls.append(request)
    elif part_type in _RESULT_TYPES:
        result = _get_first(part, "response", "result", "output", "content")
        message.results.append((_get_id(part, "call_id", "tool_use_id", "id"), result))
    elif part_type in ("reasoning", "thinking"):
        if (text := _get_first(part, "content", "text", "thinking")) not in (None, REDACTED):
            message.reasoning = _join_text(message.reasoning, text)
    elif message.role == "user":
        message.text = _join_text(message.text, f"[{str(part_type)[:40]}]")  # such as an image


def _parse_call(call: Json) -> CallRequest:
    call = _get_inner_mapping(call, "tool_call")
    function = _get_inner_mapping(_get_inner_mapping(call, "function"), "custom")
    arguments = _get_first(function, "arguments", "input", "action")
    return CallRequest(
        str(function.get("name") or ""),
        _get_id(call, "call_id", "id"),
        None if arguments == REDACTED else parse_json_value(arguments),
        function.get("name") in _HOSTED_ITEM_TYPES,
    )


def _get_inner_mapping(item: Json, key: str) -> Json:
    return inner if isinstance(inner := item.get(key), dict) else item


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _get_first(item: Json, *keys: str) -> Any:
    for key in keys:
        if (value := item.get(key)) is not None:
            return value
    return None


def _get_id(item: Json, *keys: str) -> str | None:
    return str(value) if (value := _get_first(item, *keys)) else None


def _join_text(earlier: str, value: Any) -> str:
    return f"{earlier}\n{encode_text(value)}" if earlier else encode_text(value)
