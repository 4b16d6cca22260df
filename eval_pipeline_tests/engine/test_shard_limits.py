"""Shards keep to the cost cap and the request rate together."""

import asyncio
import json
import shutil
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eval_pipeline import evaluate
from eval_pipeline.engine.cost_ledger import open_ledger
from eval_pipeline.engine.sharding import (
    count_shards,
    merge_shards,
    needs_suite_files,
    plan_shards,
    run_shard,
)
from eval_pipeline.engine.stages import collect_responses, create_evaluations
from eval_pipeline.formats import chunking
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.load import load_suites
from eval_pipeline.store import Store
from eval_pipeline.transport import secrets
from eval_pipeline.transport.budget import Budget, LedgerEntry
from eval_pipeline.transport.errors import Stopped
from eval_pipeline.transport.rate_quota import RateQuota
from eval_pipeline_tests.engine.test_shards import create_record, describe_results, run_shards
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite

CALL_USD = 10  # the stub's reply has 10 tokens; a call reserves the price of 20
PRICES = "eval_pipeline: {max_tokens: 20, prices: {gpt-4o-mini: {input: 0, output: 1000000%s}}}"


def create_capped_record(server, max_cost, shard_count, limit=", max_tokens_per_call: 20"):
    Path("system.yaml").write_text(PRICES % limit)
    path = write_evalsuite(server.url, make_echo_cases(16))
    return create_record(path, system_config="system.yaml", max_cost=max_cost, shards=shard_count)


def start_plan(record):
    return asyncio.run(plan_shards(record, 2, collect=True, score=True))


def run_first_shard(record, plan_id):
    asyncio.run(run_shard(record.store_location, record.id, plan_id, 0))


