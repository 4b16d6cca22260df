"""Providers that are called with no SDK: their requests, replies and errors."""

import asyncio
import functools
import json
import os
from decimal import Decimal
from pathlib import Path

import pytest
from aiohttp import web

from eval_pipeline.judges import validate_judges
from eval_pipeline.judges.routes import resolve_route
from eval_pipeline.model import Credential, Endpoint, Judge, Panel, Usage
from eval_pipeline.transport.secrets import conceal_secrets
from eval_pipeline_tests.judges.harness import (
    JUDGED_METRICS,
    KEY,
    evaluate_case,
    evaluate_cases,
    judge_with_each_tls_setting,
    make_error_response,
    make_judged_case,
    make_judged_cases,
    make_stub_judge,
    make_stub_panel,
)
from eval_pipeline_tests.support.judge import get_response_schema, make_judge_handler
from eval_pipeline_tests.support.server import make_anthropic_reply, make_openai_reply

PARAMETERS = {"temperature": 0.0, "max_completion_tokens": 300}
BEARER = "authorization", f"Bearer {KEY}"
DIRECT = {
    "OpenAI": ("OPENAI_API_BASE", "/v1", "OPENAI_API_KEY", "/v1/chat/completions", BEARER),
    "azure": (
        "AZURE_API_BASE",
        "/",
        "AZURE_API_KEY",
        "/openai/deployments/m/chat/completions?api-version=2025-02-01-preview",
        ("api-key", KEY),
    ),
    "anthropic": (
        "ANTHROPIC_BASE_URL",
        "",
        "ANTHROPIC_API_KEY",
        "/v1/messages",
        ("x-api-key", KEY),
    ),
    "gemini": (
        "GEMINI_API_BASE",
        "/v1beta",
        "GEMINI_API_KEY",
        "/v1beta/openai/chat/completions",
        BEARER,
    ),
    "hosted_vllm": (
        "HOSTED_VLLM_API_BASE",
        "/v1/",
        "HOSTED_VLLM_API_KEY",
        "/v1/chat/completions",
        BEARER,
    ),
    "ollama": ("OLLAMA_HOST", "", "OLLAMA_API_KEY", "/api/chat", BEARER),
}


@pytest.fixture(params=DIRECT)
def direct_judge(request, server):
    """A judge that reads its URL and key from environment variables."""
    url_variable, suffix, key, *_ = DIRECT[request.param]
    os.environ.update({url_variable: server.url + suffix, key: KEY})
    model = f"{request.param.lower()}/m"
    return Judge("j", request.param, model, Endpoint("", retries=1), PARAMETERS)


def test_request_and_reply(server, direct_judge):
    server.handler = make_judge_handler(0.9)
    result = evaluate_case(make_judged_case(), direct_judge)
    assert (result.score, result.usage) == (0.9, Usage(100, 10))
    [request], (*_, path, (header, value)) = server.requests, DIRECT[direct_judge.provider]
    assert (request.raw.path_qs, request.headers[header], request.body["model"]) == (
        path,
        value,
        "m",
    )
    limit = (
        "max_completion_tokens" if direct_judge.provider in ("OpenAI", "azure") else "max_tokens"
    )
    sent = request.body.get("options", request.body)
    assert (sent.get("num_predict") or sent[limit], sent["temperature"]) == (300, 0)


def test_retry_waits_for_retry_after(server, direct_judge):
    rate_limited = web.json_response({"error": {}}, status=429, headers={"Retry-After": "0.65"})
    server.handler = lambda request: (
        rate_limited if len(server.requests) == 1 else make_judge_handler()(request)
    )
    assert evaluate_case(make_judged_case(), direct_judge).status == "PASS"
    assert server.requests[1].at - server.requests[0].at >= 0.65


def test_wrong_key_opens_the_circuit_and_is_redacted(server, direct_judge):
    server.handler = lambda request: make_error_response(f"Incorrect key {KEY}", 401)
    record = evaluate_cases(make_judged_cases(20), direct_judge, concurrency=1)
    assert len(server.requests) == 1
    assert all(r.status == "ERROR" and "401" in r.reason for r in record.get_chunk(0).results)
    assert KEY not in str(record.get_chunk(0).results)


