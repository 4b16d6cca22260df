"""Providers' requests and replies, as a chat agent sends and reads them."""

import asyncio
import json
from pathlib import Path

import pyarrow.parquet
import pytest
from aiohttp import web

from eval_pipeline import evaluate
from eval_pipeline.agents.sse import iter_json_events
from eval_pipeline.model import InputError, ToolCall
from eval_pipeline.transport.chat_replies import read_anthropic, read_openai
from eval_pipeline.transport.errors import CallError
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.server import make_anthropic_reply, make_openai_reply

UNSUPPORTED_LIMIT = "Unsupported parameter: 'max_tokens' is not supported with this model."


def run_rows(server, *rows, path="", **options):
    lines = [json.dumps({"input": "Capital?"} | row) for row in rows or [{"contains": "Paris"}]]
    Path("cases.jsonl").write_text("\n".join(lines))
    return evaluate("cases.jsonl", agent=server and server.url + path, **options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"route": "llama3"}, {"max_tokens": 1024}),
        ({"route": "gpt-6-luna"}, {"max_completion_tokens": 9216}),
        ({"route": "openai/o3"}, {"max_completion_tokens": 9216}),
        ({"route": "Qwen/Qwen3-8B"}, {"max_tokens": 9216}),
        ({"route": "gpt-6-luna", "max_tokens": 1024}, {"max_completion_tokens": 1024}),
    ],
)
def test_token_limit_suits_model(server, options, expected):
    run_rows(server, **options)
    assert {k: v for k, v in server.requests[0].body.items() if k.startswith("max_")} == expected


def test_rejected_max_tokens_is_renamed_once(server):
    def handle_request(seen):
        if "max_tokens" in seen.body:
            return web.json_response({"error": {"message": UNSUPPORTED_LIMIT}}, status=400)
        return "Paris"

    server.handler = handle_request
    rows = [{"id": str(index), "contains": "Paris"} for index in range(3)]
    assert run_rows(server, *rows, concurrency=1).verdict == "passed"
    assert server.requests[-1].body["max_completion_tokens"] == 1024


@pytest.mark.parametrize(
    ("api", "reply"),
    [
        ("OpenAI", make_openai_reply("Paris", finish="abort")),
        ("OpenAI", {"choices": [{"finish_reason": "error"}]}),
        ("Anthropic", make_anthropic_reply("Paris", stop="pause_turn")),
        ("Anthropic", make_anthropic_reply("Paris", stop="malformed_model_output")),
        ("OpenAI", make_openai_reply("Paris", finish="malformed_tool_use")),
        ("Anthropic", make_anthropic_reply("Paris", stop="model_context_window_exceeded")),
    ],
)
def test_unfinished_reply_leaves_case_unknown(server, api, reply):
    server.handler = lambda seen: reply
    assert run_rows(server, api=api).cases.unknown == 1


def test_thinking_tokens_in_total_count_as_output():
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 5110}
    assert read_openai(make_openai_reply("Paris") | {"usage": usage}, 0).usage.output == 5010


def test_prompt_filter_is_refusal(server):
    error = {"message": "x" * 600, "param": "prompt", "code": "content_filter"}
    server.handler = lambda seen: web.json_response({"error": error}, status=400)
    assert run_rows(server, {"refusal": "yes"}).verdict == "passed"
    assert run_rows(server).verdict == "failed"


def test_azure_url_keeps_api_version(server, monkeypatch):
    monkeypatch.setenv("AZURE_KEY", "0123456789abcdef")
    path = "/openai/deployments/d/chat/completions?api-version=2024-10-21"
    run_rows(server, path=path, api_key_env="AZURE_KEY")
    assert server.requests[0].raw.path_qs == path
    assert server.requests[0].headers["api-key"] == "0123456789abcdef"
    with pytest.raises(InputError, match="query other than api-version"):
        run_rows(server, path=path + "&key=secret")


def test_custom_tool_call_is_read():
    call = {"type": "custom", "custom": {"name": "sql", "input": "SELECT 1"}}
    reply = read_openai(make_openai_reply(None, tool_calls=[call]), 0)
    assert reply.tool_calls == ((ToolCall("sql", {"input": "SELECT 1"}),),)


def test_conflict_is_retried(server):
    server.handler = lambda seen: 409 if len(server.requests) == 1 else "Paris"
    assert run_rows(server).verdict == "passed"


def test_invalid_utf8_in_json_fails_case(server):
    body = json.dumps(make_openai_reply("Paris X")).encode().replace(b"X", b"\xe9")
    server.handler = lambda seen: web.Response(body=body, content_type="application/json")
    assert run_rows(server).cases.failed == 1


def test_event_stream_accepts_split_character_and_rejects_invalid_utf8():
    async def read_events(*chunks):
        async def iter_chunks():
            for chunk in chunks:
                yield chunk

        return [value async for _, value in iter_json_events(iter_chunks())]

    assert asyncio.run(read_events(b'data: "caf\xc3', b'\xa9"')) == ["café"]
    with pytest.raises(CallError, match="not valid UTF-8"):
        asyncio.run(read_events(b'data: "caf\xe9"'))


@pytest.mark.parametrize(
    "message",
    [
        {"content": "Lyon", "reasoning_content": "Paris?"},
        {"content": "Lyon", "reasoning": "Paris?"},
        {
            "content": [
                {"type": "thinking", "thinking": [{"type": "text", "text": "Paris?"}]},
                {"type": "text", "text": "Lyon"},
            ]
        },
    ],
)
def test_reasoning_field_is_not_received_text(message):
    reply = read_openai({"choices": [{"message": message}]}, 0)
    assert (reply.received_text, reply.reasoning) == ("Lyon", "Paris?")


def test_anthropic_thinking_block_is_reasoning():
    blocks = [{"type": "thinking", "thinking": "Paris?"}, {"type": "text", "text": "Lyon"}]
    reply = read_anthropic({"content": blocks}, 0)
    assert (reply.received_text, reply.reasoning) == ("Lyon", "Paris?")


@pytest.mark.parametrize("text", ["<think>Let me see", "<think>Let me see</think>"])
def test_reply_with_only_reasoning_fails(server, text):
    server.handler = lambda seen: text
    assert run_rows(server, {"not_contains": "secret"}).verdict == "failed"
    assert run_rows(None, {"not_contains": "secret", "response": text}).verdict == "failed"


def test_reasoning_is_reported_but_not_scored(server):
    server.handler = lambda seen: "<think>Maybe Paris? No.</think>Lyon"
    Path("cases.csv").write_text("input,contains\nCapital?,Paris\n")
    assert cli("run", "cases.csv", "--agent", server.url, "--output-dir", "out").code == 1
    [row] = pyarrow.parquet.read_table("out/results.parquet").to_pylist()
    assert (row["response"], row["reasoning"]) == ("Lyon", "Maybe Paris? No.")
    reports = [path.read_text() for path in Path("out").glob("*.json")]
    assert any('"reasoning": "Maybe Paris? No."' in report for report in reports)
    assert "Maybe Paris? No." in Path("out/report.html").read_text()


def test_history_has_answer_without_reasoning(server):
    server.handler = lambda seen: "<think>Hmm.</think>Paris"
    Path("cases.csv").write_text("conversation,input,contains\nc,One?,Paris\nc,Two?,Paris\n")
    assert evaluate("cases.csv", agent=server.url).verdict == "passed"
    assert server.requests[1].body["messages"][1] == {"role": "assistant", "content": "Paris"}
