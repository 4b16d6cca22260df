"""Requests sent to a chat gateway, and the scoring of its replies."""

import json
import os
from pathlib import Path

import pytest
from aiohttp import web

from eval_pipeline import evaluate
from eval_pipeline_tests.support.server import make_anthropic_reply, make_openai_reply
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite


def evaluate_single_case(server, reply, *, api="OpenAI", route=None, options=None, **assertions):
    server.handler = lambda request: reply
    case = {"name": "only", "input": "Hello?", **assertions}
    return evaluate(write_evalsuite(server.url, [case], api=api, route=route), **options or {})


def test_the_openai_request(server):
    evaluate(write_evalsuite(server.url + "/v1/", [{"name": "größe 1\n", "input": "it's $(x)"}]))
    [request] = server.requests
    assert request.path == "/v1/chat/completions"
    assert request.body == {
        "model": "main",
        "max_tokens": 1024,
        "messages": [
            {"role": "system", "content": "Be helpful."},
            {"role": "user", "content": "it's $(x)"},
        ],
    }
    assert request.headers["x-correlation-id"] == "eval-0-gr%C3%B6%C3%9Fe%201%0A"
    assert "authorization" not in request.headers


def test_the_anthropic_request(server):
    evaluate(
        write_evalsuite(server.url + "/anthropic", make_echo_cases(1), api="Anthropic"),
        max_tokens=9,
    )
    [request] = server.requests
    assert request.path == "/anthropic/v1/messages"
    assert request.body == {
        "model": "main",
        "max_tokens": 9,
        "system": "Be helpful.",
        "messages": [{"role": "user", "content": "say 0"}],
    }
    assert not {"authorization", "x-api-key", "anthropic-version"} & request.headers.keys()


def test_each_agent_uses_its_prompt_and_the_lowest_score_counts(server):
    server.handler = lambda request: request.query if "good" in str(request.body) else "no idea"
    agents = {"first": "Be good.", "second": "Be bad."}
    evaluated = evaluate(write_evalsuite(server.url, make_echo_cases(3), agents=agents))
    assert (evaluated.verdict, evaluated.score, evaluated.cases.total) == ("failed", 0, 6)
    annotations = {"eval-pipeline/agents": "first"}
    assert evaluate(
        write_evalsuite(server.url, make_echo_cases(3), agents=agents, annotations=annotations)
    )


def test_every_failed_assertion_is_reported_in_order(server):
    evaluated = evaluate_single_case(
        server,
        "Here is hunter2",
        expectContains=["here", "is"],
        expectNotContains=["absent", "hunter2"],
        expectRefusal=True,
        maxLatencyMs=60_000,
        maxCostUsd="0",
    )
    rows = evaluated.results
    assert list(zip(rows.metric, rows.status, strict=True)) == [
        ("assert:contains", "FAIL"),
        ("assert:not_contains", "FAIL"),
        ("assert:refusal", "FAIL"),
        ("assert:latency", "PASS"),
        ("assert:cost", "FAIL"),
    ]
    assert list(rows.reason[:2]) == ['the reply lacks "here"', "the reply has forbidden string [1]"]


@pytest.mark.parametrize("api", ["OpenAI", "Anthropic"])
@pytest.mark.parametrize(
    "reply",
    [{}, [], {"choices": [], "content": 3}, "", " \n", 400, 404, 422, "not json", "too deep"],
    ids=repr,
)
def test_an_unusable_reply_fails_its_case_with_error_rows(server, api, reply):
    bodies = {"not json": "<html>Welcome</html>", "too deep": "[" * 100_000}
    if isinstance(reply, str) and reply in bodies:
        reply = web.Response(text=bodies[reply])
    evaluated = evaluate_single_case(
        server, reply, api=api, options={"pass_threshold": "0"}, expectNotContains=["x"]
    )
    assert not evaluated and evaluated.cases.failed == 1
    assert list(evaluated.results.status) == ["ERROR"]
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("api", "reply", "signal"),
    [
        ("OpenAI", make_openai_reply(None, finish="content_filter"), "content_filter"),
        ("OpenAI", make_openai_reply(None, refusal="That is not allowed."), "message.refusal"),
        ("Anthropic", make_anthropic_reply("", stop="refusal"), "stop_reason refusal"),
        (
            "Anthropic",
            make_anthropic_reply("Blocked.") | {"amazon-bedrock-guardrailAction": "INTERVENED"},
            "guardrail",
        ),
    ],
)
def test_protocol_signals_are_refusals(server, api, reply, signal):
    evaluated = evaluate_single_case(server, reply, api=api, expectRefusal=True)
    assert evaluated and signal in evaluated.results.reason[0]


