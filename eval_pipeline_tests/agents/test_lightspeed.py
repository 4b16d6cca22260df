import asyncio
import json
import os
from pathlib import Path

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from eval_pipeline.agents.sse import iter_json_events
from eval_pipeline.model import (
    Agent,
    Credential,
    Endpoint,
    InputError,
    Reply,
    ToolCall,
    Turn,
    Usage,
)
from eval_pipeline.model.transcript import CREDENTIAL_MARK
from eval_pipeline.transport.secrets import conceal_secrets
from eval_pipeline_tests.agents.conversations import ANSWERED, run_conversation

SUPPLIED = Reply("written", ("written",), ((ToolCall("written"),),), conversation_id="written")
STREAM = {"request_params": {"stream": True}}


def make_agent(server, driver, *, retries=0, credentials=(), prompt=None, **settings):
    endpoint = Endpoint(server.url, retries=retries, credentials=credentials)
    return Agent("agent", driver, endpoint, prompt, settings=settings)


def make_event(kind, **data):
    return {"event": kind, "data": data}


START, ANSWER, END = (
    make_event("start", conversation_id="c1"),
    make_event("turn_complete", token="metadata: name"),
    make_event("end", input_tokens=7, output_tokens=5),
)


def make_stream_handler(*events, drop=False):
    """Return a handler that streams `events`. A float among them is a delay in seconds."""

    async def handle_request(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        for item in events:
            if isinstance(item, float):
                await asyncio.sleep(item)
                continue
            await response.prepare(request.raw)
            text = item if isinstance(item, str) else f"data: {json.dumps(item)}\n\n"
            await response.write(text.encode())
        if drop:
            request.raw.transport.close()
        return response

    return handle_request


def test_query_sends_conversation_id_and_turn_fields(server):
    server.handler = lambda request: {
        "response": " ok\n",
        "conversation_id": f"c{len(server.requests)}",
    }
    agent_params = conceal_secrets(
        {"mode": "ask", "top": 1, "api_key": "a-secret-value-123"}, "agent"
    )
    params = {"top": 2, "query": "other", "conversation_id": "other"}
    first = Turn("a", "one", ANSWERED, supplied=SUPPLIED, attachments=("x",), request_params=params)
    settings = {"version": "v2", "provider": "p", "model": "m", "request_params": agent_params}
    transcript = run_conversation(
        make_agent(server, "query", prompt="Be brief", **settings), first, "2", "3"
    )
    assert server.requests[0].path == "/v2/query"
    assert server.requests[0].body == {
        "query": "one",
        "provider": "p",
        "model": "m",
        "system_prompt": "Be brief",
        "attachments": [
            {"attachment_type": "configuration", "content": "x", "content_type": "text/plain"}
        ],
        "mode": "ask",
        "top": 2,
        "api_key": "a-secret-value-123",
    }
    assert [request.body.get("conversation_id") for request in server.requests] == [
        None,
        "c1",
        "c2",
    ]
    reply = transcript.replies[0]
    assert (reply.text, reply.contexts, reply.tool_calls, reply.usage) == ("ok", None, (), None)
    assert reply.latency > 0


def test_query_reads_tools_contexts_and_tokens(server):
    server.handler = lambda request: {
        "response": "ok",
        "conversation_id": "c",
        "input_tokens": 7,
        "output_tokens": 5,
        "tool_calls": [{"name": "a", "args": {"x": 1}}, {"tool_name": "b", "result": "fine"}],
        "rag_chunks": [{"content": "first", "score": 1}, {"content": "second"}],
    }
    [reply] = run_conversation(make_agent(server, "query"), "q").replies
    assert reply.tool_calls == ((ToolCall("a", {"x": 1}),), (ToolCall("b", {}, "fine"),))
    assert (reply.contexts, reply.usage) == (("first", "second"), Usage(7, 5))


def test_infer_request_and_reply(server):
    server.handler = lambda request: {
        "data": {
            "text": "ok",
            "request_id": "r",
            "input_tokens": 7,
            "output_tokens": 5,
            "tool_calls": [{"id": "1", "name": "a", "args": {"x": 1}}, {"id": "2", "name": "b"}],
            "tool_results": [
                {"id": "2", "status": "success"},
                {"id": "1", "type": "mcp_call", "content": "one\n---\ntwo"},
            ],
        }
    }
    _, reply = run_conversation(make_agent(server, "infer", model="m", **STREAM), "1", "2").replies
    assert server.requests[1].path == "/api/lightspeed/v1/infer"
    assert server.requests[1].body == {"question": "2", "include_metadata": True}
    assert reply.tool_calls == (
        (ToolCall("a", {"x": 1}, "one\n---\ntwo"),),
        (ToolCall("b", {}, "success"),),
    )
    assert (reply.contexts, reply.usage) == (("one\n", "\ntwo"), Usage(7, 5))


@pytest.mark.parametrize("stream", [False, True])
def test_responses_request_and_reply(server, stream):
    items = [
        {"type": "mcp_call", "name": "a", "arguments": '{"x": 1}', "output": "fine"},
        {"type": "mcp_call", "name": "b", "arguments": "{", "error": "denied"},
        {"type": "file_search_call", "queries": ["q"], "results": [{"text": "doc"}, {"text": ""}]},
        {"type": "message", "content": [{"type": "output_text", "text": "ok"}]},
    ]
    final = {"output_text": "ok", "usage": {"input_tokens": 7, "output_tokens": 5}}
    stream_handler = make_stream_handler(
        {"type": "response.created", "response": {"conversation": "c"}},
        *({"type": "response.output_item.done", "item": item} for item in items),
        {"type": "response.output_text.delta", "delta": "o"},
        {"type": "response.completed", "response": final},
        "data: [DONE]\n\n",
        60.0,
    )
    server.handler = (
        stream_handler if stream else lambda _: final | {"conversation": "c", "output": items}
    )
    params = {"stream": stream, "instructions": "Override"}
    responses_agent = make_agent(
        server, "responses", prompt="P", provider="p", model="m", request_params=params
    )
    _, reply = run_conversation(responses_agent, "1", "2").replies
    assert server.requests[1].path == "/v1/responses"
    assert server.requests[1].body == {"input": "2", "model": "p/m", "conversation": "c", **params}
    assert reply.tool_calls == (
        (ToolCall("a", {"x": 1}, "fine"),),
        (ToolCall("b", {}, error="denied"),),
        (ToolCall("file_search", {"queries": ["q"]}),),
    )
    assert (reply.text, reply.contexts, reply.usage) == ("ok", ("doc",), Usage(7, 5))
    assert (reply.time_to_first_token is not None) == stream


def test_streaming_request_reply_and_timings(server):
    server.handler = make_stream_handler(
        0.05,  # before the headers
        START,
        ": keep-alive\n\ndata: not json\n\n",
        make_event("unheard-of"),
        make_event("token", token="not the answer"),
        make_event("tool_call", id="1", name="a", args={"x": 1}),
        make_event("tool_call", id=2, token={"tool_name": "b", "arguments": {}, "error": "denied"}),
        make_event("tool_call", id=3, token=""),
        make_event("tool_result", id="1", content="fine"),
        ANSWER,
        f"data:{json.dumps(END)}",
    )
    [reply] = run_conversation(
        make_agent(server, "streaming"), Turn("t", "q", ANSWERED, supplied=SUPPLIED)
    ).replies
    assert (server.requests[0].path, server.requests[0].body) == (
        "/v1/streaming_query",
        {"query": "q"},
    )
    assert (reply.text, reply.conversation_id, reply.usage) == ("metadata: name", "c1", Usage(7, 5))
    assert reply.tool_calls == (
        (ToolCall("a", {"x": 1}, "fine"),),
        (ToolCall("b", error="denied"),),
    )
    assert reply.contexts == ("written",)
    assert 0.05 <= reply.time_to_first_token <= reply.streaming_duration
    assert reply.tokens_per_second == 5 / (reply.streaming_duration - reply.time_to_first_token)


@pytest.mark.parametrize("drop", [True, False])
def test_truncated_stream_is_unknown_and_not_retried(server, drop):
    truncated_stream = make_stream_handler(
        START, make_event("tool_call", name="a"), 'data: {"event": "turn_c', drop=drop
    )
    complete_stream = make_stream_handler(START, ANSWER, END)
    server.handler = lambda request: (
        truncated_stream if len(server.requests) == 1 else complete_stream
    )(request)
    failure = run_conversation(make_agent(server, "streaming", retries=1), "q").failure
    assert (failure.unusable, len(server.requests)) == (False, 1)


@pytest.mark.parametrize(("status", "calls"), [(500, 1), (429, 2), (502, 2), (503, 2), (504, 2)])
def test_only_statuses_without_side_effects_are_retried(server, status, calls):
    answer = {"response": "Done.", "conversation_id": "c1"}
    server.handler = lambda request: status if len(server.requests) == 1 else answer
    transcript = run_conversation(make_agent(server, "query", retries=1), "Restart the pod.")
    assert (len(server.requests), len(transcript.replies)) == (calls, calls - 1)


def test_invalid_json_tool_arguments_are_kept_as_text(server):
    tool_calls = [{"name": "delete", "args": '{"all": tr'}]
    server.handler = lambda request: {
        "response": "Done.",
        "conversation_id": "c",
        "tool_calls": tool_calls,
    }
    [reply] = run_conversation(make_agent(server, "query"), "q").replies
    assert reply.tool_calls == ((ToolCall("delete", '{"all": tr'),),)


@pytest.mark.parametrize(
    ("driver", "error"),
    [
        ("streaming", make_event("error", token="quota")),
        ("streaming", make_event("error", response="quota", cause="spent")),
        ("streaming", "event: error\ndata: quota\n\n"),
        ("responses", {"type": "error", "message": "quota"}),
        ("responses", {"type": "response.failed", "response": {"error": {"message": "quota"}}}),
    ],
)
def test_an_error_event_fails_the_turn_even_after_the_answer(server, driver, error):
    server.handler = make_stream_handler(START, ANSWER, error, END)
    failure = run_conversation(make_agent(server, driver, retries=3, **STREAM), "q").failure
    assert "quota" in failure.message
    assert (failure.unusable, len(server.requests)) == (False, 1)


@pytest.mark.parametrize(
    ("driver", "handle_request"),
    [
        ("query", lambda _: {"response": "no id"}),
        ("query", lambda _: {"response": ["text"], "conversation_id": "c"}),
        ("query", lambda _: {"response": "ok", "conversation_id": "c", "tool_calls": ["a"]}),
        ("infer", lambda _: {"data": {"text": "no id"}}),
        ("responses", make_stream_handler(START, "data: [DONE]\n\n")),
        (
            "responses",
            make_stream_handler({"type": "response.completed", "response": {"output_text": "a"}}),
        ),
        ("responses", make_stream_handler({"type": "response.incomplete"})),
        ("streaming", make_stream_handler(START, make_event("token", token="a"), END)),
        ("streaming", make_stream_handler(ANSWER, END)),
        ("streaming", lambda _: web.Response(text="<html>Log in</html>")),
    ],
)
def test_a_malformed_reply_is_unusable_and_ends_the_conversation(server, driver, handle_request):
    server.handler = handle_request
    failure = run_conversation(make_agent(server, driver, retries=3, **STREAM), "1", "2").failure
    assert (failure.kind, failure.unusable, len(server.requests)) == ("Malformed", True, 1)


def test_both_kinds_of_credential_are_sent_and_neither_is_stored(server):
    os.environ.update(API_KEY="key-0123456789ab", MCP_TOKEN="mcp-0123456789ab")
    server.handler = make_stream_handler(
        START,
        make_event("tool_call", name="a", result="mcp-0123456789ab"),
        'data: {"event": "turn_complete", "data": {"token": "key-01234',
        0.01,
        '56789ab"}}\n\n',
    )
    servers = {"a": {"env_var": "MCP_TOKEN"}, "b": {"env_var": "MCP_TOKEN", "header_name": "X-Key"}}
    authenticated_agent = make_agent(
        server, "streaming", credentials=(Credential(env="API_KEY"),), mcp_headers=servers
    )
    assert run_conversation(authenticated_agent, "q").replies[0].text == CREDENTIAL_MARK
    headers, bearer = server.requests[0].headers, "Bearer mcp-0123456789ab"
    assert headers["authorization"] == "Bearer key-0123456789ab"
    assert json.loads(headers["mcp-headers"]) == {
        "a": {"Authorization": bearer},
        "b": {"X-Key": bearer},
    }
    stored = b"".join(path.read_bytes() for path in Path("store").rglob("*") if path.is_file())
    assert b"0123456789ab" not in stored


def test_an_unset_mcp_variable_stops_the_run_before_any_call(server):
    with pytest.raises(InputError, match="NEVER_SET"):
        run_conversation(
            make_agent(server, "query", mcp_headers={"a": {"env_var": "NEVER_SET"}}), "q"
        )
    assert server.requests == []


@given(
    st.lists(st.text() | st.just("data: \u2028\x85"), max_size=3),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["data:", "data: "]),
    st.sampled_from(["", "\ufeff"]),
    st.integers(1, 9),
)
def test_sse_parser_accepts_any_newline_and_chunk_size(
    texts, newline, field, byte_order_mark, size
):
    values = [{"text": text} for text in texts]
    bodies = (json.dumps(value, ensure_ascii=False, indent=1).split("\n") for value in values)
    lines = (line for body in bodies for line in [*(field + part for part in body), ""])
    content = (byte_order_mark + "".join(line + newline for line in lines)).encode()

    async def iter_chunks():
        for start in range(0, len(content), size):
            yield content[start : start + size]

    async def read_events():
        return [value async for _, value in iter_json_events(iter_chunks())]

    assert asyncio.run(read_events()) == values
