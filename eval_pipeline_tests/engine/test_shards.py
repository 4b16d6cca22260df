"""Shards change nothing but time."""

import asyncio
import os
import signal
import subprocess
import sys
from collections import Counter
from compression import zstd
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from eval_pipeline import InputError, evaluate, load, rescore
from eval_pipeline.engine.sharding import count_shards, merge_shards, plan_shards, run_shard
from eval_pipeline.engine.stages import aggregate_results, create_evaluations, finalize_evaluation
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.load import load_suites
from eval_pipeline.store import Store
from eval_pipeline_tests.support.cli import cli, start_cli, wait_until
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite

PLUGIN = """
import asyncio, os, signal
from pathlib import Path
from eval_pipeline import Reply, driver, metric, reveal

@driver("keyed")
async def call_agent(request):
    with open("calls.log", "a") as log:
        print(request.case.id, os.getpid(), file=log)
    if Path(f"kill-{request.case.id}").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    if Path(f"block-{request.case.id}").exists():
        await asyncio.sleep(120)
    print("not a result")
    key = reveal(request.agent.settings)["api_key"]
    return Reply(f"{len(key)} {key}")

@metric("own:key_length")
def check_key_length(sample):
    return sample.response.startswith("22 ")
"""
SECRET = "hunter2-hunter2-hunter"


def create_record(path, **options):
    return create_evaluations(Store(), load_suites(Inputs(files=[path], **options)), "api")[0]


async def run_shards(record, shard_count, skipped=()):
    plan_id = await plan_shards(record, shard_count, collect=True, score=True)
    indexes = (index for index in range(shard_count) if index not in skipped)
    await asyncio.gather(
        *(run_shard(record.store_location, record.id, plan_id, i) for i in indexes)
    )
    await merge_shards(record, plan_id)
    aggregate_results(record)
    return finalize_evaluation(record).verdict


def describe_results(record):
    return sorted((r.trial, r.metric, r.status, r.score, r.reason) for r in record.iter_results())


@settings(max_examples=8)
@given(
    replies=st.lists(st.sampled_from(["echo", "echo", "wrong", ""]), min_size=1, max_size=20),
    repeat=st.integers(1, 2),
    agent_count=st.integers(1, 2),
)
def test_results_are_identical_for_1_2_and_8_shards(server, replies, repeat, agent_count):
    server.handler = lambda request: replies[int(request.query[4:])].replace("echo", request.query)
    agents = {f"agent-{n}": "Be helpful." for n in range(agent_count)}
    path = write_evalsuite(server.url, make_echo_cases(len(replies)), agents=agents)
    expected = evaluate(path, repeat=repeat)
    for requested in (1, 2, 8):
        server.requests.clear()
        record = create_record(path, shards=requested, repeat=repeat)
        shard_count = count_shards(record, requested, collect=True)
        verdict = asyncio.run(run_shards(record, shard_count))
        assert shard_count == min(requested, len(replies))
        assert len(server.requests) == len(replies) * repeat * agent_count
        assert record.evaluation.fingerprint == expected.record.evaluation.fingerprint
        assert describe_results(Store().find(record.id)) == describe_results(expected.record)
        varying = {
            name: getattr(verdict, name) for name in ("finished_at", "collected_at", "latency")
        }
        assert verdict == replace(expected.details, **varying)


@pytest.mark.parametrize(("concurrency", "limit"), [(7, 7), (2, 2), (None, 128)])
def test_shards_share_the_concurrency(server, concurrency, limit):
    async def handle_request(request):
        await asyncio.sleep(0.02)
        return request.query

    server.handler = handle_request
    cases = make_echo_cases(6 * limit)
    record = create_record(write_evalsuite(server.url, cases), shards=4, concurrency=concurrency)
    verdict = asyncio.run(run_shards(record, count_shards(record, 4, collect=True)))
    assert verdict.outcome == "passed" and server.max_in_flight <= limit


@pytest.mark.parametrize(
    ("suite_options", "options", "reason"),
    [
        ({}, {"stop_early": True}, "early stopping"),
        ({"cases": make_echo_cases(4, maxLatencyMs=9000)}, {}, "latency"),
    ],
)
def test_what_cannot_be_shared_runs_as_one_shard(server, caplog, suite_options, options, reason):
    path = write_evalsuite(server.url, **{"cases": make_echo_cases(4)} | suite_options)
    evaluated = evaluate(path, workers=2, **options)
    assert evaluated.passed and reason in caplog.text
    assert not list(Path(".eval-pipeline").rglob("plan.json"))


def test_a_callable_agent_runs_as_one_shard(caplog):
    Path("cases.csv").write_text("input,contains\na,a\nb,b\n")
    assert evaluate("cases.csv", agent=lambda question: question, workers=2).passed
    assert "callable" in caplog.text


def test_the_annotation_is_limited_by_the_operator(server):
    def create_annotated(count):
        annotations = {"eval-pipeline/shards": count}
        return create_record(
            write_evalsuite(server.url, make_echo_cases(9), annotations=annotations)
        )

    assert create_annotated("3").count_chunks() == 3
    with pytest.raises(InputError, match="ceiling of 8"):
        create_annotated("9")


