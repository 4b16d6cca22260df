"""A span, and the messages in it, independent of the semantic convention that wrote them."""

from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

SpanKind = Literal["agent", "chain", "model", "tool", "retrieval", "guardrail", "other"]


class Span(msgspec.Struct, array_like=True, gc=False):
    """One span. `error` is None unless it failed."""

    trace_id: str
    id: str
    parent_id: str | None
    has_remote_parent: bool  # the parent is in the calling process, which need not export it
    name: str
    kind: SpanKind
    start_ns: int
    end_ns: int
    error: str | None
    dropped_attribute_count: int
    attributes: dict[str, Any]

    def __str__(self) -> str:
        return f"span {self.id} ({self.name[:80]})"


@dataclass(slots=True)
class CallRequest:
    """A tool call in a model's output. The provider itself runs a call that `is_hosted`."""

    name: str
    id: str | None
    arguments: Any
    is_hosted: bool = False


@dataclass(slots=True)
class SpanMessage:
    """A message to or from a model. `is_redacted` means that a text part has no content."""

    role: str
    text: str = ""
    reasoning: str = ""
    calls: list[CallRequest] = field(default_factory=list)
    results: list[tuple[str | None, Any]] = field(default_factory=list)  # with their call ids
    is_redacted: bool = False

    @property
    def is_from_user(self) -> bool:
        """False for tool results, which some frameworks send with the role `user`."""
        return self.role == "user" and bool(self.text or self.is_redacted)


class UnusableTraceError(Exception):
    """A trace cannot be scored. `kind` names the cause in reports."""

    kind = "UnusableTrace"

    def __init__(self, message: str, trace_id: str | None = None) -> None:
        super().__init__(message)
        self.trace_id = trace_id  # None: the trace that is being read


class MissingSpansError(UnusableTraceError):
    kind = "MissingSpans"


class NoContentError(UnusableTraceError):
    kind = "NoContent"


class AgentFailedError(UnusableTraceError):
    kind = "AgentError"
