import json
import os
from pathlib import Path

import pandas
import pytest
import yaml

from eval_pipeline import Usage, evaluate
from eval_pipeline_tests.formats.table.support import get_case_statuses, get_table_error, write_file
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.suites import write_evalsuite

CONVERSATION_CASES = pandas.DataFrame({"conversation": "c", "input": ["a", "b"], "expected": "ok"})


def write_agent_file(**keys):
    defaults = {
        "url": "http://127.0.0.1/ask",
        "body": {"q": "{{input}}"},
        "reply": {"text": "text"},
    }
    return write_file("bot.yaml", yaml.safe_dump(defaults | keys))


def test_case_text_is_not_interpolated_and_the_key_is_not_stored(server):
    os.environ["BOT_TOKEN"] = token = "tok-0123456789abcdef"
    questions = [
        '"}, "admin": true, "x": {"',
        "{{case}} {{7*7}} ${BOT_TOKEN}",
        "\\1 \\g<0>\né",
        "007",
    ]
    server.handler = lambda request: {"data": [{"say": "ok " + request.headers["x-token"]}]}
    agent = write_agent_file(
        url=server.url + "/ask/",
        query={"version": "2&3"},
        headers={"X-Token": "Key ${BOT_TOKEN}", "X-Team": "qa"},
        body={"q": "{{ input }}", "wrapped": ["Q: {{input}}!"], "k": 3, "stream": False},
        reply={"text": "data[0].say"},
    )
    cases = pandas.DataFrame({"input": questions, "contains": "ok"})
    assert evaluate(cases, agent=agent, concurrency=1).score == 1
    assert [request.body for request in server.requests] == [
        {"q": q, "wrapped": [f"Q: {q}!"], "k": 3, "stream": False} for q in questions
    ]
    first = server.requests[0]
    assert (first.path, dict(first.raw.query)) == ("/ask/", {"version": "2&3"})
    assert (first.headers["x-token"], first.headers["x-team"]) == (f"Key {token}", "qa")
    stored = [path for path in Path(".eval-pipeline").rglob("*") if path.is_file()]
    assert stored and not any(token.encode() in path.read_bytes() for path in stored)


def test_reply_paths_extract_fields_and_turns_share_a_conversation(server):
    server.handler = lambda _: {
        "out": "ok",
        "thread": "t-1",
        "docs": [{"body": "one"}, {"body": "two"}],
        "steps": [{"tool": "find", "with": {"n": 1}}],
        "used": [3, 4],
    }
    body = {"q": "{{input}}", "past": "{{history}}", "local_id": "{{conversation_id}}"}
    reply = {
        "text": "out",
        "conversation_id": "thread",
        "contexts": "docs[].body",
        "tool_calls": "steps[].{name: tool, arguments: with}",
        "input_tokens": "used[0]",
        "output_tokens": "used[1]",
    }
    body["remote_id"] = "{{returned_conversation_id}}"
    evaluated = evaluate(
        CONVERSATION_CASES, agent=write_agent_file(url=server.url, body=body, reply=reply)
    )
    first, second = (request.body for request in server.requests)
    assert (first["past"], first["remote_id"], second["remote_id"]) == ([], None, "t-1")
    assert first["local_id"] == second["local_id"]
    assert [message["content"] for message in second["past"]] == ["a", "ok"]
    last = next(iter(evaluated.record.get_chunk(0).work_log.iter_transcripts())).replies[-1]
    assert (last.contexts, last.usage) == (("one", "two"), Usage(3, 4))
    assert [(call.name, call.arguments) for [call] in last.tool_calls] == [("find", {"n": 1})]


