"""The request that a driver receives, and the registry of drivers by name."""

import functools
from collections.abc import Awaitable, Callable

import msgspec
from msgspec.structs import replace

from eval_pipeline.agents.history import build_chat_history
from eval_pipeline.model import Agent, Case, InputError, Json, Reply, Turn
from eval_pipeline.model.registry import Registry
from eval_pipeline.transport.secrets import resolve_credential, reveal
from eval_pipeline.transport.session import CallSession
from eval_pipeline.transport.trace_context import TraceContext


class Request(msgspec.Struct, frozen=True):
    """One turn for a driver to send to an agent.

    Attributes:
        agent: The agent's endpoint and settings.
        case: The conversation that contains the turn.
        turn: The turn to send.
        replies: The replies to the earlier turns of this conversation.
        index: The index of the case in its suite.
        calls: Makes calls under the evaluation's rate limits, timeouts and retries.
    """

    agent: Agent
    case: Case
    turn: Turn
    replies: tuple[Reply, ...]
    index: int
    calls: CallSession

    @property
    def ceiling(self) -> float | None:
        """The turn's latency ceiling in seconds, or None. Pass it to the methods of `calls`."""
        for check in self.turn.checks:
            if check.metric == "assert:latency" and not check.problem:
                return float(check.options["max_ms"]) / 1000
        return None

    def messages(self, *, with_history: bool = True) -> list[Json]:
        """Return the conversation as OpenAI chat messages, ending with this query.

        With `with_history`, they start with the messages that the case supplies. Those may be
        system or tool messages, or tool calls whose `content` is None.
        """
        history = self.case.turns[0].history if with_history else ()
        messages = build_chat_history(history) if history else []
        for turn, reply in zip(self.case.turns, self.replies, strict=False):
            messages.append({"role": "user", "content": turn.query})
            messages.append({"role": "assistant", "content": reply.text})
        return [*messages, {"role": "user", "content": self.turn.query}]


Driver = Callable[[Request], Awaitable[Reply]]

_BUILT_IN = {
    "chat": ("openai", "anthropic", "openai_responses"),
    "a2a": ("a2a",),
    "recorded": ("recorded",),
    "lightspeed": ("query", "streaming", "infer", "responses"),
    "agentic_run": ("agentic_run",),
    "function": ("function",),
    "templated": ("http",),
}
_DRIVERS: Registry[Driver] = Registry(
    "eval_pipeline.drivers",
    {
        name: f"eval_pipeline.agents.{module}"
        for module, names in _BUILT_IN.items()
        for name in names
    },
)


_CHECKS: dict[str, Callable[[Agent], None] | None] = {}


def driver(
    name: str, *, check: Callable[[Agent], None] | None = None
) -> Callable[[Driver], Driver]:
    """Register a driver: an async function that takes a Request and returns a Reply.

    Args:
        name: The agent `type` that selects the driver.
        check: Called with the agent before any call. It raises InputError if the agent cannot be
            used.

    Returns:
        A decorator that registers the function and returns it unchanged.

    Raises:
        CallError: Raised by the registered function, not by `driver`, if there is no usable reply.
    """

    def register_driver(function: Driver) -> Driver:
        is_local = name in ("recorded", "function")
        _DRIVERS.entries[name] = function if is_local else _add_trace_context(function)
        _CHECKS[name] = check
        return function

    return register_driver


def _add_trace_context(function: Driver) -> Driver:
    """Make a conversation's HTTP requests share one trace id, and store it on each reply."""

    @functools.wraps(function)
    async def call_with_trace(request: Request) -> Reply:
        with TraceContext(request.replies[-1].trace_id if request.replies else None) as trace:
            reply = await function(request)
        return reply if reply.trace_id else replace(reply, trace_id=trace.trace_id)

    return call_with_trace


def find_driver(name: str) -> Driver:
    """Return the driver called `name`. Raises InputError if there is none."""
    if function := _DRIVERS.find(name):
        return function
    driver_names = ", ".join(sorted({*_DRIVERS.modules, *_DRIVERS.entries}))
    raise InputError(f"unknown agent driver {name!r}; the drivers are {driver_names}")


def check_agent(agent: Agent) -> None:
    """Raise InputError if the driver, secrets or settings of `agent` would fail every call."""
    find_driver(agent.driver)
    reveal(agent.settings)
    for credential in agent.endpoint.credentials if agent.endpoint else ():
        resolve_credential(credential)
    if check := _CHECKS[agent.driver]:
        check(agent)
