"""Panels, several references, reuse and spending, through the real stages."""

import asyncio
import itertools
import os
import random
import re
from decimal import Decimal

import pandas
import pytest
from msgspec.structs import replace

from eval_pipeline.model import Case, Check, Panel, Price, Usage
from eval_pipeline.transport.prices import Prices
from eval_pipeline_tests.judges.harness import (
    CORRECTNESS,
    GEVAL_OPTIONS,
    JUDGED_METRICS,
    evaluate_case,
    evaluate_cases,
    make_judged_case,
    make_judged_cases,
    make_judged_turn,
    make_stub_judge,
    make_stub_panel,
)
from eval_pipeline_tests.support.judge import make_judge_handler
from eval_pipeline_tests.support.server import StubServer
from eval_pipeline_tests.support.virtual_time import VirtualTimeServer


def score_by_model_name(request):
    """The model named `0.8` returns that score; the model named `down` returns HTTP 500."""
    return (
        500
        if request.body["model"] == "down"
        else make_judge_handler(float(request.body["model"]))(request)
    )


@pytest.mark.parametrize(
    ("strategy", "models", "status", "score"),
    [
        ("max", "0.1 0.7 0.3", "PASS", 0.7),
        ("max", "0.1 0.9 down", "PASS", 0.9),
        ("max", "0.1 0.3 down", "ERROR", None),
        ("average", "0.6 0.7 0.8", "PASS", 0.7),
        ("average", "0.9 1 down", "ERROR", None),
        ("average", "0.1 0.3 down", "FAIL", 0.2),
        ("majority_vote", "0.7 0.8 0", "PASS", 0.5),
        ("majority_vote", "1 0.6", "FAIL", 0.8),
        ("majority_vote", "1 0.1 down", "ERROR", None),
    ],
)
def test_panel_result_is_independent_of_judge_order(server, strategy, models, status, score):
    server.handler = score_by_model_name
    results = set()
    for order in itertools.permutations(models.split()):
        panel = Panel(tuple(make_stub_judge(server.url, name, name) for name in order), strategy)
        result = evaluate_case(
            make_judged_case(Check(CORRECTNESS, 0.7)), panel, reuse_judgements=False
        )
        results.add((result.status, result.score, result.reason, result.usage))
    assert [result[:2] for result in results] == [(status, score)]


@pytest.mark.parametrize(
    "check",
    [
        Check(CORRECTNESS),
        Check("ragas:context_recall"),
        Check(
            "geval:x",
            options=GEVAL_OPTIONS | {"evaluation_params": ["response", "expected_response"]},
        ),
    ],
    ids=lambda check: check.metric,
)
def test_panel_stops_at_the_first_passing_reference(server, check):
    server.handler = make_judge_handler(lambda request: float("REF-B" in request.query))
    panel = Panel((make_stub_judge(server.url, "a", "a"), make_stub_judge(server.url, "b", "b")))
    result = evaluate_case(make_judged_case(check, references=("REF-A", "REF-B", "REF-C")), panel)
    assert (result.status, result.usage) == ("PASS", Usage(400, 40))
    assert not any("REF-C" in prompt for prompt in server.queries)


def test_unjudged_reference_gives_error_when_no_other_passes(server):
    server.handler = lambda request: (
        500 if "REF-A" in request.query else make_judge_handler(0)(request)
    )
    assert (
        evaluate_case(
            make_judged_case(references=("REF-A", "REF-B")), make_stub_judge(server.url)
        ).status
        == "ERROR"
    )


def test_an_unchanged_rerun_makes_no_judge_call(server):
    server.handler = make_judge_handler(0.8)
    first = evaluate_cases(map(make_judged_case, JUDGED_METRICS), make_stub_panel(server.url))
    server.requests.clear()
    second = evaluate_cases(map(make_judged_case, JUDGED_METRICS), make_stub_panel(server.url))
    assert not server.requests
    assert [(r.score, r.reason) for r in second.get_chunk(0).results] == [
        (r.score, r.reason) for r in first.get_chunk(0).results
    ]
    assert {(r.status, r.usage, r.cost) for r in second.get_chunk(0).results} == {
        ("PASS", Usage(), 0)
    }


def test_changing_one_metric_calls_judges_for_that_metric_only(server):
    def evaluate_with_step(step, threshold):
        geval = Check("geval:x", options=GEVAL_OPTIONS | {"evaluation_steps": [step]})
        checks = Check(CORRECTNESS, threshold), "ragas:faithfulness", geval
        server.requests.clear()
        return evaluate_cases(
            [Case("c", (make_judged_turn(*checks),))], make_stub_judge(server.url)
        )

    server.handler = make_judge_handler(0.8)
    evaluate_with_step("Look at it.", 0.5)
    record = evaluate_with_step("Look harder.", 0.9)
    [prompt] = server.queries
    assert "Look harder." in prompt
    assert [result.status for result in record.get_chunk(0).results] == ["FAIL", "PASS", "PASS"]


def test_failures_and_other_judges_scores_are_not_reused(server):
    server.handler = lambda request: "Hmm."
    assert evaluate_case(make_judged_case(), make_stub_judge(server.url)).status == "ERROR"
    server.handler = make_judge_handler(1)
    assert evaluate_case(make_judged_case(), make_stub_judge(server.url)).score == 1
    server.handler = make_judge_handler(0)
    assert (
        evaluate_case(
            make_judged_case(), make_stub_judge(server.url, parameters={"temperature": 1})
        ).score
        == 0
    )
    assert evaluate_case(make_judged_case(), make_stub_judge(server.url, model="gpt-4o")).score == 0
    assert (
        evaluate_case(make_judged_case(response="In Rome."), make_stub_judge(server.url)).score == 0
    )


