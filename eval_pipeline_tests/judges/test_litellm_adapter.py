"""Vertex, Bedrock, WatsonX and other providers: the real LiteLLM against loopback stubs."""

import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import trustme
from aiohttp import web

from eval_pipeline.judges import validate_judges
from eval_pipeline.judges.providers import find_provider
from eval_pipeline.model import Endpoint, Judge, Panel, Usage
from eval_pipeline_tests.judges.harness import (
    JUDGED_METRICS,
    RESPONSE,
    evaluate_case,
    evaluate_cases,
    judge_with_each_tls_setting,
    make_error_response,
    make_judged_case,
    make_judged_cases,
    make_stub_judge,
)
from eval_pipeline_tests.support.judge import make_judge_handler
from eval_pipeline_tests.support.server import StubServer, make_openai_reply

GRADE = '{"reason": "It agrees.", "score": 0.9}'
PARAMETERS = {"temperature": 0.0, "max_completion_tokens": 300}


def make_vertex_reply(text, is_truncated=False):
    content = {"role": "model", "parts": [{"text": text}]}
    counts = {"promptTokenCount": 100, "candidatesTokenCount": 10, "totalTokenCount": 110}
    finish = "MAX_TOKENS" if is_truncated else "STOP"
    return {"candidates": [{"content": content, "finishReason": finish}], "usageMetadata": counts}


def make_bedrock_reply(text, is_truncated=False):
    return {
        "output": {"message": {"role": "assistant", "content": [{"text": text}]}},
        "stopReason": "max_tokens" if is_truncated else "end_turn",
        "usage": {"inputTokens": 100, "outputTokens": 10, "totalTokens": 110},
        "metrics": {"latencyMs": 5},
    }


def make_completion_reply(text, is_truncated=False):
    reply = make_openai_reply(text, "llama", "length" if is_truncated else "stop")
    reply["choices"][0]["index"], reply["usage"]["total_tokens"] = 0, 110
    return reply | {"id": "chat-1", "object": "chat.completion", "created": 1}


@dataclass
class Service:
    provider: str
    model: str
    reply: object
    path: str
    authorization: str

    def make_judge(self, server, id="judge", **endpoint):
        os.environ[find_provider(self.provider).url_variables[0]] = server.url
        endpoint = Endpoint(server.url, **{"retries": 0} | endpoint)
        return Judge(id, self.provider, self.model, endpoint, PARAMETERS)


SERVICES = [
    Service(
        "vertex", "gemini-2.5-flash", make_vertex_reply, ":generateContent", "Bearer minted-token"
    ),
    Service(
        "bedrock",
        "us.anthropic.claude-sonnet-4-5-20250929-v1:0",
        make_bedrock_reply,
        "/converse",
        "AWS4-HMAC-SHA256 Credential=testkey/",
    ),
    Service(
        "watsonx",
        "meta-llama/llama-3-3-70b-instruct",
        make_completion_reply,
        "/ml/v1/text/chat",
        "Bearer minted-token",
    ),
    Service(
        "groq",
        "llama-3.3-70b-versatile",
        make_completion_reply,
        "/completions",
        "Bearer groq-key-123",
    ),
    Service(
        "deepinfra",
        "meta-llama/Llama-3.3-70B",
        make_completion_reply,
        "/completions",
        "Bearer deep-key",
    ),
]


def parametrize_providers(*providers):
    selected = [service for service in SERVICES if service.provider in providers]
    return pytest.mark.parametrize("service", selected, ids=providers, indirect=True)


@functools.cache
def generate_private_key():
    return trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes().decode()


@pytest.fixture(params=SERVICES, ids=lambda service: service.provider)
def service(request):
    """Each provider's credentials, with its token service on loopback too."""
    with StubServer() as token_server:
        token_server.handler = lambda _: {"access_token": "minted-token", "expires_in": 3600}
        account = {
            "type": "service_account",
            "project_id": "test-project",
            "client_email": "judge@test-project.invalid",
            "private_key": generate_private_key(),
            "token_uri": f"{token_server.url}/token",
        }
        Path("account.json").write_text(json.dumps(account))
        os.environ.update(
            GOOGLE_APPLICATION_CREDENTIALS=os.path.abspath("account.json"),
            WATSONX_IAM_URL=f"{token_server.url}/identity/token",
            WATSONX_API_KEY="watsonx-key-123",
            WATSONX_PROJECT_ID="test-project",
            GROQ_API_KEY="groq-key-123",
            DEEPINFRA_API_KEY="deep-key",
        )
        yield request.param


