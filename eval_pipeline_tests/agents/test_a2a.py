"""The A2A driver, against the official SDK's server and against faulty servers."""

import os
import re
from pathlib import Path

import pytest

from eval_pipeline.agents.a2a_card import select_interface
from eval_pipeline.model import Agent, Endpoint
from eval_pipeline_tests.agents.conversations import run_conversation
from eval_pipeline_tests.simulators.support import GOAL, SIMULATOR, serve_user, write_cases
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.server import StubServer


@pytest.fixture(scope="module")
def sdk_server():
    from eval_pipeline_tests.agents.a2a_server import serve_a2a_agent

    with serve_a2a_agent() as url_and_executor:
        yield url_and_executor


def make_agent(url, timeout=20):
    return Agent("agent", "a2a", Endpoint(url, timeout=timeout))


def make_card(url, binding="JSONRPC"):
    return {"supportedInterfaces": [{"url": url, "protocolBinding": binding}]}


def make_task(state, **fields):
    return {"result": {"task": {"id": "t", "status": {"state": f"TASK_STATE_{state}"}, **fields}}}


@pytest.mark.parametrize("path", ["rpc", "rest", "legacy", "rpc/api"])
def test_conversation_shares_one_context_and_continues_a_waiting_task(sdk_server, path):
    url, executor = sdk_server
    executor.contexts.clear()
    queries = "echo hi", "ask", "Oslo", "slow", "data", "reject"
    transcript = run_conversation(make_agent(f"{url}/{path}"), *queries)
    assert transcript.failure is None
    assert [reply.text for reply in transcript.replies] == [
        "echo hi",
        "artifact of ask\nstatus of ask",
        "artifact of Oslo",
        "artifact of slow",
        '{"city":"Zürich"}',
        "status of reject",
    ]
    assert "status of Oslo" in transcript.replies[2].received_text
    assert [bool(reply.refusal_signal) for reply in transcript.replies] == [False] * 5 + [True]
    assert len({context.context_id for context in executor.contexts}) == 1
    task_ids = [context.task_id for context in executor.contexts]
    assert task_ids[1] == task_ids[2] != task_ids[3]

    headers = [
        context.call_context.state["headers"]["traceparent"] for context in executor.contexts
    ]
    [trace_id] = {reply.trace_id for reply in transcript.replies}
    assert all(re.fullmatch(f"00-{trace_id}-[0-9a-f]{{16}}-01", header) for header in headers)
    assert len(trace_id) == 32 and len(set(headers)) == len(queries)


@pytest.mark.parametrize(("query", "state"), [("fail", "failed"), ("login", "auth-required")])
def test_unfinished_task_is_unknown_even_with_an_artifact(sdk_server, query, state):
    transcript = run_conversation(make_agent(f"{sdk_server[0]}/rpc"), query)
    assert transcript.failure.message == f"the task's state is {state}: status of {query}"
    assert not transcript.failure.unusable and not transcript.replies


def test_task_that_times_out_is_cancelled_and_not_sent_again(server):
    server.handler = lambda request: make_task("WORKING") if request.body else 404
    transcript = run_conversation(make_agent(server.url, timeout=0.5), "hello")
    methods = [request.body.get("method") for request in server.requests]
    assert (methods.count("SendMessage"), methods[-1]) == (1, "CancelTask")
    assert "no reply in 0.5 s" in transcript.failure.message


def test_failed_poll_does_not_send_the_message_again(server):
    done = make_task("COMPLETED", artifacts=[{"parts": [{"text": "do"}, {"text": "ne"}]}])
    replies = iter([404, make_task("SUBMITTED"), 503, done])
    server.handler = lambda request: next(replies)
    assert run_conversation(make_agent(server.url), "hello").replies[0].text == "done"
    assert [r.body["method"] for r in server.requests[1:]] == ["SendMessage", "GetTask", "GetTask"]


@pytest.mark.parametrize(
    ("card", "reply", "message", "is_agent_fault"),
    [
        (404, {"error": {"code": -32603, "message": "boom"}}, "SendMessage failed", False),
        (404, {"result": {"status": 3}}, "not an A2A message or task", True),
        (404, [], "not a JSON-RPC response", True),
        (404, make_task("COMPLETED"), "has no text", True),
        (make_card("x", "GRPC"), None, "it offers GRPC 1.0", False),
        ([1], None, "is unusable", False),
    ],
)
def test_faulty_server(server, card, reply, message, is_agent_fault):
    server.handler = lambda request: reply if request.body else card
    failure = run_conversation(make_agent(server.url), "hello").failure
    assert message in failure.message and failure.unusable == is_agent_fault


def test_card_cannot_send_the_key_to_another_origin(server):
    os.environ["EVAL_PIPELINE_API_KEY"] = "key-of-the-first-server"
    Path("cases.csv").write_text("input,contains\nhello,hi\nbye,hi\n")
    with StubServer() as other_server:
        card, reply = make_card(f"{other_server.url}/rpc"), {"message": {"parts": [{"text": "hi"}]}}
        server.handler = lambda request: {"result": reply} if request.body else card
        card_url = f"{server.url}/.well-known/agent-card.json"
        assert cli("run", "cases.csv", "--agent", card_url, "--api", "A2A").code == 0
    assert not other_server.requests
    assert [r.path for r in server.requests] == ["/.well-known/agent-card.json", "/rpc", "/rpc"]
    assert server.requests[-1].headers["authorization"] == "Bearer key-of-the-first-server"


@pytest.mark.parametrize(
    ("card_url", "expected"),
    [
        ("https://a.example:443/other/", "https://a.example/other/"),
        ("rpc", "https://a.example/team/rpc"),
        ("http://a.example/team/rpc", "https://a.example/team/rpc"),
        ("http://localhost:9999/", "https://a.example/team/"),
        ("//b.example//c.example", "https://a.example/team//c.example"),
        ("https://a.example@b.example/rpc?v=1", "https://a.example/team/rpc?v=1"),
    ],
)
def test_interface_stays_on_the_given_origin(card_url, expected):
    assert select_interface(make_card(card_url), "https://a.example/team").url == expected


def test_a_simulated_user_answers_a_waiting_task(sdk_server, server):
    url, executor = sdk_server
    executor.contexts.clear()
    serve_user(server, "ask", "Oslo", "[END]")
    cases = write_cases({"goal": GOAL, "contains": "artifact of Oslo"})
    assert cli("run", cases, "--agent", f"{url}/rpc", "--api", "A2A", *SIMULATOR).code == 0
    first, second = executor.contexts
    assert (first.context_id, first.task_id) == (second.context_id, second.task_id)
