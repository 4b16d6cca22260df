"""A function agent's reruns and replayed turns count toward the cost cap."""

import asyncio
from decimal import Decimal
from pathlib import Path

import pytest

from eval_pipeline import evaluate
from eval_pipeline.agents.worker_connection import WorkerConnection
from eval_pipeline.transport.budget import Budget, charge_discarded_request, reserve_rerun
from eval_pipeline.transport.errors import Stopped

# Each call costs $1. Later calls therefore reserve $2, and a lost call is charged as much.
AGENT = """
def answer(question):
    with open("calls.txt", "a") as calls:
        calls.write(question)
    return {"text": "ok", "input_tokens": 1_000_000, "output_tokens": 0}
"""


@pytest.mark.parametrize(("max_cost", "expected_calls"), [(9.5, "ab"), (20, "ababcd")])
def test_replayed_turns_count_toward_cost_cap(monkeypatch, max_cost, expected_calls):
    call_function, has_crashed = WorkerConnection.call_function, False

    async def crash_before_third_turn(worker, messages, *arguments):
        nonlocal has_crashed
        if messages[-1]["content"] == "c" and not has_crashed:
            has_crashed = True
            worker.kill_worker()
        return await call_function(worker, messages, *arguments)

    monkeypatch.setattr(WorkerConnection, "call_function", crash_before_third_turn)
    Path("agent.py").write_text(AGENT)
    Path("system.yaml").write_text("eval_pipeline: {prices: {answer: {input: 1, output: 0}}}")
    rows = [f"chat,{question},ok" for question in "abcd"]
    Path("cases.csv").write_text("\n".join(["conversation,input,contains", *rows]))
    result = evaluate(
        "cases.csv", agent="agent.py:answer", system_config="system.yaml", max_cost=max_cost
    )
    assert Path("calls.txt").read_text() == expected_calls
    summary = result.summary()
    assert (summary["cost_usd"], summary["unpriced"]) == (len(expected_calls), 1)  # the lost call


def test_ledger_includes_discarded_requests():
    budget, entries = Budget(Decimal(10)), []
    budget.attach_ledger([], entries.append)

    async def call_with_rerun():
        async with budget.reserve_cost(Decimal(2), "agent") as reservation:
            charge_discarded_request(None)
            await reserve_rerun(3)
            assert sum(entry.usd for entry in entries) == 2 + 3 * 2
            charge_discarded_request(Decimal(1))
            charge_discarded_request(None)
            reservation.usd = Decimal("0.5")

    asyncio.run(call_with_rerun())
    assert budget.spent == sum(entry.usd for entry in entries) == Decimal("5.5")


def test_rerun_over_cost_cap_is_rejected():
    budget = Budget(Decimal(7))

    async def call_with_rerun():
        async with budget.reserve_cost(Decimal(2), "agent"):
            charge_discarded_request(None)
            await reserve_rerun(3)

    with pytest.raises(Stopped, match="could cost \\$6"):
        asyncio.run(call_with_rerun())
    assert budget.spent == 2