def test_a_missing_shard_prevents_a_pass_until_it_is_resumed(server):
    path = write_evalsuite(server.url, make_echo_cases(16))
    verdict = asyncio.run(run_shards(create_record(path, shards=8), 8, skipped=[3]))
    assert (verdict.outcome, verdict.score) == ("inconclusive", 0.875)
    assert "1 of 8 shards did not finish" in verdict.reason
    assert evaluate(path, resume=True).passed and len(server.requests) == 16


def test_a_sharded_resume_verifies_stored_replies(server):
    path = write_evalsuite(server.url, make_echo_cases(16))
    asyncio.run(run_shards(create_record(path, shards=8), 8, skipped=[3]))
    server.handler = lambda request: "wrong"
    resumed = evaluate(path, resume=True, workers=2)
    assert resumed.score == 0.875 and resumed.details.has_stale_replies


def test_duplicates_of_one_shard_pay_once(server):
    async def run_twice(record):
        plan_id = await plan_shards(record, 2, collect=True, score=True)
        await asyncio.gather(
            *(run_shard(record.store_location, record.id, plan_id, 0) for _ in "ab")
        )

    asyncio.run(run_twice(create_record(write_evalsuite(server.url, make_echo_cases(8)), shards=2)))
    assert sorted(server.queries) == [f"say {n}" for n in range(4)]


def read_calls():
    """Return the case id and process id of each call to the plugin's driver."""
    return [line.split() for line in Path("calls.log").read_text().splitlines()]


def write_plugin_suite(case_count):
    Path("calls.log").touch()
    Path("plugin.py").write_text(PLUGIN)
    Path("system.yaml").write_text(
        f"agents:\n  default: {{agent: [own]}}\n  own: {{type: keyed, api_key: {SECRET}}}\n"
    )
    Path("data.yaml").write_text(
        "".join(
            f"- conversation_group_id: c{n}\n"
            "  turns: [{turn_id: t, query: q, turn_metrics: ['own:key_length']}]\n"
            for n in range(case_count)
        )
    )
    return (
        "run",
        "--eval-data",
        "data.yaml",
        "--system-config",
        "system.yaml",
        "--plugin",
        "plugin.py",
    )


def test_plugins_and_secrets_reach_workers_and_not_the_store():
    with start_cli(*write_plugin_suite(6), "--workers", 2, "--json") as process:
        out, err = process.communicate()
    assert process.returncode == 0 and len(out.splitlines()) == 1, err
    process_ids = {process_id for _, process_id in read_calls()}
    assert len(process_ids - {str(process.pid)}) == 2
    assert set(load("last").results.response) == {"22 [credential removed]"}
    for path in Path(".eval-pipeline").rglob("*.*"):
        content = path.read_bytes()
        assert SECRET.encode() not in (
            zstd.decompress(content) if path.suffix == ".zst" else content
        )


def test_a_shard_that_is_always_killed_gives_inconclusive():
    Path("kill-c19").touch()
    result = cli(*write_plugin_suite(20), "--workers", 2, "--pass-threshold", 0.5, "--json")
    call_counts = Counter(id for id, _ in read_calls())
    assert result.json["verdict"] == "inconclusive" and result.json["score"] >= 0.5
    assert call_counts["c19"] == 3 and {call_counts[f"c{n}"] for n in range(10)} == {1}


def block_queries(server, blocked):
    async def handle_request(request):
        if request.query in blocked:
            await asyncio.sleep(120)
        return request.query

    server.handler = handle_request


def count_transcripts():
    return sum(c.work_log.count_transcripts() for c in Store().find("last").iter_chunks())


def test_a_killed_shard_repeats_only_its_calls_in_flight():
    Path("block-c15").touch()
    with start_cli(*write_plugin_suite(20), "--workers", 2, "--concurrency", 2) as process:
        wait_until(lambda: len(read_calls()) == 16 and count_transcripts() == 15)
        Path("block-c15").unlink()
        os.kill(int(dict(read_calls())["c15"]), signal.SIGKILL)
        assert process.wait() == 0
    assert Counter(id for id, _ in read_calls()) == {f"c{n}": 1 + (n == 15) for n in range(20)}


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_workers_stop_with_the_coordinator_and_keep_their_work(server, signal_number):
    block_queries(server, blocked := {"say 5", "say 15"})
    path = write_evalsuite(server.url, make_echo_cases(20))
    with start_cli("run", path, "--workers", 2, "--concurrency", 2) as process:
        wait_until(lambda: len(server.requests) == 12)
        process.send_signal(signal_number)
        process.communicate(timeout=60)  # returns once the workers have closed the pipes too
    assert count_transcripts() == 10
    blocked.clear()
    assert evaluate(path, resume=True).passed and len(server.requests) == 22


def test_workers_run_and_rescore_on_s3(server, bucket):
    path = write_evalsuite(server.url, make_echo_cases(10, 1))
    first = evaluate(path, workers=2, store=bucket)
    second = rescore(first.evaluation, workers=2, store=bucket)
    assert first.score == 0.9 and len(server.requests) == 10
    assert describe_results(second.record) == describe_results(first.record)


def test_workers_do_not_run_the_calling_script_again(server):
    path = write_evalsuite(server.url, make_echo_cases(4))
    Path("script.py").write_text(
        f"from eval_pipeline import evaluate\nprint(evaluate({path!r}, workers=2).verdict)"
    )
    assert subprocess.check_output([sys.executable, "script.py"], text=True) == "passed\n"
    assert len(Store().list_ids()) == 1 and len(server.requests) == 4
