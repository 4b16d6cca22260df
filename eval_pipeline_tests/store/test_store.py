"""The store on S3: API limits, conditional writes, retries and request counts."""

import base64
import hashlib
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from aiohttp import web
from botocore.client import BaseClient

from eval_pipeline import StoreError, evaluate, rescore
from eval_pipeline.store import Store, s3
from eval_pipeline.store.backends import open_object_store
from eval_pipeline.store.pruning import find_prunable_records
from eval_pipeline_tests.reports.helpers import build_outcome_report
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.history import add_past_evaluations
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite


@pytest.fixture
def s3_request_counts(monkeypatch):
    """Counts the requests to S3, by operation."""
    counts, send_request = Counter(), BaseClient._make_api_call

    def count_request(client, operation, parameters):
        counts.update([operation])
        return send_request(client, operation, parameters)

    monkeypatch.setattr(BaseClient, "_make_api_call", count_request)
    return counts


def test_no_command_reads_the_whole_history(server, bucket, s3_request_counts):
    suite = write_evalsuite(server.url, make_echo_cases(1))
    add_past_evaluations(Store(bucket), evaluate(suite).record, 100)
    for max_requests, *command in [
        (56, "run", suite),
        (80, "run", suite, "--baseline", "last-passed"),
        (6, "run", suite, "--resume"),
        (48, "show", "last"),
        (22, "list", "--limit", 10),
        (2, "prune", "--older-than", 30),
    ]:
        s3_request_counts.clear()
        assert cli(*command, "--store", bucket).code == (2 if "--resume" in command else 0)
        assert s3_request_counts.total() <= max_requests, (command, s3_request_counts)


def test_listing_and_deleting_go_past_one_page(bucket, s3_request_counts):
    files, names = open_object_store(bucket), [f"{n:04} größe+%20&<" for n in range(1001)]
    with ThreadPoolExecutor(8) as writers:
        list(writers.map(lambda name: files.write(f"a/{name}", b""), names))
    files.write("ab/kept", b"")
    assert files.list_names("a") == names
    files.delete_prefix("a")
    assert (files.list_names("a"), files.list_names("ab"), s3_request_counts["DeleteObjects"]) == (
        [],
        ["kept"],
        2,
    )


def test_exactly_one_concurrent_create_succeeds(bucket):
    for files in map(open_object_store, (bucket, "local")):
        with ThreadPoolExecutor(8) as writers:
            created = list(writers.map(files.create, ["key"] * 8, [bytes([n]) for n in range(8)]))
        assert sum(created) == 1 and files.read("key") == bytes([created.index(True)])


def test_changed_credentials_are_used_at_once(bucket):
    Store(bucket)
    os.environ["AWS_SECRET_ACCESS_KEY"] = "another-secret"
    with pytest.raises(StoreError, match="SignatureDoesNotMatch"):
        Store(bucket)


@pytest.fixture
def open_scripted_bucket(server):
    """A function that opens a stub bucket served by `handlers` in order, for faults MinIO lacks."""
    os.environ["AWS_ENDPOINT_URL"] = server.url

    def open_bucket(*handlers):
        async def handle_request(request):
            request.body = await request.raw.read()
            return await handlers[min(len(server.requests), len(handlers)) - 1](request)

        server.requests.clear()
        server.handler = handle_request
        return open_object_store("s3://bucket")

    return open_bucket


def make_response_handler(text="", status=200, headers=None):
    async def send_request(request):
        return web.Response(text=text, status=status, headers=headers)

    return send_request


def make_error_handler(status, code):
    return make_response_handler(f"<Error><Code>{code}</Code><Message>no</Message></Error>", status)


async def send_truncated_body(request):
    stream = web.StreamResponse(headers={"Content-Length": "5"})
    await stream.prepare(request.raw)
    await stream.write(b"wh")
    request.raw.transport.close()
    return stream


