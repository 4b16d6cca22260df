"""No call is paid for twice by concurrent processes, or while its reply cannot be saved."""

import asyncio
import itertools
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from eval_pipeline import InputError, StoreError, evaluate
from eval_pipeline.engine.stages import collect_responses, create_evaluations
from eval_pipeline.store import Store, journal, lease_lock
from eval_pipeline.store.backends import open_object_store
from eval_pipeline_tests.support.cli import wait_until
from eval_pipeline_tests.support.s3 import Minio
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite


@pytest.fixture(params=["local", "s3"])
def store(request):
    return request.getfixturevalue("bucket") + "/store" if request.param == "s3" else "store"


def test_one_of_two_concurrent_resumes_proceeds(server, store):
    suite = write_evalsuite(server.url, make_echo_cases(20))
    server.handler = lambda request: 401
    evaluate(suite, store=store)
    resume_rejected = threading.Event()

    async def respond_after_rejection(request):
        await asyncio.to_thread(resume_rejected.wait, 30)
        return request.query

    def resume_evaluation(_):
        try:
            return evaluate(suite, store=store, resume=True).verdict
        except InputError as error:
            resume_rejected.set()
            return str(error)

    server.handler = respond_after_rejection
    server.requests.clear()
    with ThreadPoolExecutor(2) as executor:
        message, verdict = sorted(executor.map(resume_evaluation, range(2)))
    assert message.startswith("another process is working on") and verdict == "passed"
    assert len(server.requests) == 20 and len(Store(store).list_ids()) == 2


def test_concurrent_steps_wait_for_each_other(server, store):
    suite = evaluate(write_evalsuite(server.url, make_echo_cases(20))).record.suite
    evaluation_id = create_evaluations(Store(store), [suite], "dagster")[0].id
    records = [Store(store).find(evaluation_id) for _ in range(2)]
    assert not any(record.get_chunk(0).work_log.count_transcripts() for record in records)
    server.requests.clear()

    async def run_steps():
        await asyncio.gather(*map(collect_responses, records))

    asyncio.run(run_steps())
    assert Counter(Counter(server.queries).values()) == {1: 20}


def test_expired_lease_is_taken_over_and_marked_lost(bucket):
    clock = itertools.count(step=lease_lock.LEASE_TIMEOUT).__next__
    first, second = (
        lease_lock.LeaseLock(open_object_store(bucket), "lock", clock) for _ in range(2)
    )
    assert first.try_acquire() == "acquired"
    wait_until(lambda: second.try_acquire() == "acquired")
    wait_until(lambda: first.is_lost)
    assert not second.is_lost
    first.release()
    second.release()


def test_stalled_s3_stops_the_calls_and_keeps_the_replies(server, clock, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    suite = write_evalsuite(server.url, make_echo_cases(600))
    with Minio(tmp_path) as minio:
        monkeypatch.setenv("AWS_ENDPOINT_URL", minio.url)
        minio.create_client().create_bucket(Bucket="store")

        async def suspend_store(request):
            if len(server.requests) == 10:
                minio.process.send_signal(signal.SIGSTOP)
            elif len(server.requests) > 10:
                clock.advance_time(journal.OUTAGE_TIMEOUT)
            await asyncio.sleep(0.05)
            return request.query

        server.handler = suspend_store
        try:
            with pytest.raises(StoreError, match="no response in 30 s"):
                evaluate(suite, store="s3://store", concurrency=4)
            assert len(server.requests) < 300
            assert list((tmp_path / "cache").rglob("*.jsonl.zst"))
        finally:
            minio.process.send_signal(signal.SIGCONT)
        server.handler = lambda request: request.query
        assert evaluate(suite, store="s3://store", resume=True).score == 1
        assert len(server.requests) == 600