@pytest.mark.parametrize("shard_count", [2, 8])
@pytest.mark.parametrize("max_cost", [30, 100, 170, 1000])
def test_shards_make_the_same_number_of_calls_as_one_process(server, max_cost, shard_count):
    record = create_capped_record(server, max_cost, shard_count)
    assert count_shards(record, shard_count, collect=True) == shard_count
    verdict = asyncio.run(run_shards(record, shard_count))
    call_count = len(server.requests)
    expected = evaluate("suite.yaml", system_config="system.yaml", max_cost=max_cost)
    assert call_count == len(server.requests) - call_count == min(16, max_cost // CALL_USD - 1)
    assert (verdict.outcome, verdict.reason) == (expected.verdict, expected.details.reason)
    if expected.passed:
        assert describe_results(record) == describe_results(expected.record)


@pytest.mark.parametrize("lost_directory", ["chunks/*/work", "spending"])
def test_a_retried_shard_counts_its_earlier_spending(server, lost_directory):
    record = create_capped_record(server, 100, 2)
    run_first_shard(record, plan_id := start_plan(record))
    assert len(server.requests) == 4
    directory = Path(record.files.locate(record.prefix))
    for path in directory.glob(lost_directory):
        shutil.rmtree(path)
    (directory / "shards" / plan_id / "0.json").unlink()
    run_first_shard(record, plan_id)
    assert len(server.requests) == 4
    assert sum(entry.usd for entry in open_ledger(record).read()) == 4 * CALL_USD


def test_a_shard_of_a_superseded_plan_spends_nothing(server):
    record = create_capped_record(server, 100, 2)
    plan_id = start_plan(record)
    asyncio.run(collect_responses(record))
    run_first_shard(record, plan_id)
    assert len(server.requests) == 9


def test_leases_divide_only_what_earlier_attempts_left(server):
    record = create_capped_record(server, 100, 2)
    ledger = open_ledger(record)
    ledger.append(LedgerEntry(Decimal(40)))
    ledger.flush()
    run_first_shard(record, plan_id := start_plan(record))
    assert len(server.requests) == 2
    asyncio.run(merge_shards(record, plan_id))
    assert len(server.requests) == 5


def test_leases_on_s3_repeat_no_turn_of_a_conversation(server, bucket):
    Path("system.yaml").write_text(PRICES % ", max_tokens_per_call: 20")
    turns = [[{"input": f"{n}.{t}", "contains": "."} for t in range(3)] for n in range(8)]
    Path("cases.json").write_text(json.dumps([{"turns": each} for each in turns]))
    options = {"system_config": "system.yaml", "max_cost": 330, "shards": 2}
    inputs = Inputs(files=["cases.json"], agent=server.url, route="gpt-4o-mini", **options)
    [record] = create_evaluations(Store(bucket), load_suites(inputs), "api")
    assert count_shards(record, 2, collect=True) == 2
    assert asyncio.run(run_shards(record, 2)).outcome == "passed"
    assert len(server.queries) == len(set(server.queries)) == 24


def test_judges_cannot_spend_the_lease_of_an_open_conversation():
    budget = Budget(Decimal(100))
    budget.limit_to_lease(Decimal(50))

    async def make_call(service, usd):
        async with budget.reserve_cost(Decimal(usd), service, max_cost=Decimal(usd)) as call:
            call.usd = Decimal(usd)

    async def call_judge_until_stopped():
        with pytest.raises(Stopped):
            while True:
                await make_call("judge", 1)

    async def run_conversation():
        async with budget.reserve_conversation([Decimal(10)] * 2, "agent"):
            await make_call("agent", 10)
            await asyncio.create_task(call_judge_until_stopped())
            await make_call("agent", 10)

    asyncio.run(run_conversation())
    assert 20 < budget.spent <= 50 and budget.reached


def test_an_agent_without_a_maximum_call_cost_runs_as_one_shard(server, caplog):
    record = create_capped_record(server, 100, 2, limit="")
    assert count_shards(record, 2, collect=True) == 2  # its context window is known
    Path("system.yaml").write_text(PRICES.replace("gpt-4o-mini", "own") % "")
    path = write_evalsuite(server.url, make_echo_cases(4), route={"modelId": "own"})
    record = create_record(path, system_config="system.yaml", max_cost=100, shards=2)
    assert count_shards(record, 2, collect=True) == 1 and "one call at a time" in caplog.text


@pytest.mark.parametrize("max_cost", [None, Decimal(11)])
def test_a_lease_rejects_a_call_that_could_exceed_it(max_cost):
    async def reserve_call():
        budget = Budget(Decimal(100))
        budget.limit_to_lease(Decimal(10))
        async with budget.reserve_cost(Decimal(1), max_cost=max_cost):
            pass

    with pytest.raises(Stopped):
        asyncio.run(reserve_call())


def count_allowed_calls(quota, per_minute, now):
    return sum(quota.try_acquire("agent", per_minute, now) == 0 for _ in range(per_minute + 1))


@given(st.integers(8, 50), st.integers(1, 8), st.integers(0, 50))
def test_quotas_keep_to_the_rate_before_during_and_after_shards(per_minute, shard_count, earlier):
    coordinator = RateQuota()
    count = sum(coordinator.try_acquire("agent", per_minute, 0) == 0 for _ in range(earlier))
    earlier_times = coordinator.export_call_times(1)
    for index in range(shard_count):
        quota = RateQuota(shard_count)
        quota.import_call_times(earlier_times, 1, index)
        count += count_allowed_calls(quota, per_minute, 2)
        coordinator.import_call_times(quota.export_call_times(2, since=2), 2)
    assert per_minute - shard_count < count <= per_minute
    assert count + count_allowed_calls(coordinator, per_minute, 3) == per_minute
    assert count_allowed_calls(coordinator, per_minute, 70) == per_minute


def test_a_used_up_quota_waits_one_minute():
    quota = RateQuota(2, is_used_up=True)
    assert [count_allowed_calls(quota, 10, now) for now in (0, 59, 60)] == [0, 0, 5]


def test_shards_share_a_request_rate(server):
    async def run_until_limited(record):
        task = asyncio.create_task(run_shards(record, 2))
        while len(server.requests) < 6:
            await asyncio.sleep(0.01)
        await asyncio.wait([task], timeout=0.1)
        task.cancel()

    path = write_evalsuite(
        server.url, make_echo_cases(16), route={"rateLimit": 12}
    )  # an evaluation gets half
    record = create_record(path, shards=8)
    assert count_shards(record, 8, collect=True) == 6
    asyncio.run(run_until_limited(record))
    assert len(server.requests) == 6


@pytest.mark.parametrize("case_count", [11, 20, 21, 35, 41])
def test_shards_get_equal_parts_of_the_cases(monkeypatch, case_count):
    monkeypatch.setattr(chunking, "MAX_CHUNK_TRIALS", 10)
    rows = (f"c{n},q,a,a\n" for n in range(case_count))
    Path("cases.csv").write_text("id,input,response,contains\n" + "".join(rows))
    suite = create_record("cases.csv", shards=2).suite
    case_counts = [summary.case_count for summary in suite.chunk_summaries]
    assert abs(sum(case_counts[::2]) - sum(case_counts[1::2])) <= 1
    assert [case.id for case in suite.cases] == [f"c{n}" for n in range(case_count)]


@pytest.mark.parametrize("has_secret", [False, True])
def test_a_shard_needs_the_suite_files_only_for_secrets(monkeypatch, has_secret):
    monkeypatch.setattr(secrets, "_concealed", {})
    monkeypatch.setenv("OWN_API_KEY", "")
    Path("system.yaml").write_text("environment: {OWN_API_KEY: a-long-test-value}")
    options = {"system_config": "system.yaml"} if has_secret else {}
    Path("cases.csv").write_text("input,response,contains\nq,a,a\nr,a,a\n")
    record = create_record("cases.csv", shards=2, **options)
    assert needs_suite_files(record, start_plan(record)) == has_secret
