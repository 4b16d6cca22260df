"""Tool calls in the Responses API's output items, which the OpenAI Agents SDK also returns."""

from collections.abc import Iterable
from typing import Any

_NOT_ARGUMENTS = frozenset(
    {"id", "call_id", "type", "status", "error", "output", "outputs", "result", "results"}
    | {"caller", "container_id", "created_by", "execution", "pending_safety_checks"}
)
_FAILED_STATUSES = "failed", "incomplete"


def extract_tool_calls(items: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the calls in `items`, each with `id`, `name`, `arguments`, `result` and `error`.

    A built-in tool is named by its item type, as in `web_search` for `web_search_call`. `result`
    is absent if the items contain none.
    """
    calls, calls_by_id = [], {}
    for item in items:
        item_type, call_id = str(item.get("type")), item.get("call_id") or item.get("id")
        if item_type.endswith("_call") or item_type in ("program", "mcp_approval_request"):
            name = item.get("name") or item_type.removesuffix("_call")
            call = {"id": call_id, "name": name, "arguments": _get_arguments(item)}
            if item_type == "mcp_approval_request":
                call["error"] = "the call awaits approval"
            calls.append(call)
            calls_by_id[str(call_id)] = call
        elif item_type.endswith("_output") and str(call_id) in calls_by_id:
            call = calls_by_id[str(call_id)]
        else:
            continue
        for key in "output", "outputs", "results", "result":
            # An image is megabytes of base64, which no check reads.
            if item.get(key) is not None and item_type != "image_generation_call":
                call["result"] = item[key]
        if item.get("error") or item.get("status") in _FAILED_STATUSES:
            call["error"] = item.get("error") or call.get("result") or item["status"]
    return calls


def extract_contexts(items: Iterable[dict[str, Any]]) -> list[str] | None:
    """Return the passages that file searches retrieved, or None if `items` include no results."""
    searches = [
        item["results"]
        for item in items
        if item.get("type") == "file_search_call" and isinstance(item.get("results"), list)
    ]
    passages = [r["text"] for rs in searches for r in rs if isinstance(r, dict) and r.get("text")]
    return passages if searches else None


def _get_arguments(item: dict[str, Any]) -> Any:
    if "arguments" in item:
        return item["arguments"]
    if item["type"] == "custom_tool_call":  # its input is free-form text
        return {"input": item.get("input")}
    if isinstance(item.get("action"), dict):
        return {key: value for key, value in item["action"].items() if value is not None}
    return {k: v for k, v in item.items() if k not in _NOT_ARGUMENTS and v is not None}
