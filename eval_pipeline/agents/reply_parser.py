"""Builds a Reply from the fields that a function agent or a JSON API returned."""

from collections.abc import Mapping
from typing import Any

from eval_pipeline.model import Reply, ToolCall, Usage
from eval_pipeline.model.text import encode_text
from eval_pipeline.transport.chat_replies import parse_tool_arguments
from eval_pipeline.transport.errors import build_malformed_error

TEXT_KEYS = "text", "response", "answer", "content", "output"
REPLY_FIELDS = (
    "contexts", "tool_calls", "conversation_id", "model", "input_tokens", "output_tokens",
    "cache_read_tokens", "cache_write_tokens", "reasoning", "state",
)  # fmt: skip
_CONTEXT_KEYS = "text", "content", "page_content"


def parse_reply_fields(fields: Mapping[str, Any]) -> Reply:
    """Return the Reply for the JSON values in `fields`. Raises CallError if they are unusable."""
    texts = [fields[key] for key in TEXT_KEYS if fields.get(key) is not None]
    calls = _to_list(fields.get("tool_calls"))
    if not texts and not calls:
        raise build_malformed_error(f"the reply has none of {', '.join(TEXT_KEYS)}", dict(fields))
    if texts and isinstance(texts[0], dict | list):
        raise build_malformed_error("the reply's text is not text", texts[0])
    contexts = _to_list(fields.get("contexts"))
    conversation, model = fields.get("conversation_id"), fields.get("model")
    return Reply(
        encode_text(texts[0]) if texts else "",
        None if contexts is None else tuple(map(_parse_context, contexts)),
        None if calls is None else tuple((_parse_tool_call(call),) for call in calls),
        None if conversation is None else encode_text(conversation),
        None if model is None else encode_text(model),
        _parse_usage(fields),
        reasoning=encode_text(fields.get("reasoning") or ""),
        state=state if isinstance(state := fields.get("state"), dict) else None,
    )


def _to_list(value: Any) -> list[Any] | None:
    return value if value is None or isinstance(value, list) else [value]


def _parse_context(value: Any) -> str:
    texts = [value[key] for key in _CONTEXT_KEYS if key in value] if isinstance(value, dict) else []
    return encode_text(texts[0] if texts else value)


def _parse_tool_call(value: Any) -> ToolCall:
    call = {"name": value} if isinstance(value, str) else value
    if isinstance(call, dict) and isinstance(call.get("function"), dict):  # OpenAI's form
        call = call | call["function"]
    elif isinstance(call, dict) and isinstance(call.get("custom"), dict):
        call = call | call["custom"]
    if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
        raise build_malformed_error("a tool call has no name", value)
    arguments: Any = next((call[key] for key in ("arguments", "args", "input") if key in call), {})
    ids = (None if call.get(key) is None else encode_text(call[key]) for key in ("id", "parent_id"))
    return ToolCall(
        call["name"],
        parse_tool_arguments(arguments),
        call.get("result"),
        _get_error(call),
        id=next(ids),
        parent_id=next(ids),
    )


def _get_error(call: Mapping[str, Any]) -> Any:
    """Return a failed call's error, or None. Some APIs send `""` or false for no error."""
    if call.get("error") not in (None, "", False):
        return call["error"]
    is_flagged = call.get("is_error") is True or call.get("isError") is True  # Anthropic, MCP
    if is_flagged or str(call.get("status")).lower() in ("error", "failed", "failure"):
        return call.get("result") or "error"
    return None


def _parse_usage(fields: Mapping[str, Any]) -> Usage | None:
    """Return None unless all counts are valid, since some alone would understate the cost."""
    cached = fields.get("cache_read_tokens") or 0, fields.get("cache_write_tokens") or 0
    counts: tuple[Any, ...] = fields.get("input_tokens"), fields.get("output_tokens"), *cached
    if not all(type(count) is int and 0 <= count < 2**32 for count in counts):
        return None
    return Usage(max(0, counts[0] - sum(cached)), *counts[1:])  # `input_tokens` includes `cached`