def test_request_and_reply(server, service, capfd):
    server.handler = lambda request: service.reply(GRADE)
    result = evaluate_case(make_judged_case(), service.make_judge(server))
    assert (result.status, result.score, result.reason) == ("PASS", 0.9, "It agrees.")
    assert result.usage == Usage(100, 10)
    assert result.cost or service.provider not in ("vertex", "bedrock")
    [request] = server.requests
    assert request.path.endswith(service.path)
    assert request.headers["authorization"].startswith(service.authorization)
    assert RESPONSE in json.dumps(request.body) and ": 300" in json.dumps(request.body)
    assert "retries" not in json.dumps(request.body)
    assert capfd.readouterr() == ("", "")


def test_truncated_reply_gives_error(server, service):
    server.handler = lambda request: service.reply(GRADE, is_truncated=True)
    result = evaluate_case(make_judged_case(), service.make_judge(server))
    assert result.status == "ERROR" and "limit of 300 tokens" in result.reason


def test_retry_waits_for_retry_after(server, service):
    def handle_request(request):
        if len(server.requests) > 1:
            return service.reply(GRADE)
        return web.json_response({"message": "Slow"}, status=429, headers={"Retry-After": "0.8"})

    server.handler = handle_request
    assert evaluate_case(make_judged_case(), service.make_judge(server, retries=1)).status == "PASS"
    first, second = server.requests
    assert second.at - first.at >= 0.8


@pytest.mark.parametrize(("status", "kind"), [(401, "AuthFailure"), (500, "Server")])
def test_errors_are_classified_and_litellm_does_not_retry(server, service, status, kind):
    server.handler = lambda request: status
    result = evaluate_case(make_judged_case(), service.make_judge(server))
    assert result.status == "ERROR" and result.reason.startswith(f"{kind}: HTTP {status}")
    assert len(server.requests) == 1


def test_unreachable_provider_gives_a_network_error(service):
    with StubServer() as stopped_server:
        unreachable = service.make_judge(stopped_server)
    record = evaluate_cases(make_judged_cases(2), unreachable)
    assert {result.status for result in record.get_chunk(0).results} == {"ERROR"}
    assert record.get_chunk(0).results[0].reason.startswith("Network")


def test_geval_works_with_or_without_logprobs(server, service):
    server.handler = lambda request: service.reply('{"reason": "Good.", "score": 8}')
    assert evaluate_case(make_judged_case("geval:useful"), service.make_judge(server)).score == 0.8


def test_each_judge_has_its_own_tls_settings(tls_server, service):
    tls_server.handler = lambda request: service.reply(GRADE)
    make_judge = functools.partial(service.make_judge, tls_server)
    unverified, strict, with_ca_file = judge_with_each_tls_setting(
        make_judge, tls_server.certificate
    )
    assert (unverified.value, with_ca_file.value) == (
        0.9,
        0.9,
    ) and "certificate" in strict.message.lower()


def test_a_reply_past_the_size_limit_is_refused(server, service):
    server.handler = lambda request: service.reply(GRADE + " " * 2**23)
    assert (
        "larger than 8 MiB" in evaluate_case(make_judged_case(), service.make_judge(server)).reason
    )


@parametrize_providers("vertex")
def test_retry_waits_for_google_retry_delay(server, service):
    rate_limited = make_error_response("Quota exceeded", 429, details=[{"retryDelay": "0.8s"}])
    server.handler = lambda request: (
        rate_limited if len(server.requests) == 1 else service.reply(GRADE)
    )
    assert evaluate_case(make_judged_case(), service.make_judge(server, retries=1)).status == "PASS"
    assert server.requests[1].at - server.requests[0].at >= 0.8


