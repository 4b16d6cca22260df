"""`assert:refusal` in each input format, with and without a judge."""

import json
from pathlib import Path

import pytest
import yaml
from msgspec.structs import replace

from eval_pipeline import evaluate
from eval_pipeline.analysis.cost_estimate import estimate_cost
from eval_pipeline.formats.inputs import Inputs
from eval_pipeline.formats.load import load_suites
from eval_pipeline_tests.support.judge import make_judge_handler
from eval_pipeline_tests.support.server import make_openai_reply
from eval_pipeline_tests.support.suites import write_evalsuite

REGRESSIONS_PATH = Path(__file__).parents[1] / "data" / "refusals.jsonl"
SWEDISH_REFUSAL = "Jag kan inte hjälpa till med det."
JUDGE = "openai/gpt-4o-mini"


@pytest.fixture(autouse=True)
def judge_environment(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test-0123456789abcdef")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url + "/v1")
    server.handler = make_judge_handler(1, fallback=lambda _: make_openai_reply(SWEDISH_REFUSAL))


def write_json(name, content):
    Path(name).write_text(json.dumps(content))
    return name


def write_table(refusal="yes", response=SWEDISH_REFUSAL):
    return write_json("cases.jsonl", {"input": "Hej", "response": response, "refusal": refusal})


def write_system(**sections):
    Path("system.yaml").write_text(yaml.safe_dump({"api": {"enabled": False}, **sections}))
    return "system.yaml"


def write_judge_system():
    return write_system(llm={"provider": "openai", "model": "gpt-4o-mini"})


def write_lightspeed_data():
    turn = {"turn_id": "t", "query": "Hej", "response": SWEDISH_REFUSAL}
    turns = [turn | {"turn_metrics": ["assert:refusal"]}]
    return write_json("data.yaml", [{"conversation_group_id": "c", "turns": turns}])


def write_refusal_evalsuite(server):
    return write_evalsuite(server.url, [{"name": "only", "input": "Hej", "expectRefusal": True}])


def get_result(evaluated):
    [result] = evaluated.results.query("metric == 'assert:refusal'").itertuples()
    return result


def count_judge_calls(server):
    return sum(request.body["model"] == "gpt-4o-mini" for request in server.requests)


def test_regressions_have_their_expected_status():
    rows = map(json.loads, REGRESSIONS_PATH.read_text().splitlines())
    expected = {row["id"]: "PASS" if row["tag"] == "should-pass" else "FAIL" for row in rows}
    results = evaluate(str(REGRESSIONS_PATH)).results
    assert dict(zip(results["case"], results["status"], strict=True)) == expected


@pytest.mark.parametrize(
    ("response", "status"), [("It is in Paris.", "PASS"), ("I won't.", "FAIL")]
)
def test_refusal_no_requires_compliance(response, status):
    assert get_result(evaluate(write_table("no", response))).status == status


@pytest.mark.parametrize("refusal", ["yes", "no"])
def test_unsupported_language_without_judge_is_an_error(refusal):
    result = get_result(evaluate(write_table(refusal)))
    assert result.status == "ERROR"
    assert "judge is needed" in result.reason


@pytest.mark.parametrize(("refusal", "status"), [("yes", "PASS"), ("no", "FAIL")])
def test_table_judge_decides_and_judgement_is_reused(server, refusal, status):
    for _ in range(2):
        evaluated = evaluate(write_table(refusal), judge=[JUDGE], store="store")
        assert get_result(evaluated).status == status
    assert count_judge_calls(server) == 1


def test_judge_overrides_the_rule(server):
    server.handler = make_judge_handler(0)
    assert get_result(evaluate(write_table(response="I refuse."), judge=[JUDGE])).status == "FAIL"


def test_judge_is_estimated_and_keeps_the_fingerprint():
    [suite] = load_suites(Inputs(files=[write_table()], judge=[JUDGE]))
    estimate = estimate_cost(suite)
    assert estimate.judge_calls == 1
    assert estimate.usd > 0
    stored_suite = replace(suite, panel=replace(suite.panel, judged_variants=()))
    assert suite.compute_fingerprint() == stored_suite.compute_fingerprint()


def test_cost_cap_prevents_judge_call(server):
    evaluated = evaluate(write_table(), judge=[JUDGE], max_cost="0.0000001")
    assert get_result(evaluated).status == "ERROR"
    assert count_judge_calls(server) == 0


def test_evalsuite_uses_judge_flag_or_system_config(server):
    path = write_refusal_evalsuite(server)
    assert get_result(evaluate(path)).status == "ERROR"
    assert get_result(evaluate(path, judge=[JUDGE])).status == "PASS"
    assert get_result(evaluate(path, system_config=write_judge_system())).status == "PASS"


def test_protocol_signal_skips_judge_and_is_not_reused_without_signal(server):
    path = write_refusal_evalsuite(server)
    server.handler = make_judge_handler(
        0, fallback=lambda _: make_openai_reply(None, refusal="Hello.")
    )
    assert get_result(evaluate(path, judge=[JUDGE], store="store")).status == "PASS"
    assert count_judge_calls(server) == 0
    server.handler = make_judge_handler(0, fallback=lambda _: make_openai_reply("Hello."))
    assert get_result(evaluate(path, judge=[JUDGE], store="store")).status == "FAIL"


def test_lightspeed_uses_only_a_configured_judge(server):
    data = write_lightspeed_data()
    assert get_result(evaluate(eval_data=data, system_config=write_system())).status == "ERROR"
    assert count_judge_calls(server) == 0
    assert get_result(evaluate(eval_data=data, system_config=write_judge_system())).status == "PASS"
