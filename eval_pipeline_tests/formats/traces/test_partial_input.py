"""LangGraph's and OpenLLMetry's spans, lost nested agents, and corrupt files."""

import gzip
import os
from datetime import datetime
from pathlib import Path

import pytest

from eval_pipeline.model import Usage
from eval_pipeline_tests.formats.traces.spans import (
    encode_spans,
    list_call_names,
    load_replies,
    make_chat_attributes,
    make_message,
    make_span,
    make_trace,
    read_spans,
    write_spans,
)
from eval_pipeline_tests.support.cli import cli

DATA_DIRECTORY = Path(__file__).parents[2] / "data" / "traces"


@pytest.fixture(params=["openinference", "openllmetry"])
def langgraph_spans(request):
    """The spans of LangGraph 1.3.6 on a scripted model that takes 50 ms for each call.

    The writers are openinference-instrumentation-langchain 0.1.94 and
    opentelemetry-instrumentation-langchain 0.62.4. The tool `direct` has `return_direct=True`.
    """
    content = (DATA_DIRECTORY / f"langgraph-{request.param}.jsonl.gz").read_bytes()
    Path("traces.jsonl").write_bytes(gzip.decompress(content))
    return read_spans("traces.jsonl")


def test_langgraph_conversations(langgraph_spans):
    refund, _, direct = load_replies("traces.jsonl").values()
    assert list_call_names(refund) == ["get_order", "ask_billing", "refund"]
    assert [call.result for [call] in refund.tool_calls] == ["shipped", "Refund issued.", "done"]
    assert (refund.usage, direct.text) == (Usage(600, 60), "Direct answer")


@pytest.mark.parametrize("lost_span_count", [1, 2])
def test_lost_last_step_is_not_a_stop_at_a_tool(langgraph_spans, lost_span_count):
    indexes = [n for n, span in enumerate(langgraph_spans) if span["name"] in ("M", "M.chat")]
    del langgraph_spans[indexes[-2] : indexes[-2] + lost_span_count]  # the model, then its step
    assert load_replies(write_spans(langgraph_spans))["lookup"].failure.kind == "MissingSpans"


def test_langchain_tool_message_can_report_an_error():
    message = {"type": "tool", "content": "denied", "tool_call_id": "t", "status": "error"}
    spans = make_trace("t", "c", "search")
    attributes = {"output.value": {"type": "tool", "data": message}}
    spans[2]["attributes"] += make_span("t", "t", None, attributes)["attributes"]
    assert load_replies(write_spans(spans))["c"].tool_calls[0][0].error == "denied"


def test_openllmetry_indexed_messages():
    prompt = {
        "gen_ai.request.model": "gpt-4o",
        "gen_ai.prompt.0.role": "user",
        "gen_ai.prompt.0.content": "question",
    }
    call = {
        "gen_ai.completion.0.tool_calls.0.name": "delete",
        "gen_ai.completion.0.tool_calls.0.arguments": {"id": 1},
    }
    tool = {"traceloop.span.kind": "tool", "traceloop.entity.name": "delete"}
    later = {"gen_ai.prompt.1.role": "assistant", "gen_ai.completion.0.content": "answer"}
    embedding = {"gen_ai.request.model": "small", "llm.request.type": "embedding"}
    spans = [make_span("t", "root", None, {"traceloop.association.properties.session_id": "c"})]
    for index, attributes in enumerate([embedding, prompt | call, tool, prompt | later]):
        spans.append(make_span("t", str(index), "root", attributes, index))
    reply = load_replies(write_spans(spans))["c"]
    [[tool_call]] = reply.tool_calls
    assert (reply.text, tool_call.name, tool_call.arguments) == ("answer", "delete", {"id": 1})


@pytest.mark.parametrize(("nested_count", "expected_unknown_count"), [(4, 1), (2, 0), (0, 0)])
def test_tool_that_otherwise_runs_an_agent_needs_its_spans(nested_count, expected_unknown_count):
    chat = make_chat_attributes([make_message("user", "q")], make_message("assistant", "a"))
    spans = [span for n in range(5) for span in make_trace(str(n), tool="ask_billing")]
    for trace in map(str, range(nested_count)):
        spans.append(make_span(trace, "nested", "tool", {"openinference.span.kind": "AGENT"}, 2))
        spans.append(make_span(trace, "nested chat", "nested", chat, 2))
    failures = [reply.failure for reply in load_replies(write_spans(spans)).values()]
    assert sum("no nested agent" in f.message for f in failures if f) == expected_unknown_count
    assert failures.count(None) == 5 - expected_unknown_count


def test_forbidden_call_in_the_history_needs_a_span_without_conversation_ids():
    call = make_message("assistant", type="tool_call", id="1", name="delete")
    history = [make_message("user", "question 1"), call, make_message("assistant", "answer")]
    later = make_trace("2", history=history)
    assert cli("run", write_spans(later), "--forbidden-tools", "delete").code == 3
    write_spans(make_trace("1", tool="delete") + later)
    result = cli("run", "traces.jsonl", "--forbidden-tools", "delete")
    assert "1 passed, 1 failed, 0 unknown" in result.out


def run_days():
    flags = "--max-tool-calls", 1, "--day"
    return [cli("run", "traces", *flags, f"2026-03-{day}") for day in (10, 11, 12, 13)]


def encode_day(day, suffix=""):
    return encode_spans(make_trace(f"{day}{suffix}", at=f"2026-03-{day}T12:00:00Z"))


@pytest.mark.parametrize(
    ("content", "expected_codes"),
    [
        (encode_day(11, "b")[:-40], [0, 2, 0, 0]),
        (encode_day(11, "b") + b'{"resourceSp\n' + encode_day(13, "b"), [0, 2, 0, 0]),
        (gzip.compress(encode_day(11, "b") * 400)[:-9], [0, 2, 2, 0]),
        (b"\xff\xfe", [2, 2, 2, 0]),
    ],
    ids=["last line", "middle line", "gzip", "no timestamp"],
)
def test_corrupt_data_blocks_only_the_days_that_it_may_hold(content, expected_codes):
    Path("traces").mkdir()
    Path("traces/a.jsonl").write_bytes(b"".join(map(encode_day, (10, 11, 12, 13))))
    Path("traces/b.jsonl").write_bytes(content)
    os.utime("traces/b.jsonl", (datetime.fromisoformat("2026-03-12T08:00Z").timestamp(),) * 2)
    results = run_days()
    assert [result.code for result in results] == expected_codes
    assert all("b.jsonl" in result.err for result in results)
