"""Builds OTLP JSON spans by hand, for cases that a framework does not produce on demand."""

import hashlib
import json
from datetime import datetime
from pathlib import Path

from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.load import load_suites

NOON = "2026-03-10T12:00:00Z"


def encode_value(value):
    if isinstance(value, int):
        return {"intValue": str(value)}
    return {"stringValue": value if isinstance(value, str) else json.dumps(value)}


def make_span(trace, name, parent, attributes, start=0, duration=1, at=NOON, **fields):
    """Return a span `start` seconds after `at`. `trace`, `name` and `parent` are hashed to ids."""
    start_ns = int(datetime.fromisoformat(at).timestamp() + start) * 10**9
    return {
        "traceId": hashlib.md5(trace.encode()).hexdigest(),
        "spanId": hashlib.md5(name.encode()).hexdigest()[:16],
        "parentSpanId": hashlib.md5(parent.encode()).hexdigest()[:16] if parent else "",
        "name": name,
        "startTimeUnixNano": str(start_ns),
        "endTimeUnixNano": str(start_ns + duration * 10**9),
        "attributes": [
            {"key": key, "value": encode_value(value)}
            for key, value in attributes.items()
            if value is not None
        ],
        **fields,
    }


def make_message(role, text=None, **part):
    return {"role": role, "parts": [part or {"type": "text", "content": text}]}


def make_chat_attributes(inputs, output, model="gpt-4o"):
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": model,
        "gen_ai.input.messages": inputs,
        "gen_ai.output.messages": [output],
        "gen_ai.usage.input_tokens": 1000,
        "gen_ai.usage.output_tokens": 100,
    }


def make_trace(trace, conversation=None, tool=None, at=NOON, answer="answer", history=()):
    """Return the spans of one 5-second agent run, which calls `tool` if it is set."""
    agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.conversation.id": conversation}
    spans = [make_span(trace, "agent", None, agent, 0, 5, at)]
    messages = [*history, make_message("user", f"question {trace}")]
    if tool:
        request = make_message("assistant", type="tool_call", id=trace, name=tool, arguments={})
        execution = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool}
        spans += [
            make_span(trace, "plan", "agent", make_chat_attributes(messages, request), 1, 1, at),
            make_span(trace, "tool", "agent", execution, 2, 1, at),
        ]
        result = make_message("tool", type="tool_call_response", id=trace, response="done")
        messages = [*messages, request, result]
    attributes = make_chat_attributes(messages, make_message("assistant", answer))
    return [*spans, make_span(trace, "chat", "agent", attributes, 3, 1, at)]


def encode_spans(spans):
    requests = ({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]} for span in spans)
    return "".join(json.dumps(request) + "\n" for request in requests).encode()


def write_spans(spans, path="traces.jsonl"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(encode_spans(spans))
    return path


def read_spans(path):
    return [
        span
        for line in Path(path).read_text().splitlines()
        for resource in json.loads(line)["resourceSpans"]
        for scope in resource["scopeSpans"]
        for span in scope["spans"]
    ]


def load_replies(*locations, **options):
    """Return each conversation's recorded reply, by case id."""
    inputs = Inputs(files=list(map(str, locations)), max_tool_calls=9, **options)
    return {case.id: case.turns[0].supplied for case in load_suites(inputs)[0].cases}


def list_call_names(reply):
    return [call.name for calls in reply.tool_calls for call in calls]
