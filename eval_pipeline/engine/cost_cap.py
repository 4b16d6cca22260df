"""Validating a suite's cost cap, and pricing agent calls against it."""

import contextlib
from collections.abc import Iterator
from decimal import Decimal

from eval_pipeline.agents import Request
from eval_pipeline.analysis.cost_bounds import (
    BOUNDED_DRIVERS,
    compute_turn_bound,
    count_message_bytes,
)
from eval_pipeline.metrics import find_metric
from eval_pipeline.model import Agent, InputError, Json, Judge, Reply, Suite
from eval_pipeline.model.suite import RECORDED_DRIVER
from eval_pipeline.transport.prices import Prices, get_choice_count


def validate_cost_cap(suite: Suite, *, agents: bool = True) -> Iterator[str]:
    """Yield an error for each agent or judge without a price, if the suite has a cost cap."""
    if suite.controls.max_cost is None:
        return
    prices = Prices(suite.prices)
    hint = (
        "so a cost cap cannot be kept; price it under `eval_pipeline.prices` in the system config"
    )
    for agent in get_live_agents(suite) if agents else ():
        if not prices.find_price(agent.model):
            if agent.model:
                yield f"agent {agent.name}: model {agent.model} has no price, {hint}"
            elif agent.name not in suite.prices:
                yield f"agent {agent.name} names no model, {hint}, by the name {agent.name!r}"
    models = [("judge", *model) for model in _iter_judge_models(suite)]
    if agents and (simulator := suite.get_simulator()):
        models.append(("simulator", simulator, False))
    for role, judge, embedding in models:
        from eval_pipeline.judges import is_priced

        with contextlib.suppress(InputError, ValueError):  # judge validation reports these
            if not is_priced(judge, prices, embedding=embedding):
                yield f"{role} {judge.id}: model {judge.model} has no price, {hint}"


def get_concurrency_warnings(suite: Suite) -> list[str]:
    """Return a warning for each agent that the suite's cost cap limits to one call at a time."""
    if suite.controls.max_cost is None or suite.controls.concurrency == 1:
        return []
    prices = Prices(suite.prices)
    names = (a.name for a in get_live_agents(suite) if _get_max_call_cost(prices, a, {}) is None)
    return [
        f"the cost of a call to agent {name} has no known upper bound, so the cost cap allows one "
        "call at a time; for concurrent calls, set max_tokens_per_call in its price"
        for name in dict.fromkeys(names)
    ]


def get_max_turn_cost(request: Request) -> Decimal | None:
    """Return the cost that `request` cannot exceed. None if there is no cap or no such bound."""
    if request.calls.budget.cap is None:
        return None
    return _get_max_call_cost(request.calls.prices, request.agent, request.turn.request_params)


def _get_max_call_cost(prices: Prices, agent: Agent, turn_params: Json) -> Decimal | None:
    choice_count = get_choice_count(agent.settings.get("request_params", {}) | turn_params)
    request_count = choice_count if agent.driver in BOUNDED_DRIVERS else None
    return prices.get_max_call_cost(agent.model or agent.name, request_count=request_count)


def get_live_agents(suite: Suite) -> list[Agent]:
    """Return the agents that the suite calls, which excludes recorded replies."""
    return [agent for agent in suite.get_agents_in_use() if agent.driver != RECORDED_DRIVER]


def _iter_judge_models(suite: Suite) -> Iterator[tuple[Judge, bool]]:
    """Yield each model that the suite's metrics call, and whether it is an embedding model."""
    for id in suite.get_metric_ids():
        if (metric := find_metric(id, suite.panel)) and metric.judged:
            yield from ((judge, False) for judge in suite.panel.get_judges(id))
            if metric.embeds and suite.panel.embedding:
                yield suite.panel.embedding, True


def compute_turn_cost(request: Request, reply: Reply) -> Decimal | None:
    """Return the cost to charge to the cap, or None if `reply` reports no usage or cost."""
    agent, cost = request.agent, reply.cost
    if not cost and not agent.model and request.calls.budget.cap is not None:
        cost = request.calls.prices.compute_cost(reply.usage, agent.name)
    return cost.usd if cost else None


def compute_turn_reservation(request: Request) -> Decimal | None:
    """Return the cost to reserve for `request`, or None if there is no cap or no price."""
    if request.calls.budget.cap is None:
        return None
    history_sizes = list(map(count_message_bytes, request.messages()[:-1]))
    return compute_turn_bound(request.calls.prices, request.agent, request.turn, history_sizes)
