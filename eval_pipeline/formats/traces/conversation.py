"""Builds a conversation's recorded reply from its traces."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from decimal import Decimal

from msgspec.structs import replace

from eval_pipeline.formats.traces import completeness, conventions
from eval_pipeline.formats.traces.calls import Call, match_calls
from eval_pipeline.formats.traces.completeness import CAPTURE_HINT, get_answer, split_history
from eval_pipeline.formats.traces.span import (
    AgentFailedError,
    MissingSpansError,
    NoContentError,
    Span,
    SpanMessage,
    UnusableTraceError,
)
from eval_pipeline.formats.traces.tree import Node, build_nodes
from eval_pipeline.model import Cost, Failure, Json, Reply, Turn, Usage
from eval_pipeline.model.conversation import build_conversation_reply
from eval_pipeline.model.events import (
    AssistantMessage,
    Event,
    Reasoning,
    Retrieval,
    ToolCalls,
    UserMessage,
)
from eval_pipeline.transport.prices import Prices

MAX_DEFERRED_CALLS = 1000  # bounds the time to match them against each later trace
UNKNOWN_QUERY = "(not captured)"
CONTEXTS_ERROR_KEY = "contexts_error"
"""The key in `Reply.details` that says why the reply's contexts are incomplete."""


def build_turn(
    conversation_id: str,
    traces: Iterable[list[Span]],
    prices: Prices,
    earlier_tools: Collection[str] | None,
    agent_tools: Collection[str],
) -> Turn:
    """Return a turn without checks, whose supplied reply is the whole conversation.

    If a trace cannot be scored, the reply holds only a failure that gives the cause.

    Args:
        conversation_id: The conversation's id, or the id of its only trace.
        traces: The spans of each trace, in order of time.
        prices: Prices each model call.
        earlier_tools: See `HistoryValidator`.
        agent_tools: The tools whose spans must have a nested agent's spans below them.
    """
    builder, trace_id = _ConversationBuilder(prices, earlier_tools, agent_tools), None
    try:
        for spans in traces:
            trace_id = spans[0].trace_id
            builder.add_trace(spans)
        reply = builder.build_reply()
    except UnusableTraceError as error:
        trace_id = error.trace_id or trace_id
        reply = Reply(failure=Failure(error.kind, f"trace {trace_id}: {error}"))
    reply = replace(reply, trace_id=trace_id, conversation_id=conversation_id)
    query = builder.first_query or UNKNOWN_QUERY
    return Turn("1", query, supplied=reply, history=builder.history)


