"""Deprecation warnings, and the cost estimate for reasoning models."""

import logging
from datetime import date
from pathlib import Path

import pytest

from eval_pipeline import evaluate
from eval_pipeline.analysis.cost_estimate import TYPICAL_REASONING_TOKENS, estimate_cost
from eval_pipeline.engine import deprecations
from eval_pipeline.formats.lightspeed.judge_sections import Embedding, Llm
from eval_pipeline.model import Agent, Panel, Suite, Usage
from eval_pipeline.transport.deprecations import find_deprecation_date
from eval_pipeline.transport.prices import Prices
from eval_pipeline_tests.judges.harness import make_judged_case, make_stub_judge


def build_suite(judge, metric="custom:answer_correctness", embedding=None):
    panel = Panel((judge,), embedding=embedding)
    return Suite(
        "suite", (make_judged_case(metric),), (Agent("recorded", "recorded"),), panel=panel
    )


@pytest.fixture
def set_date(monkeypatch, caplog):
    monkeypatch.setattr(deprecations, "_logged_warnings", set())
    caplog.set_level(logging.WARNING)
    return lambda today: monkeypatch.setattr(deprecations, "get_current_date", lambda: today)


@pytest.mark.parametrize(
    ("today", "expected"),
    [
        (date(2026, 10, 1), None),
        (date(2027, 1, 7), "reaches its deprecation date on 2027-01-14"),
        (date(2027, 1, 14), "reached its deprecation date on 2027-01-14"),
    ],
)
def test_agent_deprecation_is_logged_once_before_any_call(
    server, caplog, set_date, today, expected
):
    set_date(today)
    messages_at_call = []
    server.handler = lambda seen: messages_at_call.extend(caplog.messages) or "Paris"
    Path("cases.csv").write_text("input,contains\nCapital?,Paris\n")
    evaluate("cases.csv", agent=server.url, route="gpt-4o-mini")
    assert [expected in message for message in messages_at_call] == [True] * bool(expected)


def test_only_called_judge_and_embedding_models_are_checked(caplog, set_date):
    set_date(date(2030, 1, 1))
    judge = make_stub_judge("", model="openai/gpt-4o-mini")
    embedding = make_stub_judge("", model="text-embedding-3-small", provider="azure")
    deprecations.log_deprecations(build_suite(judge, "nlp:bleu", embedding))
    assert not caplog.messages
    deprecations.log_deprecations(build_suite(judge, "ragas:response_relevancy", embedding))
    assert [message.split(" reached")[0] for message in caplog.messages] == [
        "suite: judge model gpt-4o-mini",
        "suite: embedding model text-embedding-3-small",
    ]


def test_self_hosted_model_has_no_deprecation_date():
    assert find_deprecation_date("gpt-4o-mini", "hosted_vllm") is None


@pytest.mark.parametrize("default", [Llm(), Embedding()])
def test_default_models_are_priced_and_not_deprecated(default):
    assert find_deprecation_date(default.model, default.provider) is None
    assert Prices({}).find_price(default.model, provider=default.provider)


def test_cost_estimate_counts_reasoning_tokens():
    with_reasoning, without_reasoning = (
        estimate_cost(
            build_suite(make_stub_judge("", model="gpt-6-luna", parameters=parameters))
        ).usd
        for parameters in ({}, {"reasoning_effort": "none"})
    )
    expected = Prices({}).compute_cost(Usage(output=TYPICAL_REASONING_TOKENS), "gpt-6-luna").usd
    assert with_reasoning - without_reasoning == expected