def test_conflicting_conditional_write_is_retried(open_scripted_bucket):
    conflict = make_error_handler(409, "ConditionalRequestConflict")
    assert open_scripted_bucket(conflict, make_response_handler()).create("key", b"content") is True
    assert (
        open_scripted_bucket(conflict, make_error_handler(412, "PreconditionFailed")).create(
            "key", b"content"
        )
        is False
    )
    with pytest.raises(StoreError, match="ConditionalRequestConflict"):
        open_scripted_bucket(conflict).create("key", b"content")


@pytest.mark.parametrize(
    "fault",
    [
        send_truncated_body,
        make_response_handler("whale", headers={"x-amz-checksum-crc32": "AAAAAA=="}),
    ],
)
def test_truncated_or_corrupt_download_is_retried(open_scripted_bucket, server, fault):
    assert open_scripted_bucket(fault, make_response_handler("whole")).read("key") == b"whole"
    with pytest.raises(StoreError, match="cannot read s3://bucket/key"):
        open_scripted_bucket(fault).read("key")
    assert len(server.requests) == s3.MAX_ATTEMPTS


def test_a_key_that_a_batch_did_not_delete_is_an_error(open_scripted_bucket, server):
    files = open_scripted_bucket(
        make_response_handler(
            "<ListBucketResult><Contents><Key>a/b</Key></Contents></ListBucketResult>"
        ),
        make_response_handler(
            "<DeleteResult><Error><Code>AccessDenied</Code></Error></DeleteResult>"
        ),
    )
    with pytest.raises(StoreError, match=r"cannot delete s3://bucket/a: .*AccessDenied"):
        files.delete_prefix("a")
    delete_request = server.requests[1]
    assert (
        base64.b64decode(delete_request.headers["content-md5"])
        == hashlib.md5(delete_request.body).digest()
    )


@pytest.mark.parametrize("url", ["gs://b/x", "S3://b", "s3://", "s3:/b/x", "https://b.example/x"])
def test_unsupported_url_is_not_treated_as_a_directory(server, url):
    suite = write_evalsuite(server.url, make_echo_cases(1))
    for flag in ("--store", "--output-dir"):
        result = cli("run", suite, flag, url)
        assert result.code == 2 and f"{url} is neither a directory nor s3://" in result.err
    assert not server.requests


def test_invalid_endpoint_url_raises_store_error():
    os.environ["AWS_ENDPOINT_URL"] = "no scheme"
    with pytest.raises(StoreError, match="Invalid endpoint"):
        Store("s3://bucket")


def test_a_stray_file_is_not_the_last_evaluation():
    id = build_outcome_report(a=True).evaluation.id
    Path(".eval-pipeline/evaluations/Thumbs.db").touch()
    assert Store().find("last").id == id


def find_prunable_ids(keep=1, before=None):
    before = before or datetime.now(UTC) + timedelta(seconds=1)
    return [record.id for record in find_prunable_records(Store(), before, keep)]


def test_pruning_keeps_the_failure_that_follows_the_last_pass():
    _, earlier_failure, failure = (
        build_outcome_report(a=passes).record for passes in (True, False, False)
    )
    Store().create(failure.suite, "api")
    assert find_prunable_ids() == [earlier_failure.id]


def test_old_pass_is_pruned_once_a_newer_pass_exists():
    old = build_outcome_report(a=True).evaluation.id
    before = build_outcome_report(a=False).evaluation.created_at
    build_outcome_report(a=False)
    assert find_prunable_ids(before=before) == []
    build_outcome_report(a=True), build_outcome_report(a=False)
    assert find_prunable_ids(before=before) == [old]
    assert find_prunable_ids(keep=5, before=before) == []


def test_revisions_are_pruned_together():
    old = build_outcome_report(a=False).evaluation.id
    revision = rescore(old).record
    build_outcome_report(a=False)
    assert find_prunable_ids(before=revision.evaluation.created_at) == []
    assert find_prunable_ids() == [old, revision.id]
