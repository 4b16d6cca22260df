"""Simulated users: what they see, how conversations end, whose fault a failure is, and cost."""

import json
import os
from decimal import Decimal
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from eval_pipeline import evaluate
from eval_pipeline.simulators.prompt import END_MARKER, SimulatedMessage, parse_message
from eval_pipeline.store import Store
from eval_pipeline_tests.simulators.support import (
    GOAL,
    SIMULATOR,
    is_simulator_request,
    list_prompts,
    list_texts,
    load_transcripts,
    serve_user,
    write_cases,
)
from eval_pipeline_tests.support.cli import cli
from eval_pipeline_tests.support.judge import make_judge_handler

CASE = {"id": "c", "goal": GOAL, "contains": "Heard one"}


def run_cases(server, *flags, cases=(CASE,), simulator=SIMULATOR):
    agent = "--agent", server.url, "--model", "gpt-4o"
    return cli("run", write_cases(*cases), *agent, *simulator, "--json", *flags)


@pytest.mark.parametrize(
    ("fields", "messages", "expected_queries", "end_reason"),
    [
        ({}, ["one", "two", END_MARKER], ["one", "two"], "user_ended"),
        ({"input": "one"}, ["unused", "two", END_MARKER], ["one", "two"], "user_ended"),
        ({}, ["one", f"yes {END_MARKER}", "unused"], ["one", "yes"], "user_ended"),
        ({"max_turns": 3}, ["one"], ["one"] * 3, "max_turns"),
        ({}, ["one"], ["one"] * 10, "max_turns"),
    ],
)
def test_each_message_is_stored_as_sent(server, fields, messages, expected_queries, end_reason):
    serve_user(server, *messages)
    assert run_cases(server, cases=[CASE | fields]).code == 0
    [transcript] = load_transcripts()
    expected_texts = [text for query in expected_queries for text in (query, f"Heard {query}")]
    assert list_texts(transcript) == expected_texts
    assert transcript.replies[0].end_reason == end_reason
    *_, last_request = (r for r in server.requests if not is_simulator_request(r))
    assert [message["content"] for message in last_request.body["messages"]] == expected_texts[:-1]


def test_the_simulator_sees_only_what_a_user_would(server):
    serve_user(server, "one", END_MARKER)
    reply = {
        "text": "<think>HIDDEN thought</think>Visible answer",
        "tool_calls": [{"name": "HIDDEN_tool", "result": "HIDDEN result"}],
        "contexts": ["HIDDEN context"],
        "state": {"HIDDEN": 1},
    }
    history = [{"role": "system", "content": "HIDDEN rules"}, {"role": "user", "content": "Hello"}]
    case = {"goal": GOAL, "persona": "Terse", "messages": history, "not_contains": "HIDDEN check"}
    result = evaluate([case], agent=lambda question, history: reply, simulator=SIMULATOR[1])
    [prompt] = list_prompts(server)
    assert result.details.outcome == "passed" and "HIDDEN" not in prompt
    assert all(text in prompt for text in (GOAL, "Terse", "Hello", "Visible answer"))


def test_an_earlier_message_fails_not_contains_and_is_masked(server):
    def answer(request):
        return "Code TOPSECRET9, key sk-simulator-key-1234" if request.query == "one" else "Bye"

    serve_user(server, "one", "Is it TOPSECRET9?", END_MARKER, agent=answer)
    case = {"goal": GOAL, "not_contains": "TOPSECRET9"}
    result = run_cases(server, "--output-dir", "out", cases=[case])
    assert result.code == 1 and "TOPSECRET9" not in result.out
    assert not any(b"TOPSECRET9" in path.read_bytes() for path in Path("out").rglob("*.*"))
    assert "sk-simulator" not in repr([load_transcripts(), list_prompts(server)])


@pytest.mark.parametrize("fault", [400, "", "x" * 9000], ids=["status", "empty", "long"])
def test_a_simulator_fault_leaves_the_case_unknown_until_resumed(server, fault):
    serve_user(server, "one", fault)
    assert run_cases(server).json["verdict"] == "inconclusive"  # though "Heard one" was said
    [transcript] = load_transcripts()
    assert transcript.failure.kind == "Simulator" and list_texts(transcript) == ["one", "Heard one"]
    serve_user(server, "one", END_MARKER)
    assert "changed" in run_cases(server, "--resume", simulator=("--simulator", "openai/o3")).err
    assert run_cases(server, "--resume").code == 0


def test_an_unusable_agent_reply_fails_the_case(server):
    serve_user(server, "one", "two", agent=lambda r: "Heard one" if r.query == "one" else "")
    assert run_cases(server).json["verdict"] == "failed"
    assert list_texts(load_transcripts()[0]) == ["one", "Heard one", "two"]


def test_cost_is_estimated_reported_and_capped(server):
    serve_user(server, "one", "two", END_MARKER)
    result = run_cases(server, "--repeat", 2)
    verdict = Store().find("last").verdict
    assert (verdict.agent_spend.input_tokens, verdict.simulator_spend.input_tokens) == (400, 600)
    assert verdict.simulator_spend.usd == 6 * Decimal("0.000021")
    assert result.json["cost_usd"] == float(verdict.simulator_spend.usd + verdict.agent_spend.usd)
    estimate = cli("validate", "cases.jsonl", "--agent", server.url, *SIMULATOR, "--repeat", 2)
    assert "20 to agents and 20 to the simulator" in estimate.out
    server.requests.clear()
    assert run_cases(server, "--max-cost", "0.00001").json["verdict"] == "inconclusive"
    assert not server.requests
    unpriced = run_cases(server, "--max-cost", 1, simulator=("--simulator", "openai/mine"))
    assert unpriced.code == 2 and "simulator openai/mine: model mine has no price" in unpriced.err


