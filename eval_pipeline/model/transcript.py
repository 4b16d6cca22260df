"""Transcripts: an agent's replies and tool calls in one trial."""

from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

from msgspec.structs import force_setattr, replace

from eval_pipeline.model.base import Frozen, Json
from eval_pipeline.model.endpoint import Cost, Usage
from eval_pipeline.model.events import AssistantMessage, Event
from eval_pipeline.model.events import ToolCall as ToolCall
from eval_pipeline.model.reasoning import join_reasoning, split_reasoning

CREDENTIAL_MARK = "[credential removed]"
"""Replaces a configured credential that a service echoed in its response."""

SIMULATOR_FAILURE = "Simulator"
"""The `Failure.kind` of a simulated user's fault."""
ENDED_BY_USER, ENDED_BY_MAX_TURNS, ENDED_BY_ERROR = "user_ended", "max_turns", "error"


class Trial(NamedTuple):
    """One agent on one case, once. Repeats count from 1."""

    agent: str
    repeat: int
    case: str


class Failure(Frozen, frozen=True, tag=True):
    """Why there is no reply or no score.

    An `unusable` reply is the agent's fault: it fails the case and is never tried again.
    Any other failure leaves the case unknown.
    """

    kind: str
    message: str
    unusable: bool = False

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


class Reply(Frozen, frozen=True):
    """The agent's answer to one turn. Times are in seconds; None means not reported.

    A simulated or recorded conversation is one turn. Its Reply has `events`, which the other
    fields summarise: see `build_conversation_reply`.
    """

    text: str = ""
    contexts: tuple[str, ...] | None = None
    tool_calls: tuple[tuple[ToolCall, ...], ...] | None = None  # sequences of calls
    conversation_id: str | None = None
    model: str | None = None
    usage: Usage | None = None
    cost: Cost | None = None
    stop_reason: str | None = None
    refusal_signal: str | None = None  # the protocol field that marked it as blocked or refused
    latency: float | None = None  # of the attempt that answered
    time_to_first_token: float | None = None
    streaming_duration: float | None = None
    tokens_per_second: float | None = None
    recorded: bool = False  # supplied with the cases, not fetched
    details: Json = {}  # anything particular to the driver, such as `proposal_status`
    reasoning: str = ""  # from reasoning fields and from the text; displayed, never scored
    raw_text: str = ""  # the text before reasoning was split from it; empty if it had none
    state: Json | None = None  # of the system under test, after this reply
    trace_id: str | None = None
    events: tuple[Event, ...] = ()  # of a whole conversation, in order; empty for a single reply
    end_reason: str | None = None  # of a simulated conversation: `user_ended`, `max_turns`, `error`
    failure: Failure | None = None  # why a supplied reply cannot be scored

    @property
    def assistant_messages(self) -> tuple[AssistantMessage | Reply, ...]:
        """Every message from the agent: those in `events`, or else this reply itself."""
        if not self.events:
            return (self,)
        return tuple([event for event in self.events if isinstance(event, AssistantMessage)])

    @property
    def received_text(self) -> str:
        """The text as the caller received it: with inline reasoning, without reasoning fields."""
        return self.raw_text or self.text

    @property
    def truncated(self) -> bool:
        return self.stop_reason == "max_tokens"

    @property
    def is_reasoning_only(self) -> bool:
        """Whether the model reasoned and then gave no answer, tool call or refusal."""
        return bool(self.reasoning or self.raw_text) and not (
            self.text.strip() or self.tool_calls or self.refusal_signal
        )

    def get_empty_failure(self) -> Failure:
        """Return the failure for this reply, given that it has no answer."""
        description = "has reasoning but no answer" if self.is_reasoning_only else "has no text"
        cause = "; it reached the token limit first" if self.truncated else ""
        return Failure("EmptyReply", f"the reply {description}{cause}", unusable=True)

    def separate_reasoning(self) -> Reply:
        """Return this reply with inline reasoning moved from `text` to `reasoning`. Idempotent."""
        if self.raw_text:
            return self
        answer, inline = split_reasoning(self.text)
        if answer == self.text:
            return self
        reasoning = join_reasoning(self.reasoning, inline)
        return replace(self, text=answer, reasoning=reasoning, raw_text=self.text)


class DiscardedReply(Frozen, frozen=True):
    """The tokens and cost of a reply that was repeated or rejected, or that a resume replaced."""

    usage: Usage | None = None
    cost: Cost | None = None


class Transcript(Frozen, frozen=True, tag=True):
    """One trial's replies, in turn order, and why any turn after them has none.

    Reasoning is split from each reply on construction and on decoding, so `Reply.text` is the
    answer alone whether the reply is live, recorded or stored by an earlier version.
    """

    id: str
    trial: Trial
    started_at: datetime
    replies: tuple[Reply, ...] = ()
    failure: Failure | None = None
    skipped: str | None = None  # why the rest of the conversation was left out
    verifications: dict[str, int | Failure] = {}  # a verify script's exit code, by turn id
    simulator_usage: Usage | None = None  # None if no simulator was called
    simulator_cost: Decimal | None = None  # in US dollars; None if any call was unpriced
    discarded_replies: tuple[DiscardedReply, ...] = ()

    def __post_init__(self) -> None:
        force_setattr(self, "replies", tuple(map(Reply.separate_reasoning, self.replies)))

    def list_billed_replies(self) -> list[Reply | DiscardedReply]:
        """Return what the agent was paid for in this trial, over all attempts."""
        replies = [r for r in self.replies if r.assistant_messages and not r.recorded]
        return [*self.discarded_replies, *replies]

    @property
    def complete(self) -> bool:
        """Whether the trial is final, so that a resume does not run it again."""
        if self.failure:
            return self.failure.unusable
        has_verification_error = any(
            isinstance(outcome, Failure) for outcome in self.verifications.values()
        )
        return not has_verification_error and not self.skipped
