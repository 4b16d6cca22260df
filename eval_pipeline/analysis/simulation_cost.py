"""The sizes of a simulated conversation before it is held, for estimates and cost bounds."""

from collections.abc import Iterator
from decimal import Decimal

from msgspec.structs import replace

from eval_pipeline.analysis.cost_bounds import iter_turn_bounds
from eval_pipeline.model import Agent, Case, Judge, Usage
from eval_pipeline.model.case import MAX_SIMULATED_MESSAGE_BYTES
from eval_pipeline.transport.prices import Prices

TYPICAL_MESSAGE_BYTES = 160
_TYPICAL_MESSAGE_TOKENS = 40
_TYPICAL_EXCHANGE_TOKENS = 350  # a user message, a reply and their tags
_INSTRUCTION_TOKENS = 250


def expand_simulation(case: Case, message_bytes: int) -> Case:
    """Return `case` with `max_turns` turns, whose generated queries have `message_bytes` bytes."""
    if not case.simulation:
        return case
    first = case.turns[0]
    generated = replace(first, query="x" * message_bytes, checks=(), history=())
    first = first if first.query else replace(first, query=generated.query)
    return replace(case, turns=(first, *[generated] * (case.simulation.max_turns - 1)))


def iter_simulator_usage(case: Case) -> Iterator[Usage]:
    """Yield the typical tokens of each simulator call, if the conversation reaches `max_turns`."""
    if simulation := case.simulation:
        fixed_tokens = _INSTRUCTION_TOKENS + len(simulation.goal + simulation.persona) // 4
        for index in range(bool(case.turns[0].query), simulation.max_turns):
            yield Usage(fixed_tokens + index * _TYPICAL_EXCHANGE_TOKENS, _TYPICAL_MESSAGE_TOKENS)


def iter_agent_bounds(prices: Prices, agent: Agent, case: Case) -> Iterator[Decimal]:
    """Yield the cost bound of each agent call, including those in a simulated conversation."""
    return iter_turn_bounds(prices, agent, expand_simulation(case, MAX_SIMULATED_MESSAGE_BYTES))


def iter_conversation_costs(
    prices: Prices, agent: Agent, case: Case, simulator: Judge | None
) -> Iterator[Decimal]:
    """Yield the amounts, in USD, to reserve under a cost cap before a conversation starts.

    Args:
        prices: The price table.
        agent: The agent that answers.
        case: The conversation.
        simulator: The model that writes the user's messages, if `case` is simulated.
    """
    yield from iter_agent_bounds(prices, agent, case)
    if simulator and case.simulation:
        from eval_pipeline.judges.routes import resolve_route

        route = resolve_route(simulator)
        for usage in iter_simulator_usage(case):
            yield route.compute_cost(prices, usage) or Decimal(0)
