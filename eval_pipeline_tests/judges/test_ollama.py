"""Ollama's native API, against a stub server and the real server."""

import pytest
from aiohttp import web

from eval_pipeline.model import Check, Panel, Usage
from eval_pipeline_tests.judges.harness import (
    GEVAL_OPTIONS,
    evaluate_case,
    make_judged_case,
    make_stub_judge,
)
from eval_pipeline_tests.support.ollama import Ollama
from eval_pipeline_tests.support.server import make_ollama_reply


def test_parameters_become_options_and_truncation_is_disabled(server):
    top_logprobs = [{"token": "9", "logprob": -0.5}, {"token": "7", "logprob": -0.5}]
    logprobs = {"logprobs": [{"token": "9", "logprob": -0.5, "top_logprobs": top_logprobs}]}
    server.handler = lambda request: make_ollama_reply('{"reason": "Fine.", "score": 9}') | logprobs
    parameters = {"max_tokens": 300, "num_ctx": 8192, "stop": "END", "reasoning_effort": "none"}
    ollama_judge = make_stub_judge(f"{server.url}/v1", provider="ollama", parameters=parameters)
    result = evaluate_case(make_judged_case("geval:useful"), ollama_judge)
    assert (result.score, result.usage, result.cost) == (0.8, Usage(100, 10), None)
    [request] = server.requests
    assert request.body["options"] == {"num_predict": 300, "num_ctx": 8192, "stop": ["END"]}
    assert [request.body[name] for name in ("truncate", "shift", "stream", "think")] == [False] * 4
    assert request.body["format"]["required"] == ["reason", "score"]


def test_oversized_prompt_is_not_retried_and_the_error_names_num_ctx(server):
    error_body = {"error": "the input length exceeds the context length"}
    server.handler = lambda request: web.json_response(error_body, status=400)
    result = evaluate_case(
        make_judged_case("geval:useful"), make_stub_judge(server.url, provider="ollama")
    )
    assert (result.status, len(server.requests)) == ("ERROR", 1) and "num_ctx" in result.reason


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with Ollama(tmp_path_factory.mktemp("ollama")) as instance:
        yield instance


def make_ollama_judge(ollama, model=None):
    parameters = {"temperature": 0, "max_tokens": 400, "repeat_penalty": 1.2, "num_ctx": 2048}
    return make_stub_judge(
        ollama.url, "j", model or ollama.model, "ollama", parameters, timeout=300
    )


@pytest.mark.real_model
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "judged_case",
    [
        make_judged_case("custom:intent_eval"),
        make_judged_case(Check("geval:x", options=GEVAL_OPTIONS)),
    ],
    ids=lambda c: c.id,
)
def test_the_real_server_judges(ollama, judged_case):
    result = evaluate_case(judged_case, make_ollama_judge(ollama))
    assert result.status in ("PASS", "FAIL") and result.usage.output > 0, result.reason


@pytest.mark.real_model
def test_the_real_server_embeds(ollama, server):
    server.handler = lambda request: '{"question": "Where is the Louvre?", "noncommittal": 0}'
    embedding = make_stub_judge(ollama.url, "e", ollama.model, "ollama")
    panel = Panel((make_stub_judge(server.url),), embedding=embedding)
    assert evaluate_case(
        make_judged_case("ragas:response_relevancy"), panel
    ).score == pytest.approx(1, abs=1e-3)


@pytest.mark.real_model
def test_the_real_server_refuses_a_long_prompt_and_an_unknown_model(ollama):
    long_prompt_result = evaluate_case(
        make_judged_case(response="The pod is running again. " * 600), make_ollama_judge(ollama)
    )
    assert long_prompt_result.status == "ERROR" and "raise num_ctx" in long_prompt_result.reason
    assert (
        "model 'absent' not found"
        in evaluate_case(make_judged_case(), make_ollama_judge(ollama, "absent")).reason
    )
