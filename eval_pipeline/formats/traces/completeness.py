"""Detects missing spans and missing content from what the remaining spans say."""

from collections import defaultdict
from collections.abc import Collection

from eval_pipeline.formats.traces import conventions
from eval_pipeline.formats.traces.calls import Call
from eval_pipeline.formats.traces.messages import parse_json_value
from eval_pipeline.formats.traces.span import (
    AgentFailedError,
    MissingSpansError,
    NoContentError,
    SpanMessage,
)
from eval_pipeline.formats.traces.tree import Node
from eval_pipeline.model.text import encode_text

CAPTURE_HINT = "turn on content capture in the instrumentation"
MAX_FINAL_GAP_NS = 100_000_000
"""The longest time from a tool's end to the end of an agent that stops at that tool."""


def split_history(messages: list[SpanMessage]) -> tuple[list[SpanMessage], list[SpanMessage]]:
    """Split `messages` before the last block of consecutive user messages."""
    index = max(0, len(messages) - 1)
    while index and not messages[index].is_from_user:
        index -= 1
    while index and messages[index - 1].is_from_user:
        index -= 1
    return messages[:index], messages[index:]


def get_answer(node: Node | None) -> str:
    """Return the last text in the output of `node`, or "" if it has none."""
    outputs = reversed(node.outputs if node else ())
    return next((m.text for m in outputs if m.role == "assistant" and m.text), "")


def is_output_call(call: Call) -> bool:
    """Return whether `call` only delivers an agent's structured answer, and so is no action."""
    if not call.model or not (answer := get_answer(call.model.agent or call.model.run)):
        return False
    return call.request.name.startswith("final_result") or (
        not call.tool and parse_json_value(answer) == call.request.arguments
    )


def validate_content(nodes: list[Node]) -> None:
    """Raise AgentFailedError if a run failed, or NoContentError if a model's output is absent."""
    for node in nodes:
        span = node.span
        if span.error and (node.run is node or (span.kind == "agent" and not node.owner)):
            raise AgentFailedError(f"{span} failed: {span.error[:500]}")
    for node in nodes:
        if node.span.kind == "model" and not node.span.error and not get_answer(node.run):
            if not node.outputs or any(message.is_redacted for message in node.outputs):
                hint = CAPTURE_HINT
                if count := node.span.dropped_attribute_count:
                    hint = f"the SDK dropped {count} attributes; raise OTEL_ATTRIBUTE_COUNT_LIMIT"
                raise NoContentError(f"{node.span} has no output messages; {hint}")


def list_calls_without_span(nodes: list[Node], calls: list[Call]) -> list[Call]:
    """Return the calls that lack a tool span, which could hide a nested agent's calls.

    An instrumentation of the model client alone writes no agent or tool spans, and is exempt.
    """
    if not any(node.span.kind in ("agent", "tool") for node in nodes):
        return []
    return [call for call in calls if not (call.tool or call.request.is_hosted or call.is_rejected)]


def find_final_results(nodes: list[Node], calls: list[Call]) -> dict[Node | None, str]:
    """Return the answer of each agent that stopped at a tool, by its last model span.

    The Agents SDK and LangGraph write a span for each step, so a lost model span leaves an empty
    step. If both spans are lost, the agent's span still outlasts the tool by a model call.
    """
    tools_by_model = defaultdict[Node, list[Node]](list)
    for call in calls:
        if call.model and call.tool and call.tool.parent not in (call.model.agent, call.model.run):
            tools_by_model[call.model].append(call.tool)
    if not tools_by_model:
        return {}
    durations = (n.span.end_ns - n.span.start_ns for n in nodes if n.span.kind == "model")
    max_gap_ns = min([MAX_FINAL_GAP_NS, *durations])
    last_start_ns = {(node.run, node.owner): node.span.start_ns for node in nodes}
    results: dict[Node | None, str] = {}
    for model, tools in tools_by_model.items():
        agent, end_ns = model.agent or model.run, max(tool.span.end_ns for tool in tools)
        if (
            agent
            and not get_answer(agent)
            and 0 <= agent.span.end_ns - end_ns < max_gap_ns
            and model.span.end_ns <= last_start_ns[model.run, model.owner] < end_ns
            and not conventions.is_handoff(tools[0].span)
            and not tools[0].span.error
            and (result := conventions.get_tool_result(tools[0].span))
        ):
            results[model] = encode_text(result)
    return results


