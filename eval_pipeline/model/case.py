"""Test cases: the queries sent to an agent, and the checks applied to its replies."""

from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace

from eval_pipeline.model.base import Frozen, Json
from eval_pipeline.model.events import Event, ToolCall
from eval_pipeline.model.transcript import Failure, Reply, Transcript

DEFAULT_METRIC_THRESHOLD = 0.5
DEFAULT_MAX_TURNS = 10
MAX_SIMULATED_MESSAGE_BYTES = 8000
_MIN_VARIANT_LENGTH = 4  # masking `ai` for `AI` would mask ordinary words
LATENCY_METRIC = "assert:latency"
NOT_CONTAINS_METRIC = "assert:not_contains"
WEIGHTED_METRICS = "assert:weighted", "custom:weighted"


class Check(Frozen, frozen=True):
    """A metric to apply, with its settings fully resolved.

    Attributes:
        metric: The metric's id, such as `assert:contains`.
        threshold: The lowest passing score. None means `DEFAULT_METRIC_THRESHOLD`.
        options: The metric's options.
    """

    metric: str
    threshold: float | None = None
    options: Json = {}
    problem: str | None = None  # validation error, if invalid data was accepted
    # For a reply without contexts. `omit` drops the check if they are None, and scores if empty.
    on_missing_contexts: Literal["error", "score", "omit"] = "error"

    def applies_to(self, reply: Reply | None) -> bool:
        """Whether the check has a result for `reply`, which is None if there was no reply."""
        return self.on_missing_contexts != "omit" or bool(reply and reply.contexts is not None)

    def list_forbidden_strings(self) -> list[str]:
        """Return the strings that this check forbids, itself or in a weighted component."""
        if self.problem:
            return []
        if self.metric in WEIGHTED_METRICS:
            components = (Check(c["metric"], None, c["options"]) for c in self.options["checks"])
            return [value for check in components for value in check.list_forbidden_strings()]
        if self.metric != NOT_CONTAINS_METRIC:
            return []
        values = list(self.options["values"])
        # Masking finds another letter case only in whole words, but `ignore_case` matches anywhere.
        for value, mode in zip(self.options["values"], self.options.get("modes", ()), strict=False):
            if mode == "ignore_case" and len(value) >= _MIN_VARIANT_LENGTH:
                values += value.lower(), value.upper(), value.capitalize()
        return values

    @property
    def passing_score(self) -> float:
        return DEFAULT_METRIC_THRESHOLD if self.threshold is None else self.threshold


class Expected(Frozen, frozen=True):
    """The references that metrics compare a reply with."""

    responses: tuple[str, ...] = ()  # matching any one is sufficient
    keywords: tuple[tuple[str, ...], ...] = ()  # all keywords of any one group must match
    contexts: tuple[str, ...] = ()
    tool_calls: tuple[tuple[tuple[ToolCall, ...], ...], ...] = ()  # [alternative][sequence]
    intent: str | None = None
    outcome: str | None = None
    phase_outcomes: dict[str, str] = {}  # by `analysis`, `execution` or `verification`
    proposal_status: Json | None = None


class Turn(Frozen, frozen=True):
    """One query of a case, with its checks and expected values."""

    id: str
    query: str
    checks: tuple[Check, ...] = ()
    expected: Expected = Expected()
    supplied: Reply | None = None  # the reply, contexts and tool calls written in the file
    attachments: tuple[str, ...] = ()
    request_params: Json = {}
    proposal_spec: Json | None = None
    verify_script: str | None = None
    description: str | None = None
    history: tuple[Event, ...] = ()  # earlier messages, sent before `query` and never scored
    # Overrides `supplied`. The keys count from "1", and are text since the fingerprint sorts them.
    supplied_by_repeat: dict[str, Reply] = {}

    def get_recorded_reply(self, repeat: int) -> Reply | Failure:
        """Return the reply that the file supplies for `repeat`, or why it has none to score."""
        replies = self.supplied_by_repeat
        reply = replies.get(str(repeat)) if replies else self.supplied
        if reply is None and replies:
            return Failure("NotRecorded", f"the case has no recorded reply for repeat {repeat}")
        reply = reply or Reply()
        return reply.failure or replace(reply, recorded=True)


class Simulation(Frozen, frozen=True):
    """A simulated user, who pursues `goal` for at most `max_turns` messages."""

    goal: str
    persona: str = ""
    max_turns: int = DEFAULT_MAX_TURNS


class Case(Frozen, frozen=True):
    """A conversation of one or more turns. `checks` apply to the whole of it."""

    id: str
    turns: tuple[Turn, ...]
    checks: tuple[Check, ...] = ()
    tags: tuple[str, ...] = ()
    description: str | None = None
    metadata: Json = {}
    agents: tuple[str, ...] | None = None  # None: the suite's default agents
    setup_script: str | None = None
    cleanup_script: str | None = None
    skip_on_failure: bool = False
    simulation: Simulation | None = None  # the only turn's `query`, if any, is the first message
    required: bool = False  # the suite cannot pass unless this case does

    def iter_checks(self) -> Iterator[tuple[int | None, Check]]:
        """Yield each check with its turn index, which is None for a conversation-level check."""
        for index, turn in enumerate(self.turns):
            for check in turn.checks:
                yield index, check
        for check in self.checks:
            yield None, check

    def iter_applicable_checks(
        self, transcript: Transcript | None
    ) -> Iterator[tuple[int | None, Check]]:
        """Yield the checks that have a result for `transcript`, which is None if not sent."""
        replies = transcript.replies if transcript else ()
        for index, turn in enumerate(self.turns):
            reply = replies[index] if index < len(replies) else None
            for check in turn.checks:
                if check.applies_to(reply):
                    yield index, check
        for check in self.checks:
            yield None, check

    def get_turn(self, index: int | None) -> Turn | None:
        return None if index is None else self.turns[index]

    def get_turn_id(self, index: int | None) -> str | None:
        return None if index is None else self.turns[index].id

    @property
    def is_planned(self) -> bool:
        return bool(self.checks) or any(turn.checks for turn in self.turns)

    @property
    def has_scripts(self) -> bool:
        verifies = any(turn.verify_script for turn in self.turns)
        return bool(self.setup_script or self.cleanup_script or verifies)

    @property
    def is_timed(self) -> bool:
        return any(check.metric == LATENCY_METRIC for _, check in self.iter_checks())
