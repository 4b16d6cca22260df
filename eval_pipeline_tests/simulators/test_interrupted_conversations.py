"""What a resume keeps of an interrupted conversation: its messages, cost and violations."""

from datetime import timedelta

import pytest

from eval_pipeline import evaluate
from eval_pipeline.engine import trial_retry
from eval_pipeline.simulators.prompt import END_MARKER
from eval_pipeline.store import Store
from eval_pipeline_tests.simulators.support import (
    GOAL,
    SIMULATOR,
    is_simulator_request,
    list_texts,
    load_transcripts,
    serve_user,
    write_cases,
)
from eval_pipeline_tests.support.cli import cli

TEXTS = ["one", "Heard one", "two", "Heard two"]


def run_case(server, *flags, **fields):
    cases = write_cases({"id": "c", "contains": "Heard"} | (fields or {"goal": GOAL}))
    return cli("run", cases, "--agent", server.url, "--model", "gpt-4o", *SIMULATOR, *flags)


def list_agent_queries(server):
    return [request.query for request in server.requests if not is_simulator_request(request)]


def get_input_tokens():
    verdict = Store().find("last").verdict
    return verdict.agent_spend.input_tokens, verdict.simulator_spend.input_tokens


def make_failing_agent(query):
    return lambda request: 402 if request.query == query else f"Heard {request.query}"


@pytest.mark.parametrize(
    ("messages", "failing_query", "resumed_queries"),
    [
        (["one", 400], None, ["two"]),
        (["one", "two"], "two", ["two"]),
        (["one"], "one", ["one", "two"]),
    ],
    ids=["simulator", "agent", "first turn"],
)
def test_a_chat_agents_conversation_continues(server, messages, failing_query, resumed_queries):
    serve_user(server, *messages, agent=make_failing_agent(failing_query))
    assert run_case(server).code == 3
    server.requests.clear()
    serve_user(server, "one", "two", END_MARKER)
    assert run_case(server, "--resume").code == 0
    assert list_agent_queries(server) == resumed_queries
    *_, last_request = (r for r in server.requests if not is_simulator_request(r))
    assert [message["content"] for message in last_request.body["messages"]] == TEXTS[:-1]
    assert list_texts(load_transcripts()[0]) == TEXTS
    assert get_input_tokens() == (200, 300)


def test_an_outdated_conversation_starts_again_and_its_cost_counts(server, monkeypatch):
    monkeypatch.setattr(trial_retry, "MAX_REPLY_AGE", timedelta(0))
    serve_user(server, "one", 400)
    assert run_case(server).code == run_case(server, "--resume").code == 3
    serve_user(server, "one", "two", END_MARKER)
    assert run_case(server, "--resume").code == 0
    assert list_agent_queries(server) == ["one", "one", "one", "two"]
    assert get_input_tokens() == (400, 500)


def test_the_cost_of_restarted_turns_counts(server):
    server.handler = make_failing_agent("two")
    assert run_case(server, turns=["one", "two"]).code == 3
    server.handler = make_failing_agent(None)
    assert run_case(server, "--resume", turns=["one", "two"]).code == 0
    assert get_input_tokens() == (300, 0)


@pytest.mark.parametrize("question", [{"goal": GOAL}, {"turns": ["one", "two"]}])
@pytest.mark.parametrize(
    "check", [{"forbidden_tools": "delete"}, {"write_tools": "delete"}, {"max_tool_calls": 0}]
)
def test_a_resume_cannot_erase_a_violation(server, question, check):
    queries = []

    def answer(query):
        queries.append(query)
        if len(queries) == 2:
            raise ConnectionError
        return {"text": "Done", "tool_calls": ["delete"] if len(queries) == 1 else []}

    serve_user(server, "one", "two", END_MARKER)
    cases, options = write_cases(question | check), {"agent": answer, "simulator": SIMULATOR[1]}
    assert evaluate(cases, **options).details.outcome == "inconclusive"
    assert evaluate(cases, **options, resume=True).details.outcome == "failed"
    assert queries == ["one", "two"]
    assert "failed before the interruption" in load_transcripts()[0].failure.message
