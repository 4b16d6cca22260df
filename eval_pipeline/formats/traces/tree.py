"""Arranges one trace's spans as a tree, and removes the spans that repeat another's work."""

from collections import defaultdict
from dataclasses import dataclass, field

from eval_pipeline.formats.traces import conventions
from eval_pipeline.formats.traces.span import MissingSpansError, Span, SpanMessage
from eval_pipeline.model import Usage

_KIND_ORDER = {"model": 0, "tool": 1}  # for spans with equal times


@dataclass(slots=True, eq=False)
class Node:
    """A span in its trace.

    Attributes:
        run: The outermost agent or chain span above or at this one.
        agent: The nearest agent span above this one, within `owner`.
        owner: The nearest tool, retrieval or guardrail span above this one. The user does not see
            the messages of a span that has an owner.
        wrapper: The nearest model span above this one, within `owner`.
        has_model: Whether a model span is below this one.
    """

    span: Span
    parent: Node | None = None
    run: Node | None = None
    agent: Node | None = None
    owner: Node | None = None
    wrapper: Node | None = None
    has_model: bool = False
    inputs: list[SpanMessage] = field(default_factory=list)
    outputs: list[SpanMessage] = field(default_factory=list)
    usage: Usage | None = None


def build_nodes(spans: list[Span]) -> list[Node]:
    """Return a node for each distinct operation in the trace `spans`, in order of start time.

    Raises:
        MissingSpansError: A span's parent is not in `spans`.
        NoContentError: A span's messages are truncated.
    """
    nodes = _link_spans(sorted(spans, key=_get_sort_key))
    for node in nodes:
        if node.span.kind in ("model", "agent") or node.run is node:
            node.inputs = conventions.get_messages(node.span, "input")
            node.outputs = conventions.get_messages(node.span, "output")
            node.usage = conventions.get_usage(node.span)
    duplicates = _find_duplicate_models(nodes) | set(filter(_is_duplicate_tool, nodes))
    nodes = [node for node in nodes if node not in duplicates]
    return sorted(nodes, key=lambda node: _get_sort_key(node.span))


def _get_sort_key(span: Span) -> tuple[int, int, int, str]:
    return span.start_ns, _KIND_ORDER.get(span.kind, 2), span.end_ns, span.id


def _link_spans(spans: list[Span]) -> list[Node]:
    """Return the nodes with each parent before its children."""
    ids, children = {span.id for span in spans}, defaultdict[str, list[Span]](list)
    has_root, nodes = any(span.parent_id is None for span in spans), []
    for span in spans:
        if span.parent_id in ids:
            children[span.parent_id].append(span)
        elif span.parent_id is None or (span.has_remote_parent and not has_root):
            nodes.append(_build_node(span, None))
        else:
            raise MissingSpansError(f"span {span.parent_id}, the parent of {span}, is missing")
    for node in nodes:  # grows during the loop
        nodes += [_build_node(span, node) for span in children.pop(node.span.id, ())]
    if children:
        raise MissingSpansError(f"the ancestors of span {min(children)} form a cycle with no root")
    for node in reversed(nodes):
        if node.parent and (node.has_model or node.span.kind == "model"):
            node.parent.has_model = True
    return nodes


def _build_node(span: Span, parent: Node | None) -> Node:
    node = Node(span, parent)
    if parent:
        node.run, kind = parent.run, parent.span.kind
        if kind in ("tool", "retrieval", "guardrail"):
            node.owner = parent
        else:
            node.owner = parent.owner
            node.agent = parent if kind == "agent" else parent.agent
            node.wrapper = parent if kind == "model" else parent.wrapper
    if not node.run and not node.owner and span.kind in ("agent", "chain"):
        node.run = node
    return node


def _find_duplicate_models(nodes: list[Node]) -> set[Node]:
    """A framework and its client library can each write a span for one model call."""
    inner_nodes, duplicates = defaultdict[Node, list[Node]](list), set[Node]()
    for node in reversed(nodes):
        if node.span.kind != "model":
            continue
        kept = inner_nodes.pop(node, [])
        answered = [inner for inner in kept if not inner.span.error]
        if len(answered) > 1 and all(inner.outputs for inner in answered):
            duplicates.add(node)
        else:
            if len(answered) == 1 and not node.outputs:
                node.inputs, node.outputs = answered[0].inputs, answered[0].outputs
            if usages := [inner.usage for inner in kept if inner.usage]:
                node.usage = node.usage or sum(usages, Usage())
            duplicates.update(kept)
            kept = [node]
        if node.wrapper:
            inner_nodes[node.wrapper] += kept
    return duplicates


def _is_duplicate_tool(node: Node) -> bool:
    """A tool's client and server, or two instrumentations, can each write a span for one call."""
    span, owner = node.span, node.owner
    if span.kind != "tool" or not owner or owner.span.kind != "tool" or node.agent:
        return False
    ids = {conventions.get_call_id(span), conventions.get_call_id(owner.span)} - {None}
    return conventions.get_tool_name(span) == conventions.get_tool_name(owner.span) and len(ids) < 2
