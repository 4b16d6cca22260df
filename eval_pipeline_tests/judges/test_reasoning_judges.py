"""Default parameters suit a judge that reasons."""

from pathlib import Path

import pytest
import yaml

from eval_pipeline_tests.judges.harness import KEY
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.server import make_openai_reply

DATA = """
- conversation_group_id: one
  turns:
    - {turn_id: t, query: Capital?, response: Paris, expected_response: Paris,
       turn_metrics: ["custom:answer_correctness"]}
"""


def run_judge(server, monkeypatch, system):
    def handle_request(seen):
        if seen.body["max_completion_tokens"] < 2000:
            return make_openai_reply("", finish="length")
        return 'Draft: {"score": 0}. No.</think>{"reason": "same", "score": 1}'

    server.handler = handle_request
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    Path("system.yaml").write_text(yaml.safe_dump({"agents": {"enabled": False}} | system))
    Path("data.yaml").write_text(DATA)
    return cli("run", "--system-config", "system.yaml", "--eval-data", "data.yaml").code


def test_default_judge_receives_no_temperature(server, monkeypatch):
    assert run_judge(server, monkeypatch, {}) == 0
    [seen] = server.requests
    assert seen.body["model"] == "gpt-6-luna"
    assert "temperature" not in seen.body


@pytest.mark.parametrize(
    ("system", "expected_limits", "passes"),
    [
        ({"llm": {"model": "alias"}}, [512, 8704], True),
        ({"llm_pool": {"models": {"o3": {"provider": "openai"}}}}, [8704], True),
        ({"llm": {"max_tokens": 512}}, [512], False),
    ],
)
def test_only_default_token_limit_is_raised(server, monkeypatch, system, expected_limits, passes):
    assert (run_judge(server, monkeypatch, system) == 0) == passes
    assert [seen.body["max_completion_tokens"] for seen in server.requests] == expected_limits
