"""Rate limits, retries and the circuit breaker, over real sockets and in virtual time."""

import asyncio
import json
import resource
import ssl
from collections import Counter

import pytest
import trustme
from aiohttp import web

from eval_pipeline.model import Endpoint
from eval_pipeline.transport.chat_replies import read_openai
from eval_pipeline.transport.errors import CallError, build_status_error
from eval_pipeline.transport.http import Connection
from eval_pipeline.transport.limiter import ConcurrencyLimiter, RateLimiter
from eval_pipeline_tests.support.cli import start_cli
from eval_pipeline_tests.support.loopback import restrict_to_loopback
from eval_pipeline_tests.support.programs import find_free_port
from eval_pipeline_tests.support.server import StubServer, make_openai_reply
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite
from eval_pipeline_tests.support.virtual_time import VirtualTimeServer


@pytest.fixture
def server():
    with VirtualTimeServer() as running:
        yield running


def make_delayed_handler(seconds):
    async def handle_request(seen):
        await asyncio.sleep(seconds)
        return seen.query

    return handle_request


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504])
def test_transient_error_is_retried(server, status):
    server.handler = lambda seen: status if len(server.requests) < 3 else seen.query
    assert server.evaluate(write_evalsuite(server.url, make_echo_cases(1)))
    assert len(server.requests) == 3


@pytest.mark.parametrize("status", [429, 500, 503])
def test_retries_are_bounded_and_leave_the_case_unknown(server, status):
    server.handler = lambda seen: status
    evaluated = server.evaluate(write_evalsuite(server.url, make_echo_cases(1)), pass_threshold="0")
    assert (evaluated.verdict, evaluated.cases.unknown) == ("inconclusive", 1)
    assert len(server.requests) == 4


def test_retry_after_is_honoured(server):
    wait = web.Response(status=429, headers={"Retry-After": "100"})
    server.handler = lambda seen: wait if len(server.requests) == 1 else seen.query
    started_at = server.get_time()
    assert server.evaluate(write_evalsuite(server.url, make_echo_cases(1)))
    assert server.get_time() - started_at == pytest.approx(100)


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("2", 2), ("0.5", 0.5), ("Wed, 21 Oct 2015 07:28:00 GMT", 0), ("soon", None), ("²", None)],
)
def test_retry_after_forms(header, seconds):
    assert build_status_error(429, "", {"retry-after": header}).retry_after == seconds


@pytest.mark.parametrize(
    ("body", "headers", "seconds"),
    [
        ("", {"retry-after": "1", "retry-after-ms": "250"}, 0.25),
        ('[{"error": {"details": [{"retryDelay": "17s"}]}}]', {}, 17),
        ("", {"retry-after": f"Wed, 21 Oct {'9' * 30} 07:28:00 GMT"}, None),
        ('{"code": "insufficient_quota", "message": "Tokens per minute"}', {}, None),
    ],
)
def test_provider_specific_retry_delays_are_parsed(body, headers, seconds):
    error = build_status_error(429, body, headers)
    assert (error.symptom, error.retry_after) == ("throttled", seconds)


def test_invalid_key_with_status_400_leaves_case_unknown(server):
    server.handler = lambda seen: web.Response(status=400, text="Please pass a valid API key")
    assert server.evaluate(write_evalsuite(server.url, make_echo_cases(1))).cases.unknown == 1


@pytest.mark.parametrize("status", [401, 403, 429, 500, 503])
def test_failing_endpoint_opens_circuit_and_reports_every_case(server, status):
    server.handler = lambda seen: status
    evaluated = server.evaluate(
        write_evalsuite(server.url, make_echo_cases(2000)), pass_threshold="0"
    )
    assert evaluated.verdict == "inconclusive" and f"HTTP {status}" in evaluated.details.stopped
    assert len(server.requests) < 1000
    assert Counter(evaluated.results.status) == {"ERROR": 2000}


def test_closed_port_opens_circuit(server):
    evaluated = server.evaluate(
        write_evalsuite(f"http://127.0.0.1:{find_free_port()}", make_echo_cases(3000))
    )
    assert evaluated.verdict == "inconclusive" and "is not answering" in evaluated.reason
    assert evaluated.record.get_chunk(0).work_log.count_transcripts() < 3000


def test_initial_timeouts_open_circuit(server):
    server.handler = make_delayed_handler(60)
    evaluated = server.evaluate(write_evalsuite(server.url, make_echo_cases(1000)), timeout=0.3)
    assert evaluated.verdict == "inconclusive" and "no reply in 0.3 s" in evaluated.reason
    assert len(server.requests) < 200


def test_unresponsive_endpoint_warns_once_and_opens_circuit(server, caplog):
    server.handler = make_delayed_handler(60)
    evaluated = server.evaluate(
        write_evalsuite(server.url, make_echo_cases(9)), timeout=30, concurrency=1
    )
    assert evaluated.verdict == "inconclusive" and len(server.requests) <= 5
    assert caplog.text.count("has not replied in its first 15 s") == 1


