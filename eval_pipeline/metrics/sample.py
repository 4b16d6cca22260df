"""The input of a metric function."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from eval_pipeline.model import Case, Check, Json, Reply, Transcript, Turn
from eval_pipeline.model.conversation import (
    convert_to_chat_messages,
    iter_turn_events,
    split_exchanges,
)
from eval_pipeline.model.events import Event
from eval_pipeline.transport.secrets import reveal

if TYPE_CHECKING:
    from eval_pipeline.judges import JudgeSession

# An alias is evaluated lazily, so `inspect.signature(Sample)` needs no import of `judges`.
type OptionalJudgeSession = JudgeSession | None


class Sample(msgspec.Struct, frozen=True):
    """The turn to score, or the whole conversation if `index` is None.

    Attributes:
        case: The case, with all its turns and expectations.
        transcript: The agent's replies to the case.
        index: The index of the turn, or None for a conversation metric.
        check: The metric's id, threshold and options.
        reference: The expected response being compared. If a turn has several, each is tried.
        session: The judge's session, if the metric is `judged`.
    """

    case: Case
    transcript: Transcript
    index: int | None
    check: Check
    reference: str | None = None
    session: OptionalJudgeSession = None

    @property
    def options(self) -> Json:
        """The check's options, with secrets revealed."""
        options: Json = self.check.options
        return reveal(options) if dict in map(type, options.values()) else options

    @property
    def turn(self) -> Turn:
        """The turn being scored; the last one for a conversation metric."""
        return self.case.turns[-1 if self.index is None else self.index]

    @property
    def turn_id(self) -> str | None:
        """The id of the turn being scored, or None for a conversation metric."""
        return self.case.get_turn_id(self.index)

    @property
    def reply(self) -> Reply:
        """The agent's reply to `turn`."""
        return self.transcript.replies[-1 if self.index is None else self.index]

    @property
    def query(self) -> str:
        """The text that was sent to the agent in `turn`.

        In a simulated or recorded conversation, it is the user message that `response` answers.
        """
        for query, reply in reversed(split_exchanges(self.reply.events)):
            if reply.text or reply.refusal_signal:
                return query
        return self.turn.query

    @property
    def response(self) -> str:
        """The text of `reply`."""
        return self.reply.text

    @property
    def exchanges(self) -> list[tuple[Turn, Reply]]:
        """The turns being scored, each with its reply.

        For a conversation metric, a simulated or recorded conversation has one for each user
        message.
        """
        if self.index is not None:
            turn = replace(self.turn, query=self.query) if self.reply.events else self.turn
            return [(turn, self.reply)]
        exchanges = []
        for turn, reply in zip(self.case.turns, self.transcript.replies, strict=True):
            parts = split_exchanges(reply.events)
            if reply.tool_calls is None:  # unreported calls must not appear as no calls
                parts = [(query, replace(part, tool_calls=None)) for query, part in parts]
            *earlier, (query, last) = parts or [(turn.query, reply)]
            exchanges += [(Turn(turn.id, text), answer) for text, answer in earlier]
            exchanges.append((replace(turn, query=query), last))
        return exchanges

    @property
    def events(self) -> list[Event]:
        """The conversation's events in order, from its history to the end of `turn`."""
        count = None if self.index is None else self.index + 1
        events: list[Event] = []
        for turn, reply in zip(self.case.turns[:count], self.transcript.replies, strict=False):
            events += *turn.history, *iter_turn_events(turn.query, reply)
        return events

    @property
    def messages(self) -> list[Json]:
        """`events` as OpenAI chat messages, with tool calls and without reasoning."""
        return convert_to_chat_messages(self.events)

    @property
    def judge(self) -> JudgeSession:
        """The judge that scores this sample. Available only if the metric is declared `judged`."""
        assert self.session, "declare the metric with judged=True"
        return self.session

    def find_missing_fields(self, fields: Iterable[str]) -> list[str]:
        """Return the names in `fields` whose value is missing from this sample."""
        turn, reply = self.turn, self.reply
        if self.check.on_missing_contexts != "error":
            fields = (field for field in fields if field != "contexts")
        return [field for field in fields if not FIELD_PREDICATES[field](turn, reply)]


FIELD_PREDICATES: dict[str, Callable[[Turn, Reply], object]] = {
    "response": lambda _, reply: reply.text.strip() or not reply.recorded,
    "contexts": lambda _, reply: reply.contexts,
    "tool_calls": lambda _, reply: reply.tool_calls is not None or not reply.recorded,
    "expected_response": lambda turn, _: turn.expected.responses,
    "expected_keywords": lambda turn, _: turn.expected.keywords,
    "expected_contexts": lambda turn, _: turn.expected.contexts,
    "expected_tool_calls": lambda turn, _: turn.expected.tool_calls,
    "expected_intent": lambda turn, _: turn.expected.intent,
    "expected_outcome": lambda turn, _: turn.expected.outcome,
    "expected_proposal_status": lambda turn, _: turn.expected.proposal_status,
    "verify_script": lambda turn, reply: turn.verify_script or reply.recorded,
}
"""The fields that a metric can require, each with a predicate for whether it is present."""

AGENT_FIELDS = frozenset({"response", "contexts", "tool_calls"})
