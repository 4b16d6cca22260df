"""A chat agent that reasons under a name that does not show it."""

import json
from pathlib import Path

import pytest

from eval_pipeline import evaluate
from eval_pipeline_tests.support.server import make_openai_reply


def run_cases(server, truncated_text, required_tokens=2000, **options):
    def handle_request(seen):
        if seen.body["max_tokens"] < required_tokens:
            return make_openai_reply(truncated_text, finish="length")
        return "<think>Lyon? No.</think>Paris"

    server.handler = handle_request
    rows = [{"input": f"Question {index}", "contains": "Paris"} for index in range(2)]
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = evaluate("cases.jsonl", agent=server.url, route="support", concurrency=1, **options)
    return result.verdict, [seen.body["max_tokens"] for seen in server.requests]


@pytest.mark.parametrize("truncated_text", ["<think>Lyon", "<think>Lyon?</think>Par", ""])
def test_truncated_reasoning_raises_default_limit(server, truncated_text):
    assert run_cases(server, truncated_text) == ("passed", [1024, 9216, 9216])


def test_limit_is_raised_only_once(server):
    assert run_cases(server, "<think>Lyon", 20_000) == ("failed", [1024, 9216, 9216])


def test_configured_limit_is_not_raised(server):
    assert run_cases(server, "<think>Lyon", max_tokens=1024) == ("failed", [1024, 1024])


def test_truncated_answer_without_reasoning_is_not_retried(server):
    assert run_cases(server, "A long answer") == ("failed", [1024, 1024])


@pytest.mark.parametrize(
    ("text", "finish", "expected_calls"),
    [("<think>Lyon", "length", 2), ("Par", "abort", 1), ("", "stop", 1)],
)
def test_reported_cost_includes_discarded_replies(server, text, finish, expected_calls):
    usage = {"usage": {"prompt_tokens": 1_000_000, "completion_tokens": 0}, "model": "support"}
    replies = iter([make_openai_reply(text, finish=finish), make_openai_reply("Paris")])
    server.handler = lambda seen: next(replies) | usage
    Path("system.yaml").write_text("eval_pipeline: {prices: {support: {input: 1, output: 0}}}")
    rows = [{"input": "Capital?", "contains": "Paris"}]
    result = evaluate(rows, agent=server.url, route="support", system_config="system.yaml")
    assert result.summary()["cost_usd"] == len(server.requests) == expected_calls