def test_judgements_are_not_reused_after_the_base_url_changes(server):
    with StubServer() as lenient:
        lenient.handler, server.handler = make_judge_handler(1), make_judge_handler(0)
        for endpoint, score in (lenient, 1), (server, 0):
            os.environ["OPENAI_BASE_URL"] = endpoint.url
            assert evaluate_case(make_judged_case(), make_stub_judge("")).score == score


def test_tokens_and_cost_are_exact_for_each_judge_under_concurrency(server):
    jitter = random.Random(0)

    async def handle_request(request):
        await asyncio.sleep(jitter.random() / 50)
        number = int(re.search(r"Question (\d+)", request.query)[1])
        usage = {"prompt_tokens": 1000 + number, "completion_tokens": len(request.body["model"])}
        return make_judge_handler()(request) | {"usage": usage}

    server.handler = handle_request
    panel = Panel((make_stub_judge(server.url, "a", "a"), make_stub_judge(server.url, "bb", "bb")))
    prices = {"a": Price(Decimal(1), Decimal(10)), "bb": Price(Decimal(2), Decimal(20))}
    for number, result in enumerate(
        evaluate_cases(make_judged_cases(100), panel, prices=prices).get_chunk(0).results
    ):
        for size, judgement in enumerate(result.judgements, 1):
            assert judgement.usage == Usage(1000 + number, size)
            assert judgement.cost == Decimal(size * (1000 + number + 10 * size)) / 10**6


def test_embedding_tokens_are_counted_separately_and_priced(server):
    server.handler = make_judge_handler()
    result = evaluate_case(
        make_judged_case("ragas:response_relevancy"), make_stub_panel(server.url)
    )
    assert (result.usage, result.embedding_tokens) == (Usage(300, 30), 20)
    assert result.cost == Decimal("0.000063") + Decimal("0.0000004")


def test_an_unknown_model_or_missing_counts_are_unpriced_not_free(server):
    server.handler = make_judge_handler()
    assert (
        evaluate_case(make_judged_case(), make_stub_judge(server.url, model="home-made")).cost
        is None
    )
    assert (
        evaluate_case(make_judged_case(), make_stub_judge(server.url, provider="ollama")).cost
        is None
    )
    assert (
        Prices({}).compute_cost(Usage(100, 10), "sonar", provider="perplexity") is None
    )  # has a fee
    server.handler = lambda request: make_judge_handler()(request) | {"usage": None}
    assert evaluate_case(make_judged_case(), make_stub_judge(server.url)).cost is None


def test_judges_stay_within_a_cost_cap(server):
    server.handler = make_judge_handler()
    prices, cap = {"gpt-4o-mini": Price(Decimal(1), Decimal(1))}, Decimal("0.008")
    record = evaluate_cases(
        make_judged_cases(60), make_stub_judge(server.url), prices=prices, max_cost=cap
    )
    assert 0 < len(server.requests) * Decimal("0.00011") <= cap
    assert {result.status for result in record.get_chunk(0).results} == {"PASS", "ERROR"}
    assert server.requests[0].body["max_completion_tokens"] == 4096


def test_judges_of_one_model_have_separate_circuit_breakers(server):
    server.handler = lambda request: (
        401 if "seed" in request.body else make_judge_handler()(request)
    )
    healthy = make_stub_judge(server.url, "sound")
    panel = Panel((replace(healthy, id="locked", parameters={"seed": 1}), healthy))
    assert {
        r.status
        for r in evaluate_cases(make_judged_cases(20), panel, concurrency=2).get_chunk(0).results
    } == {"PASS"}


def test_judges_of_one_model_reuse_separate_judgements(server):
    scores = iter([0, 0, 1])
    server.handler = make_judge_handler(lambda request: next(scores))
    same_model_judges = tuple(
        make_stub_judge(server.url, id, parameters={"temperature": 1}) for id in "abc"
    )
    for judges in same_model_judges, same_model_judges[::-1]:
        result = evaluate_case(make_judged_case(), Panel(judges, "majority_vote"))
        assert (result.status, result.score, len(server.requests)) == ("FAIL", 1 / 3, 3)


def test_identical_samples_are_judged_once(server):
    server.handler = make_judge_handler()
    record = evaluate_cases(
        [make_judged_case(id="a"), make_judged_case(id="b")], make_stub_judge(server.url)
    )
    assert ([result.score for result in record.get_chunk(0).results], len(server.requests)) == (
        [1, 1],
        1,
    )


def test_judge_concurrency_grows_beyond_the_agent_limit():
    async def respond_after_delay(request):
        await asyncio.sleep(1)
        return make_judge_handler()(request)

    table = pandas.DataFrame({"input": map(str, range(600)), "response": "a", "expected": "b"})
    with VirtualTimeServer() as server:
        server.handler = respond_after_delay
        os.environ.update(OPENAI_BASE_URL=server.url, OPENAI_API_KEY="a-test-key")
        assert server.evaluate(table, judge=["openai/gpt-4o-mini"]).score == 1
    assert 128 < server.max_in_flight <= 256


def test_panel_shares_the_process_connection_limit(server, monkeypatch):
    monkeypatch.setattr("eval_pipeline.transport.session.raise_connection_limit", lambda: 12)

    async def respond_after_delay(request):
        await asyncio.sleep(0.05)
        return make_judge_handler()(request)

    server.handler = respond_after_delay
    panel = Panel(tuple(make_stub_judge(server.url, name, name) for name in "abc"))
    assert {
        result.status
        for result in evaluate_cases(make_judged_cases(20), panel).get_chunk(0).results
    } == {"PASS"}
    assert server.max_in_flight <= 12
