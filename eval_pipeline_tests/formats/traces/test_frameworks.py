"""The spans that Pydantic AI and the OpenAI Agents SDK write, whole, shuffled and in part."""

import gzip
import random
import shutil
from pathlib import Path

import pytest

from eval_pipeline.model import Usage
from eval_pipeline.model.events import AssistantMessage, UserMessage
from eval_pipeline_tests.formats.traces import producers
from eval_pipeline_tests.formats.traces.spans import (
    encode_spans,
    list_call_names,
    load_replies,
    read_spans,
    write_spans,
)
from eval_pipeline_tests.support.cli import cli

pytestmark = pytest.mark.xdist_group("trace_producers")


@pytest.fixture(scope="module", params=["pydantic_ai", "responses", "chat"])
def trace_file(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("spans") / "traces.jsonl"
    if request.param == "pydantic_ai":
        producers.write_pydantic_ai_spans(path)
    else:
        producers.write_openai_agents_spans(path, request.param)
    return path


def test_conversations_have_each_message_call_and_token_once(trace_file):
    refund, lookup = load_replies(trace_file).values()
    messages = [e.text for e in refund.events if isinstance(e, UserMessage | AssistantMessage)]
    assert messages == [
        *("Where is order 7?", "Order 7 has shipped.", "Refund it."),
        *("One moment.", "You have been refunded."),
    ]
    [get_order], [ask_billing], [nested_call] = refund.tool_calls
    assert (get_order.arguments, get_order.result) == ({"order": 7}, "shipped")
    assert (nested_call.name, nested_call.parent_id) == ("refund", ask_billing.id)
    assert (refund.usage, lookup.usage) == (Usage(600, 60), Usage(200, 20))
    assert lookup.tool_calls[0][0].error

    result = cli("run", trace_file, "--forbidden-tools", "refund")
    assert result.code == 1
    assert "refund: called a forbidden tool" in result.out
    assert cli("run", trace_file, "--max-tool-calls", 3).code == 0


def test_order_duplicates_and_files_make_no_difference(trace_file):
    spans, expected = read_spans(trace_file), load_replies(trace_file)
    for seed in range(3):
        rng = random.Random(seed)
        shuffled = spans + rng.choices(spans, k=10)
        rng.shuffle(shuffled)
        shutil.rmtree("spans", ignore_errors=True)
        write_spans(shuffled[:7], "spans/a/first.json")
        Path("spans/second").write_bytes(gzip.compress(encode_spans(shuffled[7:])))
        assert load_replies("spans") == expected


def test_missing_spans_never_hide_a_call(trace_file):
    spans, rng = read_spans(trace_file), random.Random(0)
    trace_id = next(span["traceId"] for span in spans if "ask_billing" in span["name"])
    indexes = [index for index, span in enumerate(spans) if span["traceId"] == trace_id]
    removals = [{index} for index in range(len(spans))]
    removals += [set(rng.sample(indexes, rng.randint(2, 4))) for _ in range(20)]
    nested_indexes = find_descendants(spans, "ask_billing")
    for removed in removals:
        if removed == nested_indexes:  # leaves a tool span that looks like any other
            continue
        write_spans(span for index, span in enumerate(spans) if index not in removed)
        failures = [reply.failure for reply in load_replies("traces.jsonl").values()]
        assert any(f and not f.unusable for f in failures), [spans[i]["name"] for i in removed]


def find_descendants(spans, name):
    ids = {span["spanId"] for span in spans if name in span["name"]}
    for _ in spans:
        ids |= {span["spanId"] for span in spans if span.get("parentSpanId") in ids}
    return {index for index, span in enumerate(spans) if span.get("parentSpanId") in ids}


def test_missing_first_trace_leaves_conversation_unknown(trace_file):
    spans = read_spans(trace_file)
    write_spans(span for span in spans if span["traceId"] != spans[0]["traceId"])
    assert load_replies("traces.jsonl")["refund"].failure.kind == "MissingSpans"


@pytest.mark.parametrize(
    "write_file",
    [
        lambda path: producers.write_pydantic_ai_spans(path, include_content=False),
        lambda path: producers.write_openai_agents_spans(path, hide_content=True),
        lambda path: producers.write_openai_agents_spans(path, "scripted"),
    ],
)
def test_uncaptured_content_is_unknown_with_cause(write_file):
    write_file("traces.jsonl")
    result = cli("run", "traces.jsonl", "--forbidden-tools", "delete")
    assert result.code == 3
    assert "0 passed, 0 failed, 2 unknown" in result.out
    assert "turn on content capture" in result.out


def test_pydantic_ai_output_tool_unknown_tool_and_approval():
    producers.write_pydantic_ai_approval_spans("traces.jsonl")
    [reply] = load_replies("traces.jsonl").values()
    [unknown_call], [approved_call] = reply.tool_calls
    assert list_call_names(reply) == ["misspelt", "delete"]
    assert "Unknown tool name" in unknown_call.error
    assert (approved_call.result, reply.text) == ("deleted", "[7]")
