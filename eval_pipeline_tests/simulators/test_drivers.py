"""A simulated user and earlier messages, with the drivers that have a format of their own."""

from pathlib import Path

import yaml

from eval_pipeline.simulators.prompt import END_MARKER
from eval_pipeline_tests.agents.test_responses_api import make_message
from eval_pipeline_tests.simulators.support import (
    GOAL,
    SIMULATOR,
    is_simulator_request,
    list_prompts,
    serve_user,
    write_cases,
)
from eval_pipeline_tests.support.cli import cli

CALL = {"id": "a", "type": "function", "function": {"name": "find", "arguments": "{}"}}
HISTORY = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "found"},
    {"role": "assistant", "content": "<think>HIDDEN</think>Yes?"},
]


def run_conversation(server, reply, *flags, **fields):
    """Run the user messages `one` and `two`, and return the bodies that the agent received."""
    serve_user(
        server, *["one"] * (1 + ("messages" in fields)), "two", END_MARKER, agent=lambda _: reply
    )
    case = {"goal": GOAL, "input": "one", "contains": "ok", "max_tool_calls": 0} | fields
    assert cli("run", write_cases(case), *SIMULATOR, *flags).code == 0
    assert "HIDDEN" not in repr(list_prompts(server))
    return [request.body for request in server.requests if not is_simulator_request(request)]


def test_responses_api(server):
    flags, reply = ("--agent", server.url, "--api", "Responses"), {"output": [make_message("ok")]}
    _, body = run_conversation(server, reply, *flags, messages=HISTORY)
    kinds = [item.get("role") or item["type"] for item in body["input"]]
    assert kinds[:4] == ["user", "function_call", "function_call_output", "assistant"]
    assert [item["content"] for item in body["input"][4:]] == ["one", "ok", "two"]


def test_json_api(server):
    config = {"body": {"history": "{{history}}", "q": "{{input}}"}, "url": server.url}
    Path("api.yaml").write_text(yaml.dump(config | {"reply": {"text": "a", "tool_calls": "c"}}))
    _, body = run_conversation(server, {"a": "ok", "c": []}, "--agent=api.yaml", messages=HISTORY)
    exchange = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "ok"}]
    assert body == {"history": HISTORY + exchange, "q": "two"}


def test_lightspeed(server):
    flags = "--agent", f"{server.url}/v1", "--api", "Lightspeed", "--model", "openai/gpt-4o"
    bodies = run_conversation(server, {"response": "ok", "conversation_id": "c1"}, *flags)
    fields = {"provider": "openai", "model": "gpt-4o"}
    assert bodies == [
        {"query": "one", **fields},
        {"query": "two", "conversation_id": "c1", **fields},
    ]
    assert server.requests[0].path == "/v1/query"


def test_anthropic_gets_a_system_prompt_and_no_empty_message(server, caplog):
    tool_use = {"type": "tool_use", "id": "a", "name": "find", "input": {}}
    serve_user(server, "one", "two", END_MARKER, agent=lambda _: {"content": [tool_use]})
    case = {"goal": GOAL, "messages": [{"role": "system", "content": "Rules"}], "tools": "find"}
    flags = "--agent", server.url, "--api", "Anthropic"
    assert cli("run", write_cases(case), *SIMULATOR, *flags).code == 0
    body = server.requests[-2].body
    assert (body["system"], [m["content"] for m in body["messages"]]) == ("Rules", ["one", "two"])
    Path("db.py").write_text("def get_state(id):\n    return {}\n")
    cli("rescore", "last", "--simulator", "openai/gpt-4o", "--state", "db.py:get_state")
    assert "--simulator is not called" in caplog.text and "--state is not called" in caplog.text
