"""Seeded fault injection. Each result is compared with that of a fault-free run."""

import asyncio
import errno
import itertools
import multiprocessing
import os
import random
import threading
import time
from collections import Counter
from compression import zstd
from pathlib import Path

import pytest
from aiohttp import web

from eval_pipeline import StoreError, aevaluate, evaluate, load
from eval_pipeline.runtime.clock import use_clock
from eval_pipeline.store import Store, journal
from eval_pipeline.store.work_log import get_judgement_key
from eval_pipeline_tests.engine import fault_injection
from eval_pipeline_tests.engine.forked_command import run_and_exit
from eval_pipeline_tests.support.cli import wait_until
from eval_pipeline_tests.support.judge import is_judge_request
from eval_pipeline_tests.support.manual_clock import ManualClock
from eval_pipeline_tests.support.s3 import Minio
from eval_pipeline_tests.support.virtual_time import VirtualTimeLoop, VirtualTimeServer

ALL_CALLS = fault_injection.AGENT_CALLS + fault_injection.JUDGE_CALLS


@pytest.fixture
def options(server, clock, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    server.handler = fault_injection.respond_normally
    return fault_injection.write_files(server.url)


@pytest.fixture
def expected_results(server, options):
    evaluated = evaluate(**options, store="fault-free")
    assert (evaluated.verdict, evaluated.score, len(server.requests)) == ("failed", 0.5, ALL_CALLS)
    server.requests.clear()
    return evaluated.results[fault_injection.COMPARED_COLUMNS]


def resume_last_evaluation(options, store=None):
    return evaluate(**options, store=store, resume=Store(store).find("last").id)


def assert_same_results(evaluated, expected_results):
    assert evaluated.verdict == "failed"
    assert evaluated.results[fault_injection.COMPARED_COLUMNS].equals(expected_results)


def start_forked_run(options, *extra_flags):
    """Start `run` in a process forked from a server that has already imported the modules."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["eval_pipeline_tests.engine.preloaded"])
    flags = [
        argument
        for name, value in options.items()
        for argument in (f"--{name.replace('_', '-')}", value)
    ]
    process = context.Process(target=run_and_exit, args=(["run", *flags, "--json", *extra_flags],))
    process.start()
    return process


def get_saved_row_ids(store):
    record = store.find("last")
    return {t.id for t in record.get_chunk(0).work_log.iter_transcripts()} | set(
        map(get_judgement_key, record.get_chunk(0).work_log.iter_judgements())
    )


@pytest.mark.timeout(900)
def test_results_are_unchanged_after_a_hundred_kills(server, options, expected_results, tmp_path):
    rng, kills = random.Random(1), 0
    server.handler = lambda request: fault_injection.respond_normally(request, 0.02)
    for attempt in itertools.count():
        location = str(tmp_path / f"store-{attempt}")
        flags, saved_ids = ["--store", location, "--concurrency", "2"], set()
        while True:
            calls = len(server.requests)
            process = start_forked_run(
                options, *flags, *(["--resume"] if Store(location).list_ids() else [])
            )
            # The kill point is a call count, so it does not depend on the machine's speed.
            last = calls + rng.choice([0, 1, 5, 30, 70, 110])
            while process.is_alive() and len(server.requests) < last:
                time.sleep(0.002)
            time.sleep(rng.random() * 0.03)
            kills += process.is_alive()
            process.kill()
            process.join()
            if (store := Store(location)).list_ids():
                assert saved_ids <= (saved_ids := get_saved_row_ids(store))
                if store.find("last").verdict:
                    break
        assert len(store.list_ids()) == 1
        assert_same_results(resume_last_evaluation(options, location), expected_results)
        if kills >= 100:
            break


def test_second_process_cannot_resume_a_running_evaluation(server, options, expected_results):
    store, second_exited = os.path.abspath("store"), threading.Event()

    async def respond_after_second_exits(request):
        await asyncio.to_thread(second_exited.wait, 60)
        return await fault_injection.respond_normally(request)

    server.handler = respond_after_second_exits
    first = start_forked_run(options, "--store", store, "--concurrency", "2")
    wait_until(lambda: server.requests)
    second = start_forked_run(options, "--store", store, "--resume", "last")
    second.join()
    second_exited.set()
    first.join()
    assert (first.exitcode, second.exitcode) == (1, 2)  # a failed verdict, and an input error
    assert len(server.requests) == ALL_CALLS
    [evaluation_id] = Store(store).list_ids()
    assert_same_results(load(evaluation_id, store=store), expected_results)


@pytest.mark.parametrize("write_count", range(14))
def test_run_resumes_after_disk_full_at_any_write(
    server, options, expected_results, monkeypatch, write_count
):
    remaining_writes, failed_directories = iter(range(write_count)), set()
    clock = ManualClock(speedup=1)  # more frequent flushes would add writes beyond `write_count`

    def fail_fsync_when_full(descriptor):
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        if "/.eval-pipeline/" in str(path) and next(remaining_writes, None) is None:
            if path.parent in failed_directories:  # a retry, so the journal has the first error
                clock.advance_time(journal.OUTAGE_TIMEOUT)
            failed_directories.add(path.parent)
            raise OSError(errno.ENOSPC, "No space left on device")

    with use_clock(clock), monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_fsync_when_full)
        try:
            assert not evaluate(**options)
        except StoreError as error:
            assert "No space left" in str(error)
    assert_same_results(
        resume_last_evaluation(options) if Store().list_ids() else evaluate(**options),
        expected_results,
    )
    assert len(server.requests) == ALL_CALLS


@pytest.mark.parametrize("seed", range(3))
def test_torn_segment_loses_only_its_truncated_rows(server, options, expected_results, seed):
    directory = Path(evaluate(**options).report).parents[1]
    (directory / "verdict.json").unlink()
    last = max((directory / "chunks").glob("*/work/*"))
    content = last.read_bytes()
    torn = content[: random.Random(seed).randrange(len(content))]
    last.write_bytes(torn)
    last.with_name(".a-draft").write_bytes(b'{"type": "Transc')
    server.requests.clear()
    assert_same_results(resume_last_evaluation(options), expected_results)
    row_count, kept_count = (
        zstd.ZstdDecompressor().decompress(data).count(b"\n") for data in (content, torn)
    )
    assert len(server.requests) <= 2 * (row_count - kept_count)


def test_run_resumes_after_s3_outage_without_repeated_calls(
    server, options, expected_results, tmp_path
):
    with Minio(tmp_path) as minio:
        os.environ["AWS_ENDPOINT_URL"] = minio.url
        minio.create_client().create_bucket(Bucket="store")
        recovery = threading.Timer(4, minio.start)

        def handle_request(request):
            if len(server.requests) == 20:
                minio.stop()
                recovery.start()
            return fault_injection.respond_normally(request, 0.02)

        server.handler = handle_request
        try:
            evaluate(**options, store="s3://store", concurrency=2)
        except StoreError as error:  # if it was still down at the end
            assert "s3://store" in str(error)
        recovery.join()
        assert_same_results(resume_last_evaluation(options, "s3://store"), expected_results)
        assert len(server.requests) == ALL_CALLS


async def drop_stream(request):
    stream = await fault_injection.start_stream(request)
    request.raw.transport.abort()
    return stream


async def stall_stream(request):
    await fault_injection.start_stream(request)
    await asyncio.sleep(600)


async def stream_forever(request):
    stream = await fault_injection.start_stream(request)
    while True:
        await stream.write(fault_injection.encode_event("token", token="even"))
        await asyncio.sleep(0.01)


def respond_rate_limited(request):
    return web.Response(status=429, headers={"Retry-After": "0.05"})


FAULTS = {
    "server errors": (0.2, lambda request: (500, 502, 503)[len(request.body) % 3]),
    "a 429 storm": (0.6, respond_rate_limited),
    "dropped streams": (0.2, drop_stream),
    "stalled streams": (0.05, stall_stream),
    "endless streams": (0.05, stream_forever),
}


@pytest.mark.parametrize("name", FAULTS)
def test_intermittent_endpoint_faults_resume_to_the_same_results(
    server, options, expected_results, name
):
    rate, fault = FAULTS[name]
    rng, answered = random.Random(name), Counter()

    def handle_request(request):
        if rng.random() < rate and not (is_judge_request(request) and "streams" in name):
            return fault(request)
        answered[str(request.body)] += 1
        return fault_injection.respond_normally(request)

    server.handler = handle_request
    first = evaluate(**options, timeout=2)
    assert not first and sum(answered.values()) < len(server.requests)
    completed_ids = {
        t.id for t in first.record.get_chunk(0).work_log.iter_transcripts() if t.complete
    }

    server.handler = fault_injection.respond_normally
    second = resume_last_evaluation(options)
    assert completed_ids <= {t.id for t in second.record.get_chunk(0).work_log.iter_transcripts()}
    assert (second.verdict, second.score, second.cases.unknown) == ("failed", 0.5, 0)
    scored = second.results.status != "ERROR"  # a failed case is not retried
    assert second.results[fault_injection.COMPARED_COLUMNS][scored].equals(expected_results[scored])


@pytest.mark.parametrize("name", FAULTS)
def test_permanent_endpoint_fault_is_inconclusive(name):
    with VirtualTimeServer() as server:
        server.handler = FAULTS[name][1]
        options = fault_injection.write_files(server.url) | {"pass_threshold": "0"}
        evaluated = server.evaluate(**options, timeout=0.2)
    assert evaluated.verdict == "inconclusive" and set(evaluated.results.status) == {"ERROR"}


def test_script_timeout_kills_the_script_and_its_children(server):
    script = Path("setup.sh")
    script.write_text("#!/bin/sh\nsleep 600 &\necho $! > pid\nmv pid child\nwait\n")
    script.chmod(0o755)
    options = fault_injection.write_files(server.url, cases=1, setup_script="setup.sh")

    async def evaluate_after_child_starts():
        # Virtual time does not advance while an executor job is running.
        child_started = asyncio.to_thread(wait_until, Path("child").exists)
        return (await asyncio.gather(child_started, aevaluate(**options)))[1]

    evaluated = asyncio.run(evaluate_after_child_starts(), loop_factory=VirtualTimeLoop)
    assert evaluated.verdict == "inconclusive" and not server.requests
    assert "did not finish in 300 s" in evaluated.results.reason[0]
    state = Path(f"/proc/{Path('child').read_text().strip()}/stat")
    wait_until(lambda: not state.exists() or ") Z " in state.read_text(), "the child to exit")


@pytest.mark.parametrize("concurrency", [1, 7, None])
def test_results_do_not_depend_on_order_or_concurrency(
    server, options, expected_results, concurrency
):
    rng = random.Random(concurrency or 0)
    server.handler = lambda request: fault_injection.respond_normally(
        request, rng.random() * 0.001 * (concurrency or 50)
    )
    assert_same_results(evaluate(**options, concurrency=concurrency), expected_results)
