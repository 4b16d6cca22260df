"""Parses the JSON replies of Lightspeed's endpoints."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import msgspec

from eval_pipeline.model import Reply, ToolCall, Usage
from eval_pipeline.model.reasoning import join_reasoning
from eval_pipeline.transport.chat_replies import (
    TokenCount,
    convert_body,
    parse_tool_arguments,
    read_reasoning,
)

NonEmptyString = Annotated[str, msgspec.Meta(min_length=1)]
_FAILED_STATUSES = frozenset({"error", "failed", "failure"})


class UsageCounts(msgspec.Struct, kw_only=True):
    input_tokens: TokenCount = None
    output_tokens: TokenCount = None

    def to_usage(self) -> Usage | None:
        """Return None for zero counts: a service that does not count tokens is not free."""
        if self.input_tokens or self.output_tokens:
            return Usage(self.input_tokens or 0, self.output_tokens or 0)
        return None


class LightspeedToolCall(msgspec.Struct):
    id: str | int | None = None
    name: str | None = None
    tool_name: str | None = None
    args: Any = None
    arguments: Any = None
    result: Any = None
    error: Any = None

    def set_result(self, content: Any, status: Any) -> None:
        """Record the tool's `content`, which is also the error if `status` reports a failure."""
        self.result = content
        if self.error is None and str(status).lower() in _FAILED_STATUSES:
            self.error = content or status

    def to_tool_call(self) -> ToolCall:
        arguments = parse_tool_arguments(self.arguments or self.args or {})
        return ToolCall(self.tool_name or self.name or "", arguments, self.result, self.error)


class _Chunk(msgspec.Struct):
    content: str | None = None


class _ToolResult(msgspec.Struct):
    id: str | int | None = None
    type: str | None = None
    status: str | None = None
    content: Any = None


class _QueryReply(UsageCounts):
    response: str
    conversation_id: NonEmptyString
    tool_calls: list[LightspeedToolCall] | None = None
    tool_results: list[_ToolResult] | None = None
    rag_chunks: list[_Chunk] | None = None


class _InferenceData(UsageCounts):
    text: str
    request_id: NonEmptyString
    tool_calls: list[LightspeedToolCall] | None = None
    tool_results: list[_ToolResult] | None = None


class _Inference(msgspec.Struct):
    data: _InferenceData


class _Passage(msgspec.Struct):
    text: str | None = None


class _Item(LightspeedToolCall):
    type: str = ""
    output: Any = None
    status: Any = None
    queries: list[Any] | None = None
    results: list[_Passage] | None = None
    content: Any = None
    summary: Any = None


class _Response(msgspec.Struct):
    output_text: str
    conversation: NonEmptyString
    output: list[_Item] | None = None
    usage: UsageCounts | None = None


def read_query(body: Any) -> Reply:
    """Return the Reply in a `query` body. Raises CallError if it is malformed."""
    answer = convert_body(body, _QueryReply, "a query reply")
    return make_reply(
        answer.response,
        answer.conversation_id,
        answer,
        _join_results(answer.tool_calls or (), answer.tool_results or ()),
        (chunk.content for chunk in answer.rag_chunks or ()),
    )


def read_inference(body: Any) -> Reply:
    """Return the Reply in an `infer` body. Raises CallError if it is malformed."""
    data = convert_body(body, _Inference, "an infer reply").data
    results = data.tool_results or ()
    tool_outputs = (
        r.content for r in results if r.type == "mcp_call" and isinstance(r.content, str)
    )
    return make_reply(
        data.text,
        data.request_id,
        data,
        _join_results(data.tool_calls or (), results),
        (piece for content in tool_outputs for piece in content.split("---")),
    )


def read_response(body: Any) -> Reply:
    """Return the Reply in a `responses` body. Raises CallError if it is malformed."""
    response = convert_body(body, _Response, "a responses reply")
    calls, contexts = [], []
    for item in response.output or ():
        if item.type == "mcp_call":
            arguments = parse_tool_arguments(item.arguments)
            item.arguments = {} if type(arguments) is str else arguments
            item.set_result(item.output, item.status)
            calls.append(item.to_tool_call())
        elif item.type == "file_search_call":
            calls.append(ToolCall("file_search", {"queries": item.queries or []}))
            contexts += [passage.text for passage in item.results or ()]
    counts = response.usage or UsageCounts()
    reply = make_reply(response.output_text, response.conversation, counts, calls, contexts)
    items = (item for item in response.output or () if item.type == "reasoning")
    reasoning = join_reasoning(*(read_reasoning(item.content or item.summary) for item in items))
    return msgspec.structs.replace(reply, reasoning=reasoning)


def _join_results(
    calls: Iterable[LightspeedToolCall], results: Iterable[_ToolResult]
) -> Iterator[ToolCall]:
    """Yield each call with the result of the same id. Calls that share an id take them in order."""
    pending = defaultdict[str, deque[_ToolResult]](deque)
    for result in results:
        if result.id is not None:
            pending[str(result.id)].append(result)
    for call in calls:
        if call.id is not None and (queue := pending[str(call.id)]):
            result = queue.popleft()
            content = result.status if result.content is None else result.content
            call.set_result(content, result.status)
        yield call.to_tool_call()


def make_reply(
    text: str,
    conversation: str,
    counts: UsageCounts,
    calls: Iterable[ToolCall],
    contexts: Iterable[str | None] = (),
) -> Reply:
    return Reply(
        text=text.strip(),
        contexts=tuple(filter(None, contexts)) or None,
        tool_calls=tuple((call,) for call in calls),
        conversation_id=conversation,
        usage=counts.to_usage(),
    )