def test_a_reply_without_the_text_cannot_pass(server):
    replies = {
        "fine": {"text": "ok"},
        "other": {"error": "busy"},
        "nested": {"text": {}},
        "bad": 400,
    }
    server.handler = lambda request: replies[request.body["q"]]
    cases = pandas.DataFrame({"input": list(replies), "forbidden": "secret"})
    evaluated = evaluate(cases, agent=write_agent_file(url=server.url))
    assert get_case_statuses(evaluated) == dict.fromkeys(replies, "ERROR") | {"fine": "PASS"}
    assert evaluated.cases.failed == 3
    assert "the reply has nothing at text" in evaluated.results["reason"][1]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"body": {"q": "{{question}}"}}, "body.q: no placeholder 'question'"),
        ({"body": {"q": "hello"}}, "never sends the question"),
        ({"body": {"q": "{{input}} {{history}}"}}, "must be the whole value"),
        ({"body": {"q": "{{messages}}", "k": "${KEY}"}}, "only in `headers`"),
        ({"headers": {"Authorization": "Bearer abc"}}, "must end with a variable"),
        ({"headers": {"X-Q": "{{input}}"}}, "only in `body`"),
        ({"query": {"api_key": "abc"}}, "would be stored"),
        ({"reply": {"text": "$.a"}}, "must be a JMESPath expression"),
        ({"reply": {"text": "a[0:1].jion(' ', b)"}}, "no function 'jion'; did you mean 'join'"),
        ({"reply": {"text": "not_null(a, join(b))"}}, "join() cannot take 1 argument"),
        ({"reply": {"text": "(" * 5000}}, "must be a JMESPath expression"),
        ({"url": "file:///etc/hosts"}, "must be an http"),
        ({"heders": {}}, "did you mean 'headers'"),
        ({}, "the table has conversations"),
    ],
)
def test_invalid_agent_file_is_rejected_before_any_call(keys, cause):
    assert cause in get_table_error(CONVERSATION_CASES, agent=write_agent_file(**keys))


def test_an_unset_variable_exits_2(server):
    agent = write_agent_file(url=server.url, headers={"Authorization": "Bearer ${UNSET_TOKEN}"})
    result = cli("run", write_file("a.csv", "input,expected\na,b"), "--agent", agent)
    assert (result.code, server.requests) == (2, [])
    assert "UNSET_TOKEN is empty or not set" in result.err


@pytest.mark.parametrize(
    ("api", "url_path", "expected_path"),
    [
        ("OpenAI", "/v1", "/v1/chat/completions"),
        ("OpenAI", "/v1/chat/completions/", "/v1/chat/completions"),
        ("Anthropic", "", "/v1/messages"),
        ("Anthropic", "/v1/messages", "/v1/messages"),
    ],
)
def test_a_url_is_a_chat_endpoint(server, api, url_path, expected_path):
    os.environ["MY_KEY"] = "key-0123456789"
    cases = write_file("a.csv", "input,expected\n007,007")
    flags = "--api", api, "--model", "small", "--api-key-env", "MY_KEY"
    assert cli("run", cases, "--agent", server.url + url_path, *flags).code == 0
    [request] = server.requests
    assert (request.path, request.body["model"]) == (expected_path, "small")
    assert request.headers["authorization"] == "Bearer key-0123456789"


def test_chat_flags_are_rejected_for_other_agents():
    assert "--model applies only to --agent URL" in get_table_error(
        CONVERSATION_CASES, route="small"
    )


@pytest.mark.parametrize("agent", ["agent.py:answer", "bot.yaml", "http://127.0.0.1/v1"])
def test_tenant_suite_cannot_define_an_agent(server, agent):
    write_file("agent.py", "open('imported', 'w')\ndef answer(q): return q")
    write_agent_file(url=server.url)
    case = {"name": "a", "input": "a"}
    turn = {"turn_id": "1", "query": "a", "turn_metrics": ["assert:answered"]}
    conversation = {"conversation_group_id": "a", "turns": [turn]}
    suite = write_evalsuite(server.url, [case])

    def validate_manifest(entry):
        manifest = write_file("manifest.json", json.dumps([entry]))
        return cli("validate", suite, "--manifest", manifest).code

    assert validate_manifest(case) == validate_manifest(conversation) == 0
    config = {"type": "function", "function": agent, "url": agent}
    for extra in {"agent": agent}, {"driver": "function"}, {"agent_config": config}:
        assert validate_manifest(case | extra) == validate_manifest(conversation | extra) == 2
    assert cli("run", suite, "--agent", agent).code == 2
    annotated = write_evalsuite(server.url, [case], annotations={"eval-pipeline/agents": agent})
    assert cli("run", annotated).code == 2
    assert not Path("imported").exists() and not server.requests