@pytest.mark.parametrize(
    ("status", "message", "fields"),
    [
        (400, "API key expired.", {"details": [{"reason": "API_KEY_INVALID"}]}),
        (400, "Your credit balance is too low to access the Anthropic API.", {}),
        (429, "Read https://platform.openai.com/docs.", {"code": "insufficient_quota"}),
        (429, "Over the limit.", {"code": "project_spend_limit_exceeded"}),
        (429, "No more.", {"headers": {"x-should-retry": "false"}}),
        (404, "The model does not exist.", {}),
    ],
)
def test_permanent_error_opens_the_circuit(server, status, message, fields):
    server.handler = lambda request: make_error_response(message, status, **fields)
    record = evaluate_cases(
        make_judged_cases(20), make_stub_judge(server.url, retries=3), concurrency=1
    )
    assert len(server.requests) <= 4
    assert all(r.status == "ERROR" and message in r.reason for r in record.get_chunk(0).results)


def test_judge_calls_stop_when_the_embedding_circuit_opens(server):
    server.handler = lambda request: (
        404 if "input" in request.body else make_judge_handler()(request)
    )
    evaluate_cases(
        make_judged_cases(400, "ragas:response_relevancy"),
        make_stub_panel(server.url),
        concurrency=2,
    )
    assert len(server.requests) < 400


@pytest.mark.parametrize(
    ("provider", "finish_reason"),
    [
        ("vllm", "abort"),
        ("vllm", "repetition"),
        ("anthropic", "model_context_window_exceeded"),
        ("anthropic", "schema_enforcement_failed"),
    ],
)
def test_aborted_reply_counts_usage_and_gives_error(server, provider, finish_reason):
    reply = make_anthropic_reply if provider == "anthropic" else make_openai_reply
    server.handler = lambda request: reply("Score: 1", "m", finish_reason)
    result = evaluate_case(make_judged_case(), make_stub_judge(server.url, provider=provider))
    assert (result.status, result.usage) == (
        "ERROR",
        Usage(100, 10),
    ) and finish_reason in result.reason


def test_gemini_content_filter_without_message_is_reported(server):
    filtered = {"index": 0, "finish_reason": "content_filter: PROHIBITED_CONTENT"}
    server.handler = lambda request: {"choices": [filtered]}
    assert (
        "declined"
        in evaluate_case(make_judged_case(), make_stub_judge(server.url, provider="gemini")).reason
    )


def test_cache_write_tokens_are_counted_separately(server):
    details = {"cached_tokens": 30, "cache_write_tokens": 50}
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "prompt_tokens_details": details}
    server.handler = lambda request: make_judge_handler()(request) | {"usage": usage}
    assert evaluate_case(make_judged_case(), make_stub_judge(server.url)).usage == Usage(
        20, 10, 30, 50
    )


@pytest.mark.parametrize("provider", ["OpenAI", "azure"])
def test_requests_match_the_openai_sdk(server, provider):
    import openai

    url_variable, suffix, key, *_ = DIRECT[provider]
    os.environ.update({url_variable: server.url + suffix, key: KEY})
    server.handler = make_judge_handler()
    panel = Panel(
        (Judge("j", provider, "m", parameters=PARAMETERS),), embedding=Judge("e", provider, "e")
    )
    evaluate_cases(
        [make_judged_case("geval:useful"), make_judged_case("ragas:response_relevancy")], panel
    )
    client = openai.OpenAI(base_url=server.url + suffix, api_key=KEY)
    if provider == "azure":
        version = "2025-02-01-preview"
        client = openai.AzureOpenAI(azure_endpoint=server.url, api_key=KEY, api_version=version)
    with client:
        for actual in list(server.requests):
            resource = client.embeddings if "input" in actual.body else client.chat.completions
            resource.create(**actual.body)  # the SDK rejects parameters that the API lacks
            sdk_request = server.requests[-1]
            assert actual.raw.path_qs == sdk_request.raw.path_qs
            assert actual.body.items() <= sdk_request.body.items()
            header = DIRECT[provider][-1][0]
            assert actual.headers[header] == sdk_request.headers[header]


def test_strict_schemas_are_unchanged_by_the_openai_sdk(server):
    from openai.lib._pydantic import _ensure_strict_json_schema

    server.handler = make_judge_handler()
    evaluate_cases(map(make_judged_case, JUDGED_METRICS), make_stub_panel(server.url))
    formats = [
        request.body["response_format"]["json_schema"]
        for request in server.requests
        if get_response_schema(request)
    ]
    assert {f["schema"]["title"] for f in formats if not f["strict"]} == {"Knowledge"}
    for schema in (f["schema"] for f in formats if f["strict"]):
        copy = json.loads(json.dumps(schema))
        assert _ensure_strict_json_schema(copy, path=(), root=copy) == schema


