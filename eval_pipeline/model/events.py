"""The ordered events of a conversation: messages, reasoning, tool calls and retrievals."""

from datetime import datetime
from typing import Any

from eval_pipeline.model.base import Frozen


class ToolCall(Frozen, frozen=True):
    """A call to the tool `name`, with its `result` or `error` if the agent reported one."""

    name: str
    arguments: Any = {}
    result: Any = None
    error: Any = None
    id: str | None = None
    parent_id: str | None = None  # the `id` of the call during which this one was made
    started_at: datetime | None = None
    finished_at: datetime | None = None


class SystemMessage(Frozen, frozen=True, tag="system_message"):
    """Instructions to the agent, which its user does not see."""

    text: str


class UserMessage(Frozen, frozen=True, tag="user_message"):
    """A message from a real or simulated user, as sent."""

    text: str


class AssistantMessage(Frozen, frozen=True, tag="assistant_message"):
    """A message from the agent. The fields mean the same as those of `Reply`."""

    text: str
    raw_text: str = ""
    stop_reason: str | None = None
    refusal_signal: str | None = None
    latency: float | None = None

    @property
    def received_text(self) -> str:
        """The text as the caller received it, with any inline reasoning."""
        return self.raw_text or self.text


class Reasoning(Frozen, frozen=True, tag="reasoning"):
    """The agent's reasoning. It is displayed, never scored."""

    text: str


class ToolCalls(Frozen, frozen=True, tag="tool_calls"):
    """One sequence of tool calls, with their results."""

    calls: tuple[ToolCall, ...]


class Retrieval(Frozen, frozen=True, tag="retrieval"):
    """Passages that the agent retrieved."""

    contexts: tuple[str, ...]


Event = SystemMessage | UserMessage | AssistantMessage | Reasoning | ToolCalls | Retrieval