def test_rescoring_replays_nothing_and_omits_a_changed_goal(server):
    serve_user(server, "one", END_MARKER)
    run_cases(server)
    server.requests.clear()
    for change, verdict in ({"contains": "other"}, "failed"), ({"goal": "New"}, "inconclusive"):
        result = cli("rescore", "last", write_cases(CASE | change), "--json")
        assert result.json["verdict"] == verdict
    assert not server.requests


def test_the_first_judge_plays_the_user_and_judges_each_distinct_conversation(server):
    cases, judge = [{"goal": GOAL, "rubric": "Polite"}], ("--judge", SIMULATOR[1])
    for first_message, expected_count in ("one", 1), ("one", 0), ("uno", 1):
        server.requests.clear()
        serve_user(server, first_message, "two", END_MARKER)
        server.handler = make_judge_handler(fallback=server.handler)
        run_cases(server, cases=cases, simulator=judge)
        assert sum("response_format" in r.body for r in server.requests) == expected_count


def test_a_json_api_keeps_its_conversation_id_and_maps_state(server):
    def answer(request):
        return {"answer": f"Heard {request.body['q']}", "db": {"last": request.body["q"]}}

    serve_user(server, "one", "two", END_MARKER, agent=answer)
    body, reply = {"q": "{{input}}", "id": "{{conversation_id}}"}, {"text": "answer", "state": "db"}
    Path("api.yaml").write_text(yaml.dump({"url": server.url, "body": body, "reply": reply}))
    cases = write_cases(CASE | {"expected_state": {"last": "two"}})
    assert cli("run", cases, "--agent", "api.yaml", *SIMULATOR).code == 0
    first_id, second_id = (r.body["id"] for r in server.requests if "q" in r.body)
    assert first_id == second_id


def test_a_manifests_user_is_played_by_the_operators_judge(server):
    serve_user(server, "one", END_MARKER)
    Path("manifest.json").write_text(json.dumps([{"name": "c", "goal": GOAL, "contains": "one"}]))
    Path("system.yaml").write_text("llm: {provider: openai, model: gpt-4o-mini}")
    flags = "--manifest", "manifest.json", "--endpoint", server.url, "--api", "OpenAI"
    result = cli("run", *flags, "--route", "chat", "--system-config", "system.yaml")
    assert result.code == 0, result.err
    assert list_texts(load_transcripts()[0]) == ["one", "Heard one"]


@pytest.mark.parametrize(
    ("cases", "simulator", "message"),
    [
        ([CASE], (), "pass --simulator"),
        ([CASE], ("--simulator", "gpt"), "--simulator must be PROVIDER/MODEL"),
        ([CASE], SIMULATOR, "simulator openai/gpt-4o-mini: no key"),
        ([CASE | {"max_turns": 0}], SIMULATOR, "must be a whole number from 1 to 100"),
        ([CASE, {"input": "Hi", "persona": "Terse"}], SIMULATOR, "applies to goal"),
        ([CASE | {"conversation": "a"}] * 2, SIMULATOR, "its case must have one row"),
    ],
)
def test_invalid_input_exits_before_any_call(server, cases, simulator, message):
    result = run_cases(server, cases=cases, simulator=simulator)
    assert result.code == 2 and message in result.err and not server.requests


@given(st.lists(st.sampled_from([END_MARKER, "**[end]**", " ", "\n", "yes", "[", "END]"])))
def test_a_parsed_message_is_never_empty_and_the_first_never_ends(parts):
    try:
        message = parse_message("".join(parts), is_first=True)
    except ValueError:
        assert "yes" not in parts
    else:
        assert isinstance(message, SimulatedMessage) and message.text and not message.is_last


@pytest.mark.real_model
@pytest.mark.timeout(900)
def test_a_real_model_plays_the_user_and_the_agent(llama):
    """The model is too small to play a user well, so only the structure is asserted."""
    os.environ.update(OPENAI_API_KEY=llama.key, EVAL_PIPELINE_API_KEY=llama.key)
    parameters = {"temperature": 0, "max_completion_tokens": 200, "stop": ["\n", ". "]}
    model = {"provider": "openai", "model": llama.model, "api_base": f"{llama.url}/v1"}
    model |= {"api_key_env": "OPENAI_API_KEY", "parameters": parameters}
    system = {"llm_pool": {"models": {"user": model}}, "judge_panel": {"judges": ["user"]}}
    Path("system.yaml").write_text(yaml.dump(system))
    case = {"input": "Hi, I need a book.", "goal": "Get one mystery novel recommended."}
    flags = "--system-config", "system.yaml", "--max-tokens", 30, "--metrics", "assert:answered"
    agent = "--agent", f"{llama.url}/v1", "--model", llama.model
    result = cli("run", write_cases(case | {"max_turns": 3}), *agent, *flags)
    [transcript] = load_transcripts()
    print(result.out, *list_texts(transcript), transcript.replies[0].end_reason, sep="\n---\n")
    assert result.code == 0 and transcript.simulator_usage.output > 0
    assert len(list_texts(transcript)) in (4, 6)