def test_timeout_of_first_case_does_not_open_circuit(server):
    server.handler = lambda seen: make_delayed_handler(60 if seen.query == "say 0" else 0)(seen)
    evaluated = server.evaluate(
        write_evalsuite(server.url, make_echo_cases(3)), timeout=0.5, concurrency=1
    )
    assert (evaluated.cases.passed, evaluated.cases.unknown) == (2, 1)


def test_isolated_server_errors_do_not_open_circuit(server):
    answer = make_delayed_handler(0.01)
    server.handler = lambda seen: 500 if seen.query.endswith("7") else answer(seen)
    evaluated = server.evaluate(write_evalsuite(server.url, make_echo_cases(300)))
    assert (evaluated.cases.passed, evaluated.cases.unknown) == (270, 30)
    assert evaluated and not evaluated.details.stopped


def test_rate_limited_calls_all_succeed(server):
    answer = make_delayed_handler(0.03)

    def handle_request(seen):
        busy = web.Response(status=429, headers={"Retry-After": "0.1"})
        return busy if server.in_flight > 8 else answer(seen)

    server.handler = handle_request
    assert (
        server.evaluate(write_evalsuite(server.url, make_echo_cases(400)), concurrency=64).score
        == 1
    )
    assert len(server.requests) < 800


@pytest.mark.parametrize(("concurrency", "max_in_flight"), [(None, 128), (3, 3)])
def test_concurrency_is_capped(server, concurrency, max_in_flight):
    server.handler = make_delayed_handler(0.2 if concurrency is None else 0.01)
    server.evaluate(
        write_evalsuite(server.url, make_echo_cases(max_in_flight * 6)), concurrency=concurrency
    )
    assert max_in_flight / 3 < server.max_in_flight <= max_in_flight


def test_timed_cases_run_first_at_concurrency_four(server):
    slots, queued_behind = asyncio.Semaphore(4), {}

    async def serve_four_at_a_time(seen):
        queued_behind[seen.query] = server.in_flight - 1
        async with slots:
            await asyncio.sleep(0.005)
        return seen.query

    server.handler = serve_four_at_a_time
    cases = make_echo_cases(500)
    for case in cases[::5]:
        case["maxLatencyMs"] = 30_000
    assert server.evaluate(write_evalsuite(server.url, cases)).score == 1
    timed = {case["input"] for case in cases[::5]}
    assert set(server.queries[:100]) == timed
    assert max(queued_behind[query] for query in timed) <= 3


@pytest.mark.parametrize("ending", ["time-out", "503"])
def test_failure_past_latency_ceiling_is_not_retried_or_resumed(server, ending):
    async def fail_slowly_once(seen):
        if len(server.requests) > 1:
            return seen.query
        await asyncio.sleep(60 if ending == "time-out" else 0.2)
        return 503

    server.handler = fail_slowly_once
    suite = write_evalsuite(server.url, make_echo_cases(1, maxLatencyMs=100))
    evaluated = server.evaluate(suite, timeout=0.5)
    assert evaluated.cases.failed == 1 and set(evaluated.results.status) == {"ERROR"}
    assert not server.evaluate(resume=evaluated.evaluation)
    assert len(server.requests) == 1


def test_latency_covers_only_successful_attempt(server):
    wait = web.Response(status=429, headers={"Retry-After": "2"})
    server.handler = lambda seen: wait if len(server.requests) == 1 else seen.query
    assert server.evaluate(write_evalsuite(server.url, make_echo_cases(1, maxLatencyMs=1900)))


def test_half_of_the_routes_rate_limit_is_used(server):
    suite = write_evalsuite(server.url, make_echo_cases(20), route={"rateLimit": 10})

    started_at, minutes = server.get_time(), []
    server.handler = lambda seen: (
        minutes.append((server.get_time() - started_at) / 60) or seen.query
    )
    assert server.evaluate(suite)
    assert Counter(map(round, minutes)) == {0: 5, 1: 5, 2: 5, 3: 5}


@pytest.mark.parametrize("per_minute", [0.5, 1, 7.5, 60])
def test_rate_limiter_never_exceeds_its_rate(per_minute):
    now, starts, window = 0.0, [], RateLimiter(per_minute)
    while now < 1200:
        if wait := window.try_acquire(now):
            now += wait
        else:
            starts.append(now)
    assert len(starts) == 20 * (int(per_minute) or per_minute)
    assert all(sum(s <= t < s + 59.99 for t in starts) <= max(1, per_minute) for s in starts)


def simulate_limits(get_latency):
    """Return the limit after each reply from a server whose latency depends on its load."""

    async def collect_limits():
        limiter, limits = ConcurrencyLimiter(128), []
        waiting = [asyncio.create_task(limiter.acquire()) for _ in range(3200)]
        await asyncio.sleep(0)
        for n in range(3000):
            limiter.record_success(
                float("inf"), get_latency(n, min(limiter.in_flight, limiter.limit))
            )
            limiter.release()
            limits.append(limiter.limit)
        for task in waiting:
            task.cancel()
        return limits

    return asyncio.run(collect_limits())


