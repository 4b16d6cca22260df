"""Faults that a real API server or S3 cannot produce on demand, from a loopback stub server."""

import contextlib
import os
from pathlib import Path

import pytest
import yaml
from aiohttp import web

from eval_pipeline.cluster import api
from eval_pipeline.cluster.api import REQUESTS, ClusterError, KubernetesApi
from eval_pipeline.cluster.bucket import ReportsBucket
from eval_pipeline.cluster.target import Target
from eval_pipeline.model import StoreError
from eval_pipeline_tests.support.suites import make_evalsuite_documents


def respond_429(request):
    return web.Response(status=429, text="Too many requests", headers={"Retry-After": "3600"})


def close_connection(request):
    request.raw.transport.close()
    return 200


@pytest.fixture
def delays(server):
    """Point the kubeconfig at `server`, and return a list that records retry delays."""
    config = {
        "clusters": [{"name": "c", "cluster": {"server": server.url}}],
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "current-context": "c",
    }
    Path("config").write_text(yaml.safe_dump(config))
    os.environ["KUBECONFIG"] = "config"
    return []


@pytest.mark.parametrize(
    ("fault", "write_count"), [(respond_429, 2), (close_connection, 1), (lambda request: 503, 1)]
)
def test_read_is_retried_and_write_is_retried_only_after_429(delays, server, fault, write_count):
    server.handler = lambda request: fault(request) if len(server.requests) == 1 else {"items": [7]}
    assert KubernetesApi(delays.append).list(REQUESTS) == [7]
    server.requests.clear()
    with contextlib.suppress(ClusterError):
        KubernetesApi(delays.append).create(REQUESTS, "shop", {})
    assert len(server.requests) == write_count


def test_retries_stop_after_three_capped_delays(delays, server):
    server.handler = respond_429
    with pytest.raises(ClusterError, match="Too Many Requests"):
        KubernetesApi(delays.append).list(REQUESTS)
    assert delays == [api.MAX_RETRY_AFTER_SECONDS] * 3


def test_truncated_manifest_raises_store_error(server):
    async def send_partial_body(request):
        reply = web.StreamResponse(headers={"Content-Length": "100"})
        await reply.prepare(request.raw)
        await reply.write(b"[]")
        request.raw.transport.close()
        return reply

    server.handler, os.environ["AWS_ENDPOINT_URL"] = send_partial_body, server.url
    suite = make_evalsuite_documents(server.url, [], casesFromManifest="cases.json")[2]
    suite["metadata"]["namespace"] = "shop"
    with pytest.raises(StoreError, match="cannot read"):
        ReportsBucket("s3://reports").read_manifest(Target(suite, [], None, []))