def test_anthropic_request_uses_its_parameter_names_and_no_schema_ranges(server):
    reply = make_anthropic_reply('{"reason": "Fine.", "score": 9}')
    reply["content"].insert(0, {"type": "thinking", "thinking": '{"score": 1}'})
    server.handler = lambda request: reply
    parameters = {"stop": "END", "reasoning_effort": "low"}
    claude = make_stub_judge(server.url, "j", "claude-sonnet-4-6", "anthropic", parameters)
    result = evaluate_case(make_judged_case("geval:useful"), claude)
    assert (result.score, result.cost) == (0.9, Decimal("0.00045"))
    [request] = server.requests
    assert request.body.keys() == {
        "model",
        "messages",
        "system",
        "max_tokens",
        "stop_sequences",
        "output_config",
    }
    assert request.body["output_config"]["effort"] == "low"
    assert get_response_schema(request)["properties"]["score"] == {"type": "integer"}
    assert request.headers["anthropic-version"] == "2023-06-01"
    assert KEY not in str(request.headers), "OpenAI's key is not Anthropic's"


def test_geminis_thinking_is_counted_and_its_embeddings_need_no_index_or_counts(server):
    def handle_request(request):
        reply = make_judge_handler()(request)
        if "data" in reply:
            return {"data": [{"embedding": row["embedding"]} for row in reply["data"]]}
        return reply | {"usage": reply["usage"] | {"total_tokens": 150}}

    server.handler = handle_request
    gemini = make_stub_judge(server.url, "j", "gemini-2.5-flash", "gemini")
    embedding = make_stub_judge(server.url, "e", "gemini/gemini-embedding-001", "gemini")
    result = evaluate_case(
        make_judged_case("ragas:response_relevancy"), Panel((gemini,), embedding=embedding)
    )
    assert (result.status, result.usage, result.cost) == ("PASS", Usage(300, 150), None)


@pytest.mark.parametrize(
    ("field", "status", "message"),
    [
        (
            "temperature",
            400,
            "Unsupported value: 'temperature' does not support 0 with this model.",
        ),
        ("response_format", 400, "'response_format' of type 'json_schema' is not supported."),
        ("response_format", 422, "Request contains an invalid argument."),
        ("logprobs", 400, "Logprobs is not enabled for this model"),
        ("logprobs", 400, 'Invalid JSON payload received. Unknown name "logprobs"'),
        ("logprobs", 403, "You are not allowed to request logprobs from this model"),
        ("max_completion_tokens", 400, "Unrecognized request argument: max_completion_tokens"),
    ],
)
def test_unsupported_parameter_is_dropped_with_one_warning(server, caplog, field, status, message):
    grade = '{"reason": "Fine.", "score": 9}'
    server.handler = lambda request: (
        make_error_response(message, status) if field in request.body else grade
    )
    record = evaluate_cases(
        make_judged_cases(30, "geval:useful"), make_stub_judge(server.url, parameters=PARAMETERS)
    )
    assert {result.score for result in record.get_chunk(0).results} == {0.9}
    assert len(server.requests) <= 34
    assert caplog.text.count("does not accept") == 1
    sent = {"temperature", "response_format", "logprobs", "max_completion_tokens"}
    assert sent - server.requests[-1].body.keys() == {field}
    assert ("max_tokens" in server.requests[-1].body) == (field == "max_completion_tokens")


def test_one_bad_case_does_not_change_the_requests_of_the_others(server, caplog):
    too_long = "The prompt and max_completion_tokens exceed the context; it mentions temperature."
    server.handler = lambda request: (
        make_error_response(too_long)
        if "Question 0" in request.query
        else make_judge_handler()(request)
    )
    record = evaluate_cases(
        make_judged_cases(3), make_stub_judge(server.url, parameters=PARAMETERS), concurrency=1
    )
    assert [result.status for result in record.get_chunk(0).results] == ["ERROR", "PASS", "PASS"]
    assert server.requests[-1].body.keys() >= {*PARAMETERS, "response_format"}
    assert not caplog.text


def test_parameters_meant_for_the_client_are_not_sent_in_the_body(server):
    server.handler = make_judge_handler()
    parameters = {
        "api_key": "written-key-0123456789",
        "api_base": server.url,
        "extra_headers": {"X-Team": "blue"},
        "extra_body": {"top_k": 3},
        "drop_params": True,
    }
    assert (
        evaluate_case(
            make_judged_case(), make_stub_judge("", parameters=conceal_secrets(parameters, "j"))
        ).status
        == "PASS"
    )
    [request] = server.requests
    assert request.body.keys() == {"model", "messages", "response_format", "top_k"}
    assert request.headers["authorization"] == "Bearer written-key-0123456789"
    assert request.headers["x-team"] == "blue"


