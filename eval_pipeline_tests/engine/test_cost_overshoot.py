"""Spending exceeds the cost cap by at most one call's cost."""

import asyncio
import contextlib
from decimal import Decimal
from pathlib import Path

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eval_pipeline import Reply, Usage, evaluate
from eval_pipeline.model import Price
from eval_pipeline.transport.budget import Budget
from eval_pipeline.transport.errors import Stopped
from eval_pipeline.transport.prices import Prices
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.server import make_openai_reply
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite

EXPENSIVE_CALL_USD = 0.2501  # 100,000 input and 10 output tokens of gpt-4o


def raise_usage_after(server, call_count, get_reply):
    async def handle_request(request):
        token_count = 60 if len(server.requests) <= call_count else 100_000
        await asyncio.sleep(0.005)
        return get_reply(request) | {
            "usage": {"prompt_tokens": token_count, "completion_tokens": 10}
        }

    server.handler = handle_request


@pytest.mark.parametrize(("cap", "is_concurrent"), [(1, False), (10, True)])
def test_chat_agent_whose_usage_jumps(server, cap, is_concurrent):
    raise_usage_after(server, 64, lambda request: make_openai_reply(request.query, "gpt-4o"))
    suite = write_evalsuite(server.url, make_echo_cases(300), route={"modelId": "gpt-4o"})
    result = cli("run", suite, "--max-cost", cap, "--json").json
    assert result["verdict"] == "inconclusive"
    assert cap / 2 < result["cost_usd"] <= cap + EXPENSIVE_CALL_USD
    assert (server.max_in_flight > 1) == is_concurrent


def test_judge_whose_usage_jumps(server, make_judged_command):
    command = make_judged_command(200, lambda model, n: 1.0, judges=["gpt-4o"])
    get_reply = server.handler

    def get_openai_reply(request):
        reply = get_reply(request)
        return make_openai_reply(reply, "gpt-4o") if isinstance(reply, str) else reply

    raise_usage_after(server, 64, get_openai_reply)
    assert 0.5 < cli(*command, "--max-cost", 1, "--json").json["cost_usd"] <= 1 + EXPENSIVE_CALL_USD


@pytest.mark.parametrize("limit", ["", ", max_tokens_per_call: 100000"])
def test_function_agent_whose_usage_jumps(limit):
    in_flight, concurrency = set(), []

    async def ask(question):
        in_flight.add(question)
        concurrency.append(len(in_flight))
        await asyncio.sleep(0.001)
        in_flight.remove(question)
        return Reply("a", usage=Usage(60 if int(question) < 64 else 100_000))

    Path("system.yaml").write_text(
        f"eval_pipeline: {{prices: {{ask: {{input: 1, output: 1{limit}}}}}}}"
    )
    cases = pandas.DataFrame({"input": map(str, range(300)), "contains": "a"})
    result = evaluate(cases, agent=ask, system_config="system.yaml", max_cost=1)
    assert 500_000 < result.details.agent_spend.input_tokens <= 1_100_000
    assert (max(concurrency) > 1) == bool(limit)


def test_max_call_cost_is_the_context_window_at_the_highest_rate():
    prices = Prices({"local": Price(Decimal(1), Decimal(2)), "free": Price(Decimal(0), Decimal(0))})
    assert prices.get_max_call_cost("gpt-4o") == Decimal("1.28")
    assert prices.get_max_call_cost("gpt-4o", request_count=None) is None
    assert prices.get_max_call_cost("local") is None
    assert prices.get_max_call_cost("free", request_count=None) == 0


MAX_COSTS = {"small": 5, "large": 40, "unbounded": None}
calls = st.tuples(st.sampled_from(list(MAX_COSTS)), st.integers(0, 100), st.integers(0, 9))


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(calls, min_size=1, max_size=60), st.integers(1, 300))
def test_any_interleaving_overshoots_by_at_most_one_call(planned_calls, cap):
    budget, costs = Budget(Decimal(cap)), [0]

    async def make_call(endpoint_name, cost, step_count):
        max_cost = MAX_COSTS[endpoint_name]
        with contextlib.suppress(Stopped):
            async with budget.reserve_cost(
                Decimal(1), endpoint_name, max_cost=max_cost
            ) as reservation:
                for _ in range(step_count):
                    await asyncio.sleep(0)
                reservation.usd = Decimal(min(cost, max_cost or cost))
                costs.append(reservation.usd)

    async def make_calls():
        await asyncio.gather(*(make_call(*call) for call in planned_calls))

    asyncio.run(make_calls())
    assert budget.spent == sum(costs) <= cap + max(costs)
