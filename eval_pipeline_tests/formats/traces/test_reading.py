"""Trace files, conventions, checks, sampling and days."""

import base64
import gzip
import json
from collections import Counter
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eval_pipeline import evaluate
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.load import load_suites
from eval_pipeline.formats.traces.conventions import USED_KEYS
from eval_pipeline.formats.traces.days import DAY_NS, HOUR_NS, select_day_traces
from eval_pipeline.model import InputError, Usage
from eval_pipeline_tests.formats.traces.spans import (
    encode_spans,
    list_call_names,
    load_replies,
    make_chat_attributes,
    make_message,
    make_span,
    make_trace,
    write_spans,
)
from eval_pipeline_tests.support.cli import cli

QUESTION, ANSWER = [make_message("user", "question")], make_message("assistant", "answer")


def load_reply(spans):
    [reply] = load_replies(write_spans(spans)).values()
    return reply


def test_indented_document_with_base64_ids_equals_json_lines():
    spans = make_trace("t", "c", "search")
    expected = load_reply(spans)
    for span in spans:
        for key in "traceId", "spanId", "parentSpanId":
            span[key] = base64.b64encode(bytes.fromhex(span[key])).decode()
    document = {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}
    Path("export.json").write_text(json.dumps(document, indent=2), encoding="utf-8-sig")
    assert load_replies("export.json") == {"c": expected}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.jsonl", encode_spans(make_trace("t"))[:-40], "b.jsonl:2: invalid or truncated JSON"),
        ("b.jsonl", b'{"input": "q"}', "b.jsonl:1: not OTLP JSON"),
        ("b.jsonl", encode_spans([{"traceId": "a"}]), "missing required field `spanId`"),
        ("b.jsonl.gz", gzip.compress(encode_spans(make_trace("t")))[:-9], "truncated gzip"),
        ("b.binpb", b"\n\xff\x01", "not UTF-8 text"),
    ],
    ids=["truncated", "table", "field", "gzip", "protobuf"],
)
def test_unreadable_file_is_an_input_error(name, content, message):
    write_spans(make_trace("valid"), "traces/a.jsonl")
    Path("traces", name).write_bytes(content)
    result = cli("run", "traces", "--max-tool-calls", 1)
    assert (result.code, message in result.err) == (2, True), result.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "give a check"),
        (["--rubric", "polite"], "needs a judge"),
        (["--metrics", "assert:equals"], "--metrics assert:equals"),
        (["--max-tool-calls", 1, "--agent", "a.py:f"], "--agent does not apply to traces"),
        (["--max-tool-calls", 1, "--sample", 0], "--sample: must be from 1"),
        (["--max-tool-calls", 1, "--day", "10/03/2026"], "--day: must be YYYY-MM-DD"),
        (["--max-tool-calls", 1, "--day", "2026-03-11"], "no agent conversation"),
    ],
)
def test_invalid_flags_exit_2(flags, message):
    result = cli("run", write_spans(make_trace("t")), *flags)
    assert (result.code, message in result.err) == (2, True), result.err


def test_other_traffic_is_ignored_and_remote_parent_is_not_missing():
    agent, chat = make_trace("t", "c")
    server = make_span("t", "POST /chat", "client", {}, flags=0x301)
    agent["parentSpanId"] = server["spanId"]
    embedding = {"gen_ai.operation.name": "embeddings", "gen_ai.request.model": "small"}
    others = [make_span("health", "GET", "lost", {}), make_span("index", "embed", None, embedding)]
    assert load_reply([agent, chat, server, *others]).text == "answer"
    assert "2 traces without agent" in cli("validate", "traces.jsonl", "--max-tool-calls", 1).out
    assert load_reply([agent, chat]).failure.kind == "MissingSpans"


def test_spans_of_two_instrumentations_count_once():
    spans = make_trace("t", tool="search")
    client_attributes = {"openinference.span.kind": "LLM", "llm.token_count.prompt": 1000}
    spans += [
        make_span("t", "client", "chat", client_attributes, 3),
        make_span("t", "mcp", "tool", {"gen_ai.tool.name": "search"}, 2),
    ]
    reply = load_reply(spans)
    assert (list_call_names(reply), reply.usage) == (["search"], Usage(2000, 200))