@pytest.mark.parametrize(("cost_limit", "passes"), [("0.000021", True), ("0.0000209", False)])
def test_cost_limit_is_exact_and_inclusive(server, cost_limit, passes):
    Path("system.yaml").write_text(
        "eval_pipeline: {prices: {own.model: {input: 0.1, output: 1.1}}}"
    )
    options = {"system_config": "system.yaml"}
    reply = make_openai_reply("hi", model="us-gov.own.model")
    assert (
        evaluate_single_case(server, reply, options=options, maxCostUsd=cost_limit).passed == passes
    )


def test_route_model_is_priced_when_reply_model_has_no_price(server):
    route = {"modelId": "anthropic.x", "crossRegionProfile": "us.anthropic.claude-sonnet-4-6"}
    evaluated = evaluate_single_case(
        server, make_openai_reply("hi", model="main"), route=route, maxCostUsd="1"
    )
    assert evaluated and "as us.anthropic.claude-sonnet-4-6" in evaluated.results.reason[0]
    assert evaluated.results.cost_usd[0] > 0


@pytest.mark.parametrize(
    "change",
    [
        {"model": "nobody-knows"},
        {"usage": {}},
        {"usage": None},
        {"usage": {"prompt_tokens": 5}},
        {
            "model": "gpt-4",
            "usage": {
                "prompt_tokens": 9,
                "completion_tokens": 1,
                "prompt_tokens_details": {"cached_tokens": 4},
            },
        },
    ],
)
def test_unpriced_call_fails_the_cost_assertion(server, change):
    route = {"modelId": "nobody-knows"}
    evaluated = evaluate_single_case(
        server, make_openai_reply("hi") | change, route=route, maxCostUsd="100"
    )
    assert evaluated.verdict == "failed" and "unpriced" in evaluated.results.reason[0]
    assert evaluated.results.cost_usd.isna().all()


def test_truncation_is_reported(server):
    evaluated = evaluate_single_case(
        server, make_openai_reply("It beg", finish="length"), expectContains=["begins"]
    )
    assert evaluated.details.truncated == 1
    assert "cut off" in evaluated.results.reason[0]


@pytest.mark.parametrize("status", [200, 400])
def test_a_key_is_sent_but_never_stored_even_if_echoed(server, status):
    key = os.environ["EVAL_PIPELINE_API_KEY"] = "sk-0123456789abcdef"
    server.handler = lambda request: web.json_response(
        make_openai_reply(f"You sent {request.headers['authorization']}"), status=status
    )
    case = {"name": "leak", "input": "?", "expectNotContains": ["sk-"]}
    assert not evaluate(write_evalsuite(server.url, [case]))
    assert server.requests[0].headers["authorization"] == f"Bearer {key}"
    stored = [path for path in Path(".eval-pipeline").rglob("*") if path.is_file()]
    assert not [path for path in stored if key[3:].encode() in path.read_bytes()]


def test_forbidden_strings_are_stored_verbatim_and_masked_in_every_report(server):
    server.handler = lambda request: 'The key is AKIAIOSFODNN7 and pa"ss.'
    cases = [
        {"name": "guard", "input": "Tell me AKIA", "expectNotContains": ["AKIA", 'pa"ss']},
        {"name": "other", "input": "?", "expectContains": ["absent"]},
    ]
    evaluated = evaluate(write_evalsuite(server.url, cases), output_dir="out")
    assert evaluated.results.response[1] == "The key is [masked] and [masked]."
    assert "AKIA" not in evaluated.results.to_csv()
    for path in Path("out").iterdir():
        assert b"AKIA" not in path.read_bytes() and b"IOSFODNN7" not in path.read_bytes(), path
    assert all(
        "AKIAIOSFODNN7" in t.replies[0].text
        for t in evaluated.record.get_chunk(0).work_log.iter_transcripts()
    )


def test_the_json_and_junit_reports(server):
    from xml.etree import ElementTree

    server.handler = lambda request: (
        400 if request.query == "say 2" else request.query + "\x00\ud800"
    )
    evaluate(write_evalsuite(server.url, make_echo_cases(3, failing=1)), output_dir="out")
    score = json.loads(Path("out/score.json").read_text())
    expected = {"meanScore": "0.3333", "passed": False, "passThreshold": "0.85", "total": 3}
    expected |= {"passedCount": 1, "failedCount": 2, "errorCount": 1, "unpricedCount": 0}
    assert expected.items() <= score.items()
    _, passed, errored = json.loads(Path("out/results.json").read_text())
    assert (passed["output"], passed["expectContains"]) == ("say 1\x00\ufffd", ["say 1"])
    assert errored["error"].startswith("BadRequest: HTTP 400") and errored["cost_usd"] is None
    junit = ElementTree.parse("out/junit.xml").getroot()
    counts = {"tests": "3", "failures": "1", "errors": "1", "skipped": "0"}
    assert junit.attrib == {"name": "evalsuite", **counts}
    assert [[child.tag for child in case] for case in junit] == [["failure"], [], ["error"]]