class _ConversationBuilder:
    def __init__(
        self, prices: Prices, earlier_tools: Collection[str] | None, agent_tools: Collection[str]
    ) -> None:
        self._prices, self._agent_tools = prices, agent_tools
        self._final_results: dict[Node | None, str] = {}  # of the latest trace, by model span
        self._history_validator = completeness.HistoryValidator(earlier_tools)
        self._items: list[Event | Call] = []  # a call's result can arrive in a later trace
        self._pending_calls: dict[str | None, Call] = {}
        self._deferred_calls: list[Call] = []  # no trace so far has their tool span
        self._usages: list[tuple[Usage | None, list[str]]] = []  # with the model's names
        self._query = self._answer = ""  # the latest of each
        self._query_time_ns = 0
        self._last_model: Node | None = None
        self._reports_calls = True
        self._details: Json = {}
        self.first_query = ""
        self.history: tuple[Event, ...] = ()

    def add_trace(self, spans: list[Span]) -> None:
        """Add the trace's events. Raises UnusableTraceError."""
        nodes = build_nodes(spans)
        all_calls = match_calls(nodes, self._deferred_calls)
        calls = [call for call in all_calls if not completeness.is_output_call(call)]
        calls_by_node, runs = defaultdict[Node | None, list[Call]](list), defaultdict(list)
        for call in calls:
            calls_by_node[call.tool or call.model].append(call)
        for node in nodes:
            runs[node.run].append(node)
        self._final_results = completeness.find_final_results(nodes, calls)
        try:
            for run_nodes in _order_runs(runs):
                self._add_run(run_nodes, calls_by_node)
        finally:  # these causes are more specific than a missing message
            completeness.validate_content(nodes)
            completeness.validate_model_spans(nodes, calls, self._final_results)
            completeness.validate_nested_agents(nodes, self._agent_tools)
            self._history_validator.validate_trace(nodes, all_calls)
        self._deferred_calls = [call for call in self._deferred_calls if not call.tool]
        self._deferred_calls += completeness.list_calls_without_span(nodes, calls)
        if len(self._deferred_calls) > MAX_DEFERRED_CALLS:
            self._reject_deferred_calls()
        if not any(node.span.kind in ("model", "agent", "tool") for node in nodes):
            raise MissingSpansError("it has no agent, model or tool span")

    def build_reply(self) -> Reply:
        """Return the conversation's reply. Raises UnusableTraceError if it has no ending."""
        if (model := self._last_model) and model.span.error:
            raise AgentFailedError(f"{model.span} failed: {model.span.error[:500]}")
        self._reject_deferred_calls()
        if model and any(not call.is_hosted for m in model.outputs for call in m.calls):
            raise MissingSpansError(f"no model span follows the tool call in {model.span}")
        events = (
            ToolCalls((item.build_tool_call(),)) if isinstance(item, Call) else item
            for item in self._items
        )
        reply = build_conversation_reply(events)
        if not (self._answer.strip() and reply.text.strip()):
            return Reply(failure=Reply().get_empty_failure())
        models = {names[0] if names else None for _, names in self._usages}
        usages = [usage for usage, _ in self._usages if usage]
        return replace(
            reply,
            tool_calls=reply.tool_calls if self._reports_calls else None,
            model=models.pop() if len(models) == 1 else None,
            usage=sum(usages, Usage()) if 0 < len(usages) == len(self._usages) else None,
            cost=self._compute_cost(),
            details=self._details,
        )

    def _reject_deferred_calls(self) -> None:
        for call in self._deferred_calls:
            if span := call.model and call.model.span:
                message = f"{span} calls {call.request.name}, which has no span"
                raise MissingSpansError(message, span.trace_id)

    def _add_run(self, nodes: list[Node], calls_by_node: dict[Node | None, list[Call]]) -> None:
        """Add the events under one outermost agent or chain span, or those under none."""
        run, kinds = nodes[0].run, {node.span.kind for node in nodes}
        is_invocation = "model" in kinds or "agent" in kinds
        needs_query, start_index = True, len(self._items)
        if run and is_invocation:
            needs_query = not self._add_query(run.inputs, run.span.start_ns)
        for node in nodes:
            span = node.span
            if span.kind == "model":
                self._add_model_call(node, needs_query)
                needs_query = needs_query and not (run and node.inputs and not node.owner)
            elif span.kind == "retrieval":
                self._add_retrieval(node)
            for call in calls_by_node.get(node, ()):
                self._items.append(call)
                self._pending_calls[call.request.id] = call
            if span.kind == "model":
                self._add_results(node.outputs)
        if run and is_invocation:
            self._finish_run(run, kinds, start_index)
        if not self.first_query and (is_invocation or "tool" in kinds):
            raise NoContentError(f"no span has the user's message; {CAPTURE_HINT}")

    def _finish_run(self, run: Node, kinds: Collection[str], start_index: int) -> None:
        answer = get_answer(run) or self._final_results.get(self._last_model, "")
        if not run.has_model:
            self._usages.append((run.usage, conventions.get_model_names(run.span)))
            self._reports_calls &= "tool" in kinds
            answer = answer or conventions.get_raw_text(run.span, "output") or ""
            if not self.first_query and (query := conventions.get_raw_text(run.span, "input")):
                self.first_query = query
                self._items.insert(start_index, UserMessage(query))
        if answer:
            if answer.strip() != self._answer.strip():
                self._add_answer(answer, run.span.end_ns)
            self._last_model = None
        for index in reversed(range(start_index, len(self._items))):
            if isinstance(message := self._items[index], AssistantMessage):
                latency = max(0, run.span.end_ns - self._query_time_ns) / 1e9
                self._items[index] = replace(message, latency=latency)
                break

    def _add_model_call(self, node: Node, needs_query: bool) -> None:
        span = node.span
        if node.usage or not span.error:
            self._usages.append((node.usage, conventions.get_model_names(span)))
        history, current = split_history(node.inputs)
        self._add_results(current)
        if node.owner:
            return
        is_first_call = not any(message.role == "assistant" for message in current)
        is_retry = bool(self._last_model and self._last_model.span.error)
        # In a run, later prompts are the application's own unless they follow the last answer.
        follows_answer = bool(history and self._answer) and history[-1].text == self._answer
        if (is_first_call or not self.first_query) and (needs_query or follows_answer):
            if not (is_retry and _join_user_text(current) == self._query):
                start_ns = (node.run if node.run and needs_query else node).span.start_ns
                self._add_query(node.inputs, start_ns)
        self._last_model = node
        for message in node.outputs:
            if message.reasoning:
                self._items.append(Reasoning(message.reasoning))
            if message.text:
                self._add_answer(message.text, span.end_ns)

    def _add_query(self, messages: list[SpanMessage], start_ns: int) -> bool:
        """Add the last user message of `messages`, and return whether there is one."""
        history, current = split_history(messages)
        if not (query := _join_user_text(current)):
            return False
        if not self.first_query:
            self.first_query = query
            self.history = tuple(
                UserMessage(message.text)
                if message.is_from_user
                else AssistantMessage(message.text)
                for message in history
                if message.text and message.role in ("user", "assistant")
            )
        self._items.append(UserMessage(query))
        self._query, self._answer, self._query_time_ns = query, "", start_ns
        return True

    def _add_answer(self, text: str, end_ns: int) -> None:
        self._answer = text
        latency = max(0, end_ns - self._query_time_ns) / 1e9
        self._items.append(AssistantMessage(text, latency=latency))

    def _add_results(self, messages: list[SpanMessage]) -> None:
        for id, result in (result for message in messages for result in message.results):
            if call := self._pending_calls.pop(id, None) if id else None:
                call.result = result

    def _add_retrieval(self, node: Node) -> None:
        documents = conventions.get_documents(node.span)
        if documents is not None:
            self._items.append(Retrieval(tuple(documents)))
        elif not node.span.error:
            message = f"the documents of retrieval span {node.span.id} were not captured"
            self._details.setdefault(CONTEXTS_ERROR_KEY, message)

    def _compute_cost(self) -> Cost | None:
        """Price each call by its own model. One unpriced call leaves the total unknown."""
        costs = [self._prices.compute_cost(usage, *names) for usage, names in self._usages]
        known_costs = [cost for cost in costs if cost]
        if not 0 < len(known_costs) == len(costs):
            return None
        priced_as = ", ".join(dict.fromkeys(cost.priced_as for cost in known_costs))
        return Cost(sum((cost.usd for cost in known_costs), Decimal(0)), priced_as)


def _order_runs(runs: dict[Node | None, list[Node]]) -> list[list[Node]]:
    """Sort the runs by their first span that is part of the conversation."""
    relevant = ([n for n in nodes if n.span.kind != "other"] for nodes in runs.values())
    return sorted(filter(None, relevant), key=lambda nodes: nodes[0].span.start_ns)


def _join_user_text(messages: list[SpanMessage]) -> str:
    return "\n".join(message.text for message in messages if message.is_from_user and message.text)
