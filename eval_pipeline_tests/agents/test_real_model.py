import os

import pytest

from eval_pipeline import evaluate
from eval_pipeline_tests.support.suites import write_evalsuite

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(900)]

CASES = [
    {"name": "greeting", "input": "Say hello.", "expectNotContains": ["zqxj"]},
    {"name": "timed", "input": "Name a colour.", "maxLatencyMs": 59_000},
    {"name": "unpriced", "input": "Count to three.", "maxCostUsd": "1"},
]


@pytest.mark.parametrize(("api", "path"), [("OpenAI", "/v1"), ("Anthropic", "")])
def test_a_real_model_is_evaluated(llama, api, path):
    os.environ["EVAL_PIPELINE_API_KEY"] = llama.key
    suite = write_evalsuite(llama.url + path, CASES, api=api, route={"modelId": llama.model})
    evaluated = evaluate(suite, max_tokens=24)
    rows = evaluated.results
    assert list(rows.status) == ["PASS", "PASS", "FAIL"]
    assert (rows.output_tokens > 0).all() and (rows.response.str.len() > 0).all()
    assert evaluated.verdict == "failed"


def test_a_wrong_key_stops_the_run(llama):
    os.environ["EVAL_PIPELINE_API_KEY"] = "not-the-right-key"
    evaluated = evaluate(write_evalsuite(llama.url + "/v1", CASES))
    assert evaluated.verdict == "inconclusive"
    assert "rejects our credentials" in evaluated.reason
