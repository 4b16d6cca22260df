"""Reads span attributes in the OpenTelemetry GenAI, OpenInference and OpenLLMetry conventions."""

from typing import Any

import msgspec

from eval_pipeline.formats.traces.messages import REDACTED, parse_json_value, parse_messages
from eval_pipeline.formats.traces.span import NoContentError, Span, SpanKind, SpanMessage
from eval_pipeline.model import Json, Usage
from eval_pipeline.model.text import encode_text

_CONVERSATION_KEYS = (
    "gen_ai.conversation.id",
    "session.id",
    "traceloop.association.properties.session_id",
)
_MODEL_KEYS = "gen_ai.response.model", "gen_ai.request.model", "llm.model_name"
_TOOL_NAME_KEYS = "gen_ai.tool.name", "tool.name", "traceloop.entity.name"
_CALL_ID_KEYS = "gen_ai.tool.call.id", "tool.id", "tool_call.id"
_ARGUMENT_KEYS = "gen_ai.tool.call.arguments", "tool_arguments", "input.value"
_RESULT_KEYS = "gen_ai.tool.call.result", "tool_response", "output.value", "traceloop.entity.output"
_INPUT_TOKEN_KEYS = (
    *("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
    "gen_ai.aggregated_usage.input_tokens",
)
_OUTPUT_TOKEN_KEYS = (
    *("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion"),
    "gen_ai.aggregated_usage.output_tokens",
)
_CACHE_READ_KEYS = (
    "gen_ai.usage.cache_read.input_tokens",
    "llm.token_count.prompt_details.cache_read",
)
_CACHE_WRITE_KEYS = (
    *("gen_ai.usage.cache_creation.input_tokens", "gen_ai.usage.cache_write.input_tokens"),
    "llm.token_count.prompt_details.cache_write",
)
USED_KEYS = frozenset(
    [
        *(*_CONVERSATION_KEYS, *_MODEL_KEYS, *_TOOL_NAME_KEYS, *_CALL_ID_KEYS),
        *(*_ARGUMENT_KEYS, *_RESULT_KEYS, *_INPUT_TOKEN_KEYS, *_OUTPUT_TOKEN_KEYS),
        *(*_CACHE_READ_KEYS, *_CACHE_WRITE_KEYS, "error.type", "exception.message"),
        *("gen_ai.operation.name", "gen_ai.input.messages", "gen_ai.output.messages"),
        *("gen_ai.retrieval.documents", "openinference.span.kind", "final_result"),
        *("gen_ai.provider.name", "traceloop.span.kind", "llm.request.type"),
    ]
)
_OPENLLMETRY_PREFIXES = {"input": "gen_ai.prompt.", "output": "gen_ai.completion."}
USED_PREFIXES = (
    "llm.input_messages",
    "llm.output_messages",
    "retrieval.documents",
    *_OPENLLMETRY_PREFIXES.values(),
)

_KINDS: dict[str, SpanKind] = {
    **dict.fromkeys(("invoke_agent", "agent"), "agent"),
    **dict.fromkeys(("invoke_workflow", "chain"), "chain"),
    **dict.fromkeys(("chat", "generate_content", "text_completion", "llm"), "model"),
    **dict.fromkeys(("execute_tool", "tool"), "tool"),
    **dict.fromkeys(("retrieval", "retriever"), "retrieval"),
    **dict.fromkeys(("guardrail", "evaluator", "reranker"), "guardrail"),
}


def get_span_kind(attributes: Json) -> SpanKind:
    """Return the role of the span that has `attributes`."""
    if operation := attributes.get("openinference.span.kind"):
        if kind := _KINDS.get(str(operation).lower()):
            return kind
    if operation := attributes.get("gen_ai.operation.name") or operation:
        return _KINDS.get(str(operation).lower(), "other")
    if "gen_ai.tool.name" in attributes or attributes.get("traceloop.span.kind") == "tool":
        return "tool"
    if attributes.get("llm.request.type") in ("embedding", "rerank"):
        return "other"
    return "model" if "gen_ai.request.model" in attributes else "other"


def get_conversation_id(span: Span) -> str | None:
    return _get_text(span, _CONVERSATION_KEYS)


def get_model_names(span: Span) -> list[str]:
    """Return the names of the model, the most specific first."""
    return [str(name) for key in _MODEL_KEYS if (name := span.attributes.get(key))]


def get_tool_name(span: Span) -> str:
    return _get_text(span, _TOOL_NAME_KEYS) or span.name.removeprefix("execute_tool ")


def is_tool_call(span: Span) -> bool:
    """Return whether `span` executes a tool. A tool that retrieves may have a retrieval span."""
    return span.kind == "tool" or (span.kind == "retrieval" and "tool.name" in span.attributes)


def is_handoff(span: Span) -> bool:
    """Return whether the tool span is the OpenAI Agents SDK's handoff, which names no tool."""
    return span.name.startswith("handoff") and not _get_text(span, _TOOL_NAME_KEYS)


def get_call_id(span: Span) -> str | None:
    return _get_text(span, _CALL_ID_KEYS)


def get_tool_arguments(span: Span) -> Any:
    return parse_json_value(_get_value(span, _ARGUMENT_KEYS))


def get_tool_result(span: Span) -> Any:
    result = _get_value(span, _RESULT_KEYS)
    return message.get("content") if (message := _parse_tool_message(result)) else result


def get_tool_error(span: Span) -> str | None:
    """Return why the call failed. A LangChain tool can report an error in its result alone."""
    message = None if span.error else _parse_tool_message(_get_value(span, _RESULT_KEYS))
    if message and message.get("status") == "error":
        return encode_text(message.get("content") or "error")
    return span.error


def _parse_tool_message(result: Any) -> Json | None:
    """Return the fields of the LangChain ToolMessage that `result` serialises, if it is one."""
    if not (isinstance(result, str) and '"tool_call_id"' in result):
        return None
    value = parse_json_value(result)
    for key in "output", "data", "kwargs":
        if isinstance(value, dict) and isinstance(value.get(key), dict):
            value = value[key]
    is_message = isinstance(value, dict) and value.get("type") == "tool" and "content" in value
    return value if is_message else None


def get_usage(span: Span) -> Usage | None:
    """Return the span's token counts. Both conventions count cached tokens as input tokens."""
    prompt, output = _get_count(span, _INPUT_TOKEN_KEYS), _get_count(span, _OUTPUT_TOKEN_KEYS)
    if prompt is None and output is None:
        return None
    cache_read = _get_count(span, _CACHE_READ_KEYS) or 0
    cache_write = _get_count(span, _CACHE_WRITE_KEYS) or 0
    uncached = (prompt or 0) - cache_read - cache_write
    return Usage(uncached if uncached >= 0 else prompt or 0, output or 0, cache_read, cache_write)


def get_documents(span: Span) -> list[str] | None:
    """Return the texts that a retrieval span returned, or None if they were not captured."""
    documents = parse_json_value(
        _get_value(span, ("gen_ai.retrieval.documents", "retrieval.documents"))
    )
    documents = _build_indexed_list(span, "retrieval.documents.") or documents
    if not isinstance(documents, list):
        documents = parse_json_value(span.attributes.get("output.value"))
    if not isinstance(documents, list):
        return None
    texts = []
    for document in documents:
        if isinstance(document, dict):
            fields = document.get("document") if "document" in document else document
            keys = "content", "text", "page_content"
            if isinstance(fields, dict):
                fields = next((fields[key] for key in keys if key in fields), None)
            document = fields
        if document is None or document == REDACTED:
            return None
        texts.append(encode_text(document))
    return texts


def get_messages(span: Span, direction: str) -> list[SpanMessage]:
    """Return the messages of `span` in `direction`, which is `input` or `output`.

    Raises:
        NoContentError: The attribute is truncated.
    """
    key, default_role = f"gen_ai.{direction}.messages", _DEFAULT_ROLES[direction]
    if value := _get_value(span, (key, f"llm.{direction}_messages")):
        if not isinstance(items := parse_json_value(value), list | dict):
            raise NoContentError(f"{key} of {span} is not valid JSON; it may have been truncated")
        return parse_messages(items, default_role)
    if span.kind == "model" and direction == "output":
        # OpenInference's indexed keys omit some items of a Responses API body, such as MCP calls.
        body = parse_json_value(span.attributes.get("output.value"))
        if isinstance(body, dict) and isinstance(body.get("output"), list):
            if messages := parse_messages(body["output"], None):
                return messages
    # An SDK that reaches its attribute limit drops some of the indexed keys.
    if span.kind == "model" and not span.dropped_attribute_count:
        for prefix in f"llm.{direction}_messages.", _OPENLLMETRY_PREFIXES[direction]:
            if items := _build_indexed_list(span, prefix):
                return parse_messages(items, default_role)
    keys = ("output.value", "final_result") if direction == "output" else ("input.value",)
    if (value := _get_value(span, keys)) is None:
        return []
    items = parse_json_value(value)
    if span.kind == "model" and isinstance(items, str) and items.startswith(('{"', '[{"')):
        raise NoContentError(f"{keys[0]} of {span} is not valid JSON; it may have been truncated")
    if not isinstance(items, list | dict) or "final_result" in span.attributes:
        return [SpanMessage(default_role, encode_text(value))]
    return parse_messages(items, None) if span.kind == "model" else []


def get_raw_text(span: Span, direction: str) -> str | None:
    """Return `input.value` or `output.value` of `span` as text, whatever its structure."""
    return _get_text(span, (f"{direction}.value",))


_DEFAULT_ROLES = {"input": "user", "output": "assistant"}


def _get_value(span: Span, keys: tuple[str, ...]) -> Any:
    for key in keys:
        if (value := span.attributes.get(key)) is not None and value != REDACTED:
            return value
    return None


def _get_text(span: Span, keys: tuple[str, ...]) -> str | None:
    value = _get_value(span, keys)
    return None if value is None else encode_text(value) or None


def _get_count(span: Span, keys: tuple[str, ...]) -> int | None:
    if (value := _get_value(span, keys)) is None:
        return None
    try:
        count = msgspec.convert(value, int, strict=False)
    except msgspec.ValidationError:
        return None
    return count if 0 <= count < 2**48 else None


def _build_indexed_list(span: Span, prefix: str) -> Any:
    """Rebuild the list that OpenInference wrote as indexed keys, such as `PREFIX.0.role`."""
    root: Json = {}
    for key, value in span.attributes.items():
        if key.startswith(prefix):
            *parents, leaf = key.removeprefix(prefix).split(".", 16)
            node = root
            for name in parents:
                if not isinstance(node.get(name), dict):
                    node[name] = {}
                node = node[name]
            node.setdefault(leaf, value)
    return _convert_indexes(root) if root else None


def _convert_indexes(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node and all(map(str.isdecimal, node)):
        return [_convert_indexes(node[key]) for key in sorted(node, key=lambda k: (len(k), k))]
    return {key: _convert_indexes(value) for key, value in node.items()}