def validate_nested_agents(nodes: list[Node], agent_tools: Collection[str]) -> None:
    """Raise MissingSpansError if a successful call to one of `agent_tools` has no span below it."""
    parents = {node.parent for node in nodes} if agent_tools else ()
    for node in nodes if agent_tools else ():
        span = node.span
        if span.kind == "tool" and not (span.error or node.has_model or node in parents):
            if (name := conventions.get_tool_name(span)) in agent_tools:
                raise MissingSpansError(
                    f"{span} has no nested agent's spans, unlike the other calls to {name}"
                )


def validate_model_spans(
    nodes: list[Node], calls: list[Call], final_models: Collection[Node | None]
) -> None:
    """Raise MissingSpansError if an agent lacks its last model span, or some of its tokens.

    `final_models` are the last model spans of the agents that stopped at a tool.
    """
    models = [node for node in nodes if node.span.kind == "model"]
    last_models = {(node.run, node.owner): node for node in models if node.outputs}
    for call in calls:
        model = call.model
        if model and model.agent and last_models.get((model.run, model.owner)) is model:
            is_final = model in final_models or model.agent.span.error
            if call.tool and not (is_final or _is_agent_answer(call, model)):
                raise MissingSpansError(
                    f"no model span follows the call to {call.request.name} in {model.span}"
                )
    token_count = sum(node.usage.output for node in models if node.usage)
    has_all_counts = all(node.usage or node.span.error for node in models)
    for node in nodes:
        span = node.span
        if span.kind != "agent" or span.error:
            continue
        if not node.has_model:
            is_graph = span.attributes.get("gen_ai.provider.name") == "langgraph"
            if is_graph and node.owner and node.owner.has_model:
                continue  # OpenLLMetry writes a nested graph's steps beside its agent span
            has_output = node.outputs or conventions.get_raw_text(span, "output")
            if not has_output or "final_result" in span.attributes:
                raise MissingSpansError(f"the agent's {span} has no model span")
        elif node.usage and has_all_counts and node.usage.output > token_count:
            raise MissingSpansError(
                f"{span} reports {node.usage.output} output tokens, but the trace's model spans "
                f"have {token_count}"
            )


def _is_agent_answer(call: Call, model: Node) -> bool:
    """Return whether the call's result is the answer, as when an agent stops at a tool."""
    result = call.tool and conventions.get_tool_result(call.tool.span)
    owner_result = model.owner and conventions.get_tool_result(model.owner.span)
    return bool(result) and result in (get_answer(model.agent), owner_result)


class HistoryValidator:
    """Compares the history in each model's input with the spans of the conversation.

    Args:
        earlier_tools: The tools whose calls must have spans even if they precede the first trace.
            None means all tools.
    """

    def __init__(self, earlier_tools: Collection[str] | None) -> None:
        self._earlier_tools = earlier_tools
        self._known_calls: set[str] = set()  # by id, and by name for a history without ids
        self._user_message_count: int | None = None

    def validate_trace(self, nodes: list[Node], calls: list[Call]) -> None:
        """Raise MissingSpansError if a model's input shows a step that has no span."""
        models = [node for node in nodes if node.span.kind == "model"]
        has_outputs = models and all(node.outputs or node.span.error for node in models)
        for call in calls:
            if call.model or not has_outputs:
                self._known_calls.update((call.request.id or call.request.name, call.request.name))
        for node in nodes:  # an agent span can list the calls too
            for request in (request for message in node.outputs for request in message.calls):
                if request.name not in self._known_calls:
                    raise MissingSpansError(f"{node.span} calls {request.name}, which has no span")
        max_count = self._user_message_count
        for node in models:
            history, current = split_history(node.inputs)
            if node.owner or max_count is None:
                self._accept_earlier_calls(history, is_nested=bool(node.owner))
            for request in (request for m in (*history, *current) for request in m.calls):
                if (request.id or request.name) not in self._known_calls:
                    raise MissingSpansError(
                        f"the input of {node.span} has a call to {request.name}, but the model "
                        "span that made it is missing"
                    )
            if not node.owner and node.inputs:
                count = _count_user_turns(node.inputs)
                if self._user_message_count is not None and count > self._user_message_count + 1:
                    if max_count is not None:
                        raise MissingSpansError(
                            f"the input of {node.span} has an earlier turn whose trace is missing"
                        )
                self._user_message_count = max(count, self._user_message_count or 0)

    def _accept_earlier_calls(self, history: list[SpanMessage], is_nested: bool) -> None:
        for request in (request for message in history for request in message.calls):
            tools = self._earlier_tools
            if is_nested or (tools is not None and request.name not in tools):
                self._known_calls.add(request.id or request.name)


def _count_user_turns(messages: list[SpanMessage]) -> int:
    return sum(
        message.is_from_user and not (index and messages[index - 1].is_from_user)
        for index, message in enumerate(messages)
    )
