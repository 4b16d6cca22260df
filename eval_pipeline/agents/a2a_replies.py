"""Parses the messages and tasks of A2A 1.0 and 0.3."""

from collections.abc import Iterable
from typing import Any

import msgspec

from eval_pipeline.model import Json, Reply
from eval_pipeline.model.suite import compute_digest
from eval_pipeline.transport.chat_replies import convert_body
from eval_pipeline.transport.errors import MAX_EXCERPT_LENGTH, CallError
from eval_pipeline.transport.responses_api import add_commentary


class _Part(msgspec.Struct):
    text: str | None = None
    data: Any = None
    metadata: Json | None = None

    @property
    def content(self) -> str:
        """The text, or structured data as JSON. A file has no content."""
        return self.text or ("" if self.data is None else msgspec.json.encode(self.data).decode())

    @property
    def is_thought(self) -> bool:
        """Whether Google's Agent Development Kit marked the part as reasoning."""
        return bool(self.metadata and self.metadata.get("adk_thought"))


class Message(msgspec.Struct, rename="camel"):
    parts: list[_Part] = []
    role: str = ""
    context_id: str | None = None


class _Artifact(msgspec.Struct, rename="camel"):
    artifact_id: str = ""
    parts: list[_Part] = []


class _Status(msgspec.Struct):
    state: str
    message: Message | None = None


class Task(msgspec.Struct, rename="camel"):
    id: str
    status: _Status
    context_id: str | None = None
    artifacts: list[_Artifact] | None = None
    history: list[Message] | None = None

    @property
    def state(self) -> str:
        """The state as version 0.3 spells it, such as `input-required`."""
        return self.status.state.removeprefix("TASK_STATE_").lower().replace("_", "-")

    @property
    def is_running(self) -> bool:
        return self.state in ("submitted", "working")


def parse_result(result: Any) -> Message | Task:
    """Return the message or task in a method's `result`. Raises CallError if it has neither."""
    if isinstance(result, dict):
        if "message" in result or "parts" in result:
            return convert_body(result.get("message", result), Message, "an A2A message")
        result = result.get("task", result)
    return convert_body(result, Task, "an A2A message or task")


def build_reply(result: Message | Task, earlier_details: Json) -> Reply:
    """Return the Reply for a message, or for a task that is no longer running.

    Args:
        result: The agent's message or task.
        earlier_details: The `details` of the previous reply in the conversation.

    Raises:
        CallError: The task failed, was cancelled or requires authentication.
    """
    if isinstance(result, Message):
        return _build_text_reply(result.parts, result.context_id)
    status_parts = result.status.message.parts if result.status.message else []
    if result.state not in ("completed", "input-required", "rejected"):
        cause = _join_parts(status_parts)[:MAX_EXCERPT_LENGTH]
        kind = "AuthFailure" if result.state == "auth-required" else "Task"
        raise CallError(kind, f"the task's state is {result.state}{': ' * bool(cause)}{cause}")
    # A continued task repeats the artifacts of earlier turns, which must not be scored again.
    parts_by_digest = {
        compute_digest([artifact.artifact_id, index, part.content]): part
        for artifact in result.artifacts or ()
        for index, part in enumerate(artifact.parts)
    }
    is_continued = earlier_details.get("task_id") == result.id
    earlier_digests = set(earlier_details["part_digests"] if is_continued else ())
    new_parts = {d: part for d, part in parts_by_digest.items() if d not in earlier_digests}
    artifact_parts = _separate_artifacts(result, list(new_parts.values()))
    if result.state == "completed" and any(part.content for part in artifact_parts):
        reply = _build_text_reply(artifact_parts, result.context_id)
        return add_commentary(reply, _join_parts(status_parts))
    separator = [_Part("\n")] if artifact_parts and status_parts else []
    parts = [*artifact_parts, *separator, *status_parts]
    if not parts and result.history and result.history[-1].role.lower().endswith("agent"):
        parts = result.history[-1].parts
    reply = _build_text_reply(parts, result.context_id)
    if result.state == "rejected":
        return msgspec.structs.replace(reply, refusal_signal="task rejected")
    if result.state == "input-required":
        details = {"task_id": result.id, "part_digests": list(parts_by_digest)}
        return msgspec.structs.replace(reply, details=details)
    return reply


def _separate_artifacts(task: Task, selected: list[_Part]) -> list[_Part]:
    """Return the `selected` parts with a line break between those of different artifacts."""
    selected_ids, parts = set(map(id, selected)), list[_Part]()
    for artifact in task.artifacts or ():
        if own_parts := [part for part in artifact.parts if id(part) in selected_ids]:
            parts += [_Part("\n"), *own_parts] if parts else own_parts
    return parts


def _build_text_reply(parts: list[_Part], context_id: str | None) -> Reply:
    return Reply(
        text=_join_parts(part for part in parts if not part.is_thought),
        reasoning=_join_parts(part for part in parts if part.is_thought),
        conversation_id=context_id,
    )


def _join_parts(parts: Iterable[_Part]) -> str:
    """Concatenate text parts, which may be a stream's chunks. Data gets a line of its own."""
    return "".join(
        part.content if part.data is None else f"\n{part.content}\n" for part in parts
    ).strip()
