"""What a function agent may return: frameworks' results and structured output."""

import dataclasses
import datetime
import enum
import json
import sys

import pydantic
import pytest

from eval_pipeline.agents import loading
from eval_pipeline.model import Agent, Endpoint, Usage
from eval_pipeline_tests.agents.conversations import run_conversation

FRAMEWORKS = "run_pydantic_ai", "run_agents_sdk", "run_langgraph"


def make_agent(function, **settings):
    settings |= loading.describe_function(function)
    return Agent("agent", "function", Endpoint("", timeout=120), settings=settings)


@pytest.mark.parametrize("in_worker", [False, True])
def test_result_has_the_text_tool_calls_and_usage_of_this_turn(in_worker):
    from eval_pipeline_tests.agents import framework_agents

    agent = make_agent(framework_agents.answer)
    if in_worker:
        agent = make_agent(f"{framework_agents.__file__}:answer", python=sys.executable)
    queries = [*FRAMEWORKS, *(f"{name} structured" for name in FRAMEWORKS)]
    transcript = run_conversation(agent, *queries)
    assert transcript.failure is None
    texts = [reply.text for reply in transcript.replies]
    assert texts == ["Shipped."] * 3 + ['{"status": "shipped"}'] * 3
    for query, reply in zip(queries, transcript.replies, strict=True):
        [found], [refunded] = reply.tool_calls
        assert (found.name, found.arguments) == ("find_order", {"id": "007"}), query
        assert (found.result, found.error) == ("007 shipped", None), query
        assert refunded.name == "refund_order" and refunded.error, query
        assert reply.usage == Usage(80, 10, 20), query


def test_unexecuted_call_is_not_a_success():
    from langchain_core.messages import AIMessage, HumanMessage
    from langgraph.types import Interrupt

    call = AIMessage("", tool_calls=[{"name": "refund", "args": {}, "id": "1"}])
    state = {"messages": [HumanMessage("go"), call], "__interrupt__": [Interrupt("Approve?")]}
    agent = make_agent(lambda question: {"output": state, "contexts": ["policy"]})
    [reply] = run_conversation(agent, "go").replies
    assert (reply.text, reply.contexts, reply.usage) == ("Approve?", ("policy",), None)
    assert reply.tool_calls[0][0].error == "the tool was not executed"


def test_chat_messages_are_not_structured_output():
    """As JSON text, the user's message could satisfy a check on the answer."""
    call = {"id": "1", "function": {"name": "find", "arguments": '{"id": 7}'}}
    messages = [
        {"role": "user", "content": "go"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "found"},
        {"role": "assistant", "content": "Done."},
    ]
    for value in messages, {"messages": messages}:
        [reply] = run_conversation(make_agent(lambda _, value=value: value), "go").replies
        [[found]] = reply.tool_calls
        assert (reply.text, found.arguments, found.result) == ("Done.", {"id": 7}, "found")


@dataclasses.dataclass(slots=True)
class EmptyReply:
    text: None = None


class Color(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Car:
    model: str
    color: Color
    built: datetime.date


class Answer(pydantic.BaseModel):
    answer: str
    confidence: float


CAR = Car("Ökö", Color.RED, datetime.date(2020, 1, 2))
CAR_JSON = {"model": "Ökö", "color": "red", "built": "2020-01-02"}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"city": "Oslo", "state": None}, {"city": "Oslo", "state": None}),
        (CAR, CAR_JSON),
        ([CAR], [CAR_JSON]),
        ({"text": Answer(answer="1", confidence=0.5)}, {"answer": "1", "confidence": 0.5}),
        (Answer(answer="1", confidence=0.5), 1),  # `answer` is a reply field
    ],
)
def test_structured_output_becomes_json_text(value, expected):
    [reply] = run_conversation(make_agent(lambda question: value), "go").replies
    assert json.loads(reply.text) == expected and "\\u" not in reply.text


@pytest.mark.parametrize(
    "value",
    [
        {},
        [],
        EmptyReply(),
        {"answer": None, "code": 500},
        {"contexts": ["a"]},
        {"chunks": iter("ab")},
    ],
)
def test_reply_without_text_is_not_structured_output(value):
    assert run_conversation(make_agent(lambda question: value), "go").failure.unusable