def test_a_key_file_goes_in_the_providers_own_header(server):
    server.handler = make_judge_handler()
    Path("key").write_text("from-a-file\n")
    evaluate_case(
        make_judged_case(),
        make_stub_judge(server.url, provider="azure", credentials=(Credential(file="key"),)),
    )
    assert server.requests[0].headers["api-key"] == "from-a-file"
    assert "authorization" not in server.requests[0].headers


def test_each_judge_has_its_own_tls_settings(tls_server):
    tls_server.handler = make_judge_handler(0.9)
    make_judge = functools.partial(make_stub_judge, tls_server.url)
    unverified, strict, with_ca_file = judge_with_each_tls_setting(
        make_judge, tls_server.certificate
    )
    assert (unverified.value, with_ca_file.value) == (
        0.9,
        0.9,
    ) and "ssl_cert_file" in strict.message


def test_all_cases_pass_under_a_server_concurrency_limit(server):
    async def handle_request(request):
        if server.in_flight > 4:
            return web.json_response({}, status=429, headers={"Retry-After": "0.05"})
        await asyncio.sleep(0.02)
        return make_judge_handler()(request)

    server.handler = handle_request
    record = evaluate_cases(
        make_judged_cases(80), make_stub_judge(server.url, retries=3), concurrency=32
    )
    assert {result.status for result in record.get_chunk(0).results} == {"PASS"}


@pytest.mark.parametrize(
    ("provider", "model", "environment", "url", "sent"),
    [
        ("openai", "gpt-4o", {}, "https://api.openai.com/v1", "gpt-4o"),
        ("openai", "anthropic/claude", {}, "https://api.anthropic.com", "claude"),
        (
            "openai",
            "anthropic/c",
            {"OPENAI_BASE_URL": "http://gw/v1"},
            "http://gw/v1",
            "anthropic/c",
        ),
        ("vllm", "openai/oss", {"HOSTED_VLLM_API_BASE": "http://v"}, "http://v/v1", "openai/oss"),
        ("ollama", "llama3", {}, "http://localhost:11434", "llama3"),
        ("ollama", "llama3", {"OLLAMA_HOST": "gpu"}, "http://gpu:11434", "llama3"),
        ("ollama", "m", {"OLLAMA_HOST": ":5678"}, "http://127.0.0.1:5678", "m"),
        ("ollama", "m", {"OLLAMA_HOST": "[::1]/llm"}, "http://[::1]:11434/llm", "m"),
        ("azure", "m", {"AZURE_API_BASE": "https://r/openai/v1/"}, "https://r/openai/v1", "m"),
        (
            "azure",
            "m",
            {"AZURE_API_BASE": "https://r", "AZURE_DEPLOYMENT_NAME": "d"},
            "https://r/openai/deployments/d",
            "d",
        ),
    ],
)
def test_route_url_and_model(provider, model, environment, url, sent):
    os.environ.update(environment)
    route = resolve_route(Judge("j", provider, model))
    assert (route.endpoint.url, route.model) == (url, sent)


@pytest.mark.parametrize(
    ("provider", "endpoint", "expected"),
    [
        ("openai", Endpoint(""), ["set OPENAI_API_KEY"]),
        ("openai", Endpoint("http://127.0.0.1:1"), []),
        ("openai", Endpoint("localhost:8000"), ["start with http://"]),
        ("openai", Endpoint("http://h:port"), ["URL is not valid"]),
        ("openai", Endpoint("http://me:secret@h"), ["must not contain a user name"]),
        ("openai", Endpoint("", credentials=(Credential(file="gone"),)), ["key file gone"]),
        ("ollama", Endpoint("", ca_file="gone.pem"), ["gone.pem is not a readable PEM"]),
        ("azure", Endpoint(""), ["set AZURE_API_BASE", "set AZURE_API_KEY"]),
        ("gemini", Endpoint(""), ["GOOGLE_API_KEY or GEMINI_API_KEY"]),
        ("ollama", Endpoint(""), []),
    ],
)
def test_missing_settings_are_reported_before_any_call(provider, endpoint, expected):
    errors = list(validate_judges([Judge("j", provider, "m", endpoint)], None))
    assert len(errors) == len(expected)
    for text, error in zip(expected, errors, strict=True):
        assert error.startswith("judge j: ") and text in error


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    bedrock, local = validate_judges([Judge("j", "bedrock", "m")], Judge("e", "huggingface", "m"))
    assert "'.[providers]'" in bedrock and "'.[local]'" in local
