"""Running a conversation between a simulated user and the agent."""

from collections.abc import Awaitable, Callable, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from eval_pipeline.agents import Request
from eval_pipeline.model import Cost, Failure, Reply, Turn, Usage
from eval_pipeline.model.conversation import (
    build_conversation_reply,
    iter_turn_events,
    split_exchanges,
)
from eval_pipeline.model.events import Event, UserMessage
from eval_pipeline.model.transcript import (
    ENDED_BY_ERROR,
    ENDED_BY_MAX_TURNS,
    ENDED_BY_USER,
    SIMULATOR_FAILURE,
)

if TYPE_CHECKING:
    from eval_pipeline.simulators.user import UserSimulator


class SimulationResult(NamedTuple):
    """A conversation, and the simulator's tokens and cost. `reply` is None if nothing was sent."""

    reply: Reply | None
    failure: Failure | None
    usage: Usage | None = None
    cost: Decimal | None = None


async def run_simulation(
    first_request: Request,
    simulator: UserSimulator,
    call_agent: Callable[[Request], Awaitable[Reply | Failure]],
    earlier_reply: Reply | None = None,
) -> SimulationResult:
    """Alternate between `simulator` and `call_agent` until the conversation ends.

    `first_request` has the case's only turn. Each request to the agent has a copy of the case whose
    turns are the messages so far, so a driver sends it like an authored conversation.
    `earlier_reply` is an interrupted conversation to continue.
    """
    from eval_pipeline.judges.meter import UsageMeter

    case, authored_turn, meter = first_request.case, first_request.turn, UsageMeter()
    assert case.simulation, "the case has a simulated user"
    if failure := simulator.get_circuit_failure():
        return SimulationResult(earlier_reply, failure)
    events = list(earlier_reply.events if earlier_reply else ())
    next_query = authored_turn.query
    if events:
        unanswered = events.pop() if isinstance(events[-1], UserMessage) else None
        next_query = unanswered.text if isinstance(unanswered, UserMessage) else ""
    exchanges = split_exchanges(events)
    turns = [_build_turn(authored_turn, index, text) for index, (text, _) in enumerate(exchanges)]
    replies = [reply for _, reply in exchanges]
    billed_replies = [earlier_reply] if earlier_reply and exchanges else []
    end_reason, has_called_simulator = ENDED_BY_MAX_TURNS, False
    while end_reason == ENDED_BY_MAX_TURNS and len(turns) < case.simulation.max_turns:
        query, next_query = next_query, ""
        if not query.strip():
            has_called_simulator = True
            message = await simulator.generate_message(
                case.simulation, [*authored_turn.history, *events], meter
            )
            if message is None or isinstance(message, Failure):
                end_reason, failure = ENDED_BY_USER, message
                break
            query, end_reason = message.text, ENDED_BY_USER if message.is_last else end_reason
        turns.append(_build_turn(authored_turn, len(turns), query))
        answer = await call_agent(
            replace(
                first_request,
                case=replace(case, turns=tuple(turns)),
                turn=turns[-1],
                replies=tuple(replies),
            )
        )
        if isinstance(answer, Failure):
            events.append(UserMessage(query))
            failure = answer
            break
        replies.append(reply := answer.separate_reasoning())
        billed_replies.append(reply)
        events += iter_turn_events(query, reply)
        if reply.is_reasoning_only:
            failure = reply.get_empty_failure()
            break
    if not (events or failure):
        failure = Failure(SIMULATOR_FAILURE, "the simulated user ended before sending a message")
    summary = _summarise_replies(events, billed_replies, ENDED_BY_ERROR if failure else end_reason)
    usage, cost = (meter.usage, meter.cost) if has_called_simulator else (None, None)
    return SimulationResult(summary if events else None, failure, usage, cost)


def _build_turn(authored_turn: Turn, index: int, query: str) -> Turn:
    turn = replace(authored_turn, query=query)
    return replace(turn, id=str(index + 1), history=()) if index else turn


def _summarise_replies(events: Sequence[Event], replies: Sequence[Reply], end_reason: str) -> Reply:
    """Usage and cost are None unless every reply has them, since a partial sum would understate."""
    summary = replace(build_conversation_reply(events), end_reason=end_reason)
    if not replies:
        return summary
    last = replies[-1]
    usages = [reply.usage for reply in replies if reply.usage]
    costs = [reply.cost for reply in replies if reply.cost]
    has_tool_calls = any(reply.tool_calls is not None for reply in replies)
    return replace(
        summary,
        tool_calls=summary.tool_calls if has_tool_calls else None,
        conversation_id=last.conversation_id,
        model=last.model,
        usage=sum(usages, Usage()) if len(usages) == len(replies) else None,
        cost=Cost(sum((cost.usd for cost in costs), Decimal(0)), costs[-1].priced_as)
        if len(costs) == len(replies)
        else None,
        details=last.details,
        state=next((reply.state for reply in reversed(replies) if reply.state is not None), None),
        trace_id=last.trace_id,
    )
