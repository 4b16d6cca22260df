"""Which URLs receive a provider's key, and the reply size limit of LiteLLM's providers."""

import json
import os

import pytest
from aiohttp import web

from eval_pipeline.formats.documents import Document
from eval_pipeline.formats.lightspeed.panel import read_panel
from eval_pipeline.judges import validate_judges
from eval_pipeline.judges.providers import find_provider
from eval_pipeline.judges.routes import resolve_route
from eval_pipeline.model import Credential, Endpoint, Judge
from eval_pipeline_tests.judges.harness import KEY, evaluate_case, make_judged_case

DIRECT = ["openai", "anthropic", "gemini", "hosted_vllm", "ollama", "openai_compatible"]
LITELLM = [
    "groq",
    "deepinfra",
    "mistral",
    "together_ai",
    "fireworks_ai",
    "openrouter",
    "cohere_chat",
    "deepseek",
    "xai",
    "cerebras",
    "perplexity",
    "nvidia_nim",
    "sambanova",
    "lm_studio",
    "litellm_proxy",
    "azure_ai",
    "databricks",
    "custom_openai",
    "text-completion-openai",
    "aiohttp_openai",
]


def make_judge(provider, url, **endpoint):
    return Judge("j", provider, "some-model", Endpoint(url, retries=0, **endpoint))


def dump_requests(server):
    assert server.requests
    return json.dumps(
        [(request.path, dict(request.headers), request.body) for request in server.requests]
    )


@pytest.mark.parametrize("provider", DIRECT + LITELLM)
def test_third_party_url_gets_no_key_and_oversized_reply_is_refused(server, provider):
    async def stream_forever(request):
        response = web.StreamResponse(headers={"content-type": "application/json"})
        await response.prepare(request.raw)
        for _ in range(100):
            await response.write(b" " * 2**20)
        return response

    names = "OPENAI", "COHERE", "AZURE", provider.upper()
    os.environ.update({f"{name}_API_KEY": KEY for name in names})
    server.handler = stream_forever
    result = evaluate_case(make_judged_case(), make_judge(provider, server.url))
    assert "larger than 8 MiB" in result.reason
    assert KEY not in dump_requests(server)


@pytest.mark.parametrize("provider", ["openai", "anthropic", "groq", "deepinfra"])
def test_key_named_by_config_is_sent(server, provider):
    os.environ["OPENAI_API_KEY"] = KEY
    model = {"provider": provider, "api_base": server.url, "api_key_env": "OPENAI_API_KEY"}
    panel = read_panel(Document("system.yaml", {"llm_pool": {"models": {"m": model}}}))
    server.handler = lambda request: 400
    evaluate_case(make_judged_case(), panel)
    assert KEY in dump_requests(server)


@pytest.mark.parametrize("provider", ["custom_openai", "deepinfra", "together_ai"])
def test_litellm_does_not_fall_back_to_openai_key(server, provider):
    os.environ.update({"OPENAI_API_KEY": KEY, f"{provider.upper()}_API_BASE": server.url})
    server.handler = lambda request: 400
    evaluate_case(make_judged_case(), make_judge(provider, server.url))
    assert KEY not in dump_requests(server)


@pytest.mark.parametrize("embedding", [False, True])
@pytest.mark.parametrize(
    ("provider", "variable_url", "url", "is_sent"),
    [
        ("openai", "", "https://api.openai.com/v1/", True),
        ("openai", "", "https://eu.api.openai.com/v1", True),
        ("openai", "", "http://api.openai.com/v1", False),
        ("openai", "", "https://api.openai.com.example.com/v1", False),
        ("openai", "", "https://api.openai.com@example.com/v1", False),
        ("openai", "https://example.com/a/v1", "https://example.com:443/a/v1", True),
        ("openai", "https://example.com/a/v1", "https://example.com/ab/v1", False),
        ("openai", "https://example.com/a/v1", "https://example.com/a/../b/v1", False),
        ("openai", "https://example.com/v1", "https://example.com:8443/v1", False),
        ("azure", "", "https://team.openai.azure.com", True),
        ("azure", "", "https://team.example.com", False),
        ("ollama", "example.com", "http://example.com:11434", True),
    ],
)
def test_key_scope(provider, variable_url, url, is_sent, embedding):
    spec = find_provider(provider)
    os.environ.update({spec.key_variables[0]: KEY, spec.url_variables[0]: variable_url})
    judge = Judge("j", provider, "m", parameters={"api_base": url})
    assert bool(resolve_route(judge, embedding=embedding).endpoint.credentials) == is_sent


@pytest.mark.parametrize("provider", ["azure", "vertex", "bedrock", "watsonx"])
def test_provider_that_requires_credentials_refuses_third_party_url(server, provider):
    os.environ.update(AZURE_API_KEY=KEY, WATSONX_API_KEY=KEY)
    [error] = validate_judges([make_judge(provider, server.url)], None)
    assert f"set {find_provider(provider).url_variables[0]} to that URL" in error


def test_401_without_key_names_the_option(server):
    os.environ["OPENAI_API_KEY"] = KEY
    server.handler = lambda request: 401
    assert (
        "api_key_env" in evaluate_case(make_judged_case(), make_judge("openai", server.url)).reason
    )
    judge_with_key = make_judge(
        "openai", server.url, credentials=(Credential(env="OPENAI_API_KEY"),)
    )
    assert "api_key_env" not in evaluate_case(make_judged_case(), judge_with_key).reason
