"""Shards cannot combine two versions of an agent into a pass."""

import asyncio
from datetime import UTC, datetime
from pathlib import Path

import pytest

from eval_pipeline import InputError, evaluate
from eval_pipeline.agents.worker.sources import compute_file_digest
from eval_pipeline.engine.sharding import merge_shards, plan_shards, run_shard
from eval_pipeline.engine.stages import aggregate_results, finalize_evaluation, score_metrics
from eval_pipeline.store.journal import Journal
from eval_pipeline_tests.engine.test_shards import create_record, run_shards
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite


@pytest.mark.parametrize("score", [True, False])
@pytest.mark.parametrize(("has_regressed", "expected"), [(True, "inconclusive"), (False, "passed")])
def test_a_plan_continued_by_a_later_run_verifies_replies(server, score, has_regressed, expected):
    record = create_record(write_evalsuite(server.url, make_echo_cases(16)), shards=8)
    plan_id = asyncio.run(plan_shards(record, 8, collect=True, score=score))
    for index in range(7):
        asyncio.run(run_shard(record.store_location, record.id, plan_id, index))
    started_at = datetime.now(UTC)
    if has_regressed:
        server.handler = lambda request: "wrong"
    asyncio.run(run_shard(record.store_location, record.id, plan_id, 7))
    asyncio.run(merge_shards(record, plan_id, started_at))
    asyncio.run(score_metrics(record))
    aggregate_results(record)
    assert finalize_evaluation(record).verdict.outcome == expected


def test_replies_from_two_versions_of_a_module_cannot_be_resumed():
    Path("cases.csv").write_text("input,contains\na,a\nb,b\n")
    module = Path("agent.py").resolve()
    module.write_text("def answer(question):\n    return question\n")
    record = create_record("cases.csv", agent="agent.py:answer", shards=2)
    # Each of two concurrent shards stores the digest that it loaded.
    journal = Journal(record.files, f"{record.prefix}/sources", dict[str, str])
    for digest in ("earlier", compute_file_digest(str(module))):
        journal.append({str(module): digest})
    journal.flush()
    assert asyncio.run(run_shards(record, 2)).has_stale_replies
    with pytest.raises(InputError, match="two versions"):
        evaluate("cases.csv", agent="agent.py:answer", resume=True)