def test_model_spans_alone_form_a_conversation():
    session = {"session.id": "c"}
    plan, _, chat = make_trace("t", tool="search")[1:]
    for span, trace in (plan, "a" * 32), (chat, "b" * 32):
        span |= {"parentSpanId": "", "traceId": trace}
        span["attributes"] += make_span("t", "t", None, session)["attributes"]
    reply = load_reply([plan, chat])
    assert (reply.text, reply.tool_calls[0][0].result, reply.latency) == ("answer", "done", 3)
    assert load_reply([plan]).failure.kind == "MissingSpans"


def test_hosted_mcp_call_is_read_from_response_body():
    output = [
        {"type": "mcp_call", "id": "m", "name": "delete_repo", "arguments": "{}"},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "ok"}],
        },
    ]
    attributes = {
        "openinference.span.kind": "LLM",
        "input.value": "question",
        "output.value": {"output": output},
        "llm.output_messages.0.message.content": "ok",
    }
    assert list_call_names(load_reply([make_span("t", "llm", None, attributes)])) == ["delete_repo"]


def test_dropped_attributes_do_not_select_an_earlier_question():
    attributes = {
        "openinference.span.kind": "LLM",
        "llm.input_messages.0.message.role": "user",
        "llm.input_messages.0.message.content": "earlier question",
        "llm.output_messages.0.message.content": "answer",
    }
    failure = load_reply(
        [make_span("t", "llm", None, attributes, droppedAttributesCount=4)]
    ).failure
    assert "OTEL_ATTRIBUTE_COUNT_LIMIT" in failure.message


def test_missing_middle_turn_and_failed_run_are_unknown():
    history = [*QUESTION, ANSWER] * 2
    later = make_trace("3", "c", at="2026-03-10T12:05:00Z", history=history)
    assert "trace is missing" in load_reply(make_trace("1", "c") + later).failure.message
    agent, chat = make_trace("t")
    failure = load_reply([agent | {"status": {"code": 2, "message": "timeout"}}, chat]).failure
    assert (failure.kind, failure.unusable) == ("AgentError", False)


def test_call_that_only_the_agent_span_lists_is_a_missing_span():
    call = make_message("assistant", type="tool_call", name="delete")
    agent = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.input.messages": QUESTION,
        "gen_ai.output.messages": [call, ANSWER],
    }
    spans = [make_span("t", "agent", None, agent)]
    spans.append(make_span("t", "search", "agent", {"gen_ai.tool.name": "search"}))
    assert "calls delete, which has no span" in load_reply(spans).failure.message
    status = {"code": "2"}
    spans.append(
        make_span("t", "delete", "agent", {"gen_ai.tool.name": "delete"}, 1, status=status)
    )
    assert [bool(call.error) for [call] in load_reply(spans).tool_calls] == [False, True]


def test_empty_last_answer_fails_despite_earlier_answers():
    later = make_trace("2", "c", at="2026-03-10T12:05:00Z", answer="")
    assert load_reply(make_trace("1", "c") + later).failure.unusable


def test_latency_and_cost_flags_use_span_times_and_each_models_price():
    cheap = make_chat_attributes(QUESTION, ANSWER, "cheap")
    cheap["gen_ai.usage.cache_read.input_tokens"] = 400
    write_spans([*make_trace("t", "c", "search"), make_span("t", "nested", "tool", cheap, 2)])
    prices = {
        "gpt-4o": {"input": 10, "output": 100},
        "cheap": {"input": 1, "output": 1, "cache_read": 0},
    }
    Path("system.yaml").write_text(json.dumps({"eval_pipeline": {"prices": prices}}))
    reply = load_replies("traces.jsonl", system_config="system.yaml")["c"]
    assert (reply.cost.usd, reply.latency) == (Decimal("0.0407"), 5)
    run = "run", "traces.jsonl", "--system-config", "system.yaml"
    assert cli(*run, "--max-cost-usd", "0.0407", "--max-latency-ms", 5000).code == 0
    assert cli(*run, "--max-cost-usd", "0.04").code == 1
    assert cli(*run, "--max-latency-ms", 4999).code == 1


def test_limit_flags_never_relax_a_tables_own_limit():
    Path("cases.csv").write_text("input,response,latency_ms,max_latency_ms\nq,a,500,400\n")
    assert cli("run", "cases.csv", "--max-latency-ms", 1000).code == 1


