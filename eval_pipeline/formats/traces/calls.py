"""Joins the tool calls that models requested with the tool spans that executed them."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from eval_pipeline.formats.traces import conventions
from eval_pipeline.formats.traces.span import CallRequest
from eval_pipeline.formats.traces.tree import Node
from eval_pipeline.model import ToolCall

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


@dataclass(slots=True, eq=False)
class Call:
    """One tool call, with the model span that requested it and the tool span that executed it."""

    request: CallRequest
    model: Node | None
    tool: Node | None = None
    parent: Call | None = None
    result: Any = None

    @property
    def id(self) -> str | None:
        return self.request.id or (self.tool.span.id if self.tool else None)

    @property
    def is_rejected(self) -> bool:
        """Whether Pydantic AI refused the tool's name, in which case it writes no span."""
        return not self.tool and isinstance(self.result, str) and "Unknown tool name" in self.result

    def build_tool_call(self) -> ToolCall:
        arguments, result = self.request.arguments, self.result
        span = self.tool.span if self.tool else None
        if span and not conventions.is_handoff(span):
            arguments = conventions.get_tool_arguments(span) if arguments is None else arguments
            result = conventions.get_tool_result(span)
        return ToolCall(
            self.request.name,
            {} if arguments is None else arguments,
            self.result if result is None else result,
            conventions.get_tool_error(span) if span else self.result if self.is_rejected else None,
            self.id,
            self.parent.id if self.parent else None,
            convert_time(span.start_ns) if span else None,
            convert_time(span.end_ns) if span else None,
        )


def convert_time(time_ns: int) -> datetime:
    return _EPOCH + timedelta(microseconds=time_ns // 1000)


def match_calls(nodes: list[Node], deferred_calls: Sequence[Call]) -> list[Call]:
    """Return each tool call of the trace once, whether it was requested, executed or both.

    `deferred_calls` were requested in earlier traces, for example pending a person's approval.
    Those that this trace executes get their `tool`, and are not returned.
    """
    calls = [
        Call(request, node)
        for node in nodes
        if node.span.kind == "model"
        for message in node.outputs
        for request in message.calls
    ]
    unmatched = [node for node in nodes if conventions.is_tool_call(node.span)]
    if not (calls or unmatched):
        return []
    queues = defaultdict[Hashable, deque[Call]](deque)
    for call in calls:
        for key in _iter_request_keys(call):
            queues[key].append(call)
    for call in deferred_calls:
        queues["deferred", call.request.id].append(call)
        queues["deferred", call.request.name].append(call)
    for precision in "id", "arguments", "name", "deferred", "transfer", "handoff":
        if not unmatched:
            break
        unmatched = [node for node in unmatched if not _match_span(node, precision, queues)]
    for node in unmatched:
        name, id = conventions.get_tool_name(node.span), conventions.get_call_id(node.span)
        calls.append(Call(CallRequest(name, id, None), None, node))
    calls_by_tool = {call.tool: call for call in (*deferred_calls, *calls) if call.tool}
    for call in calls:
        if (source := call.tool or call.model) and source.owner:
            call.parent = calls_by_tool.get(source.owner)
    return calls


def _iter_request_keys(call: Call) -> Iterator[Hashable]:
    request, owner = call.request, call.model and call.model.owner
    if request.id:
        yield "id", request.id, request.name
    yield "arguments", owner, request.name, _encode_arguments(request.arguments)
    yield "name", owner, request.name
    if request.name.startswith("transfer_to_"):  # the default name of a handoff's tool
        yield "transfer", owner
    yield "handoff", owner


def _match_span(node: Node, precision: str, queues: dict[Hashable, deque[Call]]) -> bool:
    """Assign the tool span to the oldest unexecuted request that is equal at `precision`."""
    span, name = node.span, conventions.get_tool_name(node.span)
    key: Hashable
    if precision == "id":
        key = precision, conventions.get_call_id(span), name
    elif precision == "arguments":
        key = precision, node.owner, name, _encode_arguments(conventions.get_tool_arguments(span))
    elif precision == "name":
        key = precision, node.owner, name
    elif precision == "deferred":
        key = precision, conventions.get_call_id(span) or name
    else:
        key = conventions.is_handoff(span) and (precision, node.owner)
    queue = queues.get(key)
    while queue:
        if not (call := queue.popleft()).tool:
            call.tool = node
            return True
    return False


def _encode_arguments(arguments: Any) -> bytes:
    return msgspec.json.encode(arguments, order="sorted")
