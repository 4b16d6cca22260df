"""Final state from `--state`, the ids that scripts receive, and conversations in `Sample`."""

from datetime import UTC, datetime
from pathlib import Path

import pytest

from eval_pipeline import evaluate
from eval_pipeline.metrics import Sample
from eval_pipeline.model import Case, Check, InputError, ToolCall, Transcript, Trial, Turn
from eval_pipeline.model.conversation import build_conversation_reply
from eval_pipeline.model.events import AssistantMessage, SystemMessage, ToolCalls, UserMessage
from eval_pipeline_tests.simulators.support import (
    GOAL,
    SIMULATOR,
    load_transcripts,
    serve_user,
    write_cases,
)
from eval_pipeline_tests.support.cli import cli

AGENT = """\
import os
LOG = {}
def answer(question, conversation_id):
    LOG.setdefault(conversation_id, []).append(question)
    return {"text": "Done", "state": {"said": "stale"}}
def get_state(conversation_id):
    return {"said": LOG[conversation_id]}
def exit_process(conversation_id):
    os._exit(1)
"""
STATE = """\
import agent
async def get_state(conversation_id):
    return {"said": agent.LOG.get(conversation_id)}
def needs_two(first, second): ...
"""
CASE = {"input": "one", "expected_state": {"said": ["one"]}}


@pytest.fixture(autouse=True)
def source_files(isolated_directory_and_environment):
    Path("agent.py").write_text(AGENT)
    Path("state.py").write_text(STATE)


@pytest.mark.parametrize("state", ["agent.py:get_state", "state.py:get_state"])
def test_the_state_function_shares_the_agents_modules(server, state):
    serve_user(server, "one", "two", "[END]")
    expected = {"expected_state": {"said": ["one", "two"]}}
    cases = write_cases(CASE, {"goal": GOAL} | expected, {"turns": ["one", "two"]} | expected)
    flags = "--agent", "agent.py:answer", "--state", state, "--repeat", 2
    assert cli("run", cases, *flags, *SIMULATOR, "--pass-threshold", 1).code == 0
    Path("agent.py").unlink()
    assert cli("rescore", "last").code == 0


def test_a_state_function_serves_an_http_agent(server):
    cases = write_cases({"input": "one", "expected_state": {"said": None}})
    assert cli("run", cases, "--agent", server.url, "--state", "state.py:get_state").code == 0


def test_a_crashed_state_function_leaves_the_case_unknown():
    cases = write_cases({"input": "one", "expected_state": {"said": "stale"}})
    result = cli("run", cases, "--agent", "agent.py:answer", "--state", "agent.py:exit_process")
    assert "INCONCLUSIVE" in result.out and "State: the function's process" in result.out


@pytest.mark.parametrize(
    ("get_state", "message"),
    [(lambda _: 1 / 0, "raised ZeroDivisionError"), (lambda _: [], "returned list, not a mapping")],
)
def test_a_state_functions_fault_leaves_the_case_unknown(get_state, message):
    result = evaluate([CASE], agent=lambda question: "Done", state=get_state)
    assert result.details.outcome == "inconclusive"
    assert message in load_transcripts()[0].failure.message


@pytest.mark.parametrize(
    ("agent", "state", "message"),
    [
        ("agent.py:answer", "state.py:needs_two", "must take the conversation id alone"),
        ("agent.py:answer", "state.py", "--state must be FILE.py:FUNCTION"),
        (lambda question: "Done", "state.py:get_state", "must run in one process"),
    ],
)
def test_an_invalid_state_function_is_rejected(agent, state, message):
    with pytest.raises(InputError, match=message):
        evaluate([CASE], agent=agent, state=state)


def test_a_sample_exposes_a_conversations_exchanges():
    events = [
        SystemMessage("Rules"),
        UserMessage("Cancel it"),
        AssistantMessage("Looking"),
        ToolCalls((ToolCall("find", result="paid"),)),
        AssistantMessage("Sure?"),
        UserMessage("Yes"),
        AssistantMessage("Cancelled"),
        UserMessage("Bye"),
    ]
    reply = build_conversation_reply(events)
    transcript = Transcript("t", Trial("a", 1, "c"), datetime.now(UTC), (reply,))
    sample = Sample(Case("c", (Turn("1", ""),)), transcript, None, Check("mine"))
    assert (sample.query, sample.response, sample.events) == ("Yes", "Cancelled", events)
    assert [(turn.query, r.text, len(r.tool_calls)) for turn, r in sample.exchanges] == [
        ("Cancel it", "Looking\n\nSure?", 1),
        ("Yes", "Cancelled", 0),
    ]
    assert sample.messages[4] == {"role": "tool", "tool_call_id": "call_3_0", "content": "paid"}
