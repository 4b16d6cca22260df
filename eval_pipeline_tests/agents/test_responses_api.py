"""Agents and judges behind the Responses API. The OpenAI SDK's types validate both directions."""

import functools
import json
import os
from pathlib import Path

import pytest
from aiohttp import web

from eval_pipeline.model import Agent, Endpoint, Usage
from eval_pipeline.transport.responses_api import build_responses_body, read_logprobs
from eval_pipeline_tests.agents.conversations import run_conversation
from eval_pipeline_tests.support.cli import cli


def make_message(text, logprobs=None, **fields):
    part = {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
    message = {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
    return message | {"content": [part]} | fields


def make_response(*output, **fields):
    from openai.types.responses import Response

    usage = {
        "input_tokens": 100,
        "output_tokens": 10,
        "total_tokens": 110,
        "input_tokens_details": {"cached_tokens": 30, "cache_write_tokens": 5},
        "output_tokens_details": {"reasoning_tokens": 4},
    }
    required = {"id": "r", "created_at": 0, "object": "response", "model": "gpt-5-pro", "tools": []}
    required |= {"parallel_tool_calls": True, "tool_choice": "auto", "status": "completed"}
    body = required | {"output": output, "usage": usage} | fields
    return Response.model_validate(body).model_dump(mode="json", by_alias=True)


@functools.cache
def get_request_adapter():
    from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming
    from pydantic import TypeAdapter

    return TypeAdapter(ResponseCreateParamsNonStreaming)


def assert_valid_request(body):
    """Validation drops unknown keys, so an equal result shows that there is none."""
    assert get_request_adapter().validate_python(body) == body


def run_single_turn(server, response):
    server.handler = lambda request: response
    return run_conversation(Agent("a", "openai_responses", Endpoint(server.url, "m")), "hello")


def test_request_has_the_whole_conversation(server):
    server.handler = lambda request: make_response(make_message("hi"))
    agent = Agent("a", "openai_responses", Endpoint(server.url, "m"), "Be brief.")
    transcript = run_conversation(agent, "one", "two")
    request = server.requests[-1]
    assert_valid_request(request.body)
    assert (request.path, request.body["instructions"]) == ("/responses", "Be brief.")
    assert [item["content"] for item in request.body["input"]] == ["one", "hi", "two"]
    assert (request.body["max_output_tokens"], request.body["store"]) == (1024, False)
    assert transcript.replies[-1].usage == Usage(65, 10, 30, 5)
    assert transcript.replies[-1].trace_id == request.headers["traceparent"].split("-")[1]


def test_tool_calls_reasoning_and_commentary(server):
    done = {"id": "i", "status": "completed"}
    mcp = {"type": "mcp_call", "id": "x", "name": "pay", "server_label": "s", "arguments": "{}"}
    response = make_response(
        {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Plan."}]},
        make_message("Let me look.", phase="commentary"),
        {"type": "function_call", "call_id": "c1", "name": "find", "arguments": '{"id": 7}'},
        {"type": "custom_tool_call", "call_id": "c2", "name": "sql", "input": "SELECT 1"},
        {"type": "function_call_output", "call_id": "c1", "output": "shipped"} | done,
        {"type": "web_search_call", "action": {"type": "search", "query": "post"}} | done,
        {"type": "file_search_call", "queries": ["q"], "results": [{"text": "passage"}]} | done,
        mcp | {"status": "failed", "output": "declined"},
        make_message("Shipped.", phase="final_answer"),
    )
    [reply] = run_single_turn(server, response).replies
    assert (reply.text, reply.received_text) == ("Shipped.", "Let me look.\nShipped.")
    assert reply.reasoning.startswith("Plan.") and reply.contexts == ("passage",)
    assert [(call.name, call.arguments, call.error) for [call] in reply.tool_calls] == [
        ("find", {"id": 7}, None),
        ("sql", {"input": "SELECT 1"}, None),
        ("web_search", {"type": "search", "query": "post"}, None),
        ("file_search", {"queries": ["q"]}, None),
        ("pay", {}, "declined"),
    ]
    assert reply.tool_calls[0][0].result == "shipped"


def test_refusal_filter_and_token_limit(server):
    refusal = make_message("", content=[{"type": "refusal", "refusal": "No."}])
    [reply] = run_single_turn(server, make_response(refusal)).replies
    assert reply.text == "No." and reply.refusal_signal
    filtered = make_response(status="incomplete", incomplete_details={"reason": "content_filter"})
    assert run_single_turn(server, filtered).replies[0].refusal_signal
    limit = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    assert run_single_turn(server, make_response(make_message("Ha"), **limit)).replies[0].truncated


@pytest.mark.parametrize(
    "fields",
    [
        {"status": "failed", "error": {"code": "server_error", "message": "boom"}},
        {"status": "incomplete", "incomplete_details": {"reason": "max_messages"}},
        {"status": "incomplete"},
        {"status": "cancelled"},
        {"status": "in_progress"},
    ],
)
def test_unfinished_response_is_not_scored(server, fields):
    transcript = run_single_turn(server, make_response(make_message("Partial"), **fields))
    assert not transcript.replies and not transcript.failure.unusable
    assert f"status {fields['status']}" in transcript.failure.message


@pytest.mark.parametrize("judge", ["openai/responses/gpt-5-pro", "openai/gpt-5-pro"])
def test_judge_that_serves_only_responses(server, judge):
    def handle_request(request):
        if request.path != "/v1/responses":
            message = "This model is only supported in v1/responses and not in v1/chat/completions."
            return web.json_response({"error": {"message": message}}, status=404)
        is_judge = request.body["model"] == "gpt-5-pro"
        answer = json.dumps({"reason": "same", "score": 1}) if is_judge else "Paris"
        return make_response(make_message(answer))

    server.handler = handle_request
    os.environ.update(OPENAI_BASE_URL=f"{server.url}/v1", OPENAI_API_KEY="sk-for-the-stub")
    Path("cases.csv").write_text("input,expected\nCapital?,It is Paris\nCity?,Paris it is\n")
    flags = "--agent", f"{server.url}/v1/responses", "--api", "Responses", "--concurrency", 1
    result = cli("run", "cases.csv", "--judge", judge, *flags)
    assert result.code == 0, result.out + result.err
    chat_count = sum(request.path != "/v1/responses" for request in server.requests)
    assert chat_count == (0 if "responses" in judge else 1)
    request = server.requests[-1]
    assert_valid_request(request.body)
    assert request.body["text"]["format"]["type"] == "json_schema"
    assert "traceparent" not in request.headers


def test_chat_parameters_and_logprobs_are_translated():
    parameters = {"reasoning_effort": "low", "logprobs": True, "top_logprobs": 5, "max_tokens": 20}
    body = build_responses_body(parameters | {"messages": [{"role": "user", "content": "?"}]})
    assert_valid_request(body)
    assert body["reasoning"] == {"effort": "low"} and body["include"]
    tokens = [{"token": "7", "bytes": [55], "logprob": -0.1, "top_logprobs": []}]
    assert read_logprobs(make_response(make_message("7", tokens))) == {"content": tokens}