def test_limit_reaches_maximum_at_constant_latency():
    assert simulate_limits(lambda n, load: 0.2)[200:] == [128] * 2800


def test_limit_quadruples_only_without_server_queueing():
    assert simulate_limits(lambda n, load: 0.2)[31] == 128
    assert simulate_limits(lambda n, load: 0.2 * (1 + n // 4))[31] == 32 + 4 * 3 + 28


def test_limit_falls_when_load_raises_latency():
    limits = simulate_limits(lambda n, load: 0.2 * max(1, load / (100 if n < 500 else 8)))
    assert max(limits[:500]) == 128 and sum(limits[1000:]) / 2000 < 32


def test_limit_recovers_when_latency_is_independent_of_load():
    assert simulate_limits(lambda n, load: 0.2 if n < 500 else 5)[-1] == 128


def test_redirect_is_not_followed(server):
    server.handler = lambda seen: web.Response(status=307, headers={"Location": "/elsewhere"})
    assert not server.evaluate(write_evalsuite(server.url, make_echo_cases(1)))
    assert {seen.path for seen in server.requests} == {"/chat/completions"}


def test_proxy_may_be_named_without_a_scheme(server, monkeypatch):
    with restrict_to_loopback(lambda contact: None):
        monkeypatch.setenv("http_proxy", f"127.0.0.1:{server.port}")
        assert server.evaluate(write_evalsuite("http://agent.invalid", make_echo_cases(1)))
    assert server.requests[0].headers["host"] == "agent.invalid"


def test_rejected_proxy_tunnel_counts_as_unreachable(monkeypatch):
    async def reject_tunnel(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async def post_through_proxy():
        async with await asyncio.start_server(reject_tunnel, "127.0.0.1", 0) as proxy:
            port = proxy.sockets[0].getsockname()[1]
            monkeypatch.setenv("https_proxy", f"http://me:passw0rd@127.0.0.1:{port}")
            connection = Connection(Endpoint("https://agent.invalid"))
            with pytest.raises(CallError, match="502") as raised:
                await connection.send_request("", b"{}", {}, None)
            await connection.close()
            return raised.value

    with restrict_to_loopback(lambda contact: None):
        error = asyncio.run(post_through_proxy())
    assert error.symptom == "unreachable" and "passw0rd" not in str(error)


@pytest.mark.parametrize(
    "head",
    [b"200 OK\r\nSet-Cookie: a=" + b"b" * 20_000, "200 Réussi".encode("latin-1")],
    ids=["a long header", "a status in Latin-1"],
)
def test_unusual_response_head_is_accepted(server, head):
    def handle_request(seen):
        body = json.dumps(make_openai_reply(seen.query)).encode()
        length = b"\r\nContent-Length: %d\r\n\r\n" % len(body)
        seen.raw.transport.write(b"HTTP/1.1 " + head + length + body)
        seen.raw.transport.close()
        return 200

    server.handler = handle_request
    assert server.evaluate(write_evalsuite(server.url, make_echo_cases(1)))


def test_tls_is_verified(monkeypatch, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with VirtualTimeServer(context) as server:
        suite = write_evalsuite(server.url, make_echo_cases(1))
        assert "SSL_CERT_FILE" in server.evaluate(suite).results.reason[0]
        assert not server.requests
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert server.evaluate(suite)


def test_queued_calls_do_not_time_out_while_server_replies(server):
    slot = asyncio.Lock()

    async def serve_one_at_a_time(seen):
        async with slot:
            return await make_delayed_handler(0.15)(seen)

    server.handler = serve_one_at_a_time
    assert server.evaluate(write_evalsuite(server.url, make_echo_cases(30)), timeout=2).score == 1
    assert len(server.requests) == 30


@pytest.mark.parametrize(("sent", "read"), [('{"a": 1}', {"a": 1}), ("", {}), ('{"a', '{"a')])
def test_invalid_tool_arguments_are_kept_as_text(sent, read):
    body = make_openai_reply("", tool_calls=[{"function": {"name": "delete", "arguments": sent}}])
    [[call]] = read_openai(body, 0).tool_calls
    assert call.arguments == read


@pytest.mark.parametrize(("limits", "max_in_flight"), [((50, 500), 100), ((100, 100), 36)])
def test_low_open_file_limit_reduces_concurrency(limits, max_in_flight):
    def lower_file_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    async def reply_at_full_concurrency(seen):
        if len(server.requests) >= max_in_flight:
            is_full.set()
        await is_full.wait()
        return seen.query

    is_full = asyncio.Event()
    with StubServer() as server:  # real time, because the client is another process
        server.handler = reply_at_full_concurrency
        suite = write_evalsuite(server.url, make_echo_cases(100))
        with start_cli("run", suite, "--concurrency", 100, preexec_fn=lower_file_limit) as process:
            _, errors = process.communicate()
    assert (process.returncode, server.max_in_flight) == (0, max_in_flight)
    assert not [line for line in errors.splitlines() if "deprecation date" not in line]