def test_faithfulness_needs_captured_documents():
    retriever = {"openinference.span.kind": "RETRIEVER"}
    documents = {f"retrieval.documents.{n}.document.content": f"doc {n}" for n in range(11)}
    spans = [make_span("a", "search", "agent", retriever | documents)]
    spans += [make_span("b", "search", "agent", retriever)]
    write_spans(spans + make_trace("a", "captured") + make_trace("b", "hidden"))
    assert load_replies("traces.jsonl")["captured"].contexts == tuple(documents.values())
    [suite] = load_suites(Inputs(files=["traces.jsonl"], judge=["openai/gpt-4o"]))
    checks = {case.id: case.turns[0].checks[0] for case in suite.cases}
    assert (checks["captured"].metric, checks["captured"].problem) == ("ragas:faithfulness", None)
    assert "were not captured" in checks["hidden"].problem


def test_sample_depends_only_on_seed_and_conversation_ids():
    spans = [span for n in range(40) for span in make_trace(str(n), f"c{n}")]
    sample = load_replies(write_spans(spans), sample=10).keys()
    assert len(sample) == 10
    assert load_replies(write_spans(spans[::-1]), sample=10).keys() == sample
    assert load_replies("traces.jsonl", sample=10, seed=1).keys() != sample
    assert len(load_replies("traces.jsonl", sample=100)) == 40


def test_s3_prefix_excludes_siblings(bucket, minio):
    spans, client = make_trace("t", "c", "delete"), minio.create_client()
    for key, body in {
        "otel/hour=1/a.json.gz": gzip.compress(encode_spans(spans[:2])),
        "otel/hour=2/b": encode_spans(spans[2:]),
        "otel-staging/c.json": encode_spans(make_trace("other")),
    }.items():
        client.put_object(Bucket=bucket.removeprefix("s3://"), Key=key, Body=body)
    assert list(load_replies(f"{bucket}/otel", day="2026-03-10")) == ["c"]
    assert evaluate(f"{bucket}/otel/", forbidden_tools="delete").verdict == "failed"


def test_conversation_across_midnight_counts_once():
    write_spans(
        make_trace("1", "late", "search", at="2026-03-10T23:50:00Z")
        + make_trace("2", "late", at="2026-03-11T00:10:00Z")
        + make_trace("3", "early", at="2026-03-10T09:00:00Z")
    )
    assert list(load_replies("traces.jsonl", day="2026-03-10")) == ["early"]
    replies = load_replies("traces.jsonl", day="2026-03-11")
    assert {id: list_call_names(reply) for id, reply in replies.items()} == {"late": ["search"]}


@given(st.lists(st.tuples(st.integers(0, 90), st.integers(0, 10)), max_size=80))
def test_each_trace_has_one_day_which_later_traces_do_not_change(steps):
    intervals, time_ns = [], 10 * DAY_NS + 20 * HOUR_NS
    for pause_minutes, duration_minutes in steps:
        start_ns = time_ns + pause_minutes * 60 * 10**9
        time_ns = start_ns + duration_minutes * 60 * 10**9
        intervals.append((start_ns, time_ns))
    counts = Counter()
    for number in range(9, 19):
        day = date(1970, 1, 1) + timedelta(number)
        counts.update(indexes := select_day_traces(intervals, day))
        started = [i for i in intervals if i[0] <= (number + 1) * DAY_NS + HOUR_NS]
        assert select_day_traces(started, day) == indexes
    assert counts == Counter(range(len(intervals)))


_WORDS = st.sampled_from(
    [
        *("role", "parts", "type", "content", "text", "user", "assistant", "tool", "tool_call"),
        *("tool_calls", "id", "name", "function", "arguments", "message", "output", "document"),
        *("chat", "LLM", "TOOL", "RETRIEVER", "invoke_agent", "reasoning"),
    ]
)
_JSON_VALUES = st.recursive(
    _WORDS | st.integers(-1, 2) | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=4),
    max_leaves=8,
)
_KEYS = st.sampled_from(
    [*sorted(USED_KEYS), "llm.input_messages.0", "llm.output_messages.0.message.tool_calls.x"]
) | st.sampled_from(["gen_ai.input.messages", "gen_ai.output.messages", "output.value"])


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 3), _KEYS, _JSON_VALUES), max_size=4))
def test_any_attribute_value_gives_a_reply_or_a_cause(changes):
    spans = make_trace("t", tool="search")
    for index, key, value in changes:
        spans[index]["attributes"] += make_span("t", "t", None, {key: value})["attributes"]
    try:
        reply = load_reply(spans)
    except InputError as error:
        assert "no agent conversation" in str(error)
    else:
        assert reply.failure.message if reply.failure else reply.text