@parametrize_providers("watsonx")
@pytest.mark.parametrize("finish_reason", ["time_limit", "cancelled", "error"])
def test_abnormal_finish_reason_that_litellm_maps_to_stop_gives_error(
    server, service, finish_reason
):
    reply = service.reply(GRADE)
    reply["choices"][0]["finish_reason"] = finish_reason
    server.handler = lambda request: reply
    assert (
        f"broken off ({finish_reason})"
        in evaluate_case(make_judged_case(), service.make_judge(server)).reason
    )


@parametrize_providers("bedrock")
def test_bedrock_requests_and_stop_reasons_match_botocore(server, service):
    from botocore.session import Session
    from botocore.validate import validate_parameters

    converse = Session().get_service_model("bedrock-runtime").operation_model("Converse")
    server.handler = lambda request: service.reply(GRADE)
    metrics = [id for id in JUDGED_METRICS if id != "ragas:response_relevancy"]  # it also embeds
    evaluate_cases(map(make_judged_case, metrics), service.make_judge(server))
    assert len(server.requests) >= len(metrics)
    for request in server.requests:
        validate_parameters(request.body | {"modelId": service.model}, converse.input_shape)

    def is_scored(finish_reason):
        server.handler = lambda request: service.reply(GRADE) | {"stopReason": finish_reason}
        return (
            evaluate_case(make_judged_case(query=finish_reason), service.make_judge(server)).status
            == "PASS"
        )

    finish_reasons = converse.output_shape.members["stopReason"].enum
    assert set(filter(is_scored, finish_reasons)) == {"end_turn", "tool_use", "stop_sequence"}


@parametrize_providers("bedrock")
def test_an_answer_that_comes_as_a_tool_call_is_read(server, service):
    def handle_request(request):
        name = request.body["toolConfig"]["toolChoice"]["tool"]["name"]
        reply = service.reply("") | {"stopReason": "tool_use"}
        tool_use = {"toolUseId": "1", "name": name, "input": json.loads(GRADE)}
        reply["output"]["message"]["content"] = [{"toolUse": tool_use}]
        return reply

    server.handler = handle_request
    os.environ["AWS_BEDROCK_RUNTIME_ENDPOINT"] = server.url
    assert (
        evaluate_case(
            make_judged_case(), make_stub_judge(server.url, "j", "amazon.nova-pro-v1:0", "bedrock")
        ).score
        == 0.9
    )


def test_embeddings(server):
    def handle_request(request):
        titan = {"embedding": [0.6, 0.8], "inputTextTokenCount": 5}
        return titan if request.path.endswith("/invoke") else make_judge_handler()(request)

    server.handler = handle_request
    os.environ["AWS_BEDROCK_RUNTIME_ENDPOINT"] = server.url
    embedding = make_stub_judge(server.url, "e", "amazon.titan-embed-text-v2:0", "bedrock")
    panel = Panel((make_stub_judge(server.url),), embedding=embedding)
    result = evaluate_case(make_judged_case("ragas:response_relevancy"), panel)
    assert (result.score, result.embedding_tokens) == (1, 20), result.reason


@pytest.mark.parametrize(
    ("provider", "expected"),
    [
        ("vertex", ["GOOGLE_APPLICATION_CREDENTIALS"]),
        ("watsonx", ["WATSONX_API_BASE", "WATSONX_API_KEY", "WATSONX_PROJECT_ID"]),
        ("groq", ["GROQ_API_KEY"]),
        ("opnai", ["unknown provider 'opnai'; did you mean 'openai'?"]),
    ],
)
def test_missing_settings_are_reported_before_any_call(provider, expected):
    errors = list(validate_judges([Judge("j", provider, "some-model")], None))
    assert len(errors) == len(expected)
    assert all(text in error for text, error in zip(expected, errors, strict=True))


def test_bedrock_credentials_are_checked_before_any_call():
    def get_errors(**parameters):
        return " ".join(validate_judges([Judge("j", "bedrock", "m", parameters=parameters)], None))

    assert not get_errors()
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    assert "no credentials: set AWS_ACCESS_KEY_ID" in get_errors()
    assert not get_errors(aws_access_key_id="id", aws_secret_access_key="secret")
    os.environ["AWS_PROFILE"] = "absent"
    assert "(absent) could not be found" in get_errors()
    os.environ["AWS_BEARER_TOKEN_BEDROCK"] = "token"
    assert not get_errors()
