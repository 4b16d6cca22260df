"""A Retry-After delay that is too long to wait for."""

import pytest
from aiohttp import web

from eval_pipeline import evaluate
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite


@pytest.mark.parametrize("concurrency", [None, 1])
@pytest.mark.parametrize("call_number", [1, 30])
def test_one_long_retry_after_leaves_only_its_case_unknown(server, concurrency, call_number):
    throttled = web.Response(status=429, headers={"Retry-After": "121"})
    server.handler = lambda request: (
        throttled if len(server.requests) == call_number else request.query
    )
    result = evaluate(write_evalsuite(server.url, make_echo_cases(100)), concurrency=concurrency)
    assert (result.cases.passed, result.cases.unknown) == (99, 1)


def test_persistent_long_retry_after_opens_the_circuit(server):
    server.handler = lambda request: web.Response(status=429, headers={"Retry-After": "3600"})
    result = evaluate(write_evalsuite(server.url, make_echo_cases(100)), concurrency=1)
    assert (result.verdict, len(server.requests)) == ("inconclusive", 4)
