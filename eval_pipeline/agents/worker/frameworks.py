"""Reply fields from the results of Pydantic AI, the OpenAI Agents SDK and LangGraph.

Results are recognised by class name, so that none of these libraries is imported.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .response_items import extract_contexts, extract_tool_calls
from .structured_output import encode_output

_LANGCHAIN_ROLES = {"HumanMessage": "user", "AIMessage": "assistant", "ToolMessage": "tool"}
_NOT_EXECUTED = "the tool was not executed"
# The Agents SDK reports a tool's failure only as the text that it sends to the model.
_AGENTS_SDK_ERROR = re.compile(
    r"An error occurred while (running the tool|parsing tool arguments)"
    r"|Tool execution was not approved|Tool '[^']*' (timed out after|not found)"
)


def convert_framework_result(value: Any, question: str) -> dict[str, Any] | None:
    """Return the reply fields of a framework's result, or None if `value` is not one.

    Args:
        value: What the function returned.
        question: The user's message, which marks this turn's start in a whole conversation.

    Raises:
        ValueError: The run is unfinished, or its output has no JSON form.
    """
    if is_instance(value, "pydantic_ai", "AgentRunResult"):
        return _convert_pydantic_ai(value)
    if is_instance(value, "agents", "RunResultBase"):
        return _convert_agents_sdk(value)
    if is_instance(value, "langgraph", "GraphOutput"):
        return _convert_graph_state(value.value, question, value.interrupts)
    if is_instance(value, "langchain_core", "AIMessage"):
        return _convert_messages([value], executes_tools=False)
    return _convert_graph_state(value, question, get_field(value, "__interrupt__"))


def is_instance(value: Any, package: str, class_name: str) -> bool:
    """Return whether `value` is an instance of `class_name` from any module of `package`."""
    return any(
        cls.__name__ == class_name and cls.__module__.partition(".")[0] == package
        for cls in type(value).__mro__
    )


def get_field(value: Any, name: str) -> Any:
    """Return the item or attribute `name` of `value`, or None."""
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)


def _convert_pydantic_ai(result: Any) -> dict[str, Any]:
    messages = result.new_messages()
    responses = [message for message in messages if message.kind == "response"]
    calls, calls_by_id, thoughts = [], {}, []
    for part in (part for message in messages for part in message.parts):
        if part.part_kind == "thinking":
            thoughts.append(part.content)
        elif part.part_kind.endswith("tool-call"):
            # An output tool only delivers the structured output.
            is_output = getattr(part, "tool_kind", None) == "output"
            if not (is_output or part.tool_name == getattr(result, "_output_tool_name", None)):
                calls.append(_create_call(part.tool_call_id, part.tool_name, part.args))
                calls_by_id[part.tool_call_id] = calls[-1]
        elif call := calls_by_id.pop(getattr(part, "tool_call_id", None), None):
            is_retry = part.part_kind == "retry-prompt"
            is_failed = is_retry or getattr(part, "outcome", "success") != "success"
            _set_result(call, part.content, is_failed)
    output = result.output
    if is_instance(output, "pydantic_ai", "DeferredToolRequests"):
        output = result.response.text
    usages = [response.usage for response in responses]
    return {
        "text": "" if output is None else encode_output(output),
        "tool_calls": calls,
        "reasoning": "\n\n".join(filter(None, thoughts)),
        "model": _get_single_model(response.model_name for response in responses),
        **_sum_usage(
            (u.input_tokens, u.output_tokens, u.cache_read_tokens, u.cache_write_tokens)
            # The run's total includes delegate agents, but also earlier runs if it was shared.
            for u in ([result.usage] if hasattr(result.usage, "input_tokens") else usages)
        ),
    }


def _convert_agents_sdk(result: Any) -> dict[str, Any]:
    if not getattr(result, "is_complete", True):
        raise ValueError("the streamed run is unfinished; consume its `stream_events()` first")
    if error := getattr(result, "run_loop_exception", None):
        raise error
    items = [
        dict(item.raw_item) if isinstance(item.raw_item, Mapping) else item.raw_item.model_dump()
        for item in result.new_items
        if item.type != "tool_approval_item"  # repeats its call
    ]
    calls = extract_tool_calls(items)
    pending_ids = {item.call_id for item in getattr(result, "interruptions", ())}
    for call in calls:
        if call["id"] in pending_ids:
            call.setdefault("error", _NOT_EXECUTED)
        elif isinstance(call.get("result"), str) and _AGENTS_SDK_ERROR.match(call["result"]):
            call["error"] = call["result"]
    thoughts = [
        part["text"]
        for item in items
        if item.get("type") == "reasoning"
        for part in item.get("content") or item.get("summary") or ()
    ]
    usage, output = result.context_wrapper.usage, result.final_output
    cached_counts = (
        getattr(usage.input_tokens_details, name, 0)
        for name in ("cached_tokens", "cache_write_tokens")
    )
    models = (item.agent.model for item in result.new_items)
    return {
        "text": "" if output is None else encode_output(output),
        "tool_calls": calls,
        "contexts": extract_contexts(items),
        "reasoning": "\n\n".join(thoughts),
        "model": _get_single_model(getattr(model, "model", model) for model in models),
        **_sum_usage([(usage.input_tokens, usage.output_tokens, *cached_counts)]),
    }


def _convert_graph_state(state: Any, question: str, interrupts: Any) -> dict[str, Any] | None:
    messages = state if isinstance(state, list) else get_field(state, "messages")
    if not isinstance(messages, list | tuple):
        return None
    if not any(map(_get_role, messages)):
        return None
    fields = _convert_messages(_select_turn(messages, question), executes_tools=True)
    if interrupts:
        prompts = [encode_output(interrupt.value) for interrupt in interrupts]
        fields["text"] = "\n".join(filter(None, (fields["text"], *prompts)))
    elif (output := get_field(state, "structured_response")) is not None:
        fields["text"] = encode_output(output)
        # A tool that is named after the output's class only delivers the output.
        fields["tool_calls"] = [
            call for call in fields["tool_calls"] if call["name"] != type(output).__name__
        ]
    return fields


def _select_turn(messages: Sequence[Any], question: str) -> Sequence[Any]:
    """Return the messages after `question`. A graph may add user messages of its own."""
    user_texts = {
        index: _get_text(get_field(message, "content"))
        for index, message in enumerate(messages)
        if _get_role(message) == "user"
    }
    indexes = (
        [index for index, text in user_texts.items() if text == question]
        or [index for index, text in user_texts.items() if question in text]
        or list(user_texts)
    )
    return messages[indexes[-1] + 1 :] if indexes else messages


def _get_role(message: Any) -> str | None:
    """Return the role of a LangChain message or an OpenAI chat message, or else None."""
    if isinstance(message, Mapping):
        is_message = "content" in message or "tool_calls" in message
        role = message.get("role") if is_message else None
        return role if role in _LANGCHAIN_ROLES.values() else None
    roles = _LANGCHAIN_ROLES.items()
    return next((r for name, r in roles if is_instance(message, "langchain_core", name)), None)


def _convert_messages(messages: Sequence[Any], *, executes_tools: bool) -> dict[str, Any]:
    answers, calls, calls_by_id = [], [], {}
    for message in messages:
        role = _get_role(message)
        if role == "assistant":
            answers.append(message)
            for key in "tool_calls", "invalid_tool_calls":
                for raw in get_field(message, key) or ():
                    function = get_field(raw, "function") or raw
                    name = get_field(function, "name") or ""
                    arguments = get_field(function, "args") or get_field(function, "arguments")
                    call = _create_call(get_field(raw, "id"), name, arguments)
                    if key == "invalid_tool_calls":
                        call["error"] = get_field(raw, "error") or "the arguments are invalid"
                    elif not executes_tools:
                        call["error"] = None
                    calls.append(call)
                    calls_by_id[call["id"]] = call
        elif role == "tool" and (call_id := get_field(message, "tool_call_id")) in calls_by_id:
            is_failed = get_field(message, "status") == "error" or get_field(message, "is_error")
            _set_result(calls_by_id.pop(call_id), get_field(message, "content"), bool(is_failed))
    # A tool with `return_direct` ends the run, and its result is the answer.
    final_messages = messages if messages and _get_role(messages[-1]) == "tool" else answers
    metadata = [get_field(answer, "response_metadata") for answer in answers]
    usages = [usage for answer in answers if (usage := get_field(answer, "usage_metadata"))]
    details = [usage.get("input_token_details") or {} for usage in usages]
    return {
        "text": _get_text(get_field(final_messages[-1], "content")) if final_messages else "",
        "tool_calls": calls,
        "reasoning": "\n\n".join(
            block["reasoning"]
            for answer in answers
            for block in getattr(answer, "content_blocks", ())
            if block.get("type") == "reasoning" and block.get("reasoning")
        ),
        "model": _get_single_model(
            entry.get("model_name") or entry.get("model") for entry in metadata if entry
        ),
        **_sum_usage(
            (u["input_tokens"], u["output_tokens"], d.get("cache_read"), d.get("cache_creation"))
            for u, d in zip(usages, details, strict=True)
        ),
    }


def _get_text(content: Any) -> str:
    return "".join(
        block if isinstance(block, str) else get_field(block, "text") or ""
        for block in (content if isinstance(content, list) else [content or ""])
        if isinstance(block, str) or get_field(block, "type") == "text"
    )


def _create_call(call_id: Any, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "name": name, "arguments": arguments or {}, "error": _NOT_EXECUTED}


def _set_result(call: dict[str, Any], content: Any, is_failed: bool) -> None:
    call.update(result=content, error=(content or "error") if is_failed else None)


def _get_single_model(names: Iterable[Any]) -> str | None:
    """Return None for several models, since one model's price could understate the cost."""
    distinct_names = {name if isinstance(name, str) else None for name in names}
    return distinct_names.pop() if len(distinct_names) == 1 else None


def _sum_usage(rows: Iterable[tuple[Any, ...]]) -> dict[str, int]:
    """Return no fields if all counts are zero: a model that counts no tokens is not free."""
    names = "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"
    totals = [sum(filter(None, column)) for column in zip(*rows, strict=True)]
    return dict(zip(names, totals, strict=True)) if any(totals) else {}
