"""Stages over many chunks in one process behave as they do over one chunk."""

import asyncio
import json
import random
from pathlib import Path

import pytest

from eval_pipeline import StoreError, evaluate, rescore
from eval_pipeline.engine.pipeline import run_evaluation
from eval_pipeline.engine.rescore import create_rescore
from eval_pipeline.engine.stages import collect_responses, create_evaluations
from eval_pipeline.formats import chunking
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.load import load_suites
from eval_pipeline.model import Suite
from eval_pipeline.store import Store
from eval_pipeline.store.chunk_record import ChunkRecord
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunking, "MAX_CHUNK_TRIALS", 5)
    Path("system.yaml").write_text("eval_pipeline: {retries: 0}")


def get_statuses(record):
    return {result.trial.case: result.status for result in record.iter_results()}


def create_record(path, **options):
    return create_evaluations(Store(), load_suites(Inputs(files=[path], **options)), "api")[0]


def test_chunks_overlap_within_one_concurrency_limit(server):
    async def handle_request(request):
        while request.query == "say 0" and "say 9" not in server.queries:
            await asyncio.sleep(0.01)  # only a call of the second chunk releases it
        await asyncio.sleep(0.01)
        return request.query

    server.handler, progress = handle_request, []
    record = create_record(write_evalsuite(server.url, make_echo_cases(30, 3)), concurrency=3)
    report = asyncio.run(run_evaluation(record, lambda *counts: progress.append(counts)))
    assert record.count_chunks() == 6 and server.max_in_flight == 3
    assert (report.verdict.cases.passed, report.verdict.cases.failed) == (27, 3)
    assert progress == [(count, 30) for count in range(31)]


def test_timed_cases_run_without_the_load_of_another_chunk(server):
    loads = []

    async def handle_request(request):
        await asyncio.sleep(0.02)
        if request.query == "say 7":
            loads.append(server.in_flight)
        return request.query

    server.handler, cases = handle_request, make_echo_cases(15)
    cases[7]["maxLatencyMs"] = 60_000
    assert evaluate(write_evalsuite(server.url, cases)).passed
    assert loads == [1]


def test_resume_runs_unstarted_trials_of_all_chunks_before_incomplete_ones(server):
    server.handler = lambda request: 500 if request.query == "say 1" else request.query
    path = write_evalsuite(server.url, make_echo_cases(15, 1))
    record = create_record(path, system_config="system.yaml")
    asyncio.run(collect_responses(record))
    record.files.delete_prefix(f"{record.get_chunk(2).prefix}/work")
    server.handler = lambda request: request.query
    server.requests.clear()
    resumed = evaluate(path, resume=True, concurrency=1, stop_early=True)
    assert server.queries == [f"say {n}" for n in (10, 11, 12, 13, 14, 1)]
    assert (resumed.cases.passed, resumed.cases.failed) == (14, 1)


def test_resume_of_a_broken_agent_does_not_pass_on_stored_chunks(server):
    server.handler = lambda request: 500 if request.query == "say 1" else request.query
    path = write_evalsuite(server.url, make_echo_cases(30))
    assert evaluate(path, system_config="system.yaml").passed
    server.handler = lambda request: "wrong"
    resumed = evaluate(path, resume=True)
    assert resumed.cases.passed == 29 and resumed.verdict == "inconclusive"
    assert resumed.details.has_stale_replies


def test_one_cost_cap_covers_all_chunks_and_a_resume(server):
    path = write_evalsuite(server.url, make_echo_cases(20))
    full_usd = evaluate(path).details.agent_spend.usd
    server.requests.clear()
    options = {"max_tokens": 8, "max_cost": full_usd / 2}
    capped = evaluate(path, **options)
    assert capped.details.stop_kind == "cost_cap" and 5 < len(server.requests) <= 11
    call_count = len(server.requests)
    assert evaluate(path, resume=True, **options).verdict == "inconclusive"
    assert len(server.requests) == call_count


def test_no_stage_lists_the_trials_of_all_chunks(server, monkeypatch):
    get_trials, chunk_counts = Suite.get_trials, set()

    def record_chunk_count(suite):
        chunk_counts.add(suite.chunk_count)
        return get_trials(suite)

    monkeypatch.setattr(Suite, "get_trials", record_chunk_count)
    path = write_evalsuite(server.url, make_echo_cases(20))
    first = evaluate(path, max_cost=5)
    assert rescore(first.evaluation, path, baseline=first.evaluation).passed
    assert chunk_counts == {1}


def test_early_stopping_samples_the_same_cases_from_any_chunks(server, monkeypatch):
    path, samples = write_evalsuite(server.url, make_echo_cases(120, 90)), []
    for chunk_size in 1000, 12:
        monkeypatch.setattr(chunking, "MAX_CHUNK_TRIALS", chunk_size)
        server.requests.clear()
        evaluated = evaluate(path, stop_early=True, seed=3)
        samples.append((sorted(server.queries), evaluated.verdict, evaluated.details.estimate))
    assert samples[0] == samples[1] and len(server.queries) < 120
    assert evaluated.record.count_chunks() == 10
    resumed = evaluate(path, resume=True)
    assert (resumed.cases.passed, resumed.cases.failed) == (30, 90)
    assert resumed.record.evaluation.fingerprint == evaluated.record.evaluation.fingerprint


def test_early_stopping_runs_the_required_cases_of_every_chunk(monkeypatch):
    monkeypatch.setattr(chunking, "MAX_CHUNK_TRIALS", 20)
    rows = [
        {"id": str(n), "input": "q", "response": "a", "contains": "ab"[n == 7], "required": n < 9}
        for n in range(200)
    ]
    evaluated = evaluate(rows, stop_early=True, seed=1, pass_threshold=0.2)
    assert evaluated.verdict == "failed" and evaluated.cases.unknown > 100
    assert evaluated.details.required.failed == ("7",)


def test_rescore_finds_transcripts_of_shuffled_and_restored_cases(server):
    cases = make_echo_cases(20, 4)
    first = evaluate(write_evalsuite(server.url, cases))
    shuffled = random.Random(1).sample(cases, 20)
    second = rescore(first.evaluation, write_evalsuite(server.url, shuffled[:12]))
    assert second.cases.unknown == 0 and len(get_statuses(second.record)) == 12
    third = rescore(second.evaluation, write_evalsuite(server.url, shuffled))
    assert get_statuses(third.record) == get_statuses(first.record)
    assert len(server.requests) == 20


def test_rescore_of_one_metric_keeps_other_judgements(make_judged_command, server):
    evaluation_id = cli(*make_judged_command(12, lambda *_: 1.0), "--json").json["evaluation"]
    store = Store()
    store.files.delete_prefix("judgements")
    revision = create_rescore(store, store.find(evaluation_id), None, "api", metrics=["nlp:bleu"])
    assert asyncio.run(run_evaluation(revision)).verdict.cases.passed == 12
    assert revision.count_chunks() == 3 and len(server.requests) == 12


def test_a_store_error_in_one_chunk_keeps_its_type(monkeypatch):
    def fail_to_save(chunk, results):
        raise StoreError("disk full")

    monkeypatch.setattr(ChunkRecord, "save_results", fail_to_save)
    rows = [{"id": n, "input": "q", "response": "a", "contains": "a"} for n in range(12)]
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(StoreError, match="disk full"):
        evaluate("cases.jsonl")
